package evidence

import (
	"context"
	"fmt"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	// exportPatience is how long exports can put expiry off, which would otherwise end them.
	exportPatience = time.Hour

	expiredCursor = "expired"
)

// Expire removes the bodies of an engagement's events, from the oldest up to the first that is younger than keep.
func (a *Archive) Expire(ctx context.Context, log LogName, keep time.Duration, now time.Time) error {
	done, err := a.begin(ctx, log)
	if err != nil {
		return err
	}
	defer done()
	a.mu.Lock()
	wait := a.exports[log] != nil && time.Since(a.exports[log].since) < exportPatience
	a.mu.Unlock()
	if dumping, err := a.store.isDumping(ctx); wait || dumping || err != nil {
		return err
	}
	for _, late := range []bool{false, true} {
		m := &removal{Archive: a, log: log, reason: fmt.Sprintf("keep_bodies is %s", keep), late: late, expired: true}
		if err := m.expire(ctx, now.Add(-keep)); err != nil {
			return err
		}
	}
	return nil
}

func (m *removal) expire(ctx context.Context, before time.Time) error {
	part := m.log.part(m.late)
	head, err := m.store.Head(ctx, part)
	if err != nil {
		return err
	}
	after, err := m.store.Cursor(ctx, part, expiredCursor)
	if err != nil {
		return err
	}
	last := after
	for r, err := range m.store.rows(ctx, part, Span{after + 1, head.Size}) {
		if err == nil && len(r.event.GetBodies()) > 0 && r.event.GetTime().AsTime().After(before) {
			break
		}
		if err == nil {
			err = m.take(ctx, r, func(*firebreakv1.Body) bool { return true })
		}
		if last = r.event.GetId(); err != nil {
			return err
		}
	}
	if err := m.flush(ctx); err != nil || last == after {
		return err
	}
	return m.store.SetCursor(ctx, part, expiredCursor, last)
}
