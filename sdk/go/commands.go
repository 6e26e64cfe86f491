package firebreak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
)

// Exec runs a command and returns its status with the first MiB of each stream. A command that fails
// or times out is no error: see its state.
func (c *Client) Exec(ctx context.Context, sandbox string, spec *firebreakv1.CommandSpec) (*firebreakv1.ExecResponse, error) {
	return c.Commands.Exec(ctx, &firebreakv1.ExecRequest{Sandbox: sandbox, Spec: spec})
}

// Streams are a command's input and output. A nil one is empty, or is discarded.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
}

// Run runs a command with streams of any size, and returns it once it has ended. If ctx ends or a
// stream fails, Run cancels the command. It may return while a Read of Stdin is still blocked.
func (c *Client) Run(ctx context.Context, sandbox string, spec *firebreakv1.CommandSpec, streams Streams) (*firebreakv1.Command, error) {
	started, err := c.Commands.StartCommand(ctx, &firebreakv1.StartCommandRequest{Sandbox: sandbox, Spec: spec, OpenStdin: streams.Stdin != nil})
	if err != nil {
		return nil, err
	}
	id := started.GetCommand().GetId()
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	if streams.Stdin != nil {
		go func() {
			if err := c.feed(ctx, sandbox, id, streams.Stdin); err != nil {
				abandon(fmt.Errorf("sending standard input: %w", err))
			}
		}()
	}

	command, err := c.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: sandbox, Id: id}, streams.Stdout, streams.Stderr)
	if command != nil {
		return command, err
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	cancelling, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
	defer cancel()
	_, _ = c.Commands.CancelCommand(cancelling, &firebreakv1.CancelCommandRequest{Sandbox: sandbox, Id: id})
	return nil, err
}

func (c *Client) feed(ctx context.Context, sandbox, id string, stdin io.Reader) error {
	write := func(data []byte, last bool) error {
		_, err := c.Commands.WriteStdin(ctx, &firebreakv1.WriteStdinRequest{Sandbox: sandbox, Id: id, Data: data, Close: last})
		return err
	}
	_, err := chunk.Copy(chunk.Writer(func(data []byte) error { return write(data, false) }), stdin)
	if err == nil {
		err = write(nil, true)
	}
	if status.Code(err) == codes.FailedPrecondition {
		return nil // The command ended without reading it all.
	}
	return err
}

// Follow copies a command's output from the request's offsets, and returns the command once it has
// ended. If it was lost with its sandbox, Follow returns both the command and an error.
func (c *Client) Follow(ctx context.Context, req *firebreakv1.StreamCommandRequest, stdout, stderr io.Writer) (*firebreakv1.Command, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := c.Commands.StreamCommand(ctx, req)
	for err == nil {
		var next *firebreakv1.StreamCommandResponse
		next, err = stream.Recv()
		switch command := next.GetFinished(); {
		case command.GetState() == firebreakv1.CommandState_COMMAND_STATE_LOST:
			return command, status.Error(codes.Aborted, "the command was lost: "+command.GetReason())
		case command != nil:
			return command, nil
		case next.GetStdout() != nil && stdout != nil:
			_, err = stdout.Write(next.GetStdout())
		case next.GetStderr() != nil && stderr != nil:
			_, err = stderr.Write(next.GetStderr())
		}
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return nil, err
}
