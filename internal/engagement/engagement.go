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

// Expired reports whether e's time is up.
func Expired(e *firebreakv1.Engagement, now time.Time) bool {
	return !now.Before(e.GetExpireTime().AsTime())
}
