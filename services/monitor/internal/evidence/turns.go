package evidence

import (
	"context"
	"sync"
)

// Turns lets a few at a time at each log, in the order in which they came. Its zero value lets one, and is safe for concurrent use.
type Turns struct {
	AtOnce int

	mu     sync.Mutex
	queues map[LogName]*queue
}

type queue struct {
	taken chan struct{}
	users int
}

// Take waits for a turn, which lasts until done is called.
func (t *Turns) Take(ctx context.Context, log LogName) (done func(), err error) {
	t.mu.Lock()
	q := t.queues[log]
	if q == nil {
		if q = (&queue{taken: make(chan struct{}, max(t.AtOnce, 1))}); t.queues == nil {
			t.queues = map[LogName]*queue{}
		}
		t.queues[log] = q
	}
	q.users++
	t.mu.Unlock()
	leave := func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if q.users--; q.users == 0 {
			delete(t.queues, log)
		}
	}
	select {
	case q.taken <- struct{}{}:
		return func() {
			<-q.taken
			leave()
		}, nil
	case <-ctx.Done():
		leave()
		return nil, ctx.Err()
	}
}
