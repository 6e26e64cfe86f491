package sandbox

import (
	"context"
	"errors"
	"maps"
	"time"

	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// killMemory is how long an engagement whose VMs were killed still counts as served, for that to be recorded.
const killMemory = 10 * time.Second

func (s *Sandbox) scope() halt.Scope { return halt.OfSandbox(s.record.GetSandbox()) }

// Halted returns why nothing of the guest may run, or nil.
func (s *Sandbox) Halted() error { return s.set.Halts.View().Refusal(s.scope()) }

func (s *Sandbox) isKilled() bool { return s.set.Halts.View().On(s.scope()).GetKill() }

// idleSince is how long it has been paused for since a moment.
func (s *Sandbox) idleSince(at time.Time) time.Duration {
	return s.set.Halts.View().Idle(s.scope(), at, time.Now())
}

// heedHalts has a halt end whatever the machine is waiting for of its agent.
func (s *Sandbox) heedHalts() {
	s.machine.InterruptBy(func(ctx context.Context) (context.Context, context.CancelFunc) {
		if s.ctx.Err() != nil { // Even a paused one syncs its disk when it is stopped.
			return context.WithCancel(ctx)
		}
		return s.set.Halts.Until(ctx, s.scope())
	})
}

// followHalts takes the forensic snapshots that halts ask for, and then ends a VM that is killed. Freezing
// is for obeyFreezes, which a kill does not wait for.
func (s *Sandbox) followHalts() {
	for s.ctx.Err() == nil {
		changed, view := s.set.Halts.Changed(), s.set.Halts.View()
		for _, r := range s.unpreserved(view) {
			s.preserve(r)
		}
		if view.On(s.scope()).GetKill() {
			s.kill()
		}
		select {
		case <-s.ctx.Done():
		case <-changed:
		}
	}
}

func (s *Sandbox) kill() {
	s.set.mu.Lock()
	s.set.killed[engagementOf(s.record.GetSandbox())] = time.Now()
	s.set.mu.Unlock()
	s.end(ending{how: killed, reason: "it was killed", actor: s.set.Halts.View().On(s.scope()).GetActor()})
}

// failIfHalted ends a VM that a halt finds still starting. started ends the watch, and says if that was too late.
func (s *Sandbox) failIfHalted() (started func() error, stop func()) {
	ctx, stop := s.set.Halts.Until(s.ctx, s.scope())
	unwatch := context.AfterFunc(ctx, func() {
		if why, halted := errors.AsType[halt.Error](context.Cause(ctx)); halted {
			s.Fail("it did not start: " + why.Error())
		}
	})
	return func() error {
		if unwatch() {
			return nil
		}
		return context.Cause(ctx)
	}, stop
}

// awaitResume keeps a disk from being booted while it is paused.
func (s *Sandbox) awaitResume() error {
	s.dormant.Store(true)
	for {
		changed := s.set.Halts.Changed()
		if s.isKilled() {
			s.kill()
		} else if s.Halted() == nil {
			s.dormant.Store(false)
			return nil
		}
		select {
		case <-s.ctx.Done():
			return context.Cause(s.ctx)
		case <-changed:
		}
	}
}

// obeys reports whether the VM is as the halts say. After a resume, it waits for the agent only if patient.
func (s *Sandbox) obeys(patient bool) bool {
	select {
	case <-s.gone:
		return true
	default:
	}
	switch view := s.set.Halts.View(); {
	case view.On(s.scope()) == nil:
		if !s.started() || s.ctx.Err() != nil || s.wantedMode() != machine.Running {
			return true
		}
		return s.machine.Mode() == machine.Running || (!patient && s.machine.Mode() == machine.Held)
	case view.On(s.scope()).GetKill() && len(s.unpreserved(view)) == 0:
		return false
	}
	return s.dormant.Load() || s.freezer.still.Load()
}

// Obey implements halt.Subject.
func (set *Set) Obey(ctx context.Context, scope halt.Scope) error {
	began := time.Now()
	for _, s := range set.all() {
		for scope.Covers(s.scope()) && !s.obeys(time.Since(began) < machine.HoldTimeout) {
			if !wait.Sleep(ctx, 5*time.Millisecond) {
				return ctx.Err()
			}
		}
	}
	return nil
}

// Served implements halt.Subject.
func (set *Set) Served() (scopes []halt.Scope) {
	set.mu.Lock()
	defer set.mu.Unlock()
	maps.DeleteFunc(set.killed, func(_ Engagement, at time.Time) bool { return time.Since(at) > killMemory })
	served := maps.Clone(set.killed)
	for _, s := range set.byVM {
		served[engagementOf(s.record.GetSandbox())] = time.Time{}
	}
	for e := range served {
		scopes = append(scopes, halt.Scope{Tenant: e[0], Engagement: e[1]})
	}
	return scopes
}
