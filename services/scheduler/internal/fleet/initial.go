package fleet

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// initialName is that of the set which is taken unasked, so that a reset always has one to go back to.
const initialName = "initial"

// initialIsDue reports whether a branch is main, and all that it lacks is the snapshot "initial".
func initialIsDue(b *meshv1.BranchRecord) bool {
	return b.GetBranch().GetName() == MainBranch && b.GetInitial() == "" && b.GetInitialFailures() < maxTries && b.GetRestore() == nil &&
		len(b.GetMembers()) > 0 && !slices.ContainsFunc(slices.Collect(maps.Values(b.GetMembers())), func(m *meshv1.Member) bool { return !isUp(m) })
}

func forgetInitial(b *meshv1.BranchRecord) {
	b.Initial, b.InitialFailures, b.InitialFailure = "", 0, ""
}

// showInitial keeps one replica from being ready while "initial" is due, since a client that sees them all
// ready may change them at once, and must still be able to reset. If there will be none, it says why.
func showInitial(list *firebreakv1.ListReplicasResponse, b *meshv1.BranchRecord) {
	if b.GetInitial() == "" && b.GetInitialFailures() >= maxTries {
		list.InitialFailure = b.GetInitialFailure()
	}
	if !initialIsDue(b) || slices.ContainsFunc(list.GetReplicas(), func(r *firebreakv1.Replica) bool { return r.GetState() != replicaReady && r.GetState() != replicaDone }) {
		return
	}
	last := slices.MaxFunc(list.GetReplicas(), func(x, y *firebreakv1.Replica) int {
		return b.GetMembers()[x.GetName()].GetChangeTime().AsTime().Compare(b.GetMembers()[y.GetName()].GetChangeTime().AsTime())
	})
	last.State, last.StateReason = replicaStarting, "the set's first snapshot is being taken"
	if why := b.GetInitialFailure(); why != "" {
		last.StateReason += "; the last try failed: " + why
	}
}

// takeInitial replaces any that is from before the replicas changed.
func (f *Fleet) takeInitial(ctx context.Context, key state.Key) error {
	old, err := f.findSet(ctx, key[:2], initialName)
	if state.IgnoreNotFound(err) != nil {
		return err
	}
	if old.GetSnapshot().GetState() == taking {
		_, err = f.settleSet(ctx, setKey(old))
		return err
	}
	// After the set, since the two are written together.
	branch, err := f.Store.Branches.Get(ctx, key)
	if !initialIsDue(branch) {
		return err
	}
	// A VM that has died, or whose host is down, costs neither the old one nor a try.
	e, err := f.Store.Engagements.Get(ctx, key[:2])
	if err != nil {
		return err
	}
	set, _, err := f.describeSet(ctx, e, MainBranch, meshv1.Purpose_PURPOSE_SET, "")
	if err != nil {
		return err
	}
	if old != nil {
		if err := f.deleteSet(ctx, setKey(old), ""); err != nil {
			return err
		}
	}
	_, failure := f.SnapshotSet(ctx, key, initialName, "", Request{})
	if status.Code(failure) != codes.ResourceExhausted {
		return failure
	}
	// One that was too large to be recorded has not been counted.
	set.Snapshot.Name = initialName
	return cmp.Or(f.Store.Transact(ctx, func(tx *state.Tx) error {
		if now, err := f.Store.Branches.Read(tx, key); err != nil || now.GetInitialFailures() != branch.GetInitialFailures() {
			return err
		}
		return f.noteInitial(tx, set, failure)
	}), failure)
}

// noteInitial tells main what came of a set, if that is "initial" and is of its present members.
func (f *Fleet) noteInitial(tx *state.Tx, set *meshv1.SetRecord, failure error) error {
	if set.GetSnapshot().GetName() != initialName || rpc.InDoubt(failure) {
		return nil
	}
	key := state.Key{set.GetSnapshot().GetTenant(), set.GetSnapshot().GetEngagement(), MainBranch}
	branch, err := f.Store.Branches.Read(tx, key)
	if !maps.EqualFunc(branch.GetMembers(), membersOf(set), func(a, b *meshv1.Member) bool { return a.GetSandbox() == b.GetSandbox() }) {
		return state.IgnoreNotFound(err)
	}
	if failure == nil {
		branch.Initial = set.GetSnapshot().GetId()
	} else {
		branch.InitialFailures, branch.InitialFailure = branch.GetInitialFailures()+1, strings.ToValidUTF8(status.Convert(failure).Message(), "?")
	}
	f.Store.Branches.Write(tx, key, branch)
	return nil
}
