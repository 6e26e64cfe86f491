package fleet

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	// maxSnapshots is how many an engagement may keep.
	maxSnapshots = 4096
	dropTimeout  = 5 * time.Second

	taking = firebreakv1.SnapshotState_SNAPSHOT_STATE_CREATING
	ready  = firebreakv1.SnapshotState_SNAPSHOT_STATE_READY
)

func snapshotKey(about *firebreakv1.Snapshot) state.Key {
	return state.Key{about.GetTenant(), about.GetId()}
}

func refOf(record *meshv1.SnapshotRecord) *meshv1.SnapshotRef {
	return &meshv1.SnapshotRef{Id: record.GetSnapshot().GetId(), ManifestSha256: record.GetManifestSha256()}
}

func nameKey(about *firebreakv1.Snapshot) state.Key {
	return state.Key{about.GetTenant(), about.GetEngagement(), cmp.Or(about.GetName(), about.GetId())}
}

// describeSnapshot returns a running sandbox, and the record for a snapshot of it.
func (f *Fleet) describeSnapshot(tx *state.Tx, key state.Key, id string, purpose meshv1.Purpose, actor string) (*firebreakv1.Sandbox, *meshv1.SnapshotRecord, error) {
	s, err := f.Store.Sandboxes.Read(tx, key)
	if err == nil {
		err = cmp.Or(f.Halts.Check(tx.Context(), halt.OfSandbox(s)), NotRunning(s))
	}
	if err == nil {
		_, err = f.readOpen(tx, s.GetTenant(), s.GetEngagement())
	}
	if err != nil {
		return nil, nil, err
	}
	claims, err := f.Store.Claims.ReadAll(tx, claimsOf(s))
	if err != nil {
		return nil, nil, err
	}
	if len(claims) == 0 {
		return nil, nil, status.Errorf(codes.FailedPrecondition, "the sandbox %q has ended", s.GetId())
	}
	node, err := f.Store.Nodes.Read(tx, state.Key{s.GetNode()})
	if state.IsNotFound(err) {
		err = status.Errorf(codes.Unavailable, "the host %q is down", s.GetNode())
	}
	about := &firebreakv1.Snapshot{
		Id: id, Tenant: s.GetTenant(), Engagement: s.GetEngagement(), Sandbox: s.GetId(), Lineage: s.GetLineage(), Template: s.GetTemplate(),
		State: taking, Nodes: []string{s.GetNode()}, CreateTime: timestamppb.Now(),
		Compatibility: node.GetCompatibility(), // Until the host says. A VM from before an upgrade has another.
	}
	return s, &meshv1.SnapshotRecord{Snapshot: about, Purpose: purpose, Vm: s.GetVm(), Template: claims[0].GetTemplate(), NodeLabels: s.GetNodeLabels(), Actor: actor, Identity: s.GetIdentity()}, err
}

// Snapshot saves a sandbox, for a client to keep.
func (f *Fleet) Snapshot(ctx context.Context, sandbox state.Key, name, actor string, request Request) (*firebreakv1.Snapshot, error) {
	id := ids.New("snap")
	ctx, done := f.work(ctx, id)
	defer done()
	var made []string
	err := f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		if made, err = f.readMade(tx, request, []string{""}); err != nil || made[0] != "" {
			return err
		}
		_, record, err := f.describeSnapshot(tx, sandbox, id, meshv1.Purpose_PURPOSE_KEEP, actor)
		if err != nil {
			return err
		}
		about := record.GetSnapshot()
		about.Name, made[0] = name, id
		switch kept, err := f.Store.SnapshotNames.Names(ctx, nameKey(about)[:2]); {
		case err != nil:
			return err
		case len(kept) >= maxSnapshots:
			return status.Errorf(codes.ResourceExhausted, "the engagement has its limit of %d snapshots; delete some", maxSnapshots)
		}
		if _, err := f.Store.SnapshotNames.Read(tx, nameKey(about)); !state.IsNotFound(err) {
			return cmp.Or(err, status.Errorf(codes.AlreadyExists, "the snapshot %q already exists in %q", name, about.GetEngagement()))
		}
		if err := f.roomForSnapshots(tx, about.GetTenant(), about.GetEngagement(), 1); err != nil {
			return err
		}
		f.Store.SnapshotNames.Write(tx, nameKey(about), &meshv1.SnapshotRef{Id: id})
		f.Store.Snapshots.Write(tx, snapshotKey(about), record)
		return f.writeMade(ctx, tx, request, made, "")
	})
	if err != nil {
		return nil, err
	}
	fault.Point("snapshot.reserved")
	record, err := f.settleSnapshot(ctx, state.Key{sandbox[0], made[0]})
	if state.IsNotFound(err) && made[0] != id {
		return nil, status.Errorf(codes.FailedPrecondition, "the request id %q made %s, which has since failed or been deleted", request.id, made[0])
	}
	if err != nil && !rpc.InDoubt(err) {
		_ = f.Store.Transact(ctx, func(tx *state.Tx) error { return f.unmake(tx, request.key, made[0]) })
	}
	return record.GetSnapshot(), err
}

