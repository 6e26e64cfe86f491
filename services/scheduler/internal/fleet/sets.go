package fleet

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A set is several VMs' snapshots from one moment. Every VM is paused, then each is saved, and then all
// go on. A host names each pause, and the set is kept only if every name is the same after the last
// save as before the first: so there was a moment at which all stood as they were saved.

const (
	// maxSets is how many an engagement may keep.
	maxSets = 256
	// pauseLimit is how long VMs wait for a scheduler that has stopped renewing their pause.
	pauseLimit, pauseRenewal = 30 * time.Second, 3 * time.Second
)

func setKey(set *meshv1.SetRecord) state.Key {
	about := set.GetSnapshot()
	return state.Key{about.GetTenant(), about.GetEngagement(), about.GetId()}
}

func setOf(record *meshv1.SnapshotRecord) state.Key {
	return state.Key{record.GetSnapshot().GetTenant(), record.GetSnapshot().GetEngagement(), record.GetSet()}
}

func partKey(set *meshv1.SetRecord, part *meshv1.SetPart) state.Key {
	return state.Key{set.GetSnapshot().GetTenant(), part.GetSnapshot()}
}

func setEvent(kind, actor string, set *meshv1.SetRecord, members map[string]*meshv1.Member) *firebreakv1.Event {
	about := set.GetSnapshot()
	detail := &firebreakv1.ReplicaSetDetail{Snapshot: about.GetId(), Name: about.GetName(), Members: map[string]string{}}
	for name, m := range members {
		detail.Members[name] = m.GetSandbox()
	}
	return &firebreakv1.Event{Kind: kind, Branch: about.GetBranch(), Actor: actor, Detail: &firebreakv1.Event_ReplicaSet{ReplicaSet: detail}}
}

func membersOf(set *meshv1.SetRecord) map[string]*meshv1.Member {
	members := map[string]*meshv1.Member{}
	for _, part := range set.GetParts() {
		if part.GetReplica() != "" {
			members[part.GetReplica()] = part.GetMember()
		}
	}
	return members
}

func addPart(set *meshv1.SetRecord, record *meshv1.SnapshotRecord, replica string, m *meshv1.Member) *meshv1.SnapshotRecord {
	about := record.GetSnapshot()
	record.Set = set.GetSnapshot().GetId()
	set.Parts = append(set.Parts, &meshv1.SetPart{
		Replica: replica, Snapshot: about.GetId(), Node: about.GetNodes()[0], Vm: cmp.Or(record.GetVm(), about.GetSandbox()), Member: m,
	})
	return record
}

// describeSet returns the records for a snapshot of a branch's replicas. No transaction could depend on
// all that it reads, and none need: a VM that has gone by then cannot be paused.
func (f *Fleet) describeSet(ctx context.Context, e *firebreakv1.Engagement, name string, purpose meshv1.Purpose, actor string) (*meshv1.SetRecord, []*meshv1.SnapshotRecord, error) {
	branch, err := f.Store.Branches.Get(ctx, state.Key{e.GetTenant(), e.GetName(), name})
	switch {
	case len(e.GetReplicas()) == 0:
		return nil, nil, errNoReplicas(e)
	case err != nil && (name != MainBranch || !state.IsNotFound(err)):
		return nil, nil, err
	case branch.GetRestore() != nil:
		return nil, nil, errRestoring(name)
	}
	set := &meshv1.SetRecord{Snapshot: &firebreakv1.ReplicaSnapshot{
		Id: ids.New("set"), Tenant: e.GetTenant(), Engagement: e.GetName(), Branch: name, State: taking, CreateTime: timestamppb.Now(),
	}}
	var snapshots []*meshv1.SnapshotRecord
	declared := sumsOf(e)
	for _, spec := range e.GetReplicas() {
		replica := spec.GetName()
		m := branch.GetMembers()[replica]
		if !declared.match(replica, m) || !isUp(m) {
			return nil, nil, status.Errorf(codes.FailedPrecondition, "the replica %s is not ready; see `firebreak replica list`", replica)
		}
		var record *meshv1.SnapshotRecord
		if err := f.Store.Transact(ctx, func(view *state.Tx) (err error) {
			_, record, err = f.describeSnapshot(view, state.Key{e.GetTenant(), m.GetSandbox()}, ids.New("snap"), purpose, actor)
			return err
		}); err != nil {
			return nil, nil, concerning(replica, err)
		}
		snapshots = append(snapshots, addPart(set, record, replica, m))
		set.Snapshot.Replicas = append(set.Snapshot.Replicas, replica)
	}
	return set, snapshots, nil
}

