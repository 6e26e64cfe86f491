package fleet

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A restore gives a branch new VMs for all of its replicas: in a reset, and when a fork makes the branch.
// They start frozen, beside the old ones. One transaction then makes them the members and moves the
// routes; until that, a failure changes nothing. The old ones are destroyed, and only then is the
// restore erased, which is what the new ones' hosts are waiting for.

func errRestoring(branch string) error {
	return status.Errorf(codes.Aborted, "the replicas of %q are being reset; see `firebreak replica wait`", branch)
}

func errUndone(restore *meshv1.Restore) error {
	if restore.GetBirth() {
		return status.Error(codes.Aborted, "its branch's replicas did not start: "+restore.GetFailure())
	}
	return status.Error(codes.Aborted, "the replicas are as they were: "+restore.GetFailure())
}

// A ResetOrder says what a branch's replicas are to become.
type ResetOrder struct {
	// Snapshot is a set's id or name, or "" for the initial one. Fresh is for their templates instead.
	Snapshot    string
	Cold, Fresh bool
	// RenewInitial has the initial snapshot taken again after a fresh start.
	RenewInitial bool
	Actor        string
	Request      Request
}

// Reset replaces all of a branch's replicas as one.
func (f *Fleet) Reset(ctx context.Context, key state.Key, order ResetOrder) error {
	id := ids.New("reset")
	ctx, done := f.work(ctx, id)
	defer done()
	var made []string
	placed := f.placing.take(key[0])
	err := f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		if made, err = f.readMade(tx, order.Request, []string{""}); err != nil || made[0] != "" {
			return err
		}
		made[0] = id
		if err := f.reserveReset(ctx, tx, key, id, order); err != nil {
			return err
		}
		return f.writeMade(ctx, tx, order.Request, made, "")
	})
	placed()
	if err != nil {
		return err
	}
	fault.Point("reset.reserved")
	if err = persist(ctx, func() error { return f.settleRestore(ctx, key, made[0]) }); rpc.InDoubt(err) {
		return status.Errorf(codes.Unavailable, "the reset has not finished, and the replicas may be down until it does so by itself; see `firebreak replica list`: %s", status.Convert(err).Message())
	}
	return err
}

func (f *Fleet) reserveReset(ctx context.Context, tx *state.Tx, key state.Key, id string, order ResetOrder) error {
	e, engagementErr := f.readOpen(tx, key[0], key[1])
	branch, err := f.Store.Branches.Read(tx, key)
	if state.IsNotFound(err) && key[2] == MainBranch {
		branch, err = newBranch(key, ""), nil
	}
	switch err := cmp.Or(engagementErr, err); {
	case err != nil:
		return err
	case len(e.GetReplicas()) == 0:
		return errNoReplicas(e)
	case branch.GetRestore() != nil:
		return errRestoring(key[2])
	}
	branch.Restore = &meshv1.Restore{Id: id, Cause: "reset to its template", Actor: order.Actor, Request: order.Request.key}
	var berths []*berth
	if order.Fresh {
		branch.Restore.RenewsInitial = order.RenewInitial
		berths, err = f.berthsFromTemplates(tx, e, branch)
	} else {
		berths, err = f.berthsFromKept(ctx, tx, e, branch, order)
	}
	if err != nil {
		return err
	}

	// Each takes the room of the one that it replaces, and by preference its host, which has its log.
	replaced := map[string]bool{}
	for name, m := range branch.GetMembers() {
		if m.GetSandbox() == "" {
			continue
		}
		old, err := f.Store.Sandboxes.Get(ctx, state.Key{key[0], m.GetSandbox()})
		if err == nil {
			err = cmp.Or(f.checkNotPaused(old), f.canRemove(ctx, old))
		}
		if state.IgnoreNotFound(err) != nil {
			return concerning(name, err)
		}
		replaced[m.GetSandbox()] = true
		if i := slices.IndexFunc(berths, func(b *berth) bool { return b.sandbox.GetReplica() == name }); i >= 0 {
			berths[i].want.Near, berths[i].want.Spread = []string{old.GetNode()}, false
		}
	}
	if err := f.claimAll(tx, berths, replaced); err != nil {
		return err
	}
	f.Store.Branches.Write(tx, key, branch)
	return nil
}

// canRemove refuses a VM that may be running where nobody can stop it.
func (f *Fleet) canRemove(ctx context.Context, s *firebreakv1.Sandbox) error {
	if _, err := f.Store.Nodes.Get(ctx, state.Key{s.GetNode()}); !state.IsNotFound(err) {
		return err
	}
	gone, err := f.isLost(ctx, s.GetNode())
	if err != nil || gone {
		return err
	}
	return status.Errorf(codes.FailedPrecondition, "its host %q is down; try again once that is back, or has been declared lost", s.GetNode())
}

