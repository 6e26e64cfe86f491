// Package engagement reads engagement files, and turns stored engagements into policy.
package engagement

import (
	"fmt"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Policy compiles a stored engagement. A rule that cannot be read fails the whole.
func Policy(e *firebreakv1.Engagement) (*policy.Engagement, error) {
	include, err := compile(e.GetScope().GetInclude(), scope.ParseInclude)
	if err != nil {
		return nil, err
	}
	exclude, err := compile(e.GetScope().GetExclude(), scope.ParseExclude)
	if err != nil {
		return nil, err
	}
	return &policy.Engagement{
		Version: e.GetPolicyVersion(),
		Expires: e.GetExpireTime().AsTime(),
		Include: include,
		Exclude: exclude,
	}, nil
}

func compile(texts []string, parse func(string) (scope.Rule, error)) (scope.Set, error) {
	rules := make([]scope.Rule, len(texts))
	for i, text := range texts {
		var err error
		if rules[i], err = parse(text); err != nil {
			return scope.Set{}, fmt.Errorf("scope rule %q: %w", text, err)
		}
	}
	return scope.NewSet(rules...), nil
}

// State returns e's state, which depends on the time until it is closed.
func State(e *firebreakv1.Engagement, now time.Time) firebreakv1.EngagementState {
	switch {
	case Closed(e):
		return e.GetState()
	case now.Before(e.GetExpireTime().AsTime()):
		return firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING
	}
	return firebreakv1.EngagementState_ENGAGEMENT_STATE_EXPIRED
}

// Closed reports whether e is closed, or being closed. Such a one has expired too.
func Closed(e *firebreakv1.Engagement) bool {
	return e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSING || e.GetState() == firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED
}

// CloseKind is the kind of the event that seals an engagement's log.
const CloseKind = "engagement.close"
