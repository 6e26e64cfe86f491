package machine

import (
	"context"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
)

const (
	// controlTimeout is how long a VMM or a guest's agent has for one small step.
	controlTimeout = 30 * time.Second
	// holdTimeout is as long as a guest can put off being frozen.
	holdTimeout = 5 * time.Second
)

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

// SetMode changes how much of the guest runs. It goes back to Running with the right time.
func (m *Machine) SetMode(ctx context.Context, mode Mode) error {
	m.control.Lock()
	defer m.control.Unlock()
	if m.Mode() == mode {
		return nil
	}
	return m.enter(ctx, mode)
}

// enter needs the lock.
func (m *Machine) enter(ctx context.Context, mode Mode) error {
	if mode == Frozen {
		if m.Mode() == Running {
			_ = m.hold(ctx, holdTimeout)
		}
		return m.pause(ctx)
	}
	if err := m.resume(ctx); err != nil {
		return err
	}
	if mode == Held {
		m.note(Held)
		_ = m.hold(ctx, holdTimeout)
		return nil
	}
	defer m.note(Running)
	return m.release(ctx)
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

func (m *Machine) release(ctx context.Context) error {
	m.tally.last.Store(nil)
	err := askAgent(ctx, controlTimeout, func(ctx context.Context) error {
		return m.prepare(ctx, &guestv1.PrepareRequest{ResetConnections: m.resetDue})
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
	return m.release(ctx)
}
