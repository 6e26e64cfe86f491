package nodeagent

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/command"
)

const (
	// execBytes is how much of each stream Exec returns, so that its reply fits a default gRPC client.
	execBytes   = 1 << 20
	defaultPage = 100
)

func (a *api) start(ctx context.Context, req *firebreakv1.StartCommandRequest) (*command.Command, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	var c *command.Command
	err = s.Patiently(ctx, func() (err error) {
		c, err = s.Commands.Start(ctx, rpc.Actor(ctx), req)
		return err
	})
	return c, err
}

type commandRequest interface {
	GetSandbox() string
	GetId() string
}

func (a *api) command(ctx context.Context, req commandRequest) (*command.Command, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return s.Commands.Get(req.GetId())
}

func (a *api) Exec(ctx context.Context, req *firebreakv1.ExecRequest) (*firebreakv1.ExecResponse, error) {
	c, err := a.start(ctx, &firebreakv1.StartCommandRequest{Sandbox: req.GetSandbox(), Spec: req.GetSpec(), RequestId: req.GetRequestId()})
	if err != nil {
		return nil, err
	}
	select {
	case <-c.Done():
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	reply := &firebreakv1.ExecResponse{Command: c.State()}
	if reply.GetCommand().GetState() == firebreakv1.CommandState_COMMAND_STATE_LOST {
		return nil, status.Error(codes.Aborted, "the command was lost: "+reply.GetCommand().GetReason())
	}
	reply.Stdout, reply.Stderr, err = c.Head(execBytes)
	return reply, err
}

func (a *api) StartCommand(ctx context.Context, req *firebreakv1.StartCommandRequest) (*firebreakv1.StartCommandResponse, error) {
	c, err := a.start(ctx, req)
	if err != nil {
		return nil, err
	}
	return &firebreakv1.StartCommandResponse{Command: c.State()}, nil
}

func (a *api) GetCommand(ctx context.Context, req *firebreakv1.GetCommandRequest) (*firebreakv1.GetCommandResponse, error) {
	c, err := a.command(ctx, req)
	if err != nil {
		return nil, err
	}
	return &firebreakv1.GetCommandResponse{Command: c.State()}, nil
}

func (a *api) StreamCommand(req *firebreakv1.StreamCommandRequest, stream firebreakv1.CommandService_StreamCommandServer) error {
	c, err := a.command(stream.Context(), req)
	if err != nil {
		return err
	}
	return c.Stream(stream.Context(), req.GetStdoutOffset(), req.GetStderrOffset(), stream.Send)
}

func (a *api) WriteStdin(ctx context.Context, req *firebreakv1.WriteStdinRequest) (*firebreakv1.WriteStdinResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	c, err := s.Commands.Get(req.GetId())
	if err = cmp.Or(err, s.Halted()); err != nil {
		return nil, err
	}
	return &firebreakv1.WriteStdinResponse{}, c.WriteStdin(ctx, rpc.Actor(ctx), req)
}

// steer does something to a command, once any brief freeze is over.
func (a *api) steer(ctx context.Context, req commandRequest, do func(*command.Command) error) (*firebreakv1.Command, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	c, err := s.Commands.Get(req.GetId())
	if err == nil {
		err = s.Patiently(ctx, func() error { return do(c) })
	}
	if err != nil {
		return nil, err
	}
	return c.State(), nil
}

func (a *api) CancelCommand(ctx context.Context, req *firebreakv1.CancelCommandRequest) (*firebreakv1.CancelCommandResponse, error) {
	state, err := a.steer(ctx, req, func(c *command.Command) error { return c.Cancel(rpc.Actor(ctx)) })
	return &firebreakv1.CancelCommandResponse{Command: state}, err
}

func (a *api) SignalCommand(ctx context.Context, req *firebreakv1.SignalCommandRequest) (*firebreakv1.SignalCommandResponse, error) {
	_, err := a.steer(ctx, req, func(c *command.Command) error { return c.Signal(ctx, rpc.Actor(ctx), req.GetSignal()) })
	return &firebreakv1.SignalCommandResponse{}, err
}

func (a *api) ResizeTerminal(ctx context.Context, req *firebreakv1.ResizeTerminalRequest) (*firebreakv1.ResizeTerminalResponse, error) {
	_, err := a.steer(ctx, req, func(c *command.Command) error { return c.Resize(ctx, rpc.Actor(ctx), req.GetSize()) })
	return &firebreakv1.ResizeTerminalResponse{}, err
}

func (a *api) ListCommands(ctx context.Context, req *firebreakv1.ListCommandsRequest) (*firebreakv1.ListCommandsResponse, error) {
	s, err := a.sandbox(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	page, next := s.Commands.List(req.GetPageToken(), int(cmp.Or(req.GetPageSize(), defaultPage)), req.GetRunningOnly())
	return &firebreakv1.ListCommandsResponse{Commands: page, NextPageToken: next}, nil
}
