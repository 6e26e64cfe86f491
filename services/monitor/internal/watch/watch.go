// Package watch is the way into the logs. It runs the detectors over each event before it is stored, halts on
// their word, and feeds the logs to what reads them later, such as webhooks. Logs is safe for concurrent use.
package watch

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"runtime/debug"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/timeline"
)

const (
	// recentEvents is how many of a log's last events new detectors are shown, beside its landmarks.
	recentEvents = 4096
	// idleTimeout is how long a log that does not grow keeps its detectors.
	idleTimeout = 24 * time.Hour
)

// landmarks are the kinds that bear on what comes long after them.
var landmarks = []string{
	"engagement", "policy", "sandbox", "replica", "branch", "build.start", "hold.approve", "hold.deny", "hold.end", "grant", "halt", "alert",
	"callback.mint", "callback.register", "dns.answer", "gap",
}

// Logs are those of one store.
type Logs struct {
	store *evidence.Store
	index *timeline.Index
	pull  Pull
	due   chan struct{} // Wakes the halting.
	// unhalted has the error for each duty that has failed and is being tried again.
	unhalted sync.Map

	mu        sync.Mutex
	watched   map[evidence.LogName]*watched
	followers []*evidence.LogSet // Each is told of new terms.
}

// watched is one log's detectors.
type watched struct {
	users int // Guarded by the lock of Logs, as is used.
	used  time.Time

	mu sync.Mutex
	// detectors is nil until they have been shown the log.
	detectors *detect.Watcher
}

// New returns Logs that halt by pull, once Run is running.
func New(store *evidence.Store, index *timeline.Index, pull Pull) *Logs {
	return &Logs{store: store, index: index, pull: pull, due: make(chan struct{}, 1), watched: map[evidence.LogName]*watched{}}
}

// Append stores a batch together with the alerts that it raises.
func (l *Logs) Append(ctx context.Context, b evidence.Batch) error {
	if err := l.refusal(b); err != nil {
		return err
	}
	return l.with(ctx, b.Log, func(w *watched) error { return l.append(ctx, w, b) })
}

// Record appends events of the monitor's own.
func (l *Logs) Record(ctx context.Context, log evidence.LogName, events ...*firebreakv1.Event) error {
	return l.Append(ctx, evidence.Batch{Log: log, Producer: evidence.Monitor, Events: events})
}

// Raise records an alert that no detector raised, and halts if it or the engagement's terms say so.
func (l *Logs) Raise(ctx context.Context, log evidence.LogName, alert *firebreakv1.Event) error {
	return l.with(ctx, log, func(w *watched) error {
		return l.append(ctx, w, evidence.Batch{Log: log, Producer: evidence.Monitor, Events: []*firebreakv1.Event{w.detectors.Raise(alert)}})
	})
}

func (l *Logs) append(ctx context.Context, w *watched, b evidence.Batch) error {
	var newTerms, pauses, sealed bool
	b.React = func(e *firebreakv1.Event) []*firebreakv1.Event {
		newTerms, pauses, sealed = newTerms || hasTerms(e), pauses || evidence.Pauses(e), sealed || evidence.Seals(e)
		return feed(w.detectors, e)
	}
	// A caller that has gone away must not leave the detectors ahead of the log.
	err := l.store.Append(context.WithoutCancel(ctx), b)
	if err != nil || sealed {
		w.detectors = nil
	}
	if pauses {
		wait.Nudge(l.due)
	}
	if newTerms {
		l.mu.Lock()
		defer l.mu.Unlock()
		for _, changed := range l.followers {
			changed.Add(b.Log)
		}
	}
	return err
}

// feed turns a fault in a detector into a pause. A crash would come again with the same batch, and stall every engagement.
func feed(detectors *detect.Watcher, e *firebreakv1.Event) (alerts []*firebreakv1.Event) {
	defer func() {
		fault := recover()
		if fault == nil {
			return
		}
		slog.Error("a detector failed", "tenant", e.GetTenant(), "engagement", e.GetEngagement(), "event", e.GetId(), "error", fault, "stack", string(debug.Stack()))
		if e.GetAlert() == nil {
			alert := &firebreakv1.AlertDetail{Detector: "monitor", Action: pauseEngagement, Evidence: []uint64{e.GetId()}}
			alerts = []*firebreakv1.Event{{
				Kind: "alert", Sandbox: e.GetSandbox(), Reason: fmt.Sprintf("a detector failed on event %d, which is therefore unjudged", e.GetId()),
				Detail: &firebreakv1.Event_Alert{Alert: alert},
			}}
		}
	}()
	return detectors.Feed(e)
}

// with calls do alone with a log's detectors.
func (l *Logs) with(ctx context.Context, log evidence.LogName, do func(*watched) error) error {
	l.mu.Lock()
	w := l.watched[log]
	if w == nil {
		maps.DeleteFunc(l.watched, func(_ evidence.LogName, w *watched) bool { return w.users == 0 && time.Since(w.used) > idleTimeout })
		w = &watched{}
		l.watched[log] = w
	}
	w.users++
	l.mu.Unlock()

	w.mu.Lock()
	defer func() {
		l.mu.Lock()
		if w.users, w.used = w.users-1, time.Now(); w.users == 0 && w.detectors == nil {
			delete(l.watched, log)
		}
		l.mu.Unlock()
		w.mu.Unlock()
	}()
	if w.detectors == nil {
		// This may take longer than one caller waits, and the next would start again.
		detectors, err := l.warm(context.WithoutCancel(ctx), log)
		if err != nil {
			return fmt.Errorf("showing the detectors the log of %s: %w", log.Engagement, err)
		}
		w.detectors = detectors
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return do(w)
}

// warm returns detectors that know a log. What they would raise is in it already.
func (l *Logs) warm(ctx context.Context, log evidence.LogName) (*detect.Watcher, error) {
	detectors := detect.New()
	head, err := l.store.Head(ctx, log)
	if err != nil || head.Size == 0 || head.Sealed {
		return detectors, err
	}
	old := head.Size - min(head.Size, recentEvents)
	show := func(e *firebreakv1.Event) bool {
		// A body that cannot be read must not keep the log from growing. Whoever reads the log is told of it.
		if err := l.store.Fill(ctx, log, e); err != nil {
			slog.Error("cannot show the detectors a body", "tenant", log.Tenant, "engagement", log.Engagement, "error", err)
		}
		feed(detectors, e)
		return true
	}
	for _, req := range []*firebreakv1.QueryEventsRequest{{Kinds: landmarks, BeforeId: old + 1}, {AfterId: old}} {
		req.OldestFirst, req.OmitData, req.PageSize = true, true, 1000
		if err := l.index.Each(ctx, log, req, show); err != nil {
			return nil, err
		}
	}
	return detectors, nil
}
