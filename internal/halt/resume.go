package halt

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	// maxLifted is how many lifted halts are kept of an engagement with its sandboxes, of a tenant, and of everything.
	maxLifted = 256
	// maxNamed is how many engagements a reply names.
	maxNamed = 16
	// oneLogTimeout keeps a log that hangs from taking all of a resume's time.
	oneLogTimeout = 10 * time.Second
)

// An Actor is who asks for a resume.
type Actor struct {
	// Token is an id.
	Token    string
	Platform bool
}

// Resume lifts the halts of exactly one scope. Unlike a halt it needs etcd, and is in the evidence before it
// takes effect. The caller has checked that the actor may halt the scope.
func (s *Switch) Resume(ctx context.Context, scope Scope, actor Actor, reason string) (*firebreakv1.HaltOutcome, error) {
	if strings.TrimSpace(reason) == "" {
		return nil, status.Error(codes.InvalidArgument, "resuming takes a reason, which goes into the evidence")
	}
	view, err := s.Confirmed(ctx)
	if err != nil {
		return nil, err
	}
	records := view.inForce[scope]
	switch refusal := view.Refusal(scope); {
	case scope.Engagement != "" && view.On(scope).GetKill():
		return nil, status.Errorf(codes.FailedPrecondition, "%v, which cannot be resumed", refusal)
	case len(records) == 0 && refusal != nil:
		return nil, status.Errorf(codes.FailedPrecondition, "%s has no pause of its own, but %v; see `firebreak halt list`", scope, refusal)
	case len(records) == 0:
		return nil, status.Errorf(codes.FailedPrecondition, "%s is not paused", scope)
	case !actor.Platform && slices.ContainsFunc(records, needsPlatform):
		return nil, status.Errorf(codes.PermissionDenied, "the platform halted %s, so only the platform role may resume it", scope)
	}
	// A write first, so that the log seldom has a resume that etcd then refuses.
	if err := s.probe(ctx); err != nil {
		return nil, status.Errorf(status.Code(err), "%s stays halted until etcd takes writes: %s", scope, status.Convert(err).Message())
	}

	ctx, cancel := context.WithTimeout(s.ctx, recordTimeout)
	defer cancel()
	outcome := &firebreakv1.HaltOutcome{Halt: records[0].GetHalt()}
	if i := slices.IndexFunc(records, isKill); i >= 0 {
		if err := s.eachEngagement(ctx, scope, func(one Scope, _ time.Time) error { return s.handDown(ctx, records[i], one) }); err != nil {
			return nil, err
		}
		outcome.Notices = []string{"new engagements can be opened; those that were killed stay so"}
	}
	var lifted *meshv1.HaltRecord
	allLeft := map[Scope]error{}
	for _, r := range records {
		var left map[Scope]error
		if lifted, left, err = s.lift(ctx, r, actor.Token, reason); err != nil {
			return nil, err
		}
		maps.Copy(allLeft, left)
	}
	outcome.Notices = append(outcome.Notices, leftPaused(allLeft)...)
	if refusal := s.Check(ctx, scope); refusal != nil {
		outcome.Notices = append(outcome.Notices, "it does not run yet: "+status.Convert(refusal).Message())
	}
	answers, _ := s.tell(ctx, lifted) // Any other host reads etcd by itself.
	tally(outcome, answers)
	_ = s.prune(ctx, scope) // Or else the next resume does.
	return outcome, nil
}

// handDown gives an engagement its own copy of a wider halt.
func (s *Switch) handDown(ctx context.Context, wide *meshv1.HaltRecord, one Scope) error {
	r := proto.CloneOf(wide)
	r.Tenant, r.Engagement = one.Tenant, one.Engagement
	return s.create(ctx, r)
}

func resumeEvent(kind string, r *meshv1.HaltRecord, actor, reason string) *firebreakv1.Event {
	e := eventAbout(kind, r)
	e.Actor, e.Reason = actor, cleanReason(reason)
	return proto.CloneOf(e)
}

// recordResume returns the engagements whose logs did not take it, and why. It is an error if no log did.
func (s *Switch) recordResume(ctx context.Context, r *meshv1.HaltRecord, actor, reason string) (map[Scope]error, error) {
	var mu sync.Mutex
	var last error
	refused, taken := map[Scope]error{}, false
	err := s.eachEngagement(ctx, Of(r), func(one Scope, _ time.Time) error {
		ctx, cancel := context.WithTimeout(ctx, oneLogTimeout)
		defer cancel()
		err := s.record(ctx, one.Tenant, one.Engagement, resumeEvent("halt.resume", r, actor, reason))
		mu.Lock()
		defer mu.Unlock()
		if taken = taken || err == nil; err != nil {
			refused[one], last = err, err
		}
		return nil
	})
	if err == nil && !taken {
		err = last
	}
	return refused, err
}

// lift leaves a pause on each engagement whose log does not take its end, and returns those.
func (s *Switch) lift(ctx context.Context, r *meshv1.HaltRecord, actor, reason string) (lifted *meshv1.HaltRecord, left map[Scope]error, err error) {
	if !isKill(r) { // No engagement that a kill covered is resumed.
		left, err = s.recordResume(ctx, r, actor, reason)
	}
	for one := range left {
		if err == nil {
			err = s.handDown(ctx, r, one)
		}
	}
	if err == nil {
		lifted = proto.CloneOf(r)
		lifted.LiftTime, lifted.Halt.Reason = timestamppb.Now(), "" // The evidence has it.
		err = s.change(ctx, func(tx *state.Tx) (bool, error) {
			stored, err := s.store.Halts.Read(tx, keyOf(r))
			if stored.GetLiftTime() != nil || state.IgnoreNotFound(err) != nil {
				return false, err
			}
			s.store.Halts.Write(tx, keyOf(r), lifted)
			return true, nil
		})
	}
	if err != nil {
		if !isKill(r) {
			_ = s.recordAll(ctx, Of(r), resumeEvent("halt.unchanged", r, actor, "the resume may not have taken effect: "+status.Convert(err).Message()))
		}
		return nil, nil, err
	}
	for one, why := range left { // A write that timed out can still reach the disk.
		s.recordSoon(one, resumeEvent("halt.unchanged", r, actor, "it stays paused: "+status.Convert(why).Message()))
	}
	return lifted, left, nil
}

// leftPaused tells of the engagements that a wider resume left out.
func leftPaused(left map[Scope]error) (notices []string) {
	for one, why := range left {
		notices = append(notices, fmt.Sprintf("%s of %q stays paused until it is resumed by itself: %s", one, one.Tenant, status.Convert(why).Message()))
	}
	if slices.Sort(notices); len(notices) > maxNamed {
		return append(notices[:maxNamed], fmt.Sprintf("so do %d more; see `firebreak halt list`", len(notices)-maxNamed))
	}
	return notices
}

// prune forgets those that were lifted first, of the halts that share a limit with a scope's.
func (s *Switch) prune(ctx context.Context, scope Scope) error {
	lifted := slices.DeleteFunc(slices.Clone(s.View().records), func(r *meshv1.HaltRecord) bool {
		return r.GetLiftTime() == nil || r.GetTenant() != scope.Tenant || r.GetEngagement() != scope.Engagement
	})
	slices.SortFunc(lifted, func(a, b *meshv1.HaltRecord) int { return a.GetLiftTime().AsTime().Compare(b.GetLiftTime().AsTime()) })
	excess := NewView(lifted[:max(0, len(lifted)-maxLifted)]...)
	return s.Forget(ctx, func(r *meshv1.HaltRecord) bool { return excess.byName[nameOf(r)] != nil })
}
