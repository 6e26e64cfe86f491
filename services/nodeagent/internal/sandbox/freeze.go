package sandbox

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/paused"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// A freezer is whether a VM should be running.
type freezer struct {
	changed wait.Signal
	// barred is notified whenever it is found to be halted, expired or cut off.
	barred   wait.Signal
	entering sync.Mutex // From choosing a mode until it is set.
	// still means that it is frozen, and that no choice of another mode is under way.
	still atomic.Bool

	mu sync.Mutex
	// readers are copying files out, for which even a frozen VM's agent runs.
	readers int
	// parked is the snapshot that it is being hibernated into, or "".
	parked string
	// pauses are for the snapshots of sets, by each set's id.
	pauses map[string]*pause
	// gated is a restored replica that must wait for the rest of its set.
	gated bool
}

// A frozenError is why a sandbox takes no commands for now.
type frozenError struct {
	why string
	// brief means that its set is being saved or restored, which is worth waiting for.
	brief bool
	// paused means that a resume would end it.
	paused bool
}

func (e frozenError) Error() string { return "the sandbox is frozen: " + e.why }

func (e frozenError) GRPCStatus() *status.Status {
	if e.paused {
		return paused.Status(e.Error())
	}
	return status.New(codes.FailedPrecondition, e.Error())
}

func (f *freezer) change(apply func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	apply()
	f.changed.Notify()
}

// withSet reports whether it is frozen with the other replicas of its branch, which are saved and restored
// as a set. That is not the type Set. It needs the lock.
func (f *freezer) withSet() bool { return len(f.pauses) > 0 || f.gated }

// frozenReadLimit is how long one copy may keep a frozen VM's agent running.
const frozenReadLimit = 10 * time.Minute

// Frozen returns why the sandbox takes no commands for now, or nil.
func (s *Sandbox) Frozen() error {
	bar, _ := s.whyFrozen()
	s.freezer.mu.Lock()
	defer s.freezer.mu.Unlock()
	switch {
	case s.freezer.parked != "":
		return frozenError{why: "it is being hibernated"}
	case bar.why != "":
		return bar
	case s.freezer.withSet():
		return frozenError{why: "its replicas are being saved or reset", brief: true}
	}
	return nil
}

// whyFrozen is Set.whyFrozen, and counts a halt as a reason too.
func (s *Sandbox) whyFrozen() (bar frozenError, until time.Time) {
	bar.why, until = s.set.whyFrozen(s.record.GetSandbox(), time.Now())
	if err := s.Halted(); err != nil {
		bar = frozenError{why: err.Error(), paused: paused.Is(err)}
	}
	return bar, until
}

// obeyFreezes needs neither etcd nor a scheduler, so a host that is cut off does it by itself.
func (s *Sandbox) obeyFreezes() {
	recorded := ""
	for s.ctx.Err() == nil {
		changed, standing, halts := s.freezer.changed.Next(), s.set.standing.changed.Next(), s.set.Halts.Changed()
		bar, until := s.whyFrozen()
		why := bar.why
		if why != "" {
			s.freezer.barred.Notify()
		}
		// A silent agent is asked again in the next round. Its VM may be just what a person wants to look at.
		if err := machine.IgnoreUnreleased(s.obey()); err != nil {
			s.Fail("its VM could not be frozen or thawed: " + status.Convert(err).Message())
			return
		}
		if (why == "") != (recorded == "") {
			event := &firebreakv1.Event{Kind: "sandbox.freeze", Reason: why}
			if why == "" {
				event.Kind = "sandbox.thaw"
			}
			s.Append(event)
		}
		recorded = why
		select {
		case <-s.ctx.Done():
		case <-changed:
		case <-standing:
		case <-halts:
		case <-time.After(min(time.Until(until), 5*time.Second)): // Timers miss steps of the clock.
		}
	}
}

