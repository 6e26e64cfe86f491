package watch

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	// sliceEvents is the most of one tenant's that another waits behind, for each of the first's turns.
	sliceEvents = 256
	// crowdMemory is how long a tenant counts as present after its last batch.
	crowdMemory = 10 * time.Second
)

// shares keeps one tenant's flood from holding up another's batches, however many engagements and hosts it has.
type shares struct {
	turns evidence.Turns

	mu sync.Mutex
	// last sent the latest batch, and other is when any other tenant did.
	last        string
	seen, other time.Time
}

// newShares leaves half of the processors to other tenants. Much of a turn at shared storage is spent waiting.
func newShares(shared bool) *shares {
	s := &shares{}
	if s.turns.AtOnce = max(2, runtime.GOMAXPROCS(0)/2); shared {
		s.turns.AtOnce *= 2
	}
	return s
}

// crowded notes a tenant's batch, and reports whether it has company.
func (s *shares) crowded(tenant string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if tenant != s.last {
		s.last, s.other = tenant, s.seen
	}
	s.seen = time.Now()
	return time.Since(s.other) < crowdMemory
}

// serve has a batch appended in its tenant's turns, a slice at a time unless that tenant is alone. Halts and the like go at once.
func (s *shares) serve(ctx context.Context, b evidence.Batch, store func(evidence.Batch) error) error {
	fromHarness := func(e *firebreakv1.Event) bool { return e.GetWitness() == firebreakv1.Witness_WITNESS_HARNESS }
	if b.From(pki.Monitor) || (b.From(pki.Scheduler) && !slices.ContainsFunc(b.Events, fromHarness)) {
		s.crowded(b.Log.Tenant)
		return store(b)
	}
	for more := true; more; {
		done, err := s.turns.Take(ctx, evidence.LogName{Tenant: b.Log.Tenant})
		if err != nil {
			return err
		}
		part := b
		if more = s.crowded(b.Log.Tenant) && len(b.Events) > sliceEvents; more {
			part.Events, b.Events, b.FirstSequence = b.Events[:sliceEvents], b.Events[sliceEvents:], b.FirstSequence+sliceEvents
		}
		err = func() error {
			defer done()
			return store(part)
		}()
		if err != nil {
			return err
		}
	}
	return nil
}
