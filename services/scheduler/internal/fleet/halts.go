package fleet

import (
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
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

// forgetHalts is given the closed engagements.
func (f *Fleet) forgetHalts(ctx context.Context, closed map[halt.Scope]bool) error {
	return f.Halts.Forget(ctx, func(r *meshv1.HaltRecord) bool {
		if r.GetEngagement() != "" {
			return closed[halt.Scope{Tenant: r.GetTenant(), Engagement: r.GetEngagement()}]
		}
		return r.GetLiftTime() != nil && time.Since(r.GetLiftTime().AsTime()) > liftedLife
	})
}
