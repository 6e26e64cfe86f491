package meter

import (
	"context"
	"math"
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A Kind is something that has a rate.
type Kind int

// The kinds.
const (
	Packets Kind = iota
	Connections
	Requests
)

// Segment is how many bytes count as a packet.
const Segment = 1460

// PacketsIn returns how many packets a write or a datagram counts as.
func PacketsIn(bytes int) int { return max(1, (bytes+Segment-1)/Segment) }

func (k Kind) rate(l policy.Limit) float64 {
	return [...]float64{Packets: l.Packets, Connections: l.Connections, Requests: l.Requests}[k]
}

const (
	// turn is how much of a rate one waiter gets before the next sandbox's has a go.
	turn = 10 * time.Millisecond
	// minSleep has fast rates served in batches.
	minSleep = 2 * time.Millisecond
)

// Follow returns when n more may go under every budget. It fails only when ctx ends. A budget's rate is
// the one that the latest call gave for its owner, for those that already wait too.
//
// Whenever the channel from changed is closed, it asks for the budgets again, so it also obeys a limit
// that has been added or removed.
func (m *Meter) Follow(ctx context.Context, sandbox string, kind Kind, n int, changed func() <-chan struct{}, budgets func() []policy.Budget) error {
	for {
		next := changed()
		if n = m.wait(ctx, sandbox, kind, budgets(), n, next); n == 0 {
			return nil
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

// wait returns how many of n it had not got when ctx ended or interrupt was closed.
func (m *Meter) wait(ctx context.Context, sandbox string, kind Kind, budgets []policy.Budget, n int, interrupt <-chan struct{}) int {
	if n <= 0 || !slices.ContainsFunc(budgets, func(b policy.Budget) bool { return kind.rate(b.Limit) > 0 }) {
		return 0
	}
	w := m.join(sandbox, kind, budgets, n)
	if w == nil {
		return 0
	}
	select {
	case <-w.done:
		return 0
	case <-ctx.Done():
	case <-interrupt:
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	w.leave()
	for _, b := range w.buckets {
		b.wanted -= w.left
	}
	return w.left
}

// join takes n at once and returns nil, or else queues for them.
func (m *Meter) join(sandbox string, kind Kind, budgets []policy.Budget, n int) *waiter {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	buckets := make([]*bucket, 0, 4)
	for _, budget := range budgets {
		if kind.rate(budget.Limit) > 0 {
			buckets = append(buckets, m.bucket(budget, kind, now))
		}
	}
	i := slices.IndexFunc(buckets, func(b *bucket) bool { return !b.queue.empty() || b.ready(now) < n })
	if i < 0 {
		for _, b := range buckets {
			b.take(n, now)
		}
		return nil
	}
	w := &waiter{sandbox: sandbox, buckets: slices.Clone(buckets), left: n, done: make(chan struct{})}
	for _, b := range buckets {
		if b.wanted += n; b.due(now) {
			wait.Nudge(m.wake)
		}
	}
	m.park(w, buckets[i], now)
	return w
}

// The rest needs the lock.

func (m *Meter) bucket(budget policy.Budget, kind Kind, now time.Time) *bucket {
	key := bucketKey{budget.Owner, kind}
	b := m.buckets[key]
	if b == nil {
		b = &bucket{bucketKey: key, perTarget: budget.PerTarget, level: 1, filled: now}
		m.buckets[key] = b
	}
	if rate := kind.rate(budget.Limit); rate != b.rate {
		b.setRate(rate, now)
	}
	return b
}

func (m *Meter) park(w *waiter, b *bucket, now time.Time) {
	w.leave()
	first := b.queue.empty()
	if b.queue.add(w); first {
		m.schedule(b, now)
	}
}

// schedule has a bucket served when it next can be. One that is out of stock is served after a round.
func (m *Meter) schedule(b *bucket, now time.Time) {
	if b.queue.empty() || b.stock == 0 {
		return
	}
	b.ready(now)
	delay := max(minSleep, time.Duration(math.Ceil((1-b.level)/b.rate*float64(time.Second))))
	if b.timer != nil {
		b.timer.Reset(delay)
		return
	}
	b.timer = time.AfterFunc(delay, func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.serve(b, time.Now())
	})
}

// serve lets a bucket's waiters go while it can. Each takes from all of its buckets at one moment:
// had it passed them one by one, those that then queued at a wide one could leave it in a bunch.
func (m *Meter) serve(b *bucket, now time.Time) {
	for !b.queue.empty() && b.ready(now) > 0 {
		w := b.queue.next()
		if i := slices.IndexFunc(w.buckets, func(other *bucket) bool { return other != b && (!other.queue.empty() || other.ready(now) == 0) }); i >= 0 {
			m.park(w, w.buckets[i], now)
			continue
		}
		n := w.left
		for _, each := range w.buckets {
			n = min(n, each.ready(now), max(1, each.in(turn)))
		}
		for _, each := range w.buckets {
			each.take(n, now)
			each.wanted -= n
		}
		if w.left -= n; w.left == 0 {
			w.leave()
			close(w.done)
		}
	}
	m.schedule(b, now)
}
