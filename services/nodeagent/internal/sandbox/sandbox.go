// Package sandbox is the life of the sandboxes on one host: each is a machine, its attachment to
// the proxy, its commands and its evidence. All types are safe for concurrent use.
package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	recordFile   = "record"
	outputDir    = "output"
	recordFormat = 1
	syncTimeout  = 30 * time.Second
)

// An ending is why a sandbox stops. It is the cause of the sandbox's context, and the error of any
// call that this interrupts.
type ending struct {
	how           how
	reason, actor string
}

type how int

const (
	deleted  how = iota // The scheduler asked, so it needs no report.
	expired             // Its TTL passed.
	failed              // It ended by itself.
	shutDown            // The nodeagent is stopping.
)

func (e ending) Error() string { return "the sandbox has ended: " + e.reason }

func (e ending) GRPCStatus() *status.Status { return status.New(codes.FailedPrecondition, e.Error()) }

// A Sandbox is one VM and what belongs to it.
type Sandbox struct {
	// Commands is set once the sandbox is ready.
	Commands *command.Table

	set     *Set
	record  *meshv1.VMRecord
	log     *spool.Log
	machine *machine.Machine
	link    *handoff.Link
	expires time.Time

	ctx context.Context //nolint:containedctx // The sandbox's lifetime.
	end context.CancelCauseFunc
	// ready is closed when it has started, or failed to with startErr. gone is closed when nothing
	// of it is left.
	ready, gone chan struct{}
	startErr    error
	transfers   sync.RWMutex // Read-locked by each file transfer, until it has recorded its end.
}

// ID returns the sandbox's id.
func (s *Sandbox) ID() string { return s.record.GetSandbox().GetId() }

// Agent returns the guest's agent.
func (s *Sandbox) Agent() guestv1.GuestServiceClient { return s.machine.Guest }

// Context ends when the sandbox does.
func (s *Sandbox) Context() context.Context { return s.ctx }

// Fail ends the sandbox, without waiting.
func (s *Sandbox) Fail(reason string) { s.end(ending{how: failed, reason: reason}) }

// Commit records an event before it takes effect.
func (s *Sandbox) Commit(ctx context.Context, e *firebreakv1.Event) error {
	return s.log.Commit(ctx, s.own(e))
}

// Append records an event that has happened.
func (s *Sandbox) Append(e *firebreakv1.Event) { s.log.Append(s.own(e)) }

func (s *Sandbox) own(e *firebreakv1.Event) *firebreakv1.Event {
	e.Sandbox, e.Branch = s.ID(), s.record.GetSandbox().GetBranch()
	return e
}

// live is the whole life of a sandbox. boot starts its machine.
func (s *Sandbox) live(boot func(context.Context) error, ttl time.Duration) {
	defer close(s.gone)
	defer s.set.forget(s)
	defer s.log.Release()

	if s.startErr = boot(s.ctx); s.startErr == nil {
		s.startErr = s.connect(ttl)
	}
	if s.startErr != nil {
		s.Fail("it did not start: " + status.Convert(s.startErr).Message())
		s.finish()
		close(s.ready)
		return
	}
	close(s.ready)

	var network sync.WaitGroup
	network.Go(s.stayAttached)
	var expiry <-chan time.Time
	if ttl > 0 {
		expiry = time.After(ttl)
	}
	select {
	case <-s.ctx.Done():
	case <-expiry:
		s.end(ending{how: expired, reason: "its TTL passed"})
	case <-s.machine.Process().Done():
		s.Fail("its VM stopped " + s.machine.Process().LastWords())
	}
	s.Commands.Wait()
	s.transfers.Lock()
	s.transfers.Unlock() //nolint:staticcheck // The lock is only a barrier.
	network.Wait()
	s.finish()
}

func (s *Sandbox) connect(ttl time.Duration) (err error) {
	if s.Commands, err = command.NewTable(s, s.set.Proxy, filepath.Join(s.machine.Dir(), outputDir), command.DefaultLimits); err != nil {
		return err
	}
	if ttl > 0 {
		s.expires = time.Now().Add(ttl)
		s.record.Sandbox.ExpireTime = timestamppb.New(s.expires)
	}
	if err := s.saveRecord(); err != nil {
		return err
	}
	if err := s.attach(); err != nil {
		return status.Error(codes.Unavailable, err.Error())
	}
	return nil
}

// saveRecord syncs only for a persistent sandbox, since no other outlives a crash of its host.
func (s *Sandbox) saveRecord() error {
	data, err := proto.Marshal(s.record)
	if err != nil {
		return err
	}
	path := filepath.Join(s.machine.Dir(), recordFile)
	if !s.record.GetSandbox().GetPersistent() {
		return os.WriteFile(path, data, 0o600)
	}
	return errors.Join(s.machine.SyncFiles(), disk.WriteFile(path, data))
}

func (s *Sandbox) attach() error {
	socket, err := s.machine.PacketSocket()
	if err != nil {
		return err
	}
	defer socket.Close()
	who := s.record.GetSandbox()
	s.link, err = handoff.Send(s.ctx, s.set.ProxySocket, &meshv1.Attachment{
		Tenant: who.GetTenant(), Engagement: who.GetEngagement(), Branch: who.GetBranch(), Sandbox: who.GetId(),
	}, socket)
	return err
}

// stayAttached gives the guest its network back when the proxy restarts. In between it has none.
func (s *Sandbox) stayAttached() {
	for {
		stop := context.AfterFunc(s.ctx, s.link.Detach)
		s.link.Wait()
		stop()
		s.link.Close()
		for attached := false; !attached; attached = s.attach() == nil {
			if !wait.Sleep(s.ctx, 200*time.Millisecond) {
				return
			}
		}
	}
}

// finish stops the VM, and removes all of it but a persistent sandbox's disk.
func (s *Sandbox) finish() {
	end, _ := errors.AsType[ending](context.Cause(s.ctx))
	// A persistent sandbox that never got as far as its record has nothing worth keeping.
	_, noRecord := os.Stat(filepath.Join(s.set.Host.Dir(s.ID()), recordFile))
	keep := s.record.GetSandbox().GetPersistent() && end.how != deleted && noRecord == nil

	var err error
	switch {
	case s.machine == nil:
	case keep:
		if end.how == shutDown {
			ctx, cancel := context.WithTimeout(context.Background(), syncTimeout)
			_, _ = s.Agent().Sync(ctx, &guestv1.SyncRequest{})
			cancel()
		}
		err = errors.Join(s.machine.Stop(), s.machine.SyncFiles(), os.RemoveAll(filepath.Join(s.machine.Dir(), outputDir)))
	default:
		err = s.machine.Destroy()
	}
	if err != nil {
		slog.Error("clearing up a sandbox", "sandbox", s.ID(), "error", err)
	}
	if keep && end.how == shutDown {
		s.Append(&firebreakv1.Event{Kind: "sandbox.stop", Reason: end.reason})
		return
	}
	s.Append(&firebreakv1.Event{Kind: "sandbox.end", Reason: end.reason, Actor: end.actor})
	if end.how != deleted {
		s.set.report(s.record.GetSandbox(), end)
	}
}
