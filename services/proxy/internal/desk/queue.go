package desk

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// stepDelay lets requests gather, so that a flood costs etcd few writes.
	stepDelay  = 20 * time.Millisecond
	retryDelay = 500 * time.Millisecond
	stallPoll  = 50 * time.Millisecond
)

// A queue is the like requests that wait on this host. One goroutine moves it on, a step at a time.
type queue struct {
	group   string
	subject policy.Subject
	wake    chan struct{}
	waiters []*waiter // Guarded by the desk's lock.

	place
	// nextID is for the hold that it may open. By it, a write whose reply was lost is recognised.
	nextID string
	// stay is for the hold in place, if there is one.
	stay *stay
}

// A place is the hold that a queue waits in.
type place struct {
	hold *firebreakv1.Hold
	// shown is nil if the hold shows a request on another host.
	shown *waiter
}

type waiter struct {
	Question
	since  time.Time
	answer chan Answer
	// gone means that its client has stopped waiting, and left that Wait has returned.
	gone, left atomic.Bool
	// joined is the hold that has counted it.
	joined string
}

// Wait returns once a question has been answered, or with ctx's error. What a grant releases cannot be sent
// during a halt or a stall, so it is kept here until that is over, and asks again if the grant has ended by then.
func (d *Desk) Wait(ctx context.Context, question Question) (Answer, error) {
	stopped := func() bool { return d.stalled() != nil || d.halts.View().On(halt.Of(question.Who)) != nil }
	for {
		answer, err := d.ask(ctx, question)
		if err != nil || answer.Grant == "" || answer.approved || !stopped() {
			return answer, err
		}
		for stopped() && wait.Sleep(ctx, stallPoll) {
		}
		if ctx.Err() == nil && d.Stands(answer.Grant) {
			return answer, nil
		}
		if answer.Shown {
			d.Report(answer.Hold, 0, nil, "it was not sent: its grant or its connection ended while traffic was stopped")
		}
		if ctx.Err() != nil {
			return Answer{}, context.Cause(ctx)
		}
	}
}

func (d *Desk) ask(ctx context.Context, question Question) (Answer, error) {
	w := &waiter{Question: question, since: time.Now(), answer: make(chan Answer, 1)}
	group := question.Subject.Group()
	metrics.HeldRequests.Add(1)
	defer metrics.HeldRequests.Add(-1)
	d.mu.Lock()
	q := d.queues[group]
	if q == nil {
		q = &queue{group: group, subject: question.Subject, wake: make(chan struct{}, 1), nextID: ids.New("hold")}
		d.queues[group] = q
		d.workers.Go(func() { d.serve(q) })
	}
	q.waiters = append(q.waiters, w)
	d.mu.Unlock()
	for gone := question.Gone; ; {
		wait.Nudge(q.wake)
		select {
		case answer := <-w.answer:
			return answer, nil
		case <-gone:
			gone = nil
			w.gone.Store(true)
		case <-ctx.Done():
			w.left.Store(true)
			wait.Nudge(q.wake)
			return Answer{}, context.Cause(ctx)
		}
	}
}

func (d *Desk) holdTimeout() time.Duration {
	return cmp.Or(d.terms.Load().engagement.GetHoldTimeout().AsDuration(), engagement.DefaultHoldTimeout)
}

func (d *Desk) serve(q *queue) {
	for {
		changed, halts := d.changed.Next(), d.halts.Changed()
		d.mu.Lock()
		waiters := slices.Clone(q.waiters)
		if len(waiters) == 0 {
			delete(d.queues, q.group)
			d.mu.Unlock()
			q.stay.end(nil)
			return
		}
		d.mu.Unlock()

		var s *step
		err := d.transact(func(tx *state.Tx, current *docket.Docket) error {
			s = &step{desk: d, queue: q, tx: tx, docket: current, halts: d.halts.View(), place: q.place, waiters: waiters, answers: map[*waiter]Answer{}}
			return s.run()
		})
		pause := retryDelay
		if err != nil {
			s = d.giveUp(q, waiters)
		} else if pause = 0; s.resting {
			pause = time.Hour
		} else if s.hold != nil && len(s.answers) == 0 {
			if pause = s.hold.GetExpireTime().AsTime().Sub(d.clock(s.hold)); d.halts.View().On(halt.Of(s.hold)) != nil {
				pause = max(pause, retryDelay)
			}
		}
		d.apply(q, s)
		select {
		case <-q.wake:
			time.Sleep(stepDelay)
		case <-changed:
		case <-halts:
		case <-time.After(pause):
		}
	}
}

// giveUp is the step for when etcd does not answer. Unanswered holds deny all the same.
func (d *Desk) giveUp(q *queue, waiters []*waiter) *step {
	s := &step{place: q.place, answers: map[*waiter]Answer{}}
	for _, w := range waiters {
		if w.left.Load() || time.Since(w.since)-d.halts.View().Idle(halt.Of(w.Who), w.since, time.Now()) > d.holdTimeout() {
			s.answers[w] = Answer{Reason: "no answer could be read in time", Hold: w.joined}
		}
	}
	if _, over := s.answers[s.shown]; over {
		s.shown = nil
	}
	return s
}

// apply does what a step decided, now that etcd has it.
func (d *Desk) apply(q *queue, s *step) {
	if s.hold.GetAbandoned() && !q.hold.GetAbandoned() && s.shown != nil {
		s.shown.Abandoned(s.hold.GetId())
	}
	q.follow(s)
	if q.place = s.place; q.hold.GetId() == q.nextID {
		q.nextID = ids.New("hold")
	}
	for _, w := range s.joined {
		w.joined = q.hold.GetId()
	}
	for _, event := range s.events {
		d.record(event)
	}
	d.mu.Lock()
	q.waiters = slices.DeleteFunc(q.waiters, func(w *waiter) bool { _, over := s.answers[w]; return over })
	d.mu.Unlock()
	for w, answer := range s.answers {
		w.answer <- answer
	}
}
