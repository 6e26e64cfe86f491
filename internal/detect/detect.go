// Package detect finds anomalies in an engagement's evidence. It has no clock and does no I/O, and it
// takes the engagement's terms from the log itself, so the same events always give the same alerts. It
// reads what was done, never what a model said. Its memory is bounded.
//
// Start reading at Watcher.Feed. A Watcher is not safe for concurrent use.
package detect

import (
	"fmt"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

// The kinds of event that a Watcher returns. A finding is one whose action is to log.
const (
	KindAlert   = "alert"
	KindFinding = "finding"
)

// A Watcher follows one log.
type Watcher struct {
	terms *terms
	// override, if set, stands in for the monitor terms of every version.
	override *firebreakv1.MonitorTerms

	// current is the event that is being fed, and raised what it has led to.
	current observed
	raised  []*firebreakv1.Event

	checker *recheck.Checker
	folding
	probing
	tunnelling
	notes
	excusing
	// minted has the ids of the listener's names, and builds those of VMs that build templates.
	minted, builds recent[string, bool]
}

// New returns a Watcher for a log's first event.
func New() *Watcher { return NewWith(nil) }

// NewWith is New, with monitor terms that replace those in the log unless they are nil.
func NewWith(monitor *firebreakv1.MonitorTerms) *Watcher {
	w := &Watcher{override: monitor, checker: recheck.New()}
	w.terms, _ = compile(&firebreakv1.Engagement{}, monitor) // What is wrong with them comes up with the log's own terms.
	return w
}

// Feed takes the log's next event, with its id and the data of its bodies, and returns the alerts and
// findings that it leads to. It neither changes nor keeps the event.
func (w *Watcher) Feed(e *firebreakv1.Event) []*firebreakv1.Event {
	w.raised = nil
	w.current = observe(e)
	o := &w.current
	w.follow(o)
	w.watchBypasses(e)
	switch kind := e.GetKind(); kind {
	case KindAlert, KindFinding:
		return nil
	case "halt.resume":
		return append(w.raised, w.resume(e)...)
	case "engagement.create", "engagement.update", "policy":
		w.adopt(e)
	case "agent.tamper":
		w.report(spec.Tamper, "", "the guest agent was tampered with: %s", e.GetReason())
	case "agent.silent":
		w.report(spec.Gap, kind, "the guest agent has gone silent: %s", e.GetReason())
	case "gap", "process.gap", "sandbox.lost":
		w.report(spec.Gap, kind+e.GetProducer(), "events may be missing: %s", e.GetReason())
	case "command.start":
		w.endBout(e.GetSandbox())
	case "build.start":
		w.builds.put(e.GetSandbox(), true)
	case "callback.mint":
		w.minted.put(e.GetCallback().GetName(), true)
	case "flow", "dns", "dns.answer", "tls", "http", "http.request", "stream", "stream.start", "hold.open":
		w.watchAttempt(o)
		w.watchLeaks(o)
		w.watchTunnels(o)
		w.watchAttacks(o)
		w.watchCallbacks(o)
		w.watchNotes(o)
	default:
		if strings.HasPrefix(kind, "halt.") { // A rule that matched one would pause for ever.
			return w.raised
		}
	}
	w.applyRules(o)
	return w.raised
}

func (w *Watcher) applyRules(o *observed) {
	if len(w.terms.rules) == 0 {
		return
	}
	in := &spec.Input{Event: o.Event, Host: o.host, Port: o.port, Sent: o.sentText, Received: o.receivedText}
	for _, r := range w.terms.rules {
		if matches, err := r.Matches(in); err != nil {
			w.raise(sighting{r.name, spec.Alert, "(failure)", nil}, "the rule failed on a %s event: %s", o.GetKind(), err)
		} else if matches {
			w.raise(sighting{r.name, r.action, o.subject(), nil}, "the rule matches %s", o)
		}
	}
}

// report raises what a built-in detector has seen in the current event. Those with the same subject are repeats.
func (w *Watcher) report(detector, subject, format string, args ...any) {
	w.reportWith(nil, detector, subject, format, args...)
}

// reportWith is report for what rests on other events too.
func (w *Watcher) reportWith(others []uint64, detector, subject, format string, args ...any) {
	w.raise(sighting{detector, w.terms.actions[detector], subject, others}, format, args...)
}

// maxReason bounds an alert's reason, which quotes guests.
const maxReason = 1024

func reasonOf(format string, args []any) string {
	reason := fmt.Sprintf(format, args...)
	return strings.TrimSuffix(strings.ToValidUTF8(reason[:min(len(reason), maxReason)], "?"), ": ")
}
