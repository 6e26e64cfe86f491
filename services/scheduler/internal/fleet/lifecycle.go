package fleet

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	creating = firebreakv1.SandboxState_SANDBOX_STATE_CREATING
	running  = firebreakv1.SandboxState_SANDBOX_STATE_RUNNING
	failed   = firebreakv1.SandboxState_SANDBOX_STATE_FAILED
	deleting = firebreakv1.SandboxState_SANDBOX_STATE_DELETING

	// startTimeout allows for baking a large template first.
	startTimeout  = 15 * time.Minute
	removeTimeout = time.Minute
)

func keyOf(s *firebreakv1.Sandbox) state.Key { return state.Key{s.GetTenant(), s.GetId()} }

// Start has a recorded sandbox's host start it, and marks it running. If that fails, it removes the
// sandbox. It sees this through when ctx ends, so that a client that vanishes leaves nothing half made.
func (f *Fleet) Start(ctx context.Context, s *firebreakv1.Sandbox, t *firebreakv1.Template, ttl *durationpb.Duration) (*firebreakv1.Sandbox, error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), startTimeout)
	defer cancel()
	started, err := f.start(ctx, s, t, ttl)
	if err != nil {
		// If this fails too, the reconciler finishes it.
		_ = f.Remove(ctx, s, "it did not start")
	}
	return started, err
}

func (f *Fleet) start(ctx context.Context, s *firebreakv1.Sandbox, t *firebreakv1.Template, ttl *durationpb.Duration) (*firebreakv1.Sandbox, error) {
	conn, err := f.Node(ctx, s.GetNode())
	if err != nil {
		return nil, err
	}
	reply, err := meshv1.NewNodeServiceClient(conn).CreateVM(ctx, &meshv1.CreateVMRequest{Sandbox: s, Template: t, Ttl: ttl})
	if err != nil {
		return nil, err
	}
	return f.Store.Sandboxes.Update(ctx, keyOf(s), func(stored *firebreakv1.Sandbox) error {
		if stored.GetState() != creating && stored.GetState() != running {
			return status.Error(codes.Aborted, "the sandbox ended while it was starting")
		}
		stored.State, stored.ExpireTime = running, reply.GetExpireTime()
		return nil
	})
}

// Remove deletes a sandbox from its host, and then its record. The record says so first, so that
// the reconciler finishes what an error or a crash interrupts.
func (f *Fleet) Remove(ctx context.Context, s *firebreakv1.Sandbox, reason string) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), removeTimeout)
	defer cancel()
	if s.GetState() != deleting {
		_, err := f.Store.Sandboxes.Update(ctx, keyOf(s), func(stored *firebreakv1.Sandbox) error {
			stored.State, stored.StateReason = deleting, reason
			return nil
		})
		if err := ignoreNotFound(err); err != nil {
			return err
		}
	}
	conn, err := f.Node(ctx, s.GetNode())
	if err == nil {
		_, err = meshv1.NewNodeServiceClient(conn).DeleteVM(ctx, &meshv1.DeleteVMRequest{Id: s.GetId(), Reason: reason})
	}
	if err != nil {
		return err
	}
	return ignoreNotFound(f.Store.Sandboxes.Delete(ctx, keyOf(s)))
}

func ignoreNotFound(err error) error {
	if state.IsNotFound(err) {
		return nil
	}
	return err
}

var errUnchanged = errors.New("nothing to change")

// applyExit brings a sandbox's record in line with its host's report, and removes the report.
func (f *Fleet) applyExit(ctx context.Context, exit *meshv1.ExitRecord) (err error) {
	key := state.Key{exit.GetTenant(), exit.GetSandbox()}
	if exit.GetFailed() || exit.GetRebooted() {
		_, err = f.Store.Sandboxes.Update(ctx, key, func(s *firebreakv1.Sandbox) error {
			switch {
			case exit.GetFailed() && (s.GetState() == running || s.GetState() == creating):
				s.State, s.StateReason = failed, exit.GetReason()
			case exit.GetRebooted() && s.GetState() == failed:
				s.State, s.StateReason = running, ""
			default:
				return errUnchanged
			}
			return nil
		})
	} else {
		err = f.Store.Sandboxes.Delete(ctx, key)
	}
	if ignoreNotFound(err) != nil && !errors.Is(err, errUnchanged) {
		return err
	}
	return ignoreNotFound(f.Store.Exits.Delete(ctx, key))
}
