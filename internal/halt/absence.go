package halt

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A service that was down or cut off may have missed a halt that etcd refused, and reading etcd does not tell
// it so. It is behind until etcd has taken writes for long enough that whoever has such a halt has stored it.

const (
	settleTime = 2 * pollInterval
	probeDelay = pollInterval / 4
)

var errBehind = status.Error(codes.Unavailable, "the engagement is stalled: its host may have missed a halt, and waits for etcd to take writes")

type absences struct {
	// Every absence up to the madeUp'th has been made up for.
	count, madeUp atomic.Uint64

	mu sync.Mutex
	// limit is how long etcd may go without answering. With 0, nothing is an absence.
	limit   time.Duration
	contact time.Time
}

func (a *absences) noteContact() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.limit > 0 && time.Since(a.contact) > a.limit {
		a.count.Add(1)
	}
	a.contact = time.Now()
}

// Behind returns why the view may lack a halt though etcd has confirmed it, or nil.
func (m *Mirror) Behind() error {
	if m != nil && m.absences.count.Load() != m.absences.madeUp.Load() {
		return errBehind
	}
	return nil
}

// WatchAbsences has the mirror be Behind after etcd has not answered for longer than limit, and from now if etcd
// refuses writes.
func (m *Mirror) WatchAbsences(ctx context.Context, limit time.Duration) (stop func()) {
	a := &m.absences
	try := func(step func(context.Context) error) bool {
		ctx, cancel := context.WithTimeout(ctx, etcdTimeout)
		defer cancel()
		return step(ctx) == nil
	}
	if !try(m.probe) {
		a.count.Add(1)
	}
	a.mu.Lock()
	a.limit, a.contact = max(limit, 2*pollInterval), time.Now() // An idle service asks only once in each pollInterval.
	a.mu.Unlock()

	ctx, cancel := context.WithCancel(ctx)
	var watching sync.WaitGroup
	watching.Go(func() {
		for wait.Sleep(ctx, probeDelay) {
			if n := a.count.Load(); n != a.madeUp.Load() && try(m.probe) && wait.Sleep(ctx, settleTime) && try(m.Sync) {
				a.madeUp.Store(n)
			}
		}
	})
	return func() {
		cancel()
		watching.Wait()
	}
}
