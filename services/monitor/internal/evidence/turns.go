package evidence

import (
	"context"
	"sync"
)

// turns lets one writer at a time at each log.
type turns struct {
	mu   sync.Mutex
	busy map[LogName]chan struct{}
}

func (t *turns) take(ctx context.Context, log LogName) (done func(), err error) {
	for {
		t.mu.Lock()
		over, busy := t.busy[log]
		if !busy {
			if over = make(chan struct{}); t.busy == nil {
				t.busy = map[LogName]chan struct{}{}
			}
			t.busy[log] = over
		}
		t.mu.Unlock()
		if !busy {
			return func() {
				t.mu.Lock()
				defer t.mu.Unlock()
				delete(t.busy, log)
				close(over)
			}, nil
		}
		select {
		case <-over:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}
