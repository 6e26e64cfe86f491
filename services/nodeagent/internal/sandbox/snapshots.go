package sandbox

import (
	"context"
	"errors"
	"sync"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// Snapshot saves a sandbox, or finds the snapshot if it was asked for before. One for a hibernation
// leaves the VM frozen. It goes on if ctx ends.
func (set *Set) Snapshot(ctx context.Context, record *meshv1.SnapshotRecord) (*meshv1.TakeSnapshotResponse, error) {
	taken := set.taking.DoChan(record.GetSnapshot().GetId(), func() (any, error) { return set.snapshot(context.WithoutCancel(ctx), record) })
	select {
	case result := <-taken:
		reply, _ := result.Val.(*meshv1.TakeSnapshotResponse)
		return reply, result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (set *Set) snapshot(ctx context.Context, record *meshv1.SnapshotRecord) (*meshv1.TakeSnapshotResponse, error) {
	about := record.GetSnapshot()
	taken, pause := set.Host.Snapshots.Hold(about.GetId()), time.Duration(0)
	if taken == nil {
		s, err := set.Get(ctx, about.GetTenant(), about.GetSandbox(), record.GetVm())
		if err == nil {
			taken, pause, err = s.snapshot(record)
		}
		if err != nil {
			return nil, err
		}
	}
	defer taken.Release()
	fault.Point("snapshot.committed")
	return &meshv1.TakeSnapshotResponse{
		Snapshot: taken.Ref, Compatibility: taken.Manifest.GetCompatibility(), Size: uint64(taken.Size()), PauseMicros: uint64(pause.Microseconds()),
	}, nil
}

func (s *Sandbox) snapshot(record *meshv1.SnapshotRecord) (taken *snapshot.Snapshot, pause time.Duration, err error) {
	s.busy.RLock()
	defer s.busy.RUnlock()
	if err := context.Cause(s.ctx); err != nil {
		return nil, 0, err
	}
	about := record.GetSnapshot()
	detail := &firebreakv1.SnapshotDetail{Id: about.GetId(), Name: about.GetName(), Node: s.set.Node}
	if err := s.Commit(s.ctx, &firebreakv1.Event{Kind: "snapshot.create", Actor: record.GetActor(), Detail: &firebreakv1.Event_Snapshot{Snapshot: detail}}); err != nil {
		return nil, 0, err
	}
	release := sync.OnceFunc(s.Commands.HoldLaunches())
	defer release()
	if err := s.Halted(); err != nil { // This kind lets the guest run, to sync its disk.
		return nil, 0, err
	}
	if purpose := record.GetPurpose(); purpose == meshv1.Purpose_PURPOSE_HIBERNATE || purpose == meshv1.Purpose_PURPOSE_MOVE {
		defer func() {
			if err != nil {
				s.unpark(about.GetId())
			}
		}()
		if err := s.park(about.GetId()); err != nil {
			return nil, 0, err
		}
		s.Append(&firebreakv1.Event{Kind: "sandbox.hibernate", Actor: record.GetActor()})
	}
	taken, pause, err = s.machine.Snapshot(s.ctx, machine.SnapshotOptions{
		ID: about.GetId(), Tenant: about.GetTenant(), Engagement: about.GetEngagement(), Sandbox: s.ID(),
		Durable: record.GetPurpose() != meshv1.Purpose_PURPOSE_FORK, Commands: s.runningCommands, Resumed: release,
	})
	switch {
	case errors.Is(err, machine.ErrStuck):
		s.Fail(err.Error())
	case err != nil && s.ctx.Err() != nil:
		err = context.Cause(s.ctx)
	}
	return taken, pause, err
}

// Pull returns a snapshot, held, and records in its engagement's evidence if it had to be fetched.
func (set *Set) Pull(ctx context.Context, source snapshot.Source) (*snapshot.Snapshot, error) {
	pulled, received, err := set.Host.Snapshots.Pull(ctx, source)
	if err != nil || received == nil || pulled.IsTemplate() {
		return pulled, err
	}
	log, err := set.Spool.Hold(pulled.Manifest.GetTenant(), pulled.Manifest.GetEngagement())
	if err != nil {
		pulled.Release()
		return nil, err
	}
	defer log.Release()
	detail := &firebreakv1.SnapshotDetail{Id: pulled.ID(), Node: set.Node, Received: received}
	log.Append(&firebreakv1.Event{Kind: "snapshot.transfer", Detail: &firebreakv1.Event_Snapshot{Snapshot: detail}})
	return pulled, nil
}
