package fleet

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// drainWorkers is how many sandboxes are on the move at once.
const drainWorkers = 4

// Drain cordons a host, moves its persistent sandboxes, and has another host keep each snapshot and
// image that it has. It calls each, from any goroutine, with where each one is now or why it could not go.
func (f *Fleet) Drain(ctx context.Context, name string, cold bool, actor string, each func(key state.Key, node string, err error)) error {
	if _, err := f.Cordon(ctx, name, true); err != nil {
		return err
	}
	claims, err := f.Store.Claims.All(ctx, state.Key{name})
	if err != nil {
		return err
	}
	var moves errgroup.Group
	moves.SetLimit(drainWorkers)
	for _, claim := range slices.CompactFunc(claims, func(a, b *meshv1.Claim) bool { return a.GetSandbox() == b.GetSandbox() }) {
		moves.Go(func() error {
			key := state.Key{claim.GetTenant(), claim.GetSandbox()}
			if s, err := f.Store.Sandboxes.Get(ctx, key); err != nil || !s.GetPersistent() || s.GetState() == deleting {
				return state.IgnoreNotFound(err)
			}
			s, err := f.move(ctx, key, name, cold, actor)
			if err == nil && s.GetNode() == name { // Another scheduler took the move over.
				err = status.Error(codes.Aborted, "it did not start on another host; see `firebreak events`")
			}
			each(key, s.GetNode(), err)
			return nil
		})
	}
	if err := moves.Wait(); err != nil {
		return err
	}
	for entry, err := range f.Store.Snapshots.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		if about := entry.Record.GetSnapshot(); entry.Record.GetPurpose() != meshv1.Purpose_PURPOSE_FORK && slices.Contains(about.GetNodes(), name) {
			node, err := f.copyOff(ctx, snapshotKey(about), name)
			each(snapshotKey(about), node, err)
		}
	}
	return f.drainImages(ctx, name, each)
}

// move hibernates a sandbox only if another host has room for it.
func (f *Fleet) move(ctx context.Context, key state.Key, from string, cold bool, actor string) (*firebreakv1.Sandbox, error) {
	ctx, done := f.work(ctx, key[1])
	defer done()
	if _, err := f.settle(ctx, key, nil); err != nil && !errors.Is(err, errEnded) {
		return nil, err
	}
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		s, record, err := f.describeSnapshot(tx, key, "", meshv1.Purpose_PURPOSE_MOVE, actor)
		if err != nil {
			return err
		}
		want := wantFor(record, cold)
		want.Not = from
		_, err = f.place(tx, s, want, 1, nil)
		return err
	})
	if err == nil {
		_, err = f.hibernate(ctx, key, meshv1.Purpose_PURPOSE_MOVE, cold, actor)
	}
	if err != nil {
		return nil, err
	}
	fault.Point("move.hibernated")
	return f.finishMove(ctx, key)
}

// finishMove wakes a sandbox that was hibernated for a move: elsewhere, or failing that where it was.
func (f *Fleet) finishMove(ctx context.Context, key state.Key) (*firebreakv1.Sandbox, error) {
	s, err := f.Store.Sandboxes.Get(ctx, key)
	if err != nil || s.GetState() != hibernated {
		return f.settle(ctx, key, nil)
	}
	snapshot := state.Key{s.GetTenant(), s.GetHibernation()}
	record, err := f.Store.Snapshots.Get(ctx, snapshot)
	if err != nil || record.GetPurpose() != meshv1.Purpose_PURPOSE_MOVE {
		return nil, cmp.Or(err, NotRunning(s))
	}
	origin, actor := record.GetSnapshot().GetNodes()[0], record.GetActor()
	elsewhere := func(want *placement.Want) { want.Not, want.Spread = origin, true }
	moved, err := f.wake(ctx, key, false, actor, elsewhere)
	if status.Code(err) == codes.FailedPrecondition && record.GetCold() {
		moved, err = f.wake(ctx, key, true, actor, elsewhere)
	}
	if err == nil || rpc.InDoubt(err) {
		return moved, err
	}
	if _, stuck := f.wake(ctx, key, false, actor, func(want *placement.Want) { want.Only = origin }); stuck != nil && !rpc.InDoubt(stuck) {
		_, _ = f.Store.Snapshots.Update(ctx, snapshot, func(record *meshv1.SnapshotRecord) error {
			record.Purpose = meshv1.Purpose_PURPOSE_HIBERNATE
			return nil
		})
		return nil, status.Errorf(status.Code(err), "%s; it is left hibernated", status.Convert(err).Message())
	}
	return nil, err
}

// copyOff has another host put a snapshot on its disk: by preference one that can open its memory.
func (f *Fleet) copyOff(ctx context.Context, key state.Key, from string) (string, error) {
	record, err := f.settleSnapshot(ctx, key)
	if err != nil {
		return "", err
	}
	source, err := f.source(ctx, key)
	if err != nil {
		return "", err
	}
	var node string
	for _, cold := range []bool{false, true} {
		var want placement.Want
		if want, err = f.forTenant(ctx, key[0], wantFor(record, cold)); err != nil {
			break
		}
		want.Not, want.Labels, want.MemoryMiB = from, record.GetNodeLabels(), 0
		if node, err = f.chooseHost(ctx, want); err == nil {
			break
		}
	}
	if err != nil {
		return "", err
	}
	req := &meshv1.CopySnapshotRequest{Source: &meshv1.Source{Tenant: key[0], Snapshot: source.GetSnapshot(), Holders: source.GetHolders(), Folders: source.GetFolders()}}
	if _, err := call(ctx, f, node, req, meshv1.NodeServiceClient.CopySnapshot); err != nil {
		return "", err
	}
	_, err = f.Store.Snapshots.Update(ctx, key, func(record *meshv1.SnapshotRecord) error {
		if about := record.GetSnapshot(); !slices.Contains(about.GetNodes(), node) {
			about.Nodes = append(about.Nodes, node)
		}
		return nil
	})
	return node, err
}
