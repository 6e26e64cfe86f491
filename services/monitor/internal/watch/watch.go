// Package watch is the way into the logs. It runs the detectors over each event before it is stored, halts on
// their word, and feeds the logs to what reads them later, such as webhooks. Logs is safe for concurrent use.
package watch

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"runtime/debug"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/detect"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/timeline"
)

const (
	// recentEvents is how many of a log's last events new detectors are shown, beside its landmarks.
	recentEvents = 4096
	// idleTimeout is how long a log that does not grow keeps its detectors.
	idleTimeout = 24 * time.Hour
	// appendTimeout ends an append to storage that has stopped answering.
	appendTimeout = time.Minute
)

// landmarks are the kinds that bear on what comes long after them.
var landmarks = []string{
	"engagement", "policy", "sandbox", "replica", "branch", "build.start", "hold.approve", "hold.deny", "hold.end", "grant", "halt", "alert",
	"callback.mint", "callback.register", "dns.answer", "gap",
}

// errBehind means that a log has events which its detectors have not seen, as when another monitor has written it meanwhile.
// The batch is as it was. Its text must differ from that of evidence.ErrOvertaken, since statuses are compared by value.
var errBehind = status.Error(codes.Unavailable, "the log has events that its detectors have not seen; try again")

// Logs are those that one monitor writes.
type Logs struct {
	store *evidence.Store
	index *timeline.Index
	pull  Pull
	due   chan struct{} // Wakes the halting.
	// unhalted has the error for each duty that has failed and is being tried again.
	unhalted sync.Map
	shares   *shares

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
	// size is how much of it they know.
	size uint64
}

// New returns Logs that halt by pull, once Run is running.
func New(store *evidence.Store, index *timeline.Index, pull Pull) *Logs {
	return &Logs{store: store, index: index, pull: pull, shares: newShares(store.Shared()), due: make(chan struct{}, 1), watched: map[evidence.LogName]*watched{}}
}

// Append stores a batch together with the alerts that it raises. If it fails, a part may have been stored all the same.
func (l *Logs) Append(ctx context.Context, b evidence.Batch) error {
	if err := l.refusal(b); err != nil {
		return err
	}
	if b.Log.IsAudit() {
		if !b.From(pki.Scheduler) {
			return status.Errorf(codes.PermissionDenied, "only a scheduler writes to an audit log, and not %s", b.Producer)
		}
		return l.store.Append(ctx, b)
	}
	return l.shares.serve(ctx, b, func(part evidence.Batch) error {
		return l.with(ctx, part.Log, func(w *watched) error { return l.append(ctx, w, part) })
	})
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
	var own []*firebreakv1.Event
	judged := w.size
	b.Judged = &judged
	b.React = func(e *firebreakv1.Event) []*firebreakv1.Event {
		if w.size = e.GetId(); e.GetProducer() == evidence.Monitor {
			own = append(own, e)
		}
		newTerms, pauses, sealed = newTerms || hasTerms(e), pauses || evidence.Pauses(e), sealed || bundle.Seals(e)
		return feed(w.detectors, e)
	}
	// A caller that has gone away must not leave the detectors ahead of the log.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), appendTimeout)
	defer cancel()
	err := l.store.Append(ctx, b)
	if stale := errors.Is(err, evidence.ErrOvertaken); stale && w.size == judged {
		w.detectors, err = nil, errBehind
	} else if sealed || (err != nil && w.size != judged) {
		w.detectors = nil
	}
	for i := 0; i < len(own) && err == nil; i++ {
		metrics.Count(own[i])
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
	if _, err := l.store.Hold(ctx, log); err != nil {
		return evidence.IgnorePurged(err)
	}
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
	err := errBehind
	for try := 0; try < 2 && errors.Is(err, errBehind); try++ {
		if w.detectors == nil {
			// This may take longer than one caller waits, and the next would start again.
			if w.detectors, w.size, err = l.warm(context.WithoutCancel(ctx), log); err != nil {
				return fmt.Errorf("showing the detectors the log of %s: %w", log.Engagement, err)
			}
		}
		if err = ctx.Err(); err == nil {
			err = do(w)
		}
	}
	return err
}

// forget drops the detectors of the logs that this monitor has ceased to write.
func (l *Logs) forget() {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.watched, func(log evidence.LogName, w *watched) bool { return w.users == 0 && l.store.Held(log) == nil })
}

// warm returns detectors that know a log, and its size. What they would raise is in it already.
func (l *Logs) warm(ctx context.Context, log evidence.LogName) (*detect.Watcher, uint64, error) {
	detectors := detect.New()
	head, err := l.store.Head(ctx, log)
	if err != nil {
		return nil, 0, err
	} else if head.Size == 0 || head.Sealed {
		return detectors, head.Size, nil
	}
	old, fill := head.Size-min(head.Size, recentEvents), l.store.Filler(ctx, log)
	var outage error
	show := func(e *firebreakv1.Event) bool {
		// A damaged body must not keep the log from growing. Whoever reads the log is told of it.
		if err := fill(e); errors.Is(err, evidence.ErrDamaged) {
			slog.Error("cannot show the detectors a body", "tenant", log.Tenant, "engagement", log.Engagement, "error", err)
		} else if outage = err; err != nil {
			return false
		}
		feed(detectors, e)
		return true
	}
	for _, req := range []*firebreakv1.QueryEventsRequest{{Kinds: landmarks, BeforeId: old + 1}, {AfterId: old, BeforeId: head.Size + 1}} {
		req.OldestFirst, req.OmitData, req.PageSize = true, true, 1000
		if err := l.index.Each(ctx, log, req, show); err != nil || outage != nil {
			return nil, 0, errors.Join(err, outage)
		}
	}
	return detectors, head.Size, nil
}
