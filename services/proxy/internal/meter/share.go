package meter

import (
	"context"
	"sync"

	"golang.org/x/time/rate"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A Share holds all of one tenant's engagements on this host to its quota of requests, so that they
// leave the proxy time for others. Its sandboxes take turns. It is safe for concurrent use. A nil Share has no limit.
//
// The quota is each host's own, so it needs no ledger. Nor does it need a queue, which a Meter serves as
// its stock comes in: here each waiter sleeps for its own reservation.
type Share struct {
	// turn is held by the one waiter that has a reservation, so that a new quota holds for the rest.
	turn    gate
	limiter *rate.Limiter

	mu    sync.Mutex
	lines map[string]shareLine // By sandbox. Only the first of each waits for the turn.
}

type shareLine struct {
	gate    gate
	waiters int
}

// NewShare returns one with no limit yet.
func NewShare() *Share {
	return &Share{turn: make(gate, 1), limiter: rate.NewLimiter(rate.Inf, 1), lines: map[string]shareLine{}}
}

// Set allows that many a second, with a tenth of them at once. 0 is no limit.
func (s *Share) Set(perSecond uint32) {
	if perSecond == 0 {
		s.limiter.SetLimit(rate.Inf)
		return
	}
	s.limiter.SetBurst(max(1, int(perSecond/10)))
	s.limiter.SetLimit(rate.Limit(perSecond))
}

// Wait returns when n more may go. It fails only when ctx ends.
func (s *Share) Wait(ctx context.Context, sandbox string, n int) error {
	if s == nil || n == 0 || s.limiter.Limit() == rate.Inf {
		return nil
	}
	own := s.count(sandbox, 1)
	defer s.count(sandbox, -1)
	return own.hold(ctx, func() (err error) {
		for ; n > 0 && err == nil; n-- {
			err = s.turn.hold(ctx, func() error {
				next := s.limiter.Reserve()
				if delay := next.Delay(); delay > 0 && !wait.Sleep(ctx, delay) {
					next.Cancel()
				}
				return ctx.Err()
			})
		}
		return err
	})
}

// count adds to a sandbox's waiters, and returns the gate that they pass one at a time.
func (s *Share) count(sandbox string, n int) gate {
	s.mu.Lock()
	defer s.mu.Unlock()
	line := s.lines[sandbox]
	if line.gate == nil {
		line.gate = make(gate, 1)
	}
	line.waiters += n
	if s.lines[sandbox] = line; line.waiters == 0 {
		delete(s.lines, sandbox)
	}
	return line.gate
}

// A gate is a lock that is given in order, and can be given up on.
type gate chan struct{}

func (g gate) hold(ctx context.Context, do func() error) error {
	select {
	case g <- struct{}{}:
		defer func() { <-g }()
		return do()
	case <-ctx.Done():
		return ctx.Err()
	}
}
