package standing

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// maxBegun bounds an engagement's open connections and calls together.
const maxBegun = 2048

// errBusy is the refusal of an engagement that has too much open.
var errBusy = status.Errorf(codes.ResourceExhausted, "the engagement has %d connections open to the listener, which is its quota", maxBegun)

// Begin admits a connection, or a call that writes, if the engagement is running and not stalled.
// The context ends when it stops running. Its log is not sealed before end is called.
func (e *Engagement) Begin(ctx context.Context) (_ context.Context, end func(), err error) {
	return e.begin(ctx, "")
}

func (e *Engagement) begin(ctx context.Context, guest string) (_ context.Context, end func(), err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if err := e.stoppedFor(guest); err != nil {
		return nil, nil, err
	}
	if err := e.Stalled(); err != nil {
		return nil, nil, err
	}
	if len(e.begun) >= maxBegun {
		return nil, nil, errBusy
	}
	ctx, cancel := context.WithCancelCause(ctx)
	e.begun[&cancel] = guest
	return ctx, func() {
		cancel(nil)
		e.mu.Lock()
		defer e.mu.Unlock()
		delete(e.begun, &cancel)
		e.ended.Notify()
	}, nil
}

// The shares of maxBegun. No guest shuts out the others, and all together leave room for people.
const maxForOne, maxForGuests = 512, maxBegun - 256

var errShare = status.Errorf(codes.ResourceExhausted, "the quota of connections and calls open to the listener is %d for one guest, and %d for all", maxForOne, maxForGuests)

// shares counts what each guest has begun.
type shares struct {
	mu    sync.Mutex
	all   int
	taken map[string]int
}

// add changes a guest's count, unless that would go beyond its share.
func (s *shares) add(guest string, n int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.all+n > maxForGuests || s.taken[guest]+n > maxForOne {
		return false
	}
	s.all += n
	if s.taken[guest] += n; s.taken[guest] == 0 {
		delete(s.taken, guest)
	}
	return true
}

func newShares() *shares { return &shares{taken: map[string]int{}} }

// BeginFor is Begin within one guest's share. All that is outside Firebreak is the guest "".
func (e *Engagement) BeginFor(ctx context.Context, guest string) (context.Context, func(), error) {
	s := Local(e, newShares)
	if !s.add(guest, 1) {
		return nil, nil, errShare
	}
	ctx, end, err := e.begin(ctx, guest)
	if err != nil {
		s.add(guest, -1)
		return nil, nil, err
	}
	return ctx, func() { end(); s.add(guest, -1) }, nil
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

// enforce cuts what may not go on, and returns how much of that has not ended yet.
func (e *Engagement) enforce() (ending int) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for cancel, guest := range e.begun {
		if err := e.stoppedFor(guest); err != nil {
			(*cancel)(err)
			ending++
		}
	}
	return ending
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
