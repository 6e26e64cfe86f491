package desk

import (
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// maxURL bounds what a hold says of a URL. The request that it shows has all of it.
const maxURL = 2048

// maxJoined bounds the sandboxes that a hold names.
const maxJoined = 256

// unanswered is the note of a hold that has timed out, and what its requests are told.
const unanswered = "nobody answered in time"

// A step is one transaction of a queue. It may be run again, so it changes nothing but itself.
type step struct {
	desk    *Desk
	queue   *queue
	tx      *state.Tx
	docket  *docket.Docket
	halts   *halt.View
	waiters []*waiter

	place
	// resting means that there is no hold, and that all who wait are paused.
	resting bool
	answers map[*waiter]Answer
	joined  []*waiter
	events  []*firebreakv1.Event
	// opened is for the hold that it opened, and seen is the queue's hold as it read and left it.
	opened *stay
	seen   *firebreakv1.Hold
}

// run ends a hold or opens one, never both.
func (s *step) run() error {
	if s.hold != nil {
		h, err := s.docket.Hold(s.hold.GetId())
		if state.IgnoreNotFound(err) != nil {
			return err
		}
		switch s.hold, s.seen = h, h; {
		case docket.Overdue(h, s.desk.clock(h)):
			s.end(docket.TimedOut, unanswered)
		case h.GetState() == docket.Pending && s.shown != nil && s.shown.left.Load():
			s.end(docket.Withdrawn, "its sandbox has ended, or the engagement has changed")
		}
		if h.GetState() != docket.Pending {
			s.passOnOutcome()
			return nil
		}
	}
	purse, err := s.desk.openPurse(s.tx, s.docket)
	if err != nil {
		return err
	}
	var waiting []*waiter
	paused := false
	for _, w := range s.waiters {
		if w.left.Load() && w != s.shown {
			s.answers[w] = Answer{}
		} else if w.gone.Load() && w != s.shown && w.joined != "" {
			s.answers[w] = Answer{Reason: "the client stopped waiting", Hold: w.joined}
		} else if s.isPaused(w) {
			paused = true
		} else if grant := purse.take(s.queue.subject, s.queue.group, w.Cost); grant != "" {
			s.answers[w] = Answer{Released: true, Hold: w.joined, Grant: grant, Shown: w == s.shown}
		} else {
			waiting = append(waiting, w)
		}
	}
	s.desk.closePurse(s.tx, purse)
	if answer, released := s.answers[s.shown]; released {
		s.hold.Grant = answer.Grant
		s.end(docket.Approved, "a grant released it")
		s.place = place{}
		return nil
	}
	switch {
	case len(waiting) > 0:
		return s.wait(waiting)
	case paused:
		s.resting = s.hold == nil
	default:
		s.place = place{}
	}
	return nil
}

// isPaused reports whether a request is set aside until a resume: it takes no grant, joins no hold and does not time out.
func (s *step) isPaused(w *waiter) bool { return s.halts.On(halt.Of(w.Who)) != nil }

func (s *step) end(outcome firebreakv1.HoldState, note string) {
	s.hold.Note = note
	s.docket.End(s.hold, outcome)
	s.docket.Save()
	s.events = append(s.events, docket.Event("hold.end", s.hold))
}

// passOnOutcome answers those that a hold's end settles. The others ask again.
func (s *step) passOnOutcome() {
	h := s.hold
	for _, w := range s.waiters {
		switch {
		case h == nil || w.joined != h.GetId():
		case h.GetState() == docket.Approved && w == s.shown:
			s.answers[w] = Answer{Released: true, Hold: h.GetId(), Grant: h.GetGrant(), Shown: true, approved: h.GetDecidedBy() != ""}
		case h.GetState() == docket.Denied:
			s.answers[w] = Answer{Hold: h.GetId(), Reason: strings.TrimSuffix("a person denied it: "+h.GetNote(), ": ")}
		case h.GetState() == docket.TimedOut && (w == s.shown || !s.isPaused(w)):
			s.answers[w] = Answer{Hold: h.GetId(), Reason: unanswered}
		}
	}
	s.place = place{}
}

// wait counts requests into the group's hold, which it opens if there is none.
func (s *step) wait(waiting []*waiter) (err error) {
	pending := s.docket.GetPending()[s.queue.group]
	if full := s.docket.Full(s.queue.subject.FromTarget); full != "" && s.hold == nil && pending == nil {
		return s.makeRoom(waiting, full)
	}
	switch {
	case s.hold != nil:
	case pending == nil:
		s.open(waiting[0])
	default:
		if s.hold, err = s.docket.Hold(pending.GetId()); err != nil {
			return err
		}
		// Ours, though we never heard so. Which request it shows is not sure, so none is sent for it.
		if pending.GetId() == s.queue.nextID {
			s.end(docket.Withdrawn, "it was opened while etcd did not answer")
			return nil
		}
		if docket.Overdue(s.hold, s.desk.clock(s.hold)) {
			s.end(docket.TimedOut, unanswered)
			s.place = place{}
			return nil
		}
	}
	if s.halts.On(halt.Of(s.hold)) != nil { // It could neither be approved nor time out.
		s.end(docket.Withdrawn, "its sandbox is paused, and another has a like request; it asks again when it is resumed")
		s.place = place{}
		return nil
	}
	s.joined = slices.DeleteFunc(waiting, func(w *waiter) bool { return w.joined == s.hold.GetId() })
	abandoned := s.shown != nil && s.shown.gone.Load() && !s.hold.GetAbandoned()
	if len(s.joined) == 0 && !abandoned {
		return nil
	}
	s.hold.Count += uint64(len(s.joined))
	for _, w := range s.joined {
		others := s.hold.GetJoinedSandboxes()
		if id := w.Who.GetSandbox(); id != s.hold.GetSandbox() && len(others) < maxJoined && !slices.Contains(others, id) {
			s.hold.JoinedSandboxes = append(s.hold.JoinedSandboxes, id)
		}
	}
	s.hold.Abandoned = s.hold.GetAbandoned() || abandoned
	if pending == nil {
		s.docket.Open(s.hold, &meshv1.HoldContent{Engagement: s.desk.key[1], Group: s.queue.group, Request: s.shown.Shown})
		s.docket.Save()
	} else {
		s.desk.store.Holds.Write(s.tx, docket.KeyOf(s.hold), s.hold)
	}
	return nil
}

func (s *step) open(w *waiter) {
	now, text := time.Now(), func(s string) string { return strings.ToValidUTF8(s[:min(len(s), maxURL)], "?") }
	s.shown, s.hold = w, &firebreakv1.Hold{
		Id: s.queue.nextID, Tenant: s.desk.key[0], Engagement: s.desk.key[1], Sandbox: w.Who.GetSandbox(), State: docket.Pending,
		Channel: string(w.Subject.Channel), Method: text(w.Subject.Method), Url: text(w.Subject.URL()), Reason: text(w.Reason), Partial: w.Partial,
		Replica: w.Who.GetReplica(), FromTarget: w.Subject.FromTarget,
		CreateTime: timestamppb.New(now), ExpireTime: timestamppb.New(now.Add(s.desk.holdTimeout())),
	}
	s.opened = beginStay(s.hold)
	event := docket.Event("hold.open", s.hold)
	event.Verdict, event.Reason, event.Branch, event.PolicyVersion = string(policy.Hold), s.hold.GetReason(), w.Who.GetBranch(), w.Version
	event.Serving = w.Serving
	event.Destination = net.JoinHostPort(w.Subject.Host, strconv.Itoa(int(w.Subject.Port)))
	event.Bodies = []*firebreakv1.Body{spool.BodyOf("request", w.Shown, len(w.Shown))}
	s.events = append(s.events, event)
}

// makeRoom ends a hold whose time is over, or else refuses those that want its place.
func (s *step) makeRoom(waiting []*waiter, why string) error {
	for _, other := range s.docket.GetPending() {
		if time.Now().After(other.GetExpireTime().AsTime()) {
			h, err := s.docket.Hold(other.GetId())
			if err == nil && !docket.Overdue(h, s.desk.clock(h)) {
				continue
			}
			if s.hold = h; err == nil {
				s.end(docket.TimedOut, unanswered)
			}
			s.place = place{}
			return err
		}
	}
	for _, w := range waiting {
		s.answers[w] = Answer{Reason: why}
	}
	return nil
}
