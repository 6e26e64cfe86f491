package detect

import (
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// excusing turns a pause into an alert where a person has ruled on the deed already, or where events that
// the Watcher was not shown could have cleared it. A restarted monitor shows it only part of a long log.
type excusing struct {
	// lastID is the id of the last event. holed means that some were skipped, the latest before holeEnd.
	lastID  uint64
	holed   bool
	holeEnd time.Time
	// fresh has the VMs that have started from a template since, and so know nothing from before.
	fresh recent[string, bool]
	// shown has each hold that was seen to open, and again with each sighting in it that paused.
	shown recent[showing, bool]
}

type showing struct{ hold, detector, subject string }

// follow takes every event.
func (x *excusing) follow(o *observed) {
	lacksAnswer := o.channel == policy.ChannelTooling && slices.ContainsFunc(o.GetBodies(), func(b *firebreakv1.Body) bool {
		return (b.GetName() == "response_head" || b.GetName() == "response_body") && b.GetSize() > 0 && len(b.GetData()) == 0
	})
	if o.GetId() > x.lastID+1 || lacksAnswer {
		x.holed, x.holeEnd, x.fresh = true, o.GetTime().AsTime(), recent[string, bool]{}
	}
	switch x.lastID = o.GetId(); o.GetKind() {
	case "sandbox.create", "build.start":
		x.fresh.put(o.GetSandbox(), o.GetVm().GetSnapshot() == "")
	case "sandbox.rollback":
		x.fresh.put(o.GetSandbox(), false)
	case "hold.open":
		x.shown.put(showing{hold: o.GetHold().GetId()}, true)
	}
}

// excuse takes a sighting that would pause, and returns why it must not, or "".
func (x *excusing) excuse(s sighting, o *observed) string {
	if o.GetKind() == "hold.open" {
		x.shown.put(showing{o.GetHold().GetId(), s.detector, s.subject}, true)
		return ""
	}
	// The end of what was released needs none, since it began before the resume.
	hold := o.GetExchange().GetHold()
	released := hold != "" && (o.GetKind() == "http.request" || o.GetKind() == "stream.start") && s.detector != spec.Bypass
	if released && x.shown.get(showing{hold, s.detector, s.subject}) {
		return "that paused when it was held, and a person has released it"
	}
	var lost bool
	switch {
	case !x.holed:
	case released: // It may have paused then.
		lost = !x.shown.get(showing{hold: hold})
	case s.detector == spec.Tunnel && o.GetDns() == nil: // A host may have given it the words, at any time.
		lost = !x.fresh.get(o.GetSandbox())
	case s.detector == spec.Tunnel: // The plain names of a list may have come first.
		lost = o.began.Before(x.holeEnd.Add(tunnelWindow))
	case s.detector == spec.Coordination: // Its reader may have sent the same text.
		lost = o.began.Before(x.holeEnd.Add(noteLife))
	}
	if lost {
		return "the detectors lack earlier events, which may explain it"
	}
	return ""
}
