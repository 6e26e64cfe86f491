// Package reviewer has a model read an engagement's trajectories against its rules. All that it can do with
// an answer is to record it and raise an alert: it holds nothing by which to approve or resume.
package reviewer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

const (
	// settle is the least time spent reading before a call, in which what a step has caused can join it.
	settle = time.Second
	// maxWindows may wait for the model. The oldest give way, so that verdicts stay recent enough to act on.
	maxWindows = 32
	// maxLag is how much later than its interval and timeout explain a window may be reviewed.
	maxLag = 10 * time.Minute
	// maxTries is for a window that may itself be why there is no verdict.
	maxTries = 3
)

// A Feed is a watch.Feed.
type Feed interface {
	Engagement() *firebreakv1.Engagement
	Next(context.Context, func(*firebreakv1.Event) bool) ([]*firebreakv1.Event, error)
	Done(context.Context) error
	DoneUntil(context.Context, uint64) error
	Record(context.Context, ...*firebreakv1.Event) error
	Raise(context.Context, *firebreakv1.Event) error
}

// A Reviewer is safe for concurrent use.
type Reviewer struct {
	ledger ledger
	caller outbound.Caller
}

// New returns one that keeps in a store what each engagement's reviewer has spent.
func New(store *evidence.Store, caller outbound.Caller) *Reviewer {
	return &Reviewer{ledger{store}, caller}
}

// Wants reports whether an engagement's log needs a Read.
func Wants(e *firebreakv1.Engagement) bool { return e.GetReviewer() != nil }

// A reading is the review of one log.
type reading struct {
	*Reviewer
	log  evidence.LogName
	feed Feed

	queue  queue
	sealed bool
	// missed are the windows that gave way and that the log does not tell of yet.
	missed    *window
	notBefore time.Time
	alerted   map[cause]*alerted
	// oldLimit means that the endpoint knows only OpenAI's former name for the limit on its output.
	oldLimit bool
}

// Read reviews one log until the feed ends.
func (r *Reviewer) Read(ctx context.Context, log evidence.LogName, feed Feed) error {
	var keeping sync.WaitGroup
	defer keeping.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	keeping.Go(func() { r.caller.Keep(ctx, log) })

	g := &reading{Reviewer: r, log: log, feed: feed, alerted: map[cause]*alerted{}}
	for {
		if err := g.gather(ctx); err != nil {
			return err
		}
		if g.missed != nil {
			if err := g.giveUp(ctx, g.missed, "the reviewer had fallen behind", nil); err != nil {
				return err
			}
			g.missed = nil
		}
		if !g.queue.ready() {
			return feed.Done(ctx)
		}
		if !wait.Sleep(ctx, time.Until(g.notBefore)) {
			return ctx.Err()
		}
		if err := g.review(ctx, g.queue.windows[0]); err != nil {
			// Whoever starts this again knows nothing of the interval.
			wait.Sleep(ctx, time.Until(g.notBefore))
			return err
		}
	}
}

// gather reads until a call is due, or to the end of a sealed log.
func (g *reading) gather(ctx context.Context) error {
	for until, timed := ctx, false; !g.sealed; {
		if !timed && g.queue.ready() {
			var cancel context.CancelFunc
			until, cancel = context.WithTimeout(ctx, max(settle, time.Until(g.notBefore)))
			defer cancel() // It is reached once.
			timed = true
		}
		events, err := g.feed.Next(until, isShown)
		if g.sealed = errors.Is(err, io.EOF); g.sealed || (err != nil && until.Err() != nil) {
			return ctx.Err()
		} else if err != nil {
			if err := g.fail(ctx, nil, &failure{cause: blind, reason: "it cannot read the log: " + err.Error()}); err != nil {
				return err
			}
			wait.Sleep(until, settle)
		}
		for _, e := range events {
			g.queue.add(e, int(g.feed.Engagement().GetReviewer().GetWindowBytes()))
		}
		if err := g.shed(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (g *reading) shed(ctx context.Context) error {
	if len(g.queue.windows) <= maxWindows {
		return nil
	}
	for len(g.queue.windows) > maxWindows {
		w := g.queue.pop()
		g.missed = cmp.Or(g.missed, &window{first: w.first})
		g.missed.last, g.missed.through = w.last, w.through
	}
	return g.fail(ctx, g.missed.bounds(), &failure{cause: behind, reason: fmt.Sprintf(
		"it has fallen %d windows behind, so events go unreviewed; shorten reviewer.interval, or widen reviewer.window", maxWindows)})
}

// review tries the first window once.
func (g *reading) review(ctx context.Context, w *window) error {
	terms := g.feed.Engagement().GetReviewer()
	interval := terms.GetInterval().AsDuration()
	if lag := time.Since(w.ended); lag > maxLag+interval+terms.GetTimeout().AsDuration() {
		late := &failure{cause: behind, reason: fmt.Sprintf("it has fallen behind, to what happened %s ago", lag.Round(time.Minute))}
		if err := g.fail(ctx, w.bounds(), late); err != nil {
			return err
		}
	}
	v, err := g.consult(ctx, w)
	g.notBefore = time.Now().Add(interval)
	f, failed := errors.AsType[*failure](err)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err == nil:
		return g.conclude(ctx, g.queue.pop(), v)
	case errors.Is(err, errRemoved): // The feed is about to end.
		return nil
	case !failed:
		f = &failure{cause: unusable, reason: err.Error()}
	}
	g.notBefore = time.Now().Add(max(interval, f.retryAfter))
	if err := g.fail(ctx, w.bounds(), f); err != nil {
		return err
	}
	if f.ofWindow {
		w.tries++
	}
	// A closed engagement's reviewer cannot be mended, so it is not waited for.
	for over := w.tries == maxTries; over || (g.sealed && g.queue.ready()); over = false {
		if err := g.giveUp(ctx, g.queue.pop(), f.reason, f.answer); err != nil {
			return err
		}
	}
	return nil
}
