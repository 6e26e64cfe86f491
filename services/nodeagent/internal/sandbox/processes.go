package sandbox

import (
	"context"
	"errors"

	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/process"
)

func (s *Sandbox) followProcesses() (err error) {
	if s.processes, err = process.Follow(s, s.machine.Dir(), s.log.Spare); err == nil {
		s.machine.OnHold(s.processes.Await)
	}
	return err
}

// AwaitProcesses waits briefly for the guest's reports, up to the program with a number.
func (s *Sandbox) AwaitProcesses(last uint64) { s.processes.Await(s.ctx, last) }

// finishProcesses comes once nothing else uses the machine.
func (s *Sandbox) finishProcesses() {
	cause := context.Cause(s.ctx)
	switch end, _ := errors.AsType[ending](cause); {
	case s.processes == nil:
	case errors.Is(cause, command.ErrLeft):
		s.processes.Leave()
	case end.how == failed || end.how == killed: // It may be doing harm, and gets no more time.
		s.processes.Finish(func(context.Context) (uint64, bool) { return s.machine.Tally(s.ctx) })
	default:
		s.processes.Finish(s.machine.Tally)
	}
}
