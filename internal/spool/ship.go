package spool

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// shipLoop sends only what is on disk. Otherwise a crash could reuse the number of an event that
// the monitor already has, and the new event would be dropped as a repeat.
func (l *Log) shipLoop(ctx context.Context) {
	failing := false
	for ctx.Err() == nil {
		idle, cancel := context.WithTimeout(ctx, idleTimeout)
		err := l.progress.Until(idle, func() bool {
			l.mu.Lock()
			defer l.mu.Unlock()
			return l.ring.Tail != l.synced
		})
		cancel()
		if err != nil {
			if ctx.Err() == nil && !l.spool.retire(l) {
				l.wipe()
			}
			continue
		}
		if err = l.ship(ctx); err != nil {
			metrics.SendFailures.Add(1)
			if !failing && ctx.Err() == nil {
				slog.Warn("cannot send evidence; it is kept", "tenant", l.tenant, "engagement", l.engagement, "error", err)
			}
			wait.Sleep(ctx, retryDelay)
		}
		failing = err != nil
	}
}

func (l *Log) ship(ctx context.Context) error {
	from, to, done, err := l.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	batch := &meshv1.IngestRequest{Tenant: l.tenant, Engagement: l.engagement, Stream: string(l.ring.Stream[:]), FirstSequence: from.Sequence}
	at := from
	for records := l.ring.cursor(from, to.Offset-from.Offset); at != to && at.Offset-from.Offset < batchBytes; at = records.position {
		data, err := records.next()
		event := &firebreakv1.Event{}
		if err == nil {
			err = proto.Unmarshal(data, event)
		}
		if err != nil {
			return fmt.Errorf("reading event %d: %w", at.Sequence, err)
		}
		batch.Events = append(batch.Events, event)
	}
	ctx, cancel := context.WithTimeout(trace.ContextWithSpanContext(ctx, l.takeCause(at)), shipTimeout)
	defer cancel()
	if _, err := l.spool.monitor.Ingest(ctx, batch); err != nil {
		return err
	}
	metrics.Events.Add(uint64(len(batch.GetEvents())), "sent")
	l.spool.sent.Notify()

	l.mu.Lock()
	defer l.mu.Unlock()
	l.ring.Tail, l.waitingSince = at, time.Time{}
	if at != l.head {
		l.waitingSince = time.Now()
	}
	if err := l.ring.writeHeader(); err != nil {
		return l.fail(err)
	}
	wait.Nudge(l.dirty)
	l.progress.Notify()
	return nil
}

// takeCause returns the trace that a batch belongs to, if any. It does so once, so that retries add no spans.
func (l *Log) takeCause(end position) (cause trace.SpanContext) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.causeAt <= end.Offset {
		cause, l.cause = l.cause, cause
	}
	return cause
}
