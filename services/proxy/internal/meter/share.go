package meter

import (
	"context"

	"golang.org/x/time/rate"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A Share holds all of one tenant's engagements on this host to its quota of requests, so that they
// leave the proxy time for others. It is safe for concurrent use. A nil Share has no limit.
type Share struct {
	// turn is held by the one waiter that has a reservation, so that a new quota holds for the rest.
	turn    chan struct{}
	limiter *rate.Limiter
}

// NewShare returns one with no limit yet.
func NewShare() *Share {
	return &Share{turn: make(chan struct{}, 1), limiter: rate.NewLimiter(rate.Inf, 1)}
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
func (s *Share) Wait(ctx context.Context, n int) error {
	for ; n > 0 && s != nil && s.limiter.Limit() != rate.Inf; n-- {
		select {
		case s.turn <- struct{}{}:
		case <-ctx.Done():
			return ctx.Err()
		}
		next := s.limiter.Reserve()
		if delay := next.Delay(); delay > 0 && !wait.Sleep(ctx, delay) {
			next.Cancel()
		}
		if <-s.turn; ctx.Err() != nil {
			return ctx.Err()
		}
	}
	return nil
}
