package sandbox

import (
	"context"
	"crypto/rand"
	"errors"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A pause keeps a VM frozen while the other replicas of its branch are saved; an operator's pause is a halt
// instead. It is only in memory: after a restart it has another name, which tells the scheduler that the VM
// may have run.
type pause struct {
	name  string
	lapse *time.Timer
	still atomic.Bool
}

func (set *Set) running(ctx context.Context, vm string) (*Sandbox, error) {
	s := set.find(vm)
	switch {
	case set.Stopping():
		return nil, ErrStopping
	case s == nil:
		return nil, status.Errorf(codes.FailedPrecondition, "the VM %.64q is not running", vm)
	}
	return s, s.awaitStart(ctx)
}

// Pause freezes a VM for a set until Resume, or until the limit has passed since the last such call.
// It returns the same name for as long as the VM has stood still without a break.
func (set *Set) Pause(ctx context.Context, vm, id string, limit time.Duration) (string, error) {
	s, err := set.running(ctx, vm)
	if err != nil {
		return "", err
	}
	var p *pause
	s.freezer.change(func() {
		if p = s.freezer.pauses[id]; p != nil {
			p.lapse.Reset(limit)
			return
		}
		if s.freezer.pauses == nil {
			s.freezer.pauses = map[string]*pause{}
		}
		p = &pause{name: rand.Text(), lapse: time.AfterFunc(limit, func() { s.unpause(id) })}
		s.freezer.pauses[id] = p
	})
	if !p.still.Load() { // Otherwise a renewal would wait for the snapshot.
		if err := s.obey(); err != nil {
			return "", err
		}
		p.still.Store(true)
	}
	return p.name, nil
}

func (s *Sandbox) unpause(id string) {
	s.freezer.change(func() {
		if p := s.freezer.pauses[id]; p != nil {
			p.lapse.Stop()
			delete(s.freezer.pauses, id)
		}
	})
}

// Resume ends a pause, and returns once the VM runs, if nothing else keeps it frozen.
func (set *Set) Resume(ctx context.Context, vm, id string) error {
	s, err := set.running(ctx, vm)
	if err != nil {
		return err
	}
	s.unpause(id)
	return s.enterMode(onlyRunning)
}

// Patiently calls do, and again whenever the sandbox has refused it only for the sake of its set.
func (s *Sandbox) Patiently(ctx context.Context, do func() error) error {
	for {
		changed := s.freezer.changed.Next()
		if err := s.Frozen(); err != nil && s.Halted() != nil {
			return err // do might wait until the resume, behind a command that was frozen half started.
		}
		err := do()
		if frozen, ok := errors.AsType[frozenError](err); !ok || !frozen.brief {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		}
	}
}
