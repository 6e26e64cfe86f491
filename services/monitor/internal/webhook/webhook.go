// Package webhook tells an engagement's endpoints of its holds, alerts and halts. One reader of each log
// copies those into an outbox on disk, and every endpoint is served from there at its own pace.
package webhook

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

// topics has, for each kind of event that is told of, its word in a webhook's events.
var topics = map[string]string{"hold.open": "holds", "alert": "alerts", "halt.pause": "halts", "halt.resume": "halts", "halt.kill": "halts"}

// A Feed is a watch.Feed.
type Feed interface {
	Engagement() *firebreakv1.Engagement
	Next(context.Context, func(*firebreakv1.Event) bool) ([]*firebreakv1.Event, error)
	Done(context.Context) error
}

// A Recorder appends to a log.
type Recorder func(context.Context, evidence.LogName, ...*firebreakv1.Event) error

// A Notifier is safe for concurrent use.
type Notifier struct {
	outbox outbox
	caller outbound.Caller
	record Recorder
	queued chan struct{} // Wakes Run.
}

// New returns one whose outbox is in a store.
func New(store *evidence.Store, caller outbound.Caller, record Recorder) *Notifier {
	return &Notifier{outbox: outbox{store}, caller: caller, record: record, queued: make(chan struct{}, 1)}
}

// Wants reports whether an engagement's log needs a Read.
func Wants(e *firebreakv1.Engagement) bool { return len(e.GetWebhooks()) > 0 }

// Read copies from one log to the outbox until the feed ends. It never waits for an endpoint.
func (n *Notifier) Read(ctx context.Context, log evidence.LogName, feed Feed) error {
	var keeping sync.WaitGroup
	defer keeping.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	keeping.Go(func() { n.caller.Keep(ctx, log) })

	pace := paces{}
	for {
		events, err := feed.Next(ctx, func(e *firebreakv1.Event) bool { return topics[e.GetKind()] != "" })
		if errors.Is(err, io.EOF) {
			return feed.Done(ctx)
		} else if err != nil {
			return err
		}
		var notes []note
		for _, e := range events {
			for _, w := range feed.Engagement().GetWebhooks() {
				if slices.Contains(w.GetEvents(), topics[e.GetKind()]) {
					notes = append(notes, note{endpoint{log, w.GetName()}, e, w.GetRetryFor().AsDuration()})
				}
			}
		}
		err = n.outbox.add(ctx, log, notes, pace, time.Now())
		if wait.Nudge(n.queued); err != nil {
			return err
		}
		if err := feed.Done(ctx); err != nil {
			return err
		}
	}
}
