package fleet

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

const removeTimeout = time.Minute

// Remove deletes a sandbox from its host, and then its record. The record says so first, so that
// the reconciler finishes what an error or a crash interrupts.
func (f *Fleet) Remove(ctx context.Context, s *firebreakv1.Sandbox, reason string) error {
	ctx, done := f.work(ctx, s.GetId())
	defer done()
	ctx, cancel := context.WithTimeout(ctx, removeTimeout)
	defer cancel()
	key := keyOf(s)
	err := f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		if s, err = f.Store.Sandboxes.Read(tx, key); err != nil || s.GetState() == deleting {
			return err
		}
		if s.GetState() == hibernated { // It has no host to say so.
			end := &firebreakv1.Event{Kind: "sandbox.end", Sandbox: s.GetId(), Branch: s.GetBranch(), Replica: s.GetReplica(), Reason: reason, Actor: rpc.OnwardActor(ctx)}
			err = f.Record(ctx, s.GetTenant(), s.GetEngagement(), end)
		}
		s.State, s.StateReason = deleting, reason
		f.Store.Sandboxes.Write(tx, key, s)
		return err
	})
	if err != nil {
		return state.IgnoreNotFound(err)
	}
	fault.Point("delete.marked")

	claims, err := f.Store.Claims.All(ctx, claimsOf(s))
	if err != nil {
		return err
	}
	// A host that is lost removes it by itself, should it come back.
	gone, err := f.isLost(ctx, s.GetNode())
	if err == nil && len(claims) > 0 && !gone {
		_, err = call(ctx, f, s.GetNode(), &meshv1.DeleteVMsRequest{Sandbox: s.GetId(), Reason: s.GetStateReason()}, meshv1.NodeServiceClient.DeleteVMs)
	}
	if err != nil {
		return err
	}
	fault.Point("delete.destroyed")
	if id := s.GetHibernation(); id != "" {
		if err := f.DeleteSnapshot(ctx, state.Key{s.GetTenant(), id}, ""); state.IgnoreNotFound(err) != nil {
			return err
		}
	}
	err = f.Store.Transact(ctx, func(tx *state.Tx) error {
		f.Store.Claims.EraseAll(tx, claimsOf(s))
		f.Store.Sandboxes.Erase(tx, key)
		return nil
	})
	if err == nil && s.GetBranch() != MainBranch && s.GetReplica() == "" {
		_ = f.dropBranch(ctx, branchOf(s), true, rpc.OnwardActor(ctx)) // The reconciler does it otherwise.
	}
	return err
}

// RollBack replaces a sandbox's VM with one from a snapshot, on the same host.
func (f *Fleet) RollBack(ctx context.Context, key state.Key, snapshot string, cold bool, actor string) (*firebreakv1.Sandbox, error) {
	return f.restart(ctx, key, func(tx *state.Tx, s *firebreakv1.Sandbox) (*meshv1.SnapshotRecord, placement.Want, error) {
		if s.GetState() != failed {
			if err := NotRunning(s); err != nil {
				return nil, placement.Want{}, err
			}
		}
		from, err := f.Store.Snapshots.Read(tx, state.Key{s.GetTenant(), snapshot})
		switch about := from.GetSnapshot(); {
		case err != nil:
		case about.GetEngagement() != s.GetEngagement():
			err = errForeign(about, s.GetEngagement())
		case about.GetSandbox() != s.GetId() && !slices.Contains(s.GetLineage(), about.GetSandbox()):
			err = status.Errorf(codes.FailedPrecondition, "the snapshot %q is neither of %s nor of an ancestor; make a new sandbox from it instead", snapshot, s.GetId())
		}
		if err == nil {
			err = f.checkSource(ctx, from.GetSnapshot())
		}
		want := wantFor(from, cold)
		want.Only = s.GetNode()
		return from, want, err
	}, cold, actor)
}

// A plan returns the snapshot for a sandbox's new VM, and what that needs of a host. With no snapshot
// there is nothing to do.
type plan func(*state.Tx, *firebreakv1.Sandbox) (*meshv1.SnapshotRecord, placement.Want, error)

// restart gives a sandbox a new VM.
func (f *Fleet) restart(ctx context.Context, key state.Key, plan plan, cold bool, actor string) (*firebreakv1.Sandbox, error) {
	ctx, done := f.work(ctx, key[1])
	defer done()
	vm, err := f.claimAnother(ctx, key, plan, cold, actor)
	if err != nil {
		return nil, err
	}
	s, err := f.settle(ctx, key, nil)
	// Another scheduler took it over, and had the host's refusal.
	if err == nil && (s.GetState() != running || (vm != "" && s.GetVm() != vm)) {
		return nil, status.Errorf(codes.Aborted, "the sandbox %q is as it was: its new VM did not start; see `firebreak events`", key[1])
	}
	return s, err
}

