package fleet

import (
	"context"
	"slices"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// MainBranch is the one that every engagement has. It has a record only once it has had replicas.
const MainBranch = "main"

const removeWorkers = 16

func branchOf(s *firebreakv1.Sandbox) state.Key {
	return state.Key{s.GetTenant(), s.GetEngagement(), s.GetBranch()}
}

func branchKey(b *meshv1.BranchRecord) state.Key {
	return state.Key{b.GetTenant(), b.GetBranch().GetEngagement(), b.GetBranch().GetName()}
}

func newBranch(key state.Key, parent string) *meshv1.BranchRecord {
	return &meshv1.BranchRecord{Tenant: key[0], Branch: &firebreakv1.Branch{Engagement: key[1], Name: key[2], Parent: parent, CreateTime: timestamppb.Now()}}
}

// stillborn reports whether a fork's branch never got its replicas.
func stillborn(b *meshv1.BranchRecord) bool { return b.GetUndone().GetBirth() }

// memberOf returns what a VM is in its branch, or is about to be, or else nil.
func memberOf(b *meshv1.BranchRecord, s *firebreakv1.Sandbox) *meshv1.Member {
	for _, members := range []map[string]*meshv1.Member{b.GetMembers(), b.GetRestore().GetIncoming()} {
		if m := members[s.GetReplica()]; m.GetSandbox() == s.GetId() {
			return m
		}
	}
	return nil
}

// stray says why a VM has no place in its branch, or returns "". The branch, which may be nil, must
// have been read after it.
func stray(s *firebreakv1.Sandbox, b *meshv1.BranchRecord) string {
	switch {
	case b == nil && s.GetBranch() != MainBranch:
		return "its branch was deleted"
	case s.GetReplica() != "" && memberOf(b, s) == nil:
		return "its replica was changed, removed or reset"
	}
	return ""
}

// keepsBranch reports whether a VM is a reason for its branch to exist.
func keepsBranch(s *firebreakv1.Sandbox) bool {
	return s.GetReplica() == "" && s.GetState() != deleting
}

// join lets new sandboxes into a branch. Call commit if any is added: it changes the branch's record, so that a
// dropBranch which found it empty tries again.
func (f *Fleet) join(tx *state.Tx, key state.Key) (commit func(), err error) {
	if key[2] == MainBranch {
		return func() {}, nil
	}
	branch, err := f.Store.Branches.Read(tx, key)
	return func() {
		branch.Joins++
		f.Store.Branches.Write(tx, key, branch)
	}, err
}

// reserveBranch records a fork's child with a branch of its own. from is its parent's snapshot; if that
// is new, so is the set that it is part of.
func (f *Fleet) reserveBranch(ctx context.Context, tx *state.Tx, child *berth, from *meshv1.SnapshotRecord, isNew bool) error {
	source := branchOf(child.sandbox)
	e, err := f.readOpen(tx, source[0], source[1])
	if err != nil {
		return err
	}
	var set *meshv1.SetRecord
	var snapshots []*meshv1.SnapshotRecord
	if isNew {
		set, snapshots, err = f.describeSet(ctx, e, source[2], meshv1.Purpose_PURPOSE_FORK, from.GetActor())
	} else if set, err = f.Store.Sets.Read(tx, state.Key{source[0], source[1], from.GetSet()}); err == nil {
		snapshots, err = f.snapshotsOf(ctx, set)
	}
	if err != nil {
		return err
	}
	if isNew {
		set.Fork = true
		snapshots = append(snapshots, addPart(set, from, "", nil))
	}

	child.sandbox.Branch = ids.New("br")
	branch := newBranch(branchOf(child.sandbox), source[2])
	branch.Restore = &meshv1.Restore{Id: ids.New("fork"), Birth: true, Cause: "forked from " + source[2], Actor: child.start.GetActor()}
	berths, err := berthsFromSet(e, branch, set, snapshots, false)
	if err != nil {
		return err
	}
	for _, b := range berths {
		b.want.Spread = child.want.Spread
	}
	if err := f.claimAll(tx, append(berths, child), nil); err != nil {
		return err
	}
	if isNew {
		f.writeSet(tx, set, snapshots)
	}
	f.Store.Branches.Write(tx, branchKey(branch), branch)
	return nil
}

// awaitBirth returns once a branch that a fork has made has its replicas, or says why it never will.
func (f *Fleet) awaitBirth(ctx context.Context, key state.Key) error {
	branch, err := f.Store.Branches.Get(ctx, key)
	switch {
	case err != nil:
		return err
	case stillborn(branch):
		return errUndone(branch.GetUndone())
	case branch.GetRestore().GetBirth():
		return f.settleRestore(ctx, key, branch.GetRestore().GetId())
	}
	return nil
}

// inBranch returns a branch's sandboxes and the VMs of its replicas.
func (f *Fleet) inBranch(ctx context.Context, key state.Key) (all []*firebreakv1.Sandbox, err error) {
	for entry, err := range f.Store.Sandboxes.List(ctx, key[:1], "") {
		if err != nil {
			return nil, err
		}
		if slices.Equal(branchOf(entry.Record), key) {
			all = append(all, entry.Record)
		}
	}
	return all, nil
}

// DeleteBranch removes a branch, its sandboxes and its replicas.
func (f *Fleet) DeleteBranch(ctx context.Context, key state.Key, actor string) error {
	if key[2] == MainBranch {
		return status.Errorf(codes.FailedPrecondition, "the branch %q lasts as long as its engagement", MainBranch)
	}
	return f.dropBranch(ctx, key, false, actor)
}

// dropBranch erases the record first, after which the reconciler would remove the VMs.
func (f *Fleet) dropBranch(ctx context.Context, key state.Key, onlyIfEmpty bool, actor string) error {
	ctx, done := f.work(ctx, key[2])
	defer done()
	reason := "it was deleted"
	if onlyIfEmpty {
		reason = "its last sandbox has gone"
	}
	var vms []*firebreakv1.Sandbox
	erased := false
	err := f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		erased = false
		if _, err = f.readOpen(tx, key[0], key[1]); err == nil {
			_, err = f.Store.Branches.Read(tx, key)
		}
		if err == nil {
			vms, err = f.inBranch(ctx, key)
		}
		if err == nil {
			err = f.checkNotPaused(vms...)
		}
		if erased = err == nil && (!onlyIfEmpty || !slices.ContainsFunc(vms, keepsBranch)); erased {
			f.Store.Branches.Erase(tx, key)
			f.Store.Routes.EraseAll(tx, key)
		}
		return err
	})
	if err != nil || !erased {
		return err
	}
	if err := f.Record(ctx, key[0], key[1], &firebreakv1.Event{Kind: "branch.delete", Branch: key[2], Actor: actor, Reason: reason}); err != nil {
		return err
	}
	fault.Point("branch.erased")
	var doomed []string
	for _, s := range vms {
		doomed = append(doomed, s.GetId())
	}
	return f.removeAll(ctx, key[0], doomed, "its branch was deleted")
}

func (f *Fleet) removeAll(ctx context.Context, tenant string, sandboxes []string, reason string) error {
	var removals errgroup.Group
	removals.SetLimit(removeWorkers)
	for _, id := range sandboxes {
		removals.Go(func() error { return f.Remove(ctx, &firebreakv1.Sandbox{Tenant: tenant, Id: id}, reason) })
	}
	return removals.Wait()
}

// branches returns them all, by "tenant/engagement/name".
func (f *Fleet) branches(ctx context.Context) (map[string]*meshv1.BranchRecord, error) {
	all := map[string]*meshv1.BranchRecord{}
	for entry, err := range f.Store.Branches.List(ctx, nil, "") {
		if err != nil {
			return nil, err
		}
		all[entry.Name] = entry.Record
	}
	return all, nil
}
