package spool

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/tracing"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// syncDelay is how long an event that nobody waits for may stay in memory.
	syncDelay = 25 * time.Millisecond
	// idleTimeout is how long a log that nobody holds keeps its file, and one that is held keeps what it has sent.
	idleTimeout = 10 * time.Second
	retryDelay  = 200 * time.Millisecond
	shipTimeout = 30 * time.Second
	batchBytes  = 1 << 20
)

var (
	errFull   = status.Error(codes.ResourceExhausted, "the engagement is stalled: its evidence spool is full")
	errUnread = status.Error(codes.Unavailable, "the engagement is stalled: the monitor is not taking its evidence")
	errClosed = status.Error(codes.Unavailable, "the service is stopping")
)

// A Log is one engagement's part of a spool.
type Log struct {
	spool              *Spool
	tenant, engagement string
	holders            int // Guarded by the spool's lock.
	cancel             context.CancelFunc
	share              *share

	dirty, urgent chan struct{} // Wake the syncer.
	progress      wait.Signal   // synced, ring.Tail or err changed.

	mu   sync.Mutex
	ring *ring
	// scratch has room for most records.
	scratch [4 << 10]byte
	// head is where the next record goes, and all before synced is on disk. Space is free only up
	// to reclaimed, the last tail that is on disk too: recovery starts reading there.
	head, synced position
	reclaimed    int64
	// Before wiped, nothing is left of what the monitor has taken. wiping means that the disk may not say so yet.
	wiped  int64
	wiping bool
	// cause is the trace of a commit that waits to be sent, and ends at causeAt.
	cause        trace.SpanContext
	causeAt      int64
	waitingSince time.Time // Since when the oldest unsent event has waited; zero if there is none.
	gap          *firebreakv1.Event
	err          error // A failed write or sync. Nothing is recorded after it.
}

// start needs the spool's lock.
func (s *Spool) start(tenant, engagement string, r *ring, head position, crashed bool) *Log {
	ctx, cancel := context.WithCancel(s.ctx)
	l := &Log{
		spool: s, tenant: tenant, engagement: engagement, cancel: cancel, share: s.join(ownerOf(tenant, engagement)),
		dirty: make(chan struct{}, 1), urgent: make(chan struct{}, 1),
		ring: r, head: head, synced: head, reclaimed: r.Tail.Offset,
	}
	if head != r.Tail {
		l.waitingSince = time.Now()
	}
	if crashed {
		l.wiped = head.Offset - r.capacity // A torn record lies after the head.
		l.gap = l.gapEvent("the service ended abruptly, so its last events may be missing")
		l.writeGap()
	}
	s.logs[fileName(tenant, engagement)] = l
	s.workers.Go(func() {
		var loops sync.WaitGroup
		loops.Go(func() { l.syncLoop(ctx) })
		l.shipLoop(ctx)
		loops.Wait()
		l.close()
	})
	return l
}

// Release undoes one Hold.
func (l *Log) Release() {
	l.spool.mu.Lock()
	defer l.spool.mu.Unlock()
	l.holders--
}

// Stalled returns why nothing new may start, or nil. It leaves a quarter of the quota for the
// events that end what has already begun.
func (l *Log) Stalled() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.err != nil:
		return l.err
	case l.head.Offset-l.reclaimed > l.ring.capacity/4*3:
		return errFull
	case !l.waitingSince.IsZero() && time.Since(l.waitingSince) > l.spool.options.StallAfter:
		return errUnread
	}
	return nil
}

// Spare reports whether the log is under a quarter full. Events that can be left out are recorded only
// then, so that they hold up no others.
func (l *Log) Spare() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.head.Offset-l.reclaimed < l.ring.capacity/4
}

// Append records an event about something that has happened. It is on disk within 100 ms. If it
// does not fit, a later gap event counts it. Append takes ownership of e.
func (l *Log) Append(e *firebreakv1.Event) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.append(e)
}

// append needs the lock.
func (l *Log) append(e *firebreakv1.Event) {
	metrics.Count(e)
	if err := l.write(e); err != nil {
		metrics.Events.Add(1, "lost")
		if l.gap == nil {
			slog.Error("evidence is being lost", "tenant", l.tenant, "engagement", l.engagement, "error", err)
			l.gap = l.gapEvent("events were lost: " + status.Convert(err).Message())
		}
		l.gap.Count += max(e.GetCount(), 1)
		wait.Nudge(l.dirty) // The syncer writes the gap once there is room.
	}
}

// Pace waits while the log is more than half full. A producer that can wait thereby goes at the
// monitor's speed, and never stalls its engagement.
func (l *Log) Pace(ctx context.Context) error { return l.whenRoomy(ctx, func() {}) }

// AppendPaced is Pace and then Append, with no other event between. It appends even if ctx ends.
func (l *Log) AppendPaced(ctx context.Context, e *firebreakv1.Event) {
	if l.whenRoomy(ctx, func() { l.append(e) }) != nil {
		l.Append(e)
	}
}

