package halt

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// Resume lifts the halts of exactly one scope. Unlike a halt it needs etcd, and is in the evidence before it
// takes effect. The caller has checked who may ask.
func (s *Switch) Resume(ctx context.Context, scope Scope, actor, reason string) (*firebreakv1.HaltOutcome, error) {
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
	}
	// A write first, so that the log seldom has a resume that etcd then refuses.
	if err := s.change(ctx, func(*state.Tx) (bool, error) { return true, nil }); err != nil {
		return nil, status.Errorf(status.Code(err), "%s stays halted until etcd takes writes: %s", scope, status.Convert(err).Message())
	}

	ctx, cancel := context.WithTimeout(s.ctx, recordTimeout)
	defer cancel()
	outcome := &firebreakv1.HaltOutcome{Halt: records[0].GetHalt()}
	if i := slices.IndexFunc(records, isKill); i >= 0 {
		if err := s.handDown(ctx, records[i]); err != nil {
			return nil, err
		}
		outcome.Notices = []string{"new engagements can be opened; those that were killed stay so"}
	}
	var lifted *meshv1.HaltRecord
	for _, r := range records {
		if lifted, err = s.lift(ctx, r, actor, reason); err != nil {
			return nil, err
		}
	}
	if refusal := s.Check(ctx, scope); refusal != nil {
		outcome.Notices = append(outcome.Notices, "it does not run yet: "+status.Convert(refusal).Message())
	}
	answers, _ := s.tell(ctx, lifted) // Any other host reads etcd by itself.
	tally(outcome, answers)
	return outcome, nil
}

// handDown gives each engagement its own copy of a wider kill.
func (s *Switch) handDown(ctx context.Context, kill *meshv1.HaltRecord) error {
	return s.eachEngagement(ctx, Of(kill), func(one Scope) error {
		r := proto.CloneOf(kill)
		r.Tenant, r.Engagement = one.Tenant, one.Engagement
		return s.create(ctx, r)
	})
}

func (s *Switch) lift(ctx context.Context, r *meshv1.HaltRecord, actor, reason string) (*meshv1.HaltRecord, error) {
	record := func(kind, reason string) error {
		if isKill(r) { // No engagement that it covered is resumed.
			return nil
		}
		e := eventAbout(kind, r)
		e.Actor, e.Reason = actor, cleanReason(reason)
		return s.recordAll(ctx, Of(r), e)
	}
	lifted := proto.CloneOf(r)
	err := record("halt.resume", reason)
	if err == nil {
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
		_ = record("halt.unchanged", "the resume may not have taken effect: "+status.Convert(err).Message())
	}
	return lifted, err
}
