package evidence

import (
	"context"
	"math"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// captureSlack is how long before or after an exchange its packets are taken to have been captured.
const captureSlack = 5 * time.Second

// guestParts are the bodies of an exchange that its hold shows.
var guestParts = []string{"request_head", "request_body", "request_trailer", "sent", "refused"}

// traces are the other places where the log has the traffic that is being redacted: the start or the end of
// the same exchange, its hold, and its packets. No hash or search finds those, which have only a part of it, or
// have it framed or encrypted.
type traces struct {
	// exchanges has the names of the bodies that go from each.
	exchanges map[string][]string
	// holds showed one of those, and chosenHolds were chosen themselves.
	holds, chosenHolds map[heldFor]bool
	// periods has, by sandbox, when the packets passed. complete puts them in order.
	periods map[string][]period
	// full means that some were left out.
	full bool
}

type heldFor struct{ hold, sandbox string }

type period struct{ from, to time.Time }

func newTraces() *traces {
	return &traces{exchanges: map[string][]string{}, holds: map[heldFor]bool{}, chosenHolds: map[heldFor]bool{}, periods: map[string][]period{}}
}

// add takes a body that has been chosen.
func (t *traces) add(e *firebreakv1.Event, body *firebreakv1.Body) {
	id := e.GetExchange().GetId()
	switch names := t.exchanges[id]; {
	case (id == "" && e.GetKind() != "hold.open") || slices.Contains(names, body.GetName()):
	case names == nil && len(t.exchanges)+len(t.chosenHolds) == maxCompared:
		t.full = true
	case id == "":
		t.chosenHolds[heldFor{e.GetHold().GetId(), e.GetSandbox()}] = true
		t.addPeriod(e)
	default:
		t.exchanges[id] = append(names, body.GetName())
	}
}

func (t *traces) addPeriod(e *firebreakv1.Event) {
	end, took := e.GetTime().AsTime(), time.Duration(e.GetExchange().GetDurationMicros())*time.Microsecond
	t.periods[e.GetSandbox()] = append(t.periods[e.GetSandbox()], period{end.Add(-took - captureSlack), end.Add(captureSlack)})
}

// complete reads the holds and the times from all the events of the exchanges, since no one of them has all.
func (t *traces) complete(ctx context.Context, s *Store, log LogName) error {
	for _, late := range []bool{false, true} {
		if len(t.exchanges) == 0 {
			break
		}
		for r, err := range s.rows(ctx, log.part(late), Span{1, math.MaxUint64}) {
			if err != nil {
				return err
			}
			x := r.event.GetExchange()
			names := t.exchanges[x.GetId()]
			if names != nil {
				t.addPeriod(r.event)
			}
			if x.GetHold() != "" && slices.ContainsFunc(names, func(name string) bool { return slices.Contains(guestParts, name) }) {
				t.holds[heldFor{x.GetHold(), r.event.GetSandbox()}] = true
			}
		}
	}
	for _, list := range t.periods {
		slices.SortFunc(list, func(a, b period) int { return a.from.Compare(b.from) })
		for i := 1; i < len(list); i++ { // So that their ends are in order too.
			if list[i].to.Before(list[i-1].to) {
				list[i].to = list[i-1].to
			}
		}
	}
	return nil
}

// has reports whether a body is one of them.
func (t *traces) has(e *firebreakv1.Event, body *firebreakv1.Body) bool {
	switch e.GetKind() {
	case "hold.open":
		return t.holds[heldFor{e.GetHold().GetId(), e.GetSandbox()}]
	case "capture":
		list, at := t.periods[e.GetSandbox()], e.GetTime().AsTime()
		i, _ := slices.BinarySearchFunc(list, at, func(s period, at time.Time) int { return s.to.Compare(at) })
		return i < len(list) && !at.Before(list[i].from)
	}
	return slices.Contains(t.exchanges[e.GetExchange().GetId()], body.GetName())
}

// mayRepeat reports whether a body may be what a chosen hold showed. The log does not say which of the
// requests that waited in it that was.
func (t *traces) mayRepeat(e *firebreakv1.Event, body *firebreakv1.Body) bool {
	held := heldFor{e.GetExchange().GetHold(), e.GetSandbox()}
	return t.chosenHolds[held] && !t.holds[held] && slices.Contains(guestParts, body.GetName())
}
