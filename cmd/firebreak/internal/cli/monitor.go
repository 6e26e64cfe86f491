package cli

import (
	"maps"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// monitorOf describes where an engagement departs from the monitor's defaults, a term a line.
func monitorOf(e *firebreakv1.Engagement) (lines []string) {
	terms := e.GetMonitor()
	lines = details("pause on", terms.GetPauseOn())
	for _, name := range slices.Sorted(maps.Keys(terms.GetDetectors())) {
		lines = append(lines, details("detector", name+": "+terms.GetDetectors()[name])...)
	}
	for _, rule := range terms.GetRules() {
		lines = append(lines, details("monitor rule", rule.GetName()+": "+rule.GetAction()+" when "+rule.GetWhen())...)
	}
	lines = append(lines, detailsOf("canary", terms.GetCanaries())...)
	if terms.GetSnapshot() {
		lines = append(lines, details("on a pause", "take forensic snapshots")...)
	}
	return lines
}
