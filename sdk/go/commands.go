package firebreak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"slices"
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
	started, err := c.Start(ctx, &firebreakv1.StartCommandRequest{Sandbox: sandbox, Spec: spec, OpenStdin: streams.Stdin != nil})
	if err != nil {
		return nil, err
	}
	id := started.GetId()
	ctx, abandon := context.WithCancelCause(ctx)
	defer abandon(nil)
	if streams.Stdin != nil {
		go func() {
			if err := feed(c.Stdin(ctx, started), streams.Stdin); err != nil {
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
	_, _ = c.Cancel(cancelling, sandbox, id)
	return nil, err
}

func feed(to io.WriteCloser, stdin io.Reader) error {
	_, err := chunk.Copy(to, stdin)
	if err == nil {
		err = to.Close()
	}
	if status.Code(err) == codes.FailedPrecondition {
		return nil // The command ended without reading it all.
	}
	return err
}

// Start returns as soon as a command is running. It goes on with no client: see Follow, Stdin, Signal and Cancel.
func (c *Client) Start(ctx context.Context, req *firebreakv1.StartCommandRequest) (*firebreakv1.Command, error) {
	reply, err := c.Commands.StartCommand(ctx, req)
	return reply.GetCommand(), err
}

// GetCommand describes a command as it is now.
func (c *Client) GetCommand(ctx context.Context, sandbox, id string) (*firebreakv1.Command, error) {
	reply, err := c.Commands.GetCommand(ctx, &firebreakv1.GetCommandRequest{Sandbox: sandbox, Id: id})
	return reply.GetCommand(), err
}

// ListCommands yields those that a sandbox keeps, oldest first.
func (c *Client) ListCommands(ctx context.Context, filter *firebreakv1.ListCommandsRequest) iter.Seq2[*firebreakv1.Command, error] {
	return pages(func(token string) ([]*firebreakv1.Command, string, error) {
		req := copyOf(filter)
		req.PageToken = token
		reply, err := c.Commands.ListCommands(ctx, req)
		return reply.GetCommands(), reply.GetNextPageToken(), err
	})
}

// Signal sends one, by Linux's number for it, to a running command's process group.
func (c *Client) Signal(ctx context.Context, sandbox, id string, signal int) error {
	_, err := c.Commands.SignalCommand(ctx, &firebreakv1.SignalCommandRequest{Sandbox: sandbox, Id: id, Signal: int32(signal)})
	return err
}

// Resize changes the size of a command's terminal.
func (c *Client) Resize(ctx context.Context, sandbox, id string, size *firebreakv1.TerminalSize) error {
	_, err := c.Commands.ResizeTerminal(ctx, &firebreakv1.ResizeTerminalRequest{Sandbox: sandbox, Id: id, Size: size})
	return err
}

// Cancel ends a command and all that it started.
func (c *Client) Cancel(ctx context.Context, sandbox, id string) (*firebreakv1.Command, error) {
	reply, err := c.Commands.CancelCommand(ctx, &firebreakv1.CancelCommandRequest{Sandbox: sandbox, Id: id})
	return reply.GetCommand(), err
}

// Stdin returns the input of a command that was started with it open, from where it was when the command was described.
// It is for one writer, and rides out a restart or a pause with no byte lost or repeated. A terminal may have several, and a
// write to it is tried once.
func (c *Client) Stdin(ctx context.Context, command *firebreakv1.Command) io.WriteCloser {
	offset := command.GetStdinSize()
	return input(func(data []byte, last bool) error {
		req := &firebreakv1.WriteStdinRequest{Sandbox: command.GetSandbox(), Id: command.GetId(), Data: data, Close: last}
		write := func() (bool, error) {
			_, err := c.Commands.WriteStdin(ctx, req)
			return false, err
		}
		if command.GetTerminal() {
			for req.Data = range slices.Chunk(data, terminalBytes) {
				if _, err := write(); err != nil {
					return err
				}
			}
			if !last {
				return nil
			}
		} else {
			req.Offset = new(offset)
		}
		err := WhilePaused(ctx, func() error { return c.persist(ctx, write) })
		if err == nil {
			offset += uint64(len(data))
		}
		return err
	})
}

// terminalBytes is the most that a terminal takes at once.
const terminalBytes = 64 << 10

type input func(data []byte, last bool) error

func (send input) Write(p []byte) (int, error) {
	return chunk.Writer(func(data []byte) error { return send(data, false) }).Write(p)
}

func (send input) Close() error { return send(nil, true) }

// Follow copies a command's output from the request's offsets, and returns the command once it has ended. If it
// is cut off, it goes on from where it was, with no byte lost or repeated. If the command was lost with its
// sandbox, Follow returns both the command and an error.
func (c *Client) Follow(ctx context.Context, req *firebreakv1.StreamCommandRequest, stdout, stderr io.Writer) (command *firebreakv1.Command, err error) {
	req = copyOf(req)
	err = c.persist(ctx, func() (further bool, err error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := c.Commands.StreamCommand(ctx, copyOf(req))
		if err != nil {
			return false, err
		}
		opened, before := time.Now(), req.GetStdoutOffset()+req.GetStderrOffset()
		command, err = copyOutput(stream, req, stdout, stderr)
		return req.GetStdoutOffset()+req.GetStderrOffset() > before || time.Since(opened) > settledStream, err
	})
	if command.GetState() == firebreakv1.CommandState_COMMAND_STATE_LOST {
		err = status.Error(codes.Aborted, "the command was lost: "+command.GetReason())
	}
	return command, err
}

// settledStream is how long a stream with no output must last to count as having worked.
const settledStream = 10 * time.Second

// copyOutput moves the request's offsets past what it has written.
func copyOutput(stream firebreakv1.CommandService_StreamCommandClient, req *firebreakv1.StreamCommandRequest, stdout, stderr io.Writer) (_ *firebreakv1.Command, err error) {
	for err == nil {
		var next *firebreakv1.StreamCommandResponse
		next, err = stream.Recv()
		req.StdoutOffset, req.StderrOffset = req.GetStdoutOffset()+uint64(len(next.GetStdout())), req.GetStderrOffset()+uint64(len(next.GetStderr()))
		switch {
		case next.GetFinished() != nil:
			return next.GetFinished(), nil
		case next.GetStdout() != nil && stdout != nil:
			_, err = stdout.Write(next.GetStdout())
		case next.GetStderr() != nil && stderr != nil:
			_, err = stderr.Write(next.GetStderr())
		default:
			continue
		}
		if err != nil { // No status of a writer's may be taken for the server's, or its bytes would be skipped.
			return nil, writeError{err}
		}
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return nil, err
}

type writeError struct{ error }

func (e writeError) Unwrap() error { return e.error }
