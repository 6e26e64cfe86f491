package sandbox

import (
	"context"
	"errors"
	"os"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// reachProxy comes before an attachment, so that no guest has a network while the proxy cannot be
// asked what it denied.
func (set *Set) reachProxy(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for now := set.Proxy.GetState(); now != connectivity.Ready; now = set.Proxy.GetState() {
		if set.Proxy.Connect(); !set.Proxy.WaitForStateChange(ctx, now) {
			return errors.New("the host's proxy is down")
		}
	}
	return nil
}

// Attach hands a machine's network to the proxy.
func (set *Set) Attach(ctx context.Context, m *machine.Machine, who *meshv1.Attachment) (_ *handoff.Link, err error) {
	if err := set.reachProxy(ctx); err != nil {
		return nil, err
	}
	var files handoff.Files
	defer func() { files.Close() }()
	if files.Socket, err = m.PacketSocket(); err != nil {
		return nil, err
	}
	if files.Bindings, err = os.OpenFile(m.BindingsPath(), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return nil, err
	}
	return handoff.Send(ctx, set.ProxySocket, who, files)
}

func (s *Sandbox) attachOnce(ctx context.Context) (err error) {
	who := s.record.GetSandbox()
	s.link, err = s.set.Attach(ctx, s.machine, &meshv1.Attachment{
		Tenant: who.GetTenant(), Engagement: who.GetEngagement(), Branch: who.GetBranch(), Sandbox: who.GetId(),
		Identity: who.GetIdentity(), Capture: who.GetCapture(), Replica: who.GetReplica(), Lineage: who.GetLineage(),
	})
	return err
}

// attach gives a new guest its network.
func (s *Sandbox) attach(ctx context.Context) error {
	for began := time.Now(); ; {
		err := s.attachOnce(ctx)
		if err == nil {
			return nil
		}
		if time.Since(began) > attachPatience || !wait.Sleep(ctx, 200*time.Millisecond) {
			return status.Error(codes.Unavailable, err.Error())
		}
	}
}

// stayAttached gives the guest its network back when the proxy, or the nodeagent, has restarted. In
// between it has none.
func (s *Sandbox) stayAttached() {
	for {
		if s.link != nil {
			stop := context.AfterFunc(s.ctx, s.link.Detach)
			s.link.Wait()
			stop()
			s.link.Close()
			s.link = nil
		}
		if s.ctx.Err() != nil {
			return
		}
		// Before there can be a new connection to end by mistake.
		_ = s.machine.ResetConnections(s.ctx)
		for s.ctx.Err() == nil && s.attachOnce(s.ctx) != nil {
			wait.Sleep(s.ctx, 200*time.Millisecond)
		}
	}
}