func (f *Fleet) berthsFromTemplates(tx *state.Tx, e *firebreakv1.Engagement, branch *meshv1.BranchRecord) (berths []*berth, err error) {
	declared := sumsOf(e)
	for _, spec := range e.GetReplicas() {
		b, err := f.berthFromTemplate(tx, branchKey(branch), spec)
		if err != nil {
			return nil, concerning(spec.GetName(), err)
		}
		berths = append(berths, incoming(branch, b, &meshv1.Member{SpecSha256: declared[spec.GetName()], State: replicaStarting}))
	}
	return berths, nil
}

func (f *Fleet) berthsFromKept(ctx context.Context, tx *state.Tx, e *firebreakv1.Engagement, branch *meshv1.BranchRecord, order ResetOrder) ([]*berth, error) {
	engagement, ref := branchKey(branch)[:2:2], cmp.Or(order.Snapshot, initialName)
	if ref == initialName {
		switch main, err := f.Store.Branches.Get(ctx, append(engagement, MainBranch)); {
		case state.IgnoreNotFound(err) != nil:
			return nil, err
		case main.GetInitial() == "":
			why := cmp.Or(main.GetInitialFailure(), "the replicas of main have not all been ready since they were declared")
			return nil, status.Errorf(codes.FailedPrecondition, "there is no initial snapshot: %s; name another, or start them again with --fresh", why)
		}
	}
	set, err := f.findSet(ctx, engagement, ref)
	if err == nil {
		set, err = f.Store.Sets.Read(tx, setKey(set))
	}
	if err != nil {
		return nil, err
	}
	if set.GetSnapshot().GetState() != ready {
		return nil, status.Errorf(codes.FailedPrecondition, "the snapshot %q is still being taken", ref)
	}
	snapshots, err := f.snapshotsOf(ctx, set)
	if err != nil {
		return nil, err
	}
	branch.Restore.Cause = "reset to " + cmp.Or(set.GetSnapshot().GetName(), set.GetSnapshot().GetId())
	return berthsFromSet(e, branch, set, snapshots, order.Cold)
}

// berthsFromSet gives a branch's restore a copy of each declared replica. snapshots are those of the set's parts.
func berthsFromSet(e *firebreakv1.Engagement, branch *meshv1.BranchRecord, set *meshv1.SetRecord, snapshots []*meshv1.SnapshotRecord, cold bool) (berths []*berth, err error) {
	declared := sumsOf(e)
	branch.Restore.Set, branch.Restore.OwnSet = set.GetSnapshot().GetId(), set.GetSnapshot().GetBranch() == branch.GetBranch().GetName()
	for _, spec := range e.GetReplicas() {
		name := spec.GetName()
		i := slices.IndexFunc(set.GetParts(), func(part *meshv1.SetPart) bool {
			return part.GetReplica() == name && declared.match(name, part.GetMember())
		})
		if i < 0 {
			return nil, status.Errorf(codes.FailedPrecondition, "the snapshot is from before the replica %s was added or changed", name)
		}
		from, was := snapshots[i], set.GetParts()[i].GetMember()
		s := newReplica(branchKey(branch), spec, from.GetTemplate())
		s.Parent, s.Lineage = from.GetSnapshot().GetSandbox(), lineageFrom(from.GetSnapshot())
		b := &berth{s, from.GetTemplate(), &meshv1.Start{Snapshot: from.GetSnapshot().GetId(), Cold: cold}, wantFor(from, cold)}
		berths = append(berths, incoming(branch, b, &meshv1.Member{SpecSha256: was.GetSpecSha256(), State: was.GetState(), Seeded: was.GetSeeded()}))
	}
	return berths, nil
}

// incoming adds a VM to a branch's restore.
func incoming(branch *meshv1.BranchRecord, b *berth, m *meshv1.Member) *berth {
	restore := branch.GetRestore()
	if restore.Incoming == nil {
		restore.Incoming = map[string]*meshv1.Member{}
	}
	m.Sandbox, m.Gated, b.start.Actor = b.sandbox.GetId(), true, restore.GetActor()
	restore.Incoming[b.sandbox.GetReplica()] = m
	return b
}

// settleRestore sees a restore through, or undoes it, and returns once the new VMs run.
func (f *Fleet) settleRestore(ctx context.Context, key state.Key, id string) error {
	ctx, done := f.work(ctx, id)
	defer done()
	branch, err := f.Store.Branches.Get(ctx, key)
	if restore := branch.GetRestore(); restore.GetId() == id && len(restore.GetIncoming()) > 0 {
		branch, err = f.swapIn(ctx, branch)
	}
	if err != nil {
		return err
	}
	if undone := branch.GetUndone(); undone.GetId() == id {
		_ = f.removeAll(ctx, key[0], sandboxesOf(undone.GetIncoming()), "its set did not start") // The reconciler does it otherwise.
		return errUndone(undone)
	}
	if restore := branch.GetRestore(); restore.GetId() == id {
		fault.Point("reset.swapped")
		if err := f.removeAll(rpc.OnBehalfOf(ctx, key[0], restore.GetActor()), key[0], restore.GetOutgoing(), "its replica was reset"); err != nil {
			return status.Errorf(codes.Unavailable, "the old VMs are not all gone, so the new ones do not run yet: %s", status.Convert(err).Message())
		}
		fault.Point("reset.cleared")
		if err := f.transact(ctx, func(tx *state.Tx) error {
			branch, err := f.Store.Branches.Read(tx, key)
			if branch.GetRestore().GetId() == id {
				branch.Restore = nil
				f.Store.Branches.Write(tx, key, branch)
			}
			return err
		}); err != nil {
			return err
		}
	}
	return f.awaitGates(ctx, key)
}