// awaitBar returns why it is frozen, once that is for more than its set's sake.
func (s *Sandbox) awaitBar(ctx context.Context) error {
	err := s.freezer.barred.Until(ctx, func() bool {
		bar, _ := s.whyFrozen()
		return bar.why != ""
	})
	return cmp.Or(err, s.Frozen())
}

// Admit is Frozen for a command that is about to start. It also finishes any thaw that is due.
func (s *Sandbox) Admit() error {
	if err := s.Frozen(); err != nil || s.machine.Released() {
		return err
	}
	return cmp.Or(s.enterMode(onlyRunning), s.Frozen())
}

func (s *Sandbox) wantedMode() machine.Mode {
	frozen := s.Frozen() != nil
	s.freezer.mu.Lock()
	defer s.freezer.mu.Unlock()
	switch {
	case !frozen:
		return machine.Running
	case s.freezer.readers > 0 && s.freezer.parked == "" && !s.freezer.withSet() && s.Halted() == nil:
		return machine.Held
	}
	return machine.Frozen
}

// enterMode puts the VM in the mode that is wanted, if that is one that the caller may bring about.
func (s *Sandbox) enterMode(may func(machine.Mode) bool) error {
	return s.enterModeBy(may, time.Now().Add(machine.HoldTimeout))
}

// enterModeBy is enterMode, with a deadline for the agent if the VM is halted.
func (s *Sandbox) enterModeBy(may func(machine.Mode) bool, deadline time.Time) (err error) {
	s.freezer.entering.Lock()
	defer s.freezer.entering.Unlock()
	wasStill := s.freezer.still.Swap(false)
	mode := s.wantedMode()
	if !may(mode) || (wasStill && mode == machine.Frozen) {
		s.freezer.still.Store(wasStill)
		return nil
	}
	if mode == machine.Frozen && s.Halted() != nil {
		err = s.machine.FreezeBy(s.ctx, deadline)
	} else {
		err = s.machine.SetMode(s.ctx, mode)
	}
	s.freezer.still.Store(err == nil && mode == machine.Frozen)
	if _, overtaken := errors.AsType[halt.Error](err); overtaken {
		return nil // obeyFreezes goes on from here.
	}
	return err
}

func onlyRunning(mode machine.Mode) bool { return mode == machine.Running }

func anyMode(machine.Mode) bool { return true }

// obey stops a VM only while no command is half started, unless it is halted and has had its time. It thaws one
// regardless, since such a command would be waiting for just that.
func (s *Sandbox) obey() error {
	if s.wantedMode() == machine.Running {
		return s.enterMode(onlyRunning)
	}
	deadline := time.Now().Add(machine.HoldTimeout)
	if !s.freezer.still.Load() { // Or else none can have begun since, and one that had cannot finish.
		defer holdUnless(s.Commands.HoldLaunches, func() bool {
			return s.freezer.still.Load() || (s.Halted() != nil && time.Now().After(deadline))
		})()
	}
	return s.enterModeBy(anyMode, deadline)
}

// holdUnless returns once hold has, or once giveUp says so. A hold that comes after release is let go of at once.
func holdUnless(hold func() (release func()), giveUp func() bool) (release func()) {
	held, released := make(chan struct{}), make(chan struct{})
	go func() {
		defer hold()()
		close(held)
		<-released
	}()
	for waiting := true; waiting; {
		select {
		case <-held:
			waiting = false
		case <-time.After(20 * time.Millisecond):
			waiting = !giveUp()
		}
	}
	return func() { close(released) }
}

// whileReading keeps the VM's agent running until done is called, so that findings can be saved from it.
func (s *Sandbox) whileReading(t *transfer) (done func()) {
	s.freezer.change(func() { s.freezer.readers++ })
	limit := time.AfterFunc(frozenReadLimit, func() {
		for s.Frozen() == nil && wait.Sleep(t.ctx, frozenReadLimit) {
		}
		t.cancel(s.Frozen())
	})
	return func() {
		limit.Stop()
		s.freezer.change(func() { s.freezer.readers-- })
	}
}
