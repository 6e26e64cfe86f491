package detect

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protojson"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// terms are one version of the engagement, as detectors need it.
type terms struct {
	policy   *policy.Engagement
	actions  map[string]spec.Action
	pauseAny bool
	rules    []rule
	// markers finds canaries and placeholders in any spelling, and placeholders the latter as they are.
	markers, placeholders finder[*marker]
	near                  neighbourhood
}

type rule struct {
	spec.Rule
	name   string
	action spec.Action
}

// compile returns as much as it can read, even with an error.
func compile(e *firebreakv1.Engagement, monitor *firebreakv1.MonitorTerms) (*terms, error) {
	if monitor == nil {
		monitor = e.GetMonitor()
	}
	t := &terms{actions: maps.Clone(spec.Defaults), pauseAny: monitor.GetPauseOn() == spec.PauseOnAny}
	compiled, err := engagement.Policy(e)
	if t.policy = compiled; err != nil {
		t.policy = &policy.Engagement{Version: e.GetPolicyVersion()}
	}
	errs := []error{err}
	actionOf := func(word string, otherwise spec.Action) spec.Action {
		if slices.Contains(spec.Actions, spec.Action(word)) {
			return spec.Action(word)
		}
		errs = append(errs, fmt.Errorf("%q is no action", word))
		return otherwise
	}
	for _, name := range slices.Sorted(maps.Keys(monitor.GetDetectors())) {
		t.actions[name] = actionOf(monitor.GetDetectors()[name], t.actions[name])
	}
	for _, stored := range monitor.GetRules() {
		if r, err := spec.NewRule(stored.GetWhen()); err != nil {
			errs = append(errs, fmt.Errorf("the rule %s: %w", stored.GetName(), err))
		} else {
			t.rules = append(t.rules, rule{r, spec.RulePrefix + stored.GetName(), actionOf(stored.GetAction(), spec.Alert)})
		}
	}
	t.addMarkers(monitor.GetCanaries(), e.GetCredentials())
	t.near = neighbourhoodOf(t.policy.Include)
	return t, errors.Join(errs...)
}

// adopt takes the terms from an event that has the engagement, unless later ones have been seen.
func (w *Watcher) adopt(e *firebreakv1.Event) {
	if version := w.terms.policy.Version; version > 0 && e.GetPolicyVersion() <= version {
		return
	}
	stored := &firebreakv1.Engagement{}
	err := protojson.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(w.current.body("engagement"), stored)
	if err == nil {
		w.terms, err = compile(stored, w.override)
	} else {
		err = errors.New("its body is missing or is no engagement") // The library's own text varies between builds.
	}
	if err != nil {
		w.report(spec.Gap, fmt.Sprint("version ", e.GetPolicyVersion()), "version %d of the engagement cannot be read: %s", e.GetPolicyVersion(), err)
	}
}