func sandboxesOf(members map[string]*meshv1.Member) (sandboxes []string) {
	for _, m := range members {
		if m.GetSandbox() != "" {
			sandboxes = append(sandboxes, m.GetSandbox())
		}
	}
	return sandboxes
}

// swapIn starts a restore's VMs and makes them the members, or else undoes it. It returns the branch as it then is.
func (f *Fleet) swapIn(ctx context.Context, branch *meshv1.BranchRecord) (_ *meshv1.BranchRecord, err error) {
	key, restore := branchKey(branch), branch.GetRestore()
	names := slices.Sorted(maps.Keys(restore.GetIncoming()))
	errs := make([]error, len(names))
	var starts sync.WaitGroup
	for i, name := range names {
		starts.Go(func() {
			_, err := f.settle(ctx, state.Key{key[0], restore.GetIncoming()[name].GetSandbox()}, nil)
			errs[i] = concerning(name, err)
		})
	}
	starts.Wait()
	if i := slices.IndexFunc(errs, rpc.InDoubt); i >= 0 {
		return nil, errs[i]
	}
	fault.Point("reset.started")
	failure := status.Convert(cmp.Or(errs...)).Message()
	if failure == "" {
		if err := f.recordRestore(ctx, branch); err != nil {
			return nil, err
		}
	}
	err = f.transact(ctx, func(tx *state.Tx) (err error) {
		branch, err = f.Store.Branches.Read(tx, key)
		stored := branch.GetRestore()
		if stored.GetId() != restore.GetId() || len(stored.GetIncoming()) == 0 {
			return err
		}
		if stored.Failure = strings.ToValidUTF8(cmp.Or(stored.GetFailure(), failure), "?"); stored.GetFailure() == "" {
			err = f.swap(tx, branch)
		} else {
			branch.Undone, branch.Restore = stored, nil
			err = f.unmake(tx, stored.GetRequest(), stored.GetId())
		}
		f.Store.Branches.Write(tx, key, branch)
		return err
	})
	return branch, err
}

func (f *Fleet) recordRestore(ctx context.Context, branch *meshv1.BranchRecord) error {
	key, restore := branchKey(branch), branch.GetRestore()
	event := setEvent("replica.reset", restore.GetActor(), nil, restore.GetIncoming())
	event.Branch, event.Reason, event.GetReplicaSet().Snapshot = key[2], restore.GetCause(), restore.GetSet()
	if restore.GetBirth() {
		event.Kind = "branch.create"
	}
	return f.Record(ctx, key[0], key[1], event)
}

// swap changes the routes, and the branch's record for its caller to write.
func (f *Fleet) swap(tx *state.Tx, branch *meshv1.BranchRecord) error {
	key, restore := branchKey(branch), branch.GetRestore()
	for name, m := range restore.GetIncoming() {
		s, err := f.Store.Sandboxes.Read(tx, state.Key{key[0], m.GetSandbox()})
		if err != nil {
			return concerning(name, err)
		}
		f.writeRoute(tx, s)
	}
	for name := range branch.GetMembers() {
		if restore.GetIncoming()[name] == nil {
			f.Store.Routes.Erase(tx, routeKey(key, name))
		}
	}
	if restore.GetRenewsInitial() {
		forgetInitial(branch)
	}
	restore.Outgoing, branch.Members, restore.Incoming = sandboxesOf(branch.GetMembers()), restore.GetIncoming(), nil
	return nil
}

// awaitGates returns once every member's host has let it run, or another restore has begun.
func (f *Fleet) awaitGates(ctx context.Context, key state.Key) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	changed := f.Store.Branches.Changes(ctx, key)
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		branch, err := f.Store.Branches.Get(ctx, key)
		if errors.Is(err, context.DeadlineExceeded) {
			return status.Error(codes.Unavailable, "the new VMs are in place, but not every host has confirmed that they run")
		}
		if err != nil || branch.GetRestore() != nil || !slices.ContainsFunc(slices.Collect(maps.Values(branch.GetMembers())), (*meshv1.Member).GetGated) {
			return err
		}
		select {
		case <-changed:
		case <-time.After(pause):
		}
	}
}
