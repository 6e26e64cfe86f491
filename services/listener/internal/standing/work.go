package standing

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// maxBegun bounds an engagement's open connections and calls together.
const maxBegun = 2048

// ErrBusy is the refusal of an engagement that has too much open.
var ErrBusy = status.Errorf(codes.ResourceExhausted, "the engagement has %d connections open to the listener, which is its quota", maxBegun)

// Begin admits a connection, or a call that writes, if the engagement is running and not stalled.
// The context ends when it stops running. Its log is not sealed before end is called.
func (e *Engagement) Begin(ctx context.Context) (_ context.Context, end func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.Stopped(); err != nil {
		return nil, nil, err
	}
	if err := e.Stalled(); err != nil {
		return nil, nil, err
	}
	if len(e.begun) >= maxBegun {
		return nil, nil, ErrBusy
	}
	ctx, cancel := context.WithCancelCause(ctx)
	e.begun[&cancel] = true
	return ctx, func() {
		cancel(nil)
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.begun, &cancel)
		e.ended.Notify()
	}, nil
}

// Do is Acquire and Begin around f.
func (r *Registry) Do(ctx context.Context, key Key, f func(context.Context, *Engagement) error) error {
	e, err := r.Acquire(ctx, key)
	if err != nil {
		return err
	}
	defer e.Release()
	ctx, end, err := e.Begin(ctx)
	if err != nil {
		return err
	}
	defer end()
	return f(ctx, e)
}

func (e *Engagement) enforce() {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.Stopped(); err != nil {
		for cancel := range e.begun {
			(*cancel)(err)
		}
	}
}

// Flush returns once the engagement's latest record holds, and the monitor has all its events.
func (r *Registry) Flush(ctx context.Context, key Key) error {
	if e := r.find(key); e != nil {
		defer e.Release()
		if err := e.refresh(ctx); err != nil {
			return err
		}
		err := e.ended.Until(ctx, func() bool {
			e.mu.Lock()
			defer e.mu.Unlock()
			return len(e.begun) == 0 || e.Stopped() == nil
		})
		if err != nil {
			return err
		}
		e.summarise()
	}
	return r.spool.Flush(ctx, key.Tenant, key.Engagement)
}
