package command

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

var errSilent = status.Error(codes.Unavailable, "the sandbox's agent did not answer in time")

// Signal sends one to the command's process group.
func (c *Command) Signal(ctx context.Context, actor string, signal int32) error {
	return c.steer(ctx, actor, c.event("command.signal", &firebreakv1.CommandDetail{Signal: signal}), func(ctx context.Context) error {
		_, err := c.table.sandbox.Agent().Signal(ctx, &guestv1.SignalRequest{Id: c.id, Signal: signal})
		return err
	})
}

// steer records an event, and then has the guest do something to the running command.
func (c *Command) steer(ctx context.Context, actor string, event *firebreakv1.Event, ask func(context.Context) error) error {
	if c.State().GetState() != running {
		return status.Error(codes.FailedPrecondition, "the command has ended")
	}
	sandbox := c.table.sandbox
	if err := sandbox.Frozen(); err != nil {
		return err
	}
	event.Actor = cmp.Or(actor, c.actor)
	if err := sandbox.Commit(ctx, event); err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	sandbox.Clock().AfterFunc(ctx, c.table.limits.Patience, func() { cancel(errSilent) })
	return explain(ctx, ask(ctx))
}
