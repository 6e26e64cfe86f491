package halt

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Recorder puts an event on disk for an engagement's log. It takes ownership of the event.
type Recorder func(ctx context.Context, tenant, engagement string, e *firebreakv1.Event) error

const (
	// A reply waits for its events for recordPatience, and a try at them is given up after recordTimeout.
	recordPatience, recordTimeout = 2 * time.Second, time.Minute
)

func eventAbout(kind string, r *meshv1.HaltRecord) *firebreakv1.Event {
	return &firebreakv1.Event{Kind: kind, Sandbox: r.GetSandbox(), Detail: &firebreakv1.Event_Halt{Halt: &firebreakv1.HaltOutcome{Halt: r.GetHalt()}}}
}

func decision(r *meshv1.HaltRecord) *firebreakv1.Event {
	e, h := eventAbout("halt.pause", r), r.GetHalt()
	if e.Time, e.Actor, e.Reason = h.GetTime(), h.GetActor(), h.GetReason(); h.GetKill() {
		e.Kind = "halt.kill"
	}
	return proto.CloneOf(e)
}

// sequel says what came of a halt. That of a tenant or of everything goes to many logs, so it leaves out what
// is about other engagements' VMs.
func sequel(r *meshv1.HaltRecord, outcome *firebreakv1.HaltOutcome) *firebreakv1.Event {
	e := eventAbout("halt.outcome", r)
	told := e.GetHalt()
	if told.Unacknowledged = outcome.GetUnacknowledged(); r.GetEngagement() != "" {
		told.Snapshots, told.Notices = outcome.GetSnapshots(), outcome.GetNotices()
	}
	return proto.CloneOf(e)
}

// eachEngagement calls do, a few at a time, for each open one that a scope touches. opened is zero if the
// scope names it.
func (s *Switch) eachEngagement(ctx context.Context, scope Scope, do func(one Scope, opened time.Time) error) error {
	if scope.Engagement != "" {
		return do(Scope{Tenant: scope.Tenant, Engagement: scope.Engagement}, time.Time{})
	}
	var prefix state.Key
	if scope.Tenant != "" {
		prefix = state.Key{scope.Tenant}
	}
	var calls errgroup.Group
	calls.SetLimit(8)
	for entry, err := range s.store.Engagements.List(ctx, prefix, "") {
		if err != nil {
			return errors.Join(err, calls.Wait())
		}
		if e := entry.Record; !engagement.Closed(e) {
			calls.Go(func() error {
				return do(Scope{Tenant: e.GetTenant(), Engagement: e.GetName()}, e.GetCreateTime().AsTime())
			})
		}
	}
	return calls.Wait()
}

func (s *Switch) recordAll(ctx context.Context, scope Scope, e *firebreakv1.Event) error {
	return s.eachEngagement(ctx, scope, func(one Scope, _ time.Time) error { return s.record(ctx, one.Tenant, one.Engagement, proto.CloneOf(e)) })
}

// recordSoon tries once, in the background.
func (s *Switch) recordSoon(scope Scope, e *firebreakv1.Event) (await func() error) {
	done := make(chan error, 1)
	go func() {
		ctx, cancel := context.WithTimeout(s.ctx, recordTimeout)
		defer cancel()
		done <- s.recordAll(ctx, scope, e)
	}()
	return patiently(done)
}

// patiently returns what waits for a result until recordPatience from now.
func patiently(done <-chan error) (await func() error) {
	patience := time.After(recordPatience)
	return func() error {
		select {
		case err := <-done:
			return err
		case <-patience:
		}
		select {
		case err := <-done:
			return err
		default:
			return errors.New("it is still being written")
		}
	}
}
