package state

import (
	"context"
	"errors"
	"iter"
	"sync"
	"sync/atomic"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// A read goes to etcd by itself once it has waited answerPatience for etcd's revision, or watchPatience for the copies to reach that.
	answerPatience, watchPatience = 500 * time.Millisecond, 50 * time.Millisecond
	// smallRecord is the most that is kept of a record that can be large.
	smallRecord = 16 << 10
)

// A cache is what all calls to etcd go through. Once it is started, it has copies of the tables that a scheduler reads
// most, which one watch keeps current. It makes no read staler: a Get still asks etcd for its revision, but those
// that come together ask once.
type cache struct {
	client *clientv3.Client
	// copies, by their tables' prefixes, are fixed once the Store is open.
	copies map[string]*tableCopy
	start  sync.Once

	// seen is the highest revision that any call of the Store has been told of.
	seen atomic.Int64
	// revision is the one that the copies have all of, or 0 if they are of no use.
	revision atomic.Int64
	// overdue is one that a read has waited for in vain. Until it comes, no other does.
	overdue  atomic.Int64
	advanced wait.Signal
	mu       sync.RWMutex // For the copies.

	// next is the question to etcd that has not been put yet, if anyone waits for one.
	next  atomic.Pointer[question]
	asked chan struct{}
}

// A question is what etcd's revision is.
type question struct {
	done     chan struct{}
	answered bool
}

type tableCopy struct {
	decode func(key, value []byte) (proto.Message, error)
	// maxBytes, if not 0, leaves larger records to etcd.
	maxBytes  int
	entries   map[string]cached // By path.
	followers []func(old, now proto.Message)
}

// A cached record is never changed. It is nil if it is too large, or cannot be read.
type cached struct {
	record   proto.Message
	revision int64
}

// cached adds a table to those that the cache copies.
func (t Table[T]) cached(maxBytes int) Table[T] {
	t.copy = &tableCopy{maxBytes: maxBytes, entries: map[string]cached{}}
	t.copy.decode = func(key, value []byte) (proto.Message, error) { return t.decode(key, value) }
	t.cache.copies[t.prefix] = t.copy
	return t
}

// StartCache keeps copies of some tables until the Store is closed. It needs a scheduler's right to read all of etcd.
func (s *Store) StartCache() { s.cache.run() }

func (c *cache) run() {
	c.start.Do(func() {
		go c.follow(c.client.Ctx())
		go c.answer(c.client.Ctx())
	})
}

func (c *cache) see(revision int64) {
	for old := c.seen.Load(); revision > old && !c.seen.CompareAndSwap(old, revision); old = c.seen.Load() {
	}
}

// confirm reports whether seen has reached what etcd had when it was called.
func (c *cache) confirm(ctx context.Context) bool {
	if c.revision.Load() == 0 {
		return false
	}
	q := c.next.Load()
	for ; q == nil; q = c.next.Load() {
		if fresh := (&question{done: make(chan struct{})}); c.next.CompareAndSwap(nil, fresh) {
			q = fresh
			wait.Nudge(c.asked)
			break
		}
	}
	ctx, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	select {
	case <-q.done:
		return q.answered
	case <-ctx.Done():
		return false
	}
}

// answer puts one question at a time, for all who have asked since the last.
func (c *cache) answer(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-c.asked:
		}
		q, before := c.next.Swap(nil), c.seen.Load()
		bounded, cancel := context.WithTimeout(clientv3.WithRequireLeader(ctx), answerPatience)
		reply, err := c.client.Get(bounded, formatKey, clientv3.WithCountOnly())
		cancel()
		if err == nil && reply.Header.Revision < before { // Another etcd has taken its place.
			c.revision.Store(0)
			c.overdue.Store(0)
			c.seen.Store(reply.Header.Revision)
		} else if err == nil {
			c.see(reply.Header.Revision)
			q.answered = true
		}
		close(q.done)
	}
}

// catchUp reports whether the copies have come to have all that had been seen when it was called.
func (c *cache) catchUp(ctx context.Context, patience time.Duration) bool {
	target := max(c.seen.Load(), 1)
	caughtUp := func() bool { return c.revision.Load() >= target }
	if caughtUp() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	return c.advanced.Until(ctx, caughtUp) == nil
}

// settle is catchUp for those who can do without the cache.
func (c *cache) settle(ctx context.Context) bool {
	if now := c.revision.Load(); now == 0 || now < c.overdue.Load() {
		return false
	}
	target := c.seen.Load()
	caughtUp := c.catchUp(ctx, watchPatience)
	if !caughtUp && ctx.Err() == nil {
		c.overdue.Store(target)
	}
	return caughtUp
}