// concerning says which replica an error is about, and keeps its code and whether it is in doubt.
func concerning(replica string, err error) error {
	if err == nil || replica == "" {
		return err
	}
	s := status.Convert(err).Proto()
	s.Message = replica + ": " + s.GetMessage()
	return status.ErrorProto(s)
}

func errNoReplicas(e *firebreakv1.Engagement) error {
	return status.Errorf(codes.FailedPrecondition, "the engagement %q has no replicas", e.GetName())
}

func (f *Fleet) writeSet(tx *state.Tx, set *meshv1.SetRecord, snapshots []*meshv1.SnapshotRecord) {
	f.Store.Sets.Write(tx, setKey(set), set)
	for _, record := range snapshots {
		f.Store.Snapshots.Write(tx, snapshotKey(record.GetSnapshot()), record)
	}
}

// snapshotsOf returns the record of each of a set's parts.
func (f *Fleet) snapshotsOf(ctx context.Context, set *meshv1.SetRecord) (snapshots []*meshv1.SnapshotRecord, err error) {
	for _, part := range set.GetParts() {
		record, err := f.Store.Snapshots.Get(ctx, partKey(set, part))
		if err != nil {
			return nil, err
		}
		snapshots = append(snapshots, record)
	}
	return snapshots, nil
}

// SnapshotSet saves a branch's replicas, for a client to keep.
func (f *Fleet) SnapshotSet(ctx context.Context, branch state.Key, name, actor string, request Request) (*firebreakv1.ReplicaSnapshot, error) {
	ctx, done := f.work(ctx, "")
	defer done()
	var made []string
	retried := false
	err := f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		made, err = f.readMade(tx, request, []string{""})
		if retried = err == nil && made[0] != ""; err != nil || retried {
			return err
		}
		e, engagementErr := f.readOpen(tx, branch[0], branch[1])
		kept, setsErr := f.Store.Sets.ReadAll(tx, branch[:2])
		kept = slices.DeleteFunc(kept, (*meshv1.SetRecord).GetFork)
		switch err := cmp.Or(engagementErr, setsErr); {
		case err != nil:
			return err
		case name != "" && slices.ContainsFunc(kept, named(name)):
			return status.Errorf(codes.AlreadyExists, "the snapshot %q already exists in %q", name, e.GetName())
		case len(kept) >= maxSets && name != initialName:
			return status.Errorf(codes.ResourceExhausted, "the engagement has its limit of %d snapshots of replicas; delete some", maxSets)
		}
		set, snapshots, err := f.describeSet(ctx, e, branch[2], meshv1.Purpose_PURPOSE_SET, actor)
		if err == nil && name != initialName {
			err = f.roomForSnapshots(tx, branch[0], branch[1], len(snapshots))
		}
		if err != nil {
			return err
		}
		set.Snapshot.Name, set.Request, set.Actor, made[0] = name, request.key, actor, set.GetSnapshot().GetId()
		f.writeSet(tx, set, snapshots)
		return f.writeMade(ctx, tx, request, made, "")
	})
	if err != nil {
		return nil, err
	}
	fault.Point("set.reserved")
	set, err := f.settleSet(ctx, state.Key{branch[0], branch[1], made[0]})
	switch {
	case state.IsNotFound(err) && retried:
		return nil, status.Errorf(codes.FailedPrecondition, "the request id %q made %s, which has since been deleted", request.id, made[0])
	case state.IsNotFound(err):
		return nil, status.Error(codes.Aborted, "the snapshot failed or was deleted while it was being taken")
	}
	return set.GetSnapshot(), err
}

func named(ref string) func(*meshv1.SetRecord) bool {
	return func(set *meshv1.SetRecord) bool {
		return !set.GetFork() && (set.GetSnapshot().GetName() == ref || set.GetSnapshot().GetId() == ref)
	}
}

// findSet returns one that a client keeps, by its id or name.
func (f *Fleet) findSet(ctx context.Context, engagement state.Key, ref string) (*meshv1.SetRecord, error) {
	sets, err := f.Store.Sets.All(ctx, engagement)
	if i := slices.IndexFunc(sets, named(ref)); i >= 0 {
		return sets[i], nil
	}
	return nil, cmp.Or(err, f.Store.Sets.NotFound(ref))
}

