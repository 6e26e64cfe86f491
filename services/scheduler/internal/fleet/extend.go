package fleet

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// Extend gives a sandbox at least ttl from now. Its host hears first, so a crash leaves no record that promises
// more than the host will give. ctx must say whom the call is for.
func (f *Fleet) Extend(ctx context.Context, s *firebreakv1.Sandbox, ttl time.Duration) (*firebreakv1.Sandbox, error) {
	if s.GetPersistent() {
		return nil, status.Errorf(codes.FailedPrecondition, "the sandbox %q is persistent, and has no TTL", s.GetId())
	}
	view, viewErr := f.Halts.Confirmed(ctx)
	e, err := f.Store.Engagements.Get(ctx, state.Key{s.GetTenant(), s.GetEngagement()})
	if err = cmp.Or(NotRunning(s), viewErr, err); err != nil {
		return nil, err
	}
	now, born := time.Now(), s.GetCreateTime().AsTime()
	until := now.Add(ttl - view.Idle(halt.OfSandbox(s), born, now))
	if !until.After(s.GetExpireTime().AsTime()) {
		return s, nil
	}
	if longest := e.GetCaps().GetTtl(); longest != nil && until.Sub(born) > longest.AsDuration() {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement's cap on a TTL is %s, and this would let the sandbox live %s", longest.AsDuration(), until.Sub(born).Round(time.Second))
	}
	req := &meshv1.ExtendVMRequest{Sandbox: s.GetId(), Vm: s.GetVm(), ExpireTime: timestamppb.New(until)}
	if _, err := call(ctx, f, s.GetNode(), req, meshv1.NodeServiceClient.ExtendVM); err != nil {
		return nil, err
	}
	key := keyOf(s)
	err = f.transact(ctx, func(tx *state.Tx) (err error) {
		if s, err = f.Store.Sandboxes.Read(tx, key); err != nil {
			return err
		}
		if s.GetState() != running || s.GetVm() != req.GetVm() {
			return cmp.Or(NotRunning(s), status.Errorf(codes.Aborted, "the sandbox %q was rolled back meanwhile; try again", s.GetId()))
		}
		if until.After(s.GetExpireTime().AsTime()) {
			s.ExpireTime = req.GetExpireTime()
			f.Store.Sandboxes.Write(tx, key, s)
		}
		return nil
	})
	return s, err
}
