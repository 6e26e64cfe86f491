package recheck

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A halt is one that a producer has said that it enforces. Only its own events are judged by that, since
// no other's are in order with them, or by the same clock.
type halt struct {
	id      string
	target  *firebreakv1.HaltTarget
	sandbox string
	since   time.Time
}

func (c *Checker) enforce(e *firebreakv1.Event) {
	about := e.GetHalt().GetHalt()
	h := halt{about.GetId(), proto.CloneOf(about.GetTarget()), cmp.Or(about.GetTarget().GetSandbox(), e.GetSandbox()), e.GetTime().AsTime()}
	if list := c.halts[e.GetProducer()]; len(list) < maxHalts && len(c.halts) < maxHalts {
		c.halts[e.GetProducer()] = append(list, h)
	}
}

func (c *Checker) lift(e *firebreakv1.Event) {
	about := e.GetHalt().GetHalt()
	if list, ok := c.halts[e.GetProducer()]; ok {
		c.halts[e.GetProducer()] = slices.DeleteFunc(list, func(h halt) bool {
			return about == nil || h.id == about.GetId() || proto.Equal(h.target, about.GetTarget())
		})
	}
}

// halted reports whether traffic began well after its host had halted it.
func (c *Checker) halted(e *firebreakv1.Event, began time.Time) bool {
	return slices.ContainsFunc(c.halts[e.GetProducer()], func(h halt) bool {
		return (h.sandbox == "" || h.sandbox == e.GetSandbox()) && began.After(h.since.Add(Slack))
	})
}