// whenRoomy calls do under the lock.
func (l *Log) whenRoomy(ctx context.Context, do func()) error {
	try := func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		roomy := l.head.Offset-l.reclaimed < l.ring.capacity/2 || l.err != nil
		if roomy {
			do()
		}
		return roomy
	}
	if try() {
		return nil
	}
	return l.progress.Until(ctx, try)
}

// Commit records an event about something that must not happen unrecorded. It returns nil only once
// the event is on disk, and refuses while the log is stalled. Commit takes ownership of e.
func (l *Log) Commit(ctx context.Context, e *firebreakv1.Event) error { return l.CommitAll(ctx, e) }

// CommitAll is Commit for several events, in order and with one sync.
func (l *Log) CommitAll(ctx context.Context, events ...*firebreakv1.Event) (err error) {
	ctx, span := tracing.Start(ctx, "evidence.commit")
	defer func() { tracing.End(span, err) }()
	err = l.Stalled()
	l.mu.Lock()
	for i := 0; i < len(events) && err == nil; i++ {
		if err = l.write(events[i]); err == nil {
			metrics.Count(events[i])
		}
	}
	if err == nil && span.IsRecording() && !l.cause.IsValid() {
		l.cause, l.causeAt = span.SpanContext(), l.head.Offset
	}
	l.mu.Unlock()
	if err != nil {
		return err
	}
	return l.Sync(ctx)
}

// Sync waits until all that has been recorded so far is on disk.
func (l *Log) Sync(ctx context.Context) error {
	return l.await(ctx, func() position { return l.synced })
}

func (l *Log) flush(ctx context.Context) error {
	return l.await(ctx, func() position { return l.ring.Tail })
}

// await waits until a position, read under the lock, has reached the present head.
func (l *Log) await(ctx context.Context, reached func() position) (err error) {
	l.mu.Lock()
	target := l.head.Offset
	l.mu.Unlock()
	wait.Nudge(l.urgent)
	waitErr := l.progress.Until(ctx, func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		if reached().Offset >= target {
			return true
		}
		err = l.err
		return err != nil
	})
	return errors.Join(err, waitErr)
}

func (l *Log) gapEvent(reason string) *firebreakv1.Event {
	return &firebreakv1.Event{Kind: "gap", Reason: reason, Time: timestamppb.Now()}
}

// writeGap and write need the lock.
func (l *Log) writeGap() {
	if l.gap != nil && l.write(l.gap) == nil {
		l.gap = nil
	}
}

func (l *Log) write(e *firebreakv1.Event) error {
	if l.err != nil {
		return l.err
	}
	if e.Time == nil {
		e.Time = timestamppb.Now()
	}
	if e.Witness == firebreakv1.Witness_WITNESS_UNSPECIFIED {
		e.Witness = firebreakv1.Witness_WITNESS_HOST
	}
	record, err := proto.MarshalOptions{}.MarshalAppend(l.scratch[:recordHeader], e)
	if err != nil {
		return err
	}
	if l.head.Offset+int64(len(record))-l.reclaimed > l.ring.capacity {
		return errFull
	}
	next, err := l.ring.write(l.head, record)
	if err != nil {
		return l.fail(err)
	}
	if l.waitingSince.IsZero() {
		l.waitingSince = time.Now()
	}
	l.head = next
	metrics.Events.Add(1, "recorded")
	wait.Nudge(l.dirty)
	return nil
}

// fail needs the lock. After a failed sync the kernel may have dropped the data, so there is no retry.
func (l *Log) fail(err error) error {
	if l.err == nil {
		slog.Error("the evidence spool failed", "tenant", l.tenant, "engagement", l.engagement, "error", err)
		l.err = status.Errorf(codes.Unavailable, "the engagement is stalled: its evidence spool failed: %v", err)
		l.progress.Notify()
	}
	return l.err
}

func (l *Log) failure() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if errors.Is(l.err, errClosed) {
		return nil
	}
	return l.err
}

func (l *Log) drained() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ring.Tail == l.head && l.gap == nil
}

func (l *Log) syncLoop(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-l.urgent:
		case <-l.dirty:
			select {
			case <-l.urgent:
			case <-time.After(syncDelay):
			}
		}
		l.mu.Lock()
		if l.ring.Tail == l.head {
			l.writeGap()
		}
		head, tail := l.head, l.ring.Tail.Offset
		idle := head == l.synced && tail == l.reclaimed && !l.wiping
		l.wiping = false
		l.mu.Unlock()
		if idle {
			continue
		}
		err := l.ring.sync()
		l.mu.Lock()
		if err != nil {
			_ = l.fail(err)
		} else if l.err == nil {
			l.synced, l.reclaimed = head, tail
			l.writeGap()
		}
		l.mu.Unlock()
		l.progress.Notify()
	}
}

func (l *Log) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.writeGap()
	err := l.ring.sync()
	if l.ring.Closed = err == nil && l.err == nil && l.gap == nil; l.ring.Closed {
		err = errors.Join(l.ring.writeHeader(), l.ring.sync())
	}
	if err = errors.Join(err, l.ring.file.Close()); err != nil {
		_ = l.fail(err)
	} else if l.err == nil {
		l.err = errClosed
	}
	l.progress.Notify()
}
