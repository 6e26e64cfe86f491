package fleet

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// liftedLife outlasts the longest TTL, so that no clock still needs a lifted halt of a tenant or of everything.
const liftedLife = 365 * 24 * time.Hour

// RecordHalt is a halt.Recorder. A resume, like an approval, must not take effect unrecorded.
func (f *Fleet) RecordHalt(ctx context.Context, tenant, engagement string, e *firebreakv1.Event) error {
	if e.GetKind() != "halt.resume" {
		return f.Record(ctx, tenant, engagement, e)
	}
	log, err := f.Spool.Hold(tenant, engagement)
	if err != nil {
		return err
	}
	defer log.Release()
	return log.Commit(ctx, e)
}

// checkSource refuses a snapshot through which a halted sandbox would go on.
func (f *Fleet) checkSource(ctx context.Context, about *firebreakv1.Snapshot) error {
	if about.GetHalt() != "" {
		return status.Errorf(codes.FailedPrecondition, "the snapshot %q is a forensic one, which is never run; see `firebreak snapshot export`", about.GetId())
	}
	return f.Halts.Check(ctx, halt.Of(about))
}

// checkNotPaused refuses to destroy a VM that a pause keeps for a person to look at.
func (f *Fleet) checkNotPaused(vms ...*firebreakv1.Sandbox) error {
	view := f.Halts.View()
	for _, s := range vms {
		if scope := halt.OfSandbox(s); !view.On(scope).GetKill() && view.Refusal(scope) != nil {
			return view.Refusal(scope)
		}
	}
	return nil
}

// killedReason is that of a sandbox of which a kill has left nothing. Its host reports the same.
const killedReason = "it was killed"

// preservingHalt returns the id of a halt that wants a forensic snapshot of a sandbox, or "".
func preservingHalt(halts *halt.View, s *firebreakv1.Sandbox) string {
	for _, r := range halts.Covering(halt.OfSandbox(s)) {
		if r.GetSnapshot() {
			return r.GetHalt().GetId()
		}
	}
	return ""
}

// outlivesKill reports whether a killed sandbox may still have a disk, having had no VM for its host to destroy.
// That of one which had failed cannot be made a snapshot, so it stays if a halt wants one.
func outlivesKill(halts *halt.View, s *firebreakv1.Sandbox) bool {
	if !halts.On(halt.OfSandbox(s)).GetKill() {
		return false
	}
	return s.GetState() == hibernated || (s.GetState() == failed && s.GetPersistent() && s.GetStateReason() != killedReason && preservingHalt(halts, s) == "")
}

// finishKill removes such a disk. A hibernation becomes the forensic snapshot, if a halt wants one.
func (f *Fleet) finishKill(ctx context.Context, key state.Key) error {
	var erased *meshv1.SnapshotRecord
	recorded := false
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		erased = nil
		halts := f.Halts.View()
		s, err := f.Store.Sandboxes.Read(tx, key)
		if err != nil || !outlivesKill(halts, s) {
			return err
		}
		if s.GetState() == hibernated {
			saved, err := f.Store.Snapshots.Read(tx, state.Key{s.GetTenant(), s.GetHibernation()})
			if err = state.IgnoreNotFound(err); err == nil && !recorded { // It has no host to say so.
				end := &firebreakv1.Event{Kind: "sandbox.end", Sandbox: s.GetId(), Branch: s.GetBranch(), Replica: s.GetReplica(), Reason: killedReason, Actor: halts.On(halt.OfSandbox(s)).GetActor()}
				recorded, err = true, f.Record(ctx, s.GetTenant(), s.GetEngagement(), end)
			}
			switch id := preservingHalt(halts, s); {
			case err != nil:
				return err
			case saved == nil:
			case id != "":
				saved.Purpose, saved.Snapshot.Halt = meshv1.Purpose_PURPOSE_FORENSIC, id
				f.Store.Snapshots.Write(tx, snapshotKey(saved.GetSnapshot()), saved)
			default:
				erased = saved
				f.eraseSnapshot(tx, saved)
			}
		}
		s.State, s.StateReason, s.Hibernation = failed, killedReason, ""
		f.Store.Sandboxes.Write(tx, key, s)
		f.Store.Claims.EraseAll(tx, claimsOf(s)) // A host removes a disk that has no claim.
		return nil
	})
	if err == nil {
		f.dropCopies(ctx, erased)
	}
	return state.IgnoreNotFound(err)
}

// forgetHalts removes the halts of closed engagements, and the wider ones that were lifted more than liftedLife ago.
func (f *Fleet) forgetHalts(ctx context.Context, closed map[halt.Scope]bool) error {
	return f.Halts.Forget(ctx, func(r *meshv1.HaltRecord) bool {
		if r.GetEngagement() != "" {
			return closed[halt.Scope{Tenant: r.GetTenant(), Engagement: r.GetEngagement()}]
		}
		return r.GetLiftTime() != nil && time.Since(r.GetLiftTime().AsTime()) > liftedLife
	})
}
