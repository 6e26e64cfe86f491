package replica

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	// guestPatience is how long the guest has to confirm that it started, found or killed a process.
	guestPatience = 30 * time.Second
	// shortestSilence is how long it is asked again, however short the replica's deadline.
	shortestSilence = 2 * time.Minute
)

// A process is a program in the guest that is ours, and no client's. Its id says which it is, so that
// whoever takes the VM over finds it rather than start it again.
type process struct {
	runner *Runner
	id     string
	// sent is how much of each output has been taken, and take is told of more.
	sent [2]uint64
	take func(data []byte, sent [2]uint64)

	stream guestv1.GuestService_RunClient
	hangUp context.CancelFunc
}

func unanswered(err error) bool { return status.Code(err) == codes.Unavailable }

// patience returns a function that waits before the guest is asked again, and fails once the VM has run
// for too long since.
func (r *Runner) patience() func(context.Context) error {
	clock, limit := r.VM.Clock(), max(r.deadline(), shortestSilence)
	due := clock.Now().Add(limit)
	return func(ctx context.Context) error {
		if clock.Now().After(due) {
			return fmt.Errorf("its guest has not answered for %s", limit)
		}
		wait.Sleep(ctx, retryPause)
		return ctx.Err()
	}
}

func (p *process) close() {
	if p.hangUp != nil {
		p.hangUp()
	}
}

func (p *process) open(ctx context.Context, first *guestv1.RunRequest) (err error) {
	p.close()
	ctx, p.hangUp = context.WithCancel(ctx)
	defer p.runner.VM.Clock().AfterFunc(ctx, guestPatience, p.hangUp)()
	if p.stream, err = p.runner.VM.Agent().Run(ctx, grpc.WaitForReady(true)); err != nil {
		return machine.GuestError(err)
	}
	if err := errors.Join(p.stream.Send(first), p.stream.CloseSend()); err != nil && !errors.Is(err, io.EOF) {
		return machine.GuestError(err)
	}
	reply, err := p.stream.Recv()
	p.sent[0] += reply.GetStdoutMissing()
	p.sent[1] += reply.GetStderrMissing()
	return machine.GuestError(err)
}

// attach reports whether the guest has the process.
func (p *process) attach(ctx context.Context) (bool, error) {
	for again := p.runner.patience(); ; {
		if _, err := p.runner.VM.Clock().Running(ctx); err != nil {
			return false, err
		}
		attach := &guestv1.Attach{Id: p.id, StdoutOffset: p.sent[0], StderrOffset: p.sent[1]}
		switch err := p.open(ctx, &guestv1.RunRequest{Item: &guestv1.RunRequest_Attach{Attach: attach}}); {
		case status.Code(err) == codes.NotFound:
			return false, nil
		case !unanswered(err):
			return err == nil, err
		}
		if err := again(ctx); err != nil {
			return false, err
		}
	}
}

func (p *process) start(ctx context.Context, argv []string) error {
	for again := p.runner.patience(); ; {
		p.sent = [2]uint64{}
		p.take(nil, p.sent)
		spec := template.Apply(p.runner.VM.Config(), &firebreakv1.CommandSpec{})
		start := &guestv1.Start{Id: p.id, Argv: argv, Env: p.runner.VM.Variables(), User: spec.GetUser(), Directory: spec.GetDirectory()}
		maps.Copy(start.Env, spec.GetEnv())
		err := p.runner.VM.Launch(ctx, func() error {
			return p.open(ctx, &guestv1.RunRequest{Item: &guestv1.RunRequest_Start{Start: start}})
		})
		if !unanswered(err) {
			return err
		}
		if err := again(ctx); err != nil {
			return err
		}
		if found, err := p.attach(ctx); found || err != nil {
			return err
		}
	}
}

// await returns nil if the process exits with 0, and otherwise what became of it.
func (p *process) await(ctx context.Context) error {
	for {
		reply, err := p.stream.Recv()
		switch exit := reply.GetExited(); {
		case exit.GetSignal() != 0:
			return fmt.Errorf("was ended by signal %d", exit.GetSignal()&0x7f)
		case exit.GetCode() != 0:
			return fmt.Errorf("exited with %d", exit.GetCode()&0xff)
		case exit != nil:
			return nil
		case err == nil:
			output, data := 0, reply.GetStdout()
			if reply.GetStderr() != nil {
				output, data = 1, reply.GetStderr()
			}
			p.sent[output] += uint64(len(data))
			p.take(data, p.sent)
		case !wait.Sleep(ctx, retryPause):
			return context.Cause(ctx)
		default: // A long pause breaks the connection.
			switch found, err := p.attach(ctx); {
			case ctx.Err() != nil:
				return context.Cause(ctx)
			case err != nil:
				return errors.New("was lost: " + status.Convert(err).Message())
			case !found:
				return errors.New("was lost by its guest")
			}
		}
	}
}

func notStarted(err error) error {
	return errors.New("did not start: " + status.Convert(err).Message())
}

// within has run see a process to its end. It kills one that is still there when the VM has run for the
// given time, as far as the guest will.
func (r *Runner) within(ctx context.Context, limit time.Duration, p *process, run func(context.Context) error) error {
	defer p.close()
	timed, cancel := context.WithCancel(ctx)
	defer cancel()
	r.VM.Clock().AfterFunc(timed, limit, cancel)
	if err := run(timed); err == nil || timed.Err() == nil || ctx.Err() != nil {
		return err
	}
	ctx, cancel = context.WithTimeout(ctx, guestPatience)
	defer cancel()
	_, _ = r.VM.Agent().Kill(ctx, &guestv1.KillRequest{Id: p.id})
	return fmt.Errorf("did not end within %s", limit)
}
