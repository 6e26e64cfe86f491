package standing

import (
	"context"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
)

func (k Key) scope(guest string) halt.Scope {
	return halt.Scope{Tenant: k.Tenant, Engagement: k.Engagement, Sandbox: guest}
}

// stoppedFor is Stopped, with the halts of one guest too.
func (e *Engagement) stoppedFor(guest string) error {
	if err := e.Stopped(); err != nil {
		return err
	}
	return e.registry.halts.View().Refusal(e.scope(guest))
}

// HoldClock returns the time by the clock that a hold's expire_time is on.
func (e *Engagement) HoldClock(h *firebreakv1.Hold) time.Time {
	return e.registry.halts.View().HoldClock(h, time.Now())
}

// Served implements halt.Subject.
func (r *Registry) Served() (scopes []halt.Scope) {
	for _, e := range r.InUse() {
		if !engagement.Closed(e.Record()) {
			scopes = append(scopes, e.scope(""))
		}
	}
	return scopes
}

// Obey implements halt.Subject.
func (r *Registry) Obey(ctx context.Context, scope halt.Scope) error {
	for _, e := range r.InUse() {
		if !scope.Covers(e.scope(scope.Sandbox)) {
			continue
		}
		if err := e.ended.Until(ctx, func() bool { return e.enforce() == 0 }); err != nil {
			return err
		}
		e.summarise()
	}
	return nil
}
