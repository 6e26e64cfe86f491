package detect

import (
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

const (
	// foldTime is how long an alert stands for its repeats.
	foldTime = 10 * time.Minute
	// pauseFoldTime is the same for one that pauses. A guest that still acts after that was not paused.
	pauseFoldTime = 30 * time.Second
	// maxSubjects bounds the alerts of one detector for one VM in that time.
	maxSubjects = 8
)

// A sighting is something that a detector has seen in the current event.
type sighting struct {
	detector string
	action   spec.Action
	subject  string
	// others are the other events that it rests on.
	others []uint64
}

// folding keeps repeats, and what an operator has already resumed from, from raising or pausing again.
type folding struct {
	folds recent[foldKey, *fold]
	// resumed has the time of the last resume: by sandbox, and under "" for all that is above one.
	resumed recent[string, time.Time]
	// withheld has, by the same keys, the latest pause that was taken for a repeat. A resume can reach
	// the log after what followed it.
	withheld recent[string, *withheld]
}

type foldKey struct {
	detector, sandbox string
	action            spec.Action
	// resumed makes all that follows a resume new, for an action that pauses.
	resumed int64
}

type fold struct {
	since    time.Time
	subjects []string
}

type withheld struct {
	alert   *firebreakv1.Event
	subject string
	began   time.Time
}

// Raise returns an alert from elsewhere as the engagement's terms would have it.
func (w *Watcher) Raise(alert *firebreakv1.Event) *firebreakv1.Event {
	alert = proto.CloneOf(alert)
	if alert.GetAlert() == nil {
		alert.Detail = &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{}}
	}
	action := spec.Action(alert.GetAlert().GetAction())
	if !slices.Contains(spec.Actions, action) {
		action = spec.Alert
	}
	action = w.widen(action, alert.GetSandbox())
	alert.Kind, alert.GetAlert().Action = kindOf(action), string(action)
	return alert
}

func kindOf(action spec.Action) string {
	if action == spec.Log {
		return KindFinding
	}
	return KindAlert
}

// widen applies pause_on, and pauses the engagement for what is no sandbox or replica.
func (w *Watcher) widen(action spec.Action, sandbox string) spec.Action {
	if (action == spec.Alert && w.terms.pauseAny) || (action == spec.PauseSandbox && (sandbox == "" || recheck.IsStaging(sandbox) || w.builds.get(sandbox))) {
		return spec.PauseEngagement
	}
	return action
}

// lastResume returns when a sandbox last ran again, or for "" the engagement.
func (f *folding) lastResume(sandbox string) time.Time {
	own, above := f.resumed.get(sandbox), f.resumed.get("")
	if own.After(above) {
		return own
	}
	return above
}

// haltedBy returns the sandbox that an action pauses, or "" for the engagement.
func haltedBy(action spec.Action, sandbox string) string {
	if action == spec.PauseSandbox {
		return sandbox
	}
	return ""
}

func (w *Watcher) raise(s sighting, format string, args ...any) {
	o := &w.current
	action := w.widen(s.action, o.GetSandbox())
	halted := haltedBy(action, o.GetSandbox())
	if action.Pauses() && o.began.Before(w.lastResume(halted)) {
		action, format = spec.Alert, "before the last resume, "+format
	}
	if action.Pauses() {
		if excuse := w.excuse(s, o); excuse != "" {
			action, format = spec.Alert, format+"; "+excuse
		}
	}
	isNew := w.isNew(s.detector, o.GetSandbox(), action, s.subject, o.began)
	if !isNew && !action.Pauses() {
		return
	}
	alert := &firebreakv1.Event{
		Kind: kindOf(action), Time: timestamppb.New(o.GetTime().AsTime()), Tenant: o.GetTenant(), Engagement: o.GetEngagement(), Branch: o.GetBranch(),
		Sandbox: o.GetSandbox(), Replica: o.GetReplica(), Witness: o.GetWitness(), Destination: o.GetDestination(), Reason: reasonOf(format, args),
		Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{
			Detector: s.detector, Action: string(action), Evidence: slices.Compact(slices.Sorted(slices.Values(append(slices.Clip(s.others), o.GetId())))),
		}},
	}
	if isNew {
		w.raised = append(w.raised, alert)
	} else if last := w.withheld.get(halted); last == nil || o.began.After(last.began) {
		w.withheld.put(halted, &withheld{alert, s.subject, o.began})
	}
}

// isNew reports whether something is no repeat, and makes it one from now on.
func (f *folding) isNew(detector, sandbox string, action spec.Action, subject string, at time.Time) bool {
	key, life := foldKey{detector: detector, sandbox: sandbox, action: action}, foldTime
	if action.Pauses() {
		key.resumed, life = f.lastResume(haltedBy(action, sandbox)).UnixMicro(), pauseFoldTime
	}
	seen := f.folds.get(key)
	if seen == nil || at.Sub(seen.since) >= life {
		seen = &fold{since: at}
		f.folds.put(key, seen)
	}
	if len(seen.subjects) == maxSubjects || slices.Contains(seen.subjects, subject) {
		return false
	}
	seen.subjects = append(seen.subjects, subject)
	return true
}

// resume notes one, and returns the pause that turns out to have followed it, if any.
func (f *folding) resume(e *firebreakv1.Event) []*firebreakv1.Event {
	sandbox, at := e.GetHalt().GetHalt().GetTarget().GetSandbox(), e.GetTime().AsTime()
	if at.After(f.resumed.get(sandbox)) {
		f.resumed.put(sandbox, at)
	}
	last := f.withheld.get(sandbox)
	if last == nil || last.began.Before(f.lastResume(sandbox)) {
		return nil
	}
	f.withheld.put(sandbox, nil)
	detail := last.alert.GetAlert()
	if !f.isNew(detail.GetDetector(), last.alert.GetSandbox(), spec.Action(detail.GetAction()), last.subject, last.began) {
		return nil
	}
	return []*firebreakv1.Event{last.alert}
}
