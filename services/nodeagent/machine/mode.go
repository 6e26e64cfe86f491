package machine

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
)

const (
	// controlTimeout is how long a VMM or a guest's agent has for one small step.
	controlTimeout = 30 * time.Second
	// HoldTimeout is as long as a guest can put off being frozen.
	HoldTimeout = 5 * time.Second
)

// An UnreleasedError means that a VM runs, but its agent has not said that its processes do. Setting it Running asks again.
type UnreleasedError struct{ error }

func (e UnreleasedError) Unwrap() error { return e.error }

// GRPCStatus is that of the cause.
func (e UnreleasedError) GRPCStatus() *status.Status { return status.Convert(e.error) }

// IgnoreUnreleased returns nil for an UnreleasedError, and any other error as it is.
func IgnoreUnreleased(err error) error {
	if _, is := errors.AsType[UnreleasedError](err); is {
		return nil
	}
	return err
}

// A Mode is how much of a guest runs.
type Mode int

const (
	// Running is all of it.
	Running Mode = iota
	// Held is its kernel and its agent, but not its processes, unless root has seen to that.
	Held
	// Frozen is nothing.
	Frozen
)

// Mode says how much of the guest runs at this moment.
func (m *Machine) Mode() Mode { return Mode(m.mode.Load()) }

func (m *Machine) note(mode Mode) { m.mode.Store(int32(mode)) }

// Released reports whether it is Running, with no UnreleasedError outstanding.
func (m *Machine) Released() bool { return m.Mode() == Running && !m.unreleased.Load() }

// InterruptBy has each wait for the agent end with a context from until, but for the one before a freeze. So a
// guest cannot put that off by keeping some other step waiting.
func (m *Machine) InterruptBy(until func(context.Context) (context.Context, context.CancelFunc)) {
	m.interrupt.Store(&until)
}

// interruptibly returns the cause of an interruption in place of ask's own error.
func (m *Machine) interruptibly(ctx context.Context, ask func(context.Context) error) error {
	until := m.interrupt.Load()
	if until == nil {
		return ask(ctx)
	}
	bounded, cancel := (*until)(ctx)
	defer cancel()
	err := ask(bounded)
	if err != nil && bounded.Err() != nil && ctx.Err() == nil {
		return context.Cause(bounded)
	}
	return err
}

// SetMode changes how much of the guest runs. It goes back to Running with the right time.
func (m *Machine) SetMode(ctx context.Context, mode Mode) error {
	m.control.Lock()
	defer m.control.Unlock()
	if m.Mode() == mode && (mode != Running || m.Released()) {
		return nil
	}
	return m.enter(ctx, mode)
}

// FreezeBy is SetMode for Frozen. The agent has until a deadline, and is not asked if that has passed.
func (m *Machine) FreezeBy(ctx context.Context, deadline time.Time) error {
	m.control.Lock()
	defer m.control.Unlock()
	if m.Mode() == Frozen {
		return nil
	}
	return m.freeze(ctx, time.Until(deadline))
}

// freeze and enter need the lock.
func (m *Machine) freeze(ctx context.Context, patience time.Duration) error {
	if m.Mode() == Running && patience > 0 {
		_ = m.hold(ctx, patience)
	}
	return m.pause(ctx)
}

func (m *Machine) enter(ctx context.Context, mode Mode) error {
	if mode == Frozen {
		return m.freeze(ctx, HoldTimeout)
	}
	if err := m.resume(ctx); err != nil {
		return err
	}
	if mode == Held {
		m.note(Held)
		_ = m.interruptibly(ctx, func(ctx context.Context) error { return m.hold(ctx, HoldTimeout) })
		return nil
	}
	patience := controlTimeout
	if m.Mode() == Running && m.unreleased.Load() { // Each try keeps the lock.
		patience = HoldTimeout
	}
	defer m.note(Running)
	err := m.release(ctx, patience)
	if m.unreleased.Store(err != nil); err != nil {
		return UnreleasedError{err}
	}
	return nil
}

func (m *Machine) pause(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	m.note(Frozen)
	m.Clock.Stop()
	return m.vm.Pause(ctx)
}

func (m *Machine) resume(ctx context.Context) error {
	if m.Mode() != Frozen {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	m.note(Held)
	defer m.Clock.Start()
	return m.vm.Resume(ctx)
}

// hold has the guest's agent stop its processes, and release has it let them go.
func (m *Machine) hold(ctx context.Context, patience time.Duration) error {
	return askAgent(ctx, patience, func(ctx context.Context) error {
		reply, err := m.Guest.Freeze(ctx, &guestv1.FreezeRequest{}, grpc.WaitForReady(true))
		if err == nil {
			m.tally.note(ctx, reply.GetLastProgram())
		}
		return err
	})
}

func (m *Machine) release(ctx context.Context, patience time.Duration) error {
	m.tally.last.Store(nil)
	err := m.interruptibly(ctx, func(ctx context.Context) error {
		return askAgent(ctx, patience, func(ctx context.Context) error {
			return m.prepare(ctx, &guestv1.PrepareRequest{ResetConnections: m.resetDue})
		})
	})
	m.resetDue = m.resetDue && err != nil
	return err
}

// askAgent asks more than once, since after a long pause the connection may prove to be dead only
// when it is used.
func askAgent(ctx context.Context, patience time.Duration, ask func(context.Context) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for range 3 {
		if err = ask(ctx); status.Code(err) != codes.Unavailable {
			break
		}
	}
	return GuestError(err)
}

// ResetConnections ends the guest's TCP connections, which the proxy has forgotten: now, or when it
// next runs.
func (m *Machine) ResetConnections(ctx context.Context) error {
	m.control.Lock()
	defer m.control.Unlock()
	if m.resetDue = true; m.Mode() != Running {
		return nil
	}
	return m.release(ctx, controlTimeout)
}
