package machine

import (
	"context"
	"sync/atomic"
)

// A tally is the number of the last program that a guest has started, by its own word.
type tally struct {
	// last is nil unless its processes have been stopped since it said so.
	last  atomic.Pointer[uint64]
	await atomic.Pointer[func(context.Context, uint64)]
}

func (t *tally) note(ctx context.Context, last uint64) {
	t.last.Store(&last)
	if await := t.await.Load(); await != nil {
		(*await)(ctx, last)
	}
}

// OnHold has await called with that number whenever the guest's processes have been stopped, and before
// its agent is, so that no report is left inside a VM that may never run again.
func (m *Machine) OnHold(await func(ctx context.Context, last uint64)) { m.tally.await.Store(&await) }

// Tally stops the processes of a guest that is about to end, and returns that number.
func (m *Machine) Tally(ctx context.Context) (last uint64, known bool) {
	if m.tally.last.Load() == nil && m.Mode() != Frozen && ctx.Err() == nil {
		ctx, cancel := m.Process().Bound(ctx)
		defer cancel()
		_ = m.hold(ctx, HoldTimeout)
	}
	if last := m.tally.last.Load(); last != nil {
		return *last, true
	}
	return 0, false
}
