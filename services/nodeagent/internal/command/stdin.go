package command

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

// input is a command's standard input. It is evidence too, since a shell takes its commands there.
type input struct {
	// turn is held by whoever is writing, which may block for as long as the command does not read.
	turn   chan struct{}
	closed atomic.Bool
	// streamed means that a client writes to it and closes it, as opposed to its coming with the command.
	streamed bool
	// given is how much has been accepted for it, here or before a snapshot.
	given atomic.Uint64

	mu       sync.Mutex
	evidence *spool.Body
}

func (in *input) body() *firebreakv1.Body {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.evidence.Proto()
}

func (in *input) isOpen() bool { return in.streamed && !in.closed.Load() }

// refusal is for input that takes no more. A retry of what it has taken is no error.
func (in *input) refusal(req *firebreakv1.WriteStdinRequest) error {
	if req.Offset != nil && req.GetOffset() <= in.given.Load() && uint64(len(req.GetData())) <= in.given.Load()-req.GetOffset() {
		return nil
	}
	return errStdinClosed
}

// WriteStdin returns once the guest has room for data. With an offset, it leaves out what has already been given.
func (c *Command) WriteStdin(ctx context.Context, actor string, req *firebreakv1.WriteStdinRequest) error {
	select {
	case c.stdin.turn <- struct{}{}:
	case <-c.done:
		return c.stdin.refusal(req)
	case <-ctx.Done():
		return ctx.Err()
	}
	data, err := c.admitInput(ctx, actor, req)
	if err != nil {
		<-c.stdin.turn
		if errors.Is(err, errStdinClosed) {
			return c.stdin.refusal(req)
		}
		return err
	}
	c.stdin.given.Add(uint64(len(data)))
	_ = c.saveRecord() // Otherwise a nodeagent that takes over cannot tell if this went missing.
	sent := make(chan error, 1)
	go func() { sent <- c.feed(data, req.GetClose()) }()
	select {
	case err := <-sent:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// admitInput returns the part of a request's data that is new, once that is recorded. It needs the turn.
func (c *Command) admitInput(ctx context.Context, actor string, req *firebreakv1.WriteStdinRequest) ([]byte, error) {
	data, given := req.GetData(), c.stdin.given.Load()
	switch {
	case c.terminal && len(data) > EvidenceBytes:
		return nil, errTooManyKeys
	case req.GetOffset() > given:
		return nil, status.Errorf(codes.OutOfRange, "the command has been given %d bytes, so its input cannot go on at %d", given, req.GetOffset())
	case c.stdin.closed.Load():
		return nil, errStdinClosed
	case req.Offset != nil:
		data = data[min(uint64(len(data)), given-req.GetOffset()):]
	}
	return data, c.recordInput(ctx, actor, data)
}

// recordInput puts data on disk before the guest sees it, as with the command itself: all that is typed at a terminal,
// and otherwise the start.
func (c *Command) recordInput(ctx context.Context, actor string, data []byte) error {
	if len(data) == 0 || (!c.terminal && c.stdin.body().GetSize() >= EvidenceBytes) {
		return nil
	}
	c.flushShown()
	event := c.event("command.stdin", &firebreakv1.CommandDetail{}, spool.BodyOf("stdin", data, EvidenceBytes))
	event.Actor = actor
	return c.table.sandbox.Commit(ctx, event)
}

var errStdinClosed = status.Error(codes.FailedPrecondition, "the command's standard input is closed")

// feed needs the turn, and gives it up.
func (c *Command) feed(data []byte, last bool) error {
	defer func() { <-c.stdin.turn }()
	c.stdin.mu.Lock()
	_, _ = c.stdin.evidence.Write(data)
	c.stdin.mu.Unlock()

	_, err := chunk.Writer(func(piece []byte) error {
		return c.stream.Send(&guestv1.RunRequest{Item: &guestv1.RunRequest_Stdin{Stdin: piece}})
	}).Write(data)
	if last || err != nil {
		c.stdin.closed.Store(true)
		_ = c.stream.CloseSend()
	}
	if err != nil {
		return errStdinClosed
	}
	return nil
}