// settleSnapshot has a recorded snapshot taken, unless it has been, and returns it. If the host
// cannot take it, it is removed.
func (f *Fleet) settleSnapshot(ctx context.Context, key state.Key) (record *meshv1.SnapshotRecord, err error) {
	ctx, done := f.work(ctx, key[1])
	defer done()
	err = persist(ctx, func() (err error) {
		record, err = f.takeSnapshot(ctx, key)
		return err
	})
	return record, err
}

// takeSnapshot takes one that is part of a set only with the rest, since until then it may not be used.
func (f *Fleet) takeSnapshot(ctx context.Context, key state.Key) (*meshv1.SnapshotRecord, error) {
	record, err := f.Store.Snapshots.Get(ctx, key)
	switch {
	case err != nil:
		return nil, err
	case record.GetSet() == "":
		return f.saveSnapshot(ctx, record)
	}
	if _, err := f.settleSet(ctx, setOf(record)); err != nil {
		return nil, err
	}
	return f.Store.Snapshots.Get(ctx, key)
}

func (f *Fleet) saveSnapshot(ctx context.Context, record *meshv1.SnapshotRecord) (_ *meshv1.SnapshotRecord, err error) {
	if record.GetSnapshot().GetState() == ready {
		return record, nil
	}
	key := snapshotKey(record.GetSnapshot())
	reply, refused := call(ctx, f, record.GetSnapshot().GetNodes()[0], &meshv1.TakeSnapshotRequest{Record: record}, meshv1.NodeServiceClient.TakeSnapshot)
	if rpc.InDoubt(refused) {
		return nil, refused
	}
	fault.Point("snapshot.taken")
	var parked []*meshv1.Claim
	err = f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		parked = nil
		if record, err = f.Store.Snapshots.Read(tx, key); err != nil {
			return cmp.Or(refused, err)
		}
		about := record.GetSnapshot()
		if about.GetState() == ready {
			refused = nil
			return nil
		}
		if refused != nil {
			f.eraseSnapshot(tx, record)
		} else {
			record.ManifestSha256 = reply.GetSnapshot().GetManifestSha256()
			about.State, about.Compatibility, about.Size, about.PauseMicros = ready, reply.GetCompatibility(), reply.GetSize(), reply.GetPauseMicros()
			f.Store.Snapshots.Write(tx, key, record)
		}
		s, err := f.Store.Sandboxes.Read(tx, state.Key{about.GetTenant(), about.GetSandbox()})
		if s.GetState() != hibernating || s.GetHibernation() != about.GetId() {
			return state.IgnoreNotFound(err)
		}
		if refused != nil {
			s.State, s.Hibernation = running, ""
		} else {
			s.State = hibernated
			parked, err = f.Store.Claims.ReadAll(tx, claimsOf(s))
			f.Store.Claims.EraseAll(tx, claimsOf(s))
		}
		f.Store.Sandboxes.Write(tx, keyOf(s), s)
		return err
	})
	if err = cmp.Or(err, refused); err != nil {
		return nil, err
	}
	for _, claim := range parked {
		f.retire(ctx, claim.GetNode(), claim.GetSandbox(), claim.GetVm())
	}
	return record, nil
}

