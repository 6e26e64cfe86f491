package replica

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// The defaults of a readiness check.
const (
	probeInterval   = 250 * time.Millisecond
	commandInterval = time.Second
	checkTimeout    = 10 * time.Second
	readyDeadline   = 10 * time.Minute
)

func (r *Runner) deadline() time.Duration {
	return cmp.Or(r.Plan.GetSpec().GetReady().GetDeadline().AsDuration(), readyDeadline)
}

// awaitCheck tries until the check passes, or the VM has run for as long as the deadline allows.
func (r *Runner) awaitCheck(ctx context.Context) error {
	check, clock := r.Plan.GetSpec().GetReady(), r.VM.Clock()
	interval := probeInterval
	if check.GetCommand() != nil {
		interval = commandInterval
	}
	interval = cmp.Or(check.GetInterval().AsDuration(), interval)
	r.Seat.report(ctx, starting, "its check has not passed yet", "")
	due := clock.Now().Add(r.deadline())
	for first := true; ; first = false {
		if _, err := clock.Running(ctx); err != nil {
			return err
		}
		output, err := r.try(ctx, cmp.Or(check.GetTimeout().AsDuration(), checkTimeout))
		left := due.Sub(clock.Now())
		switch {
		case err == nil || ctx.Err() != nil:
			return ctx.Err()
		case left <= 0:
			r.log.Remark("its check has not passed: %v", err)
			r.log.write(output)
			return fmt.Errorf("its check did not pass within %s: %w", r.deadline(), err)
		case first:
			r.Seat.report(ctx, starting, "its check has not passed yet: "+err.Error(), "")
		}
		wait.Sleep(ctx, min(interval, left))
	}
}

// try runs the check once. output is the end of what its command wrote, if it has one.
func (r *Runner) try(ctx context.Context, timeout time.Duration) (output []byte, err error) {
	var probes []*guestv1.ProbeRequest
	port := func(number uint32) {
		probes = append(probes, &guestv1.ProbeRequest{Probe: &guestv1.ProbeRequest_TcpPort{TcpPort: number}})
	}
	switch check := r.Plan.GetSpec().GetReady(); {
	case check.GetCommand() != nil:
		return r.tryCommand(ctx, check.GetCommand().GetWords(), timeout)
	case check.GetUrl() != "":
		probes = append(probes, &guestv1.ProbeRequest{Probe: &guestv1.ProbeRequest_Url{Url: check.GetUrl()}})
	case check.GetTcpPort() != 0:
		port(check.GetTcpPort())
	case check == nil:
		for _, declared := range r.Plan.GetSpec().GetPorts() {
			if !declared.GetUdp() {
				port(declared.GetNumber())
			}
		}
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for _, probe := range probes {
		switch reply, err := r.VM.Agent().Probe(ctx, probe); {
		case ctx.Err() != nil:
			return nil, fmt.Errorf("there was no answer within %s", timeout)
		case err != nil:
			return nil, errors.New(status.Convert(machine.GuestError(err)).Message())
		case reply.GetFailure() != "":
			return nil, errors.New(strings.ToValidUTF8(fmt.Sprintf("%.200s", reply.GetFailure()), "?"))
		}
	}
	return nil, nil
}

func (r *Runner) tryCommand(ctx context.Context, argv []string, timeout time.Duration) (output []byte, err error) {
	p := &process{runner: r, id: ids.New("check"), take: func(data []byte, _ [2]uint64) {
		output = append(output, data...)
		output = output[max(0, len(output)-tailBytes):]
	}}
	err = r.within(ctx, timeout, p, func(ctx context.Context) error {
		if err := p.start(ctx, argv); err != nil {
			return notStarted(err)
		}
		return p.await(ctx)
	})
	if err != nil {
		return output, fmt.Errorf("it %w", err)
	}
	return nil, nil
}