// settleSet has a recorded set taken, unless it has been, and returns it. If it cannot be, it is removed.
func (f *Fleet) settleSet(ctx context.Context, key state.Key) (*meshv1.SetRecord, error) {
	ctx, done := f.work(ctx, key[2])
	defer done()
	settled, err, _ := f.sources.Do(key[2], func() (any, error) {
		set, err := f.Store.Sets.Get(ctx, key)
		if err != nil || set.GetSnapshot().GetState() == ready {
			return set, err
		}
		resume := sync.OnceFunc(func() { f.resumeAll(ctx, set) })
		defer resume()
		failure := f.saveAll(ctx, set)
		if ctx.Err() != nil {
			return nil, errStopping
		}
		fault.Point("set.saved")
		// Not before etcd has the outcome, since another scheduler may be checking the same pauses.
		return f.concludeSet(ctx, key, failure, resume)
	})
	set, _ := settled.(*meshv1.SetRecord)
	return set, err
}

// eachPart calls do for all of them at once.
func eachPart(set *meshv1.SetRecord, do func(int, *meshv1.SetPart) error) error {
	var calls errgroup.Group
	for i, part := range set.GetParts() {
		calls.Go(func() error { return concerning(part.GetReplica(), do(i, part)) })
	}
	return calls.Wait()
}

// pauseAll starts or renews each pause, and returns their names.
func (f *Fleet) pauseAll(ctx context.Context, set *meshv1.SetRecord) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, pauseLimit)
	defer cancel()
	names := make([]string, len(set.GetParts()))
	return names, eachPart(set, func(i int, part *meshv1.SetPart) error {
		req := &meshv1.PauseVMRequest{Vm: part.GetVm(), Set: set.GetSnapshot().GetId(), Limit: durationpb.New(pauseLimit)}
		reply, err := call(ctx, f, part.GetNode(), req, meshv1.NodeServiceClient.PauseVM)
		names[i] = reply.GetPause()
		return err
	})
}

// resumeAll only hastens what each host does by itself.
func (f *Fleet) resumeAll(ctx context.Context, set *meshv1.SetRecord) {
	ctx, cancel := context.WithTimeout(ctx, pauseLimit)
	defer cancel()
	_ = eachPart(set, func(_ int, part *meshv1.SetPart) error {
		_, err := call(ctx, f, part.GetNode(), &meshv1.ResumeVMRequest{Vm: part.GetVm(), Set: set.GetSnapshot().GetId()}, meshv1.NodeServiceClient.ResumeVM)
		return err
	})
}

var errStirred = status.Error(codes.Aborted, "one of the VMs ran again before all had been saved; try again")

// saveAll leaves the VMs paused. It waits for no host that does not answer, since the rest would wait too.
func (f *Fleet) saveAll(ctx context.Context, set *meshv1.SetRecord) error {
	names, err := f.pauseAll(ctx, set)
	if err != nil {
		return err
	}
	fault.Point("set.paused")
	stored, err := f.Store.Sets.Update(ctx, setKey(set), func(stored *meshv1.SetRecord) error {
		for i, part := range stored.GetParts() {
			part.Pause = cmp.Or(part.GetPause(), names[i])
		}
		return nil
	})
	if err != nil {
		return err
	}
	unbroken := func(names []string, err error) error {
		if err == nil && !slices.EqualFunc(stored.GetParts(), names, func(part *meshv1.SetPart, name string) bool { return part.GetPause() == name }) {
			return errStirred
		}
		return err
	}
	if err := unbroken(names, nil); err != nil {
		return err
	}

	saving, stop := context.WithCancelCause(ctx)
	saved, renewed := make(chan struct{}), make(chan struct{})
	defer stop(nil)
	go func() {
		defer close(renewed)
		for saving.Err() == nil {
			select {
			case <-saved: // No call is cut short, or it could arrive after the VM has been resumed.
				return
			case <-time.After(pauseRenewal):
				if err := unbroken(f.pauseAll(ctx, set)); err != nil {
					stop(err)
				}
			}
		}
	}()
	err = eachPart(set, func(_ int, part *meshv1.SetPart) error {
		record, err := f.Store.Snapshots.Get(saving, partKey(set, part))
		if err == nil {
			_, err = f.saveSnapshot(saving, record)
		}
		return err
	})
	close(saved)
	<-renewed
	if err := cmp.Or(context.Cause(saving), err); err != nil {
		return err
	}
	return unbroken(f.pauseAll(ctx, set))
}

