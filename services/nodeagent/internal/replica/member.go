package replica

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	starting = firebreakv1.ReplicaState_REPLICA_STATE_STARTING
	ready    = firebreakv1.ReplicaState_REPLICA_STATE_READY
	done     = firebreakv1.ReplicaState_REPLICA_STATE_DONE
	failed   = firebreakv1.ReplicaState_REPLICA_STATE_FAILED

	retryPause = 200 * time.Millisecond
)

// A Seat is a VM's place in its branch's record.
type Seat struct {
	Store *state.Store
	Who   *firebreakv1.Sandbox
}

func (s Seat) key() state.Key {
	return state.Key{s.Who.GetTenant(), s.Who.GetEngagement(), s.Who.GetBranch()}
}

// in returns nil once another VM has taken its place.
func (s Seat) in(branch *meshv1.BranchRecord) *meshv1.Member {
	for _, members := range []map[string]*meshv1.Member{branch.GetMembers(), branch.GetRestore().GetIncoming()} {
		if m := members[s.Who.GetReplica()]; m.GetSandbox() == s.Who.GetId() {
			return m
		}
	}
	return nil
}

// await returns the member once the branch's record is as wanted, or nil when ctx ends.
func (s Seat) await(ctx context.Context, wanted func(*meshv1.BranchRecord, *meshv1.Member) bool) *meshv1.Member {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	changed := s.Store.Branches.Changes(ctx, s.key())
	for pause := 50 * time.Millisecond; ; pause = min(2*pause, 2*time.Second) {
		branch, _ := s.Store.Branches.Get(ctx, s.key())
		if m := s.in(branch); m != nil && wanted(branch, m) {
			return m
		}
		select {
		case <-ctx.Done():
			return nil
		case <-changed:
		case <-time.After(pause):
		}
	}
}

// serves reports whether another member is one that may be depended on. Only its VM's record says if
// that has since died or been lost.
func (s Seat) serves(ctx context.Context, m *meshv1.Member) bool {
	if m.GetState() != ready {
		return m.GetState() == done
	}
	vm, _ := s.Store.Sandboxes.Get(ctx, state.Key{s.Who.GetTenant(), m.GetSandbox()})
	return vm.GetState() == firebreakv1.SandboxState_SANDBOX_STATE_RUNNING
}

var errUnchanged = errors.New("there is nothing to change")

// update applies a change that reports whether it made one, however long etcd is away.
func (s Seat) update(ctx context.Context, change func(*meshv1.Member) bool) {
	for {
		_, err := s.Store.Branches.Update(ctx, s.key(), func(branch *meshv1.BranchRecord) error {
			if m := s.in(branch); m == nil || !change(m) {
				return errUnchanged
			}
			return nil
		})
		if state.IgnoreNotFound(err) == nil || errors.Is(err, errUnchanged) || !wait.Sleep(ctx, retryPause) {
			return
		}
	}
}

func (s Seat) report(ctx context.Context, now firebreakv1.ReplicaState, reason, logTail string) {
	s.update(ctx, func(m *meshv1.Member) bool {
		if m.GetState() == failed {
			return false
		}
		m.State, m.Reason, m.LogTail, m.ChangeTime = now, reason, logTail, timestamppb.Now()
		return true
	})
}

// NoteBoot says that its command is not running, so that no other replica takes it to be ready.
func (s Seat) NoteBoot(ctx context.Context) {
	s.update(ctx, func(m *meshv1.Member) bool {
		if m.GetState() == done {
			return false
		}
		m.State, m.Reason, m.LogTail, m.ChangeTime = starting, "its VM is booting", "", timestamppb.Now()
		return true
	})
}
