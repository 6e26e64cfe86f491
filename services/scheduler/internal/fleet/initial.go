package fleet

import (
	"context"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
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
	if branch, err := f.Store.Branches.Get(ctx, key); !initialIsDue(branch) {
		return err
	}
	if old != nil {
		if err := f.deleteSet(ctx, setKey(old), ""); err != nil {
			return err
		}
	}
	_, err = f.SnapshotSet(ctx, key, initialName, "", Request{})
	return err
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
