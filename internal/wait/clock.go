package wait

import (
	"context"
	"sync"
	"time"
)

// A Clock measures time that can be stopped, such as how long a VM has run. The zero Clock is
// running. It is safe for concurrent use.
type Clock struct {
	changed Signal

	mu sync.Mutex
	// since is when it was stopped, or zero while it runs. idle is the length of its earlier stops.
	since time.Time
	idle  time.Duration
	stops int
}

// Stop stops the clock, if it is running.
func (c *Clock) Stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since.IsZero() {
		c.since = time.Now()
		c.stops++
	}
}

// Start starts it again, if it is stopped.
func (c *Clock) Start() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.since.IsZero() {
		c.idle, c.since = c.idle+time.Since(c.since), time.Time{}
		c.changed.Notify()
	}
}

// Now reads the clock. Only the differences between its readings mean anything.
func (c *Clock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.since.IsZero() {
		return time.Now().Add(-c.idle)
	}
	return c.since.Add(-c.idle)
}

// Running waits until the clock runs, and returns how often it has been stopped.
func (c *Clock) Running(ctx context.Context) (stops int, err error) {
	err = c.changed.Until(ctx, func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		stops = c.stops
		return c.since.IsZero()
	})
	return stops, err
}

// AfterFunc calls f once the clock has run for d, unless ctx ends or stop is called first.
func (c *Clock) AfterFunc(ctx context.Context, d time.Duration, f func()) (stop func()) {
	ctx, stop = context.WithCancel(ctx)
	due := c.Now().Add(d)
	go func() {
		for Sleep(ctx, due.Sub(c.Now())) {
			if _, err := c.Running(ctx); err == nil && ctx.Err() == nil && !c.Now().Before(due) {
				f()
				return
			}
		}
	}()
	return stop
}
