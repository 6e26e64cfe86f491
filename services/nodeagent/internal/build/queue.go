package build

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// These are one host's. A build's VM has no claim, so they are also what bounds its memory.
const (
	maxRunning          = 4
	maxRunningForTenant = 2
	maxQueuedForTenant  = 32
	// maxWait is longer than any one turn.
	maxWait = timeout + time.Hour
)

// A queue gives each turn to the oldest build of the tenants that have the fewest, so that none takes
// them all. The zero queue is empty.
type queue struct {
	changed wait.Signal

	mu     sync.Mutex
	places []*place
}

type place struct {
	tenant  string
	running bool
}

// enter returns once it is a build's turn. waiting is called first if that is not at once.
func (q *queue) enter(ctx context.Context, tenant string, waiting func()) (leave func(), err error) {
	p := &place{tenant: tenant}
	q.change(func() {
		if q.count(func(other *place) bool { return other.tenant == tenant }) < maxQueuedForTenant {
			q.places = append(q.places, p)
		} else {
			err = status.Errorf(codes.ResourceExhausted, "the host has the limit of %d builds for this tenant; wait for some to end", maxQueuedForTenant)
		}
	})
	if err != nil {
		return nil, err
	}
	leave = func() {
		q.change(func() { q.places = slices.DeleteFunc(q.places, func(other *place) bool { return other == p }) })
	}
	running := func() bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		return p.running
	}
	if !running() {
		waiting()
	}
	ctx, cancel := context.WithTimeoutCause(ctx, maxWait, status.Errorf(codes.ResourceExhausted, "the build has waited for others on its host for the limit of %s; try again", maxWait))
	defer cancel()
	if err := q.changed.Until(ctx, running); err != nil {
		leave()
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	return leave, nil
}

// change gives a turn to each build that can then have one.
func (q *queue) change(apply func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	apply()
	for has := range maxRunningForTenant {
		for _, p := range q.places {
			p.running = p.running || (q.count(func(other *place) bool { return other.running }) < maxRunning &&
				q.count(func(other *place) bool { return other.running && other.tenant == p.tenant }) <= has)
		}
	}
	q.changed.Notify()
}

func (q *queue) count(match func(*place) bool) (n int) {
	for _, p := range q.places {
		if match(p) {
			n++
		}
	}
	return n
}
