package fleet

import (
	"cmp"
	"sync"
)

// turns is a mutex for which each tenant has only one waiter, so that one tenant's queue is not another's.
type turns struct {
	sync.Mutex

	mu      sync.Mutex
	tenants map[string]*queue
}

type queue struct {
	sync.Mutex
	length int // Guarded by turns.mu.
}

// take waits for a tenant's turn.
func (t *turns) take(tenant string) (done func()) {
	release := t.takeOwn(tenant)
	t.Lock()
	return func() {
		t.Unlock()
		release()
	}
}

// takeOwn waits for the tenant's own earlier callers alone.
func (t *turns) takeOwn(tenant string) (done func()) {
	q := t.join(tenant, 1)
	q.Lock()
	return func() {
		q.Unlock()
		t.join(tenant, -1)
	}
}

func (t *turns) join(tenant string, n int) *queue {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tenants == nil {
		t.tenants = map[string]*queue{}
	}
	q := cmp.Or(t.tenants[tenant], &queue{})
	t.tenants[tenant] = q
	if q.length += n; q.length == 0 {
		delete(t.tenants, tenant)
	}
	return q
}