func (f *Fleet) claimAnother(ctx context.Context, key state.Key, plan plan, cold bool, actor string) (vm string, err error) {
	defer f.placing.take(key[0])()
	err = f.Store.Transact(ctx, func(tx *state.Tx) error {
		vm = ""
		s, err := f.Store.Sandboxes.Read(tx, key)
		if err != nil {
			return err
		}
		from, want, err := plan(tx, s)
		if err != nil || from == nil {
			return err
		}
		claims, err := f.Store.Claims.ReadAll(tx, claimsOf(s))
		if err != nil {
			return err
		}
		var old *meshv1.Claim
		if len(claims) > 0 {
			old = claims[0]
		}
		setSize(s, from.GetTemplate())
		nodes, err := f.place(tx, s, want, 1, old)
		if err != nil {
			return err
		}
		start := &meshv1.Start{
			Snapshot: from.GetSnapshot().GetId(), Cold: cold, Replaces: old.GetVm(), PreviousState: s.GetState(), PreviousNode: s.GetNode(), Actor: actor,
		}
		s.State, vm = restoring, ids.New(s.GetId())
		f.claim(tx, s, nodes[0], vm, from.GetTemplate(), start)
		return nil
	})
	return vm, err
}

// Hibernate saves a persistent sandbox, and stops its VM.
func (f *Fleet) Hibernate(ctx context.Context, key state.Key, actor string) (*firebreakv1.Sandbox, error) {
	return f.hibernate(ctx, key, meshv1.Purpose_PURPOSE_HIBERNATE, false, actor)
}

func (f *Fleet) hibernate(ctx context.Context, key state.Key, purpose meshv1.Purpose, cold bool, actor string) (*firebreakv1.Sandbox, error) {
	ctx, done := f.work(ctx, key[1])
	defer done()
	id := ""
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		s, err := f.Store.Sandboxes.Read(tx, key)
		if id = s.GetHibernation(); err != nil || s.GetState() == hibernating || s.GetState() == hibernated {
			return err
		}
		if !s.GetPersistent() {
			return status.Errorf(codes.FailedPrecondition, "the sandbox %q has a TTL, and only a persistent one can hibernate; take a snapshot instead", s.GetId())
		}
		id = ids.New("snap")
		s, record, err := f.describeSnapshot(tx, key, id, purpose, actor)
		if err != nil {
			return err
		}
		record.Cold, s.State, s.Hibernation = cold, hibernating, id
		f.Store.Snapshots.Write(tx, state.Key{s.GetTenant(), id}, record)
		f.Store.Sandboxes.Write(tx, key, s)
		return nil
	})
	if err == nil {
		_, err = f.settleSnapshot(ctx, state.Key{key[0], id})
	}
	if err != nil {
		return nil, err
	}
	return f.Store.Sandboxes.Get(ctx, key)
}

// Wake continues a hibernated sandbox, by preference on a host that has its snapshot.
func (f *Fleet) Wake(ctx context.Context, key state.Key, cold bool, actor string) (*firebreakv1.Sandbox, error) {
	return f.wake(ctx, key, cold, actor, func(*placement.Want) {})
}

func (f *Fleet) wake(ctx context.Context, key state.Key, cold bool, actor string, narrow func(*placement.Want)) (*firebreakv1.Sandbox, error) {
	return f.restart(ctx, key, func(tx *state.Tx, s *firebreakv1.Sandbox) (*meshv1.SnapshotRecord, placement.Want, error) {
		switch s.GetState() {
		case hibernated:
		case restoring:
			return nil, placement.Want{}, nil
		case hibernating:
			return nil, placement.Want{}, status.Errorf(codes.FailedPrecondition, "the sandbox %q is still being hibernated", s.GetId())
		default:
			return nil, placement.Want{}, cmp.Or(f.Halts.View().Refusal(halt.OfSandbox(s)), NotRunning(s))
		}
		from, err := f.Store.Snapshots.Read(tx, state.Key{s.GetTenant(), s.GetHibernation()})
		want := wantFor(from, cold)
		narrow(&want)
		return from, want, err
	}, cold, actor)
}
