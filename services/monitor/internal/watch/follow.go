package watch

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// A Feed is one reader's place in one log. Next and Done are for one goroutine.
type Feed struct {
	Log evidence.LogName

	logs       *Logs
	name       string
	terms      *atomic.Pointer[firebreakv1.Engagement]
	read, done uint64
}

// Engagement returns the latest version.
func (f *Feed) Engagement() *firebreakv1.Engagement { return f.terms.Load() }

// Next waits for the next events that keep accepts, and returns them with their bodies. At the end of a sealed log it returns io.EOF.
func (f *Feed) Next(ctx context.Context, keep func(*firebreakv1.Event) bool) ([]*firebreakv1.Event, error) {
	for {
		appended := f.logs.store.Appended(f.Log)
		head, err := f.logs.store.Head(ctx, f.Log)
		for err == nil && f.read < head.Size {
			events, last, err := f.logs.store.Read(ctx, f.Log, f.read, keep)
			if err != nil {
				return nil, err
			}
			if f.read = last; len(events) > 0 {
				return events, nil
			}
		}
		if err != nil {
			return nil, err
		} else if head.Sealed {
			return nil, io.EOF
		}
		select {
		case <-appended:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// Done keeps all that Next has returned from coming again after a restart.
func (f *Feed) Done(ctx context.Context) error { return f.DoneUntil(ctx, f.read) }

// DoneUntil is Done for the events up to an id.
func (f *Feed) DoneUntil(ctx context.Context, id uint64) error {
	if id <= f.done {
		return nil
	}
	err := f.logs.store.SetCursor(ctx, f.Log, f.name, id)
	if err == nil {
		f.done = id
	}
	return err
}

// Record appends events of the monitor's own to the feed's log.
func (f *Feed) Record(ctx context.Context, events ...*firebreakv1.Event) error {
	return f.logs.Record(ctx, f.Log, events...)
}

// Raise records an alert in the feed's log, and halts if it says so.
func (f *Feed) Raise(ctx context.Context, alert *firebreakv1.Event) error {
	return f.logs.Raise(ctx, f.Log, alert)
}

// A following is one run of a reader.
type following struct {
	terms  atomic.Pointer[firebreakv1.Engagement]
	during *evidence.Tenure
	stop   context.CancelFunc
	ended  chan struct{}
}

// Follow keeps one call of run going for each log that this monitor writes, and whose latest engagement wants accepts, until ctx ends.
// Its feed starts where the last one with this name was done, and never before the engagement came to be wanted.
// A run that fails is started again. One that returns nil or io.EOF is not, unless the engagement changes.
func (l *Logs) Follow(ctx context.Context, name string, wants func(*firebreakv1.Engagement) bool, run func(context.Context, *Feed) error) {
	changed := &evidence.LogSet{}
	l.mu.Lock()
	l.followers = append(l.followers, changed)
	l.mu.Unlock()
	var runs sync.WaitGroup
	defer runs.Wait()

	runs.Go(func() { l.announce(ctx, changed) })
	live := map[evidence.LogName]*following{}
	for ctx.Err() == nil {
		added := changed.Added.Next()
		maps.DeleteFunc(live, func(_ evidence.LogName, f *following) bool { return f.hasEnded() })
		for _, log := range changed.Take() {
			during := l.store.Held(log)
			if f := live[log]; f != nil && f.during != during {
				f.stop()
				<-f.ended
				delete(live, log)
			}
			if during == nil {
				continue
			}
			terms, err := l.terms(ctx, log)
			switch f := live[log]; {
			case err != nil:
				if ctx.Err() == nil {
					slog.Error("cannot read an engagement", "reader", name, "tenant", log.Tenant, "engagement", log.Engagement, "error", err)
				}
				runs.Go(func() {
					if wait.Sleep(ctx, 10*retryDelay) {
						changed.Add(log)
					}
				})
			case terms == nil || !wants(terms):
				if f != nil {
					f.stop()
					<-f.ended
					delete(live, log)
				}
			case f != nil && !f.hasEnded():
				f.terms.Store(terms)
			default:
				ctx, stop := during.During(ctx)
				f = &following{during: during, stop: stop, ended: make(chan struct{})}
				f.terms.Store(terms)
				live[log] = f
				runs.Go(func() {
					defer close(f.ended)
					defer stop()
					l.keepRunning(ctx, Feed{Log: log, logs: l, name: name, terms: &f.terms}, wants, run)
				})
			}
		}
		select {
		case <-added:
		case <-ctx.Done():
		}
	}
}

// announce adds a tenant's logs to a set whenever this monitor comes to write them, until ctx ends.
func (l *Logs) announce(ctx context.Context, to *evidence.LogSet) {
	for known := map[*evidence.Tenure]bool{}; ctx.Err() == nil; {
		changed, before := l.store.TenuresChanged(), known
		var again <-chan time.Time
		known = map[*evidence.Tenure]bool{}
		for _, t := range l.store.Tenures() {
			if known[t] = true; before[t] || (evidence.LogName{Tenant: t.Tenant}).IsAudit() {
				continue
			}
			if logs, err := l.store.Engagements(ctx, t.Tenant); err == nil {
				to.Add(logs...)
			} else {
				known[t], again = false, time.After(retryDelay)
			}
		}
		select {
		case <-changed:
		case <-again:
		case <-ctx.Done():
		}
	}
}

func (f *following) hasEnded() bool {
	select {
	case <-f.ended:
		return true
	default:
		return false
	}
}

func (l *Logs) keepRunning(ctx context.Context, blank Feed, wants func(*firebreakv1.Engagement) bool, run func(context.Context, *Feed) error) {
	for failing := false; ; failing = true {
		feed := blank
		err := feed.seek(ctx, wants)
		if err == nil {
			err = run(ctx, &feed)
		}
		if err == nil || errors.Is(err, io.EOF) || ctx.Err() != nil {
			return
		}
		if !failing {
			slog.Error("a reader of a log failed, and starts again", "reader", feed.name, "tenant", feed.Log.Tenant, "engagement", feed.Log.Engagement, "error", err)
		}
		wait.Sleep(ctx, retryDelay)
	}
}

// seek finds where a feed starts.
func (f *Feed) seek(ctx context.Context, wants func(*firebreakv1.Engagement) bool) (err error) {
	if f.done, err = f.logs.store.Cursor(ctx, f.Log, f.name); err != nil {
		return err
	}
	var since uint64
	fromTheStart := true
	err = f.logs.versions(ctx, f.Log, func(id uint64, terms *firebreakv1.Engagement) bool {
		if fromTheStart = wants(terms); fromTheStart {
			since = id - 1
		}
		return fromTheStart && since > f.done
	})
	if f.read = f.done; !fromTheStart {
		f.read = max(f.done, since)
	}
	return err
}