// source says where a snapshot can be had, and who else is about to pull it. The children of one
// fork share one answer.
func (f *Fleet) source(ctx context.Context, key state.Key) (*meshv1.Source, error) {
	found, err, _ := f.sources.Do(key[1], func() (any, error) {
		record, err := f.takeSnapshot(ctx, key)
		if err != nil {
			return nil, err
		}
		nodes, nodesErr := f.Store.Nodes.All(ctx, nil)
		claims, claimsErr := f.Store.Claims.Survey(ctx)
		pulling := map[string]bool{}
		for _, c := range claims {
			if c.GetStart().GetSnapshot() == key[1] {
				pulling[c.GetNode()] = true
			}
		}
		source := &meshv1.Source{Tenant: key[0], Snapshot: refOf(record)}
		if record.GetSnapshot().GetDurable() {
			source.Folders = record.GetFolders()
		}
		for _, node := range nodes {
			peer := &meshv1.Peer{Name: node.GetName(), Address: node.GetAddress()}
			if slices.Contains(record.GetSnapshot().GetNodes(), node.GetName()) {
				source.Holders = append(source.Holders, peer)
			} else if pulling[node.GetName()] {
				source.Fellows = append(source.Fellows, peer)
			}
		}
		if len(source.GetHolders())+len(source.GetFolders()) == 0 {
			// In doubt, since they may only be restarting.
			return nil, cmp.Or(nodesErr, status.Errorf(codes.Unavailable, "the hosts that have the snapshot %q are down: %v", key[1], record.GetSnapshot().GetNodes()))
		}
		return source, claimsErr
	})
	source, _ := found.(*meshv1.Source)
	return source, err
}

func (f *Fleet) eraseSnapshot(tx *state.Tx, record *meshv1.SnapshotRecord) {
	f.Store.Snapshots.Erase(tx, snapshotKey(record.GetSnapshot()))
	f.Store.SnapshotNames.Erase(tx, nameKey(record.GetSnapshot()))
}

// DeleteSnapshot removes a snapshot's record, and then its copies, those in object storage too.
func (f *Fleet) DeleteSnapshot(ctx context.Context, key state.Key, actor string) error {
	return f.deleteSnapshot(ctx, key, func(record *meshv1.SnapshotRecord) (bool, error) {
		if purpose := record.GetPurpose(); purpose != meshv1.Purpose_PURPOSE_KEEP && purpose != meshv1.Purpose_PURPOSE_FORENSIC {
			return true, nil
		}
		about := record.GetSnapshot()
		detail := &firebreakv1.SnapshotDetail{Id: about.GetId(), Name: about.GetName()}
		return true, f.Record(ctx, about.GetTenant(), about.GetEngagement(), &firebreakv1.Event{
			Kind: "snapshot.delete", Sandbox: about.GetSandbox(), Actor: actor, Detail: &firebreakv1.Event_Snapshot{Snapshot: detail},
		})
	})
}

// dropIfUnused removes a fork's snapshot once no child is waiting for it.
func (f *Fleet) dropIfUnused(ctx context.Context, key state.Key) error {
	if record, _ := f.Store.Snapshots.Get(ctx, key); record.GetSet() != "" {
		return f.deleteSet(ctx, setOf(record), "")
	}
	return f.deleteSnapshot(ctx, key, func(*meshv1.SnapshotRecord) (bool, error) {
		claims, err := f.Store.Claims.Survey(ctx)
		return !slices.ContainsFunc(claims, func(c *meshv1.Claim) bool { return c.GetStart().GetSnapshot() == key[1] }), err
	})
}

func (f *Fleet) deleteSnapshot(ctx context.Context, key state.Key, agree func(*meshv1.SnapshotRecord) (bool, error)) error {
	ctx, done := f.work(ctx, key[1])
	defer done()
	var erased *meshv1.SnapshotRecord
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		erased = nil
		record, err := f.Store.Snapshots.Read(tx, key)
		if err != nil {
			return err
		}
		agreed, err := agree(record)
		if agreed {
			erased = record
			f.eraseSnapshot(tx, record)
		}
		return err
	})
	if err == nil {
		fault.Point("drop.erased")
		f.dropCopies(ctx, erased)
		f.dropFolders(ctx, key[0], erased.GetFolders())
	}
	return err
}

// dropCopies only hastens what each host does by itself once a record has gone. record may be nil.
func (f *Fleet) dropCopies(ctx context.Context, record *meshv1.SnapshotRecord) {
	ctx, cancel := context.WithTimeout(ctx, dropTimeout)
	defer cancel()
	var calls sync.WaitGroup
	for _, node := range record.GetSnapshot().GetNodes() {
		calls.Go(func() {
			_, _ = call(ctx, f, node, &meshv1.DropSnapshotRequest{Id: record.GetSnapshot().GetId()}, meshv1.NodeServiceClient.DropSnapshot)
		})
	}
	calls.Wait()
}