// concludeSet keeps a set, or after a failure removes it, unless another scheduler has seen it through.
func (f *Fleet) concludeSet(ctx context.Context, key state.Key, failure error, concluded func()) (set *meshv1.SetRecord, err error) {
	var copies []*meshv1.SnapshotRecord
	err = f.transact(ctx, func(tx *state.Tx) (err error) {
		copies = nil
		if set, err = f.Store.Sets.Read(tx, key); err != nil || set.GetSnapshot().GetState() == ready {
			return err
		}
		snapshots, err := f.snapshotsOf(ctx, set)
		if failure = cmp.Or(failure, err); failure != nil {
			copies = f.eraseSet(ctx, tx, set)
			return cmp.Or(f.unmake(tx, set.GetRequest(), key[2]), f.noteInitial(tx, set, failure))
		}
		set.Snapshot.State = ready
		for _, record := range snapshots {
			set.Snapshot.Size += record.GetSnapshot().GetSize()
		}
		f.Store.Sets.Write(tx, key, set)
		if err := f.noteInitial(tx, set, nil); err != nil || set.GetFork() {
			return err
		}
		return f.Record(ctx, key[0], key[1], setEvent("replica.snapshot", set.GetActor(), set, membersOf(set)))
	})
	concluded()
	switch {
	case state.IgnoreNotFound(err) != nil:
		return nil, err
	case set.GetSnapshot().GetState() == ready:
		return set, nil
	}
	f.dropAllCopies(ctx, copies)
	return nil, rpc.Final(ctx, cmp.Or(failure, err))
}

// eraseSet returns the records of its parts, for dropAllCopies.
func (f *Fleet) eraseSet(ctx context.Context, tx *state.Tx, set *meshv1.SetRecord) (erased []*meshv1.SnapshotRecord) {
	f.Store.Sets.Erase(tx, setKey(set))
	for _, part := range set.GetParts() {
		record, _ := f.Store.Snapshots.Get(ctx, partKey(set, part))
		erased = append(erased, record)
		f.Store.Snapshots.Erase(tx, partKey(set, part))
	}
	return erased
}

func (f *Fleet) dropAllCopies(ctx context.Context, records []*meshv1.SnapshotRecord) {
	var drops sync.WaitGroup
	for _, record := range records {
		drops.Go(func() { f.dropCopies(ctx, record) })
	}
	drops.Wait()
}

// DeleteSet removes a snapshot of replicas, by its id or name.
func (f *Fleet) DeleteSet(ctx context.Context, engagement state.Key, ref, actor string) error {
	set, err := f.findSet(ctx, engagement, ref)
	if err != nil {
		return err
	}
	if set.GetSnapshot().GetName() == initialName {
		return status.Errorf(codes.FailedPrecondition, "the snapshot %q lasts as long as its engagement", initialName)
	}
	return f.deleteSet(ctx, setKey(set), actor)
}

// deleteSet spares a fork's for as long as a VM is waiting for it.
func (f *Fleet) deleteSet(ctx context.Context, key state.Key, actor string) error {
	ctx, done := f.work(ctx, key[2])
	defer done()
	var copies []*meshv1.SnapshotRecord
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		copies = nil
		set, err := f.Store.Sets.Read(tx, key)
		if err != nil {
			return err
		}
		if set.GetFork() {
			claims, err := f.Store.Claims.Survey(ctx)
			if err != nil || slices.ContainsFunc(claims, func(c *meshv1.Claim) bool {
				return slices.ContainsFunc(set.GetParts(), func(part *meshv1.SetPart) bool { return part.GetSnapshot() == c.GetStart().GetSnapshot() })
			}) {
				return err
			}
		} else if err := f.Record(ctx, key[0], key[1], setEvent("replica.snapshot.delete", actor, set, nil)); err != nil {
			return err
		}
		copies = f.eraseSet(ctx, tx, set)
		return nil
	})
	if err == nil {
		f.dropAllCopies(ctx, copies)
	}
	return err
}