// await is catchUp for those who cannot.
func (c *cache) await(ctx context.Context) error {
	if c.run(); c.catchUp(ctx, callTimeout) {
		return nil
	}
	return unavailable(ctx, errors.New("its changes are not arriving"))
}

func (c *cache) confirmAll(ctx context.Context) error {
	if !c.confirm(ctx) {
		if _, err := c.read(ctx, formatKey); err != nil {
			return err
		}
	}
	return c.await(ctx)
}

// Recall is Get, but only as fresh as the latest read or write of the Store's, and so it may not need etcd at all.
func (t Table[T]) Recall(ctx context.Context, key Key) (T, error) {
	record, _, err := t.recall(ctx, key)
	return record, err
}

func (t Table[T]) recall(ctx context.Context, key Key) (record T, revision int64, err error) {
	if t.copy == nil || !t.cache.settle(ctx) {
		return t.fetch(ctx, key)
	}
	t.cache.mu.RLock()
	entry, found := t.copy.entries[t.path(key)]
	t.cache.mu.RUnlock()
	if !found {
		return record, 0, t.NotFound(key[len(key)-1])
	} else if entry.record == nil {
		return t.fetch(ctx, key)
	}
	record, _ = proto.Clone(entry.record).(T)
	return record, entry.revision, nil
}

// Survey is All for the whole of a cached table, however large. The records are in no order, and must not be changed.
func (t Table[T]) Survey(ctx context.Context) ([]T, error) {
	if err := t.cache.confirmAll(ctx); err != nil {
		return nil, err
	}
	t.cache.mu.RLock()
	defer t.cache.mu.RUnlock()
	records := make([]T, 0, len(t.copy.entries))
	for path, entry := range t.copy.entries {
		record, whole := entry.record.(T)
		if !whole {
			return nil, status.Errorf(codes.DataLoss, "the record at %s is damaged", path)
		}
		records = append(records, record)
	}
	return records, nil
}

// Follow has changed called for each record that a cached table has, and then for each change: never during a call
// of Consult, nor twice at once. A record is nil before it is added and after it is removed.
func (t Table[T]) Follow(changed func(old, now T)) {
	t.cache.run()
	t.cache.mu.Lock()
	defer t.cache.mu.Unlock()
	var none T
	for record := range t.Each(View{}) {
		changed(none, record)
	}
	t.copy.followers = append(t.copy.followers, func(old, now proto.Message) {
		was, _ := old.(T)
		is, _ := now.(T)
		changed(was, is)
	})
}

// A View is the cached tables at one revision, for as long as a call of Consult lasts. Its records must not be changed.
type View struct{ revision int64 }

// AwaitCache returns once the cache has all that the Store has read or written.
func (s *Store) AwaitCache(ctx context.Context) error { return s.cache.await(ctx) }

// ConfirmCache returns once it has all that etcd had when this was called.
func (s *Store) ConfirmCache(ctx context.Context) error { return s.cache.confirmAll(ctx) }

// Consult shows look the cache as it is. look must not wait, nor call the Store.
func (s *Store) Consult(look func(View)) {
	s.cache.mu.RLock()
	defer s.cache.mu.RUnlock()
	look(View{s.cache.revision.Load()})
}

// In returns a record, or nil.
func (t Table[T]) In(_ View, key Key) T {
	record, _ := t.copy.entries[t.path(key)].record.(T)
	return record
}

// Each yields the records in no order.
func (t Table[T]) Each(View) iter.Seq[T] {
	return func(yield func(T) bool) {
		for _, entry := range t.copy.entries {
			if record, ok := entry.record.(T); ok && !yield(record) {
				return
			}
		}
	}
}

// Unchanged makes a transaction depend on a record's being as a view has it.
func (t Table[T]) Unchanged(tx *Tx, _ View, key Key) {
	tx.conditions = append(tx.conditions, clientv3.Compare(clientv3.ModRevision(t.path(key)), "=", t.copy.entries[t.path(key)].revision))
}

// NoneAdded makes a transaction depend on there being no record below a prefix that a view lacks.
func (t Table[T]) NoneAdded(tx *Tx, view View, prefix Key) {
	tx.conditions = append(tx.conditions, clientv3.Compare(clientv3.CreateRevision(t.below(prefix)), "<", view.revision+1).WithPrefix())
}
