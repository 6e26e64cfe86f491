package agent

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	stdout = iota
	stderr

	// maxUnsent is the output at which a program waits for the host.
	maxUnsent = 64 << 10
	// replayBytes of what was sent are kept, in case the stream broke before the host had them.
	replayBytes = 64 << 10
	// keptCommands are remembered after their end was sent, for the same reason.
	keptCommands = 16
)

// A command is a program's output and status. It outlives the stream that started it, so that
// another can take it over: in a fork, or after the nodeagent restarts.
type command struct {
	id       string
	stdin    *os.File
	exited   <-chan syscall.WaitStatus // Names its process, as an id that may be used again would not.
	received atomic.Uint64             // Of its input.
	changed  wait.Signal

	mu      sync.Mutex
	outputs [2]backlog
	exit    *guestv1.Exit
	// dismissed means that nobody may come for the rest: its end was sent, or it was killed.
	dismissed bool
}

// A backlog is the end of one output. start and sent are offsets in the whole.
type backlog struct {
	data        []byte
	start, sent uint64
}

func (b *backlog) end() uint64 { return b.start + uint64(len(b.data)) }

func (c *command) update(change func()) {
	c.mu.Lock()
	change()
	c.mu.Unlock()
	c.changed.Notify()
}

func (c *command) write(output int, data []byte) {
	b := &c.outputs[output]
	_ = c.changed.Until(context.Background(), func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return b.end()-b.sent < maxUnsent || c.dismissed
	})
	c.update(func() {
		if old := b.sent - b.start; old > 2*replayBytes {
			b.data, b.start = append(b.data[:0], b.data[old-replayBytes:]...), b.sent-replayBytes
		}
		b.data = append(b.data, data...)
	})
}

func (c *command) end(exit *guestv1.Exit) { c.update(func() { c.exit = exit }) }

func (c *command) dismiss() { c.update(func() { c.dismissed = true }) }

// serve sends the output from the offsets, and last the status.
func (c *command) serve(stream guestv1.GuestService_RunServer, from [2]uint64) error {
	at := from
	c.update(func() {
		for i := range c.outputs {
			b := &c.outputs[i]
			from[i] = min(from[i], b.end())
			at[i] = max(from[i], b.start)
			b.sent = at[i]
		}
	})
	message := &guestv1.RunResponse{
		Item: &guestv1.RunResponse_Started{Started: true}, StdoutMissing: at[stdout] - from[stdout], StderrMissing: at[stderr] - from[stderr],
		StdinSize: c.received.Load(),
	}
	go c.feed(stream)
	for turn := 0; ; turn++ {
		if err := stream.Send(message); err != nil {
			return err
		}
		if message.GetExited() != nil {
			c.dismiss()
			return nil
		}
		if err := c.changed.Until(stream.Context(), func() bool { message = c.next(&at, turn); return message != nil }); err != nil {
			return err
		}
		c.changed.Notify()
	}
}

// next takes what follows the offsets, from each output in turn, or returns nil if nothing does yet.
func (c *command) next(at *[2]uint64, turn int) *guestv1.RunResponse {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, i := range []int{turn % 2, (turn + 1) % 2} {
		b := &c.outputs[i]
		if at[i] < b.start || at[i] == b.end() { // Before the start, another stream has taken over.
			continue
		}
		rest := b.data[at[i]-b.start:]
		data := bytes.Clone(rest[:min(len(rest), chunk.Size)])
		at[i] += uint64(len(data))
		b.sent = max(b.sent, at[i])
		if i == stdout {
			return &guestv1.RunResponse{Item: &guestv1.RunResponse_Stdout{Stdout: data}}
		}
		return &guestv1.RunResponse{Item: &guestv1.RunResponse_Stderr{Stderr: data}}
	}
	if c.exit == nil {
		return nil
	}
	return &guestv1.RunResponse{Item: &guestv1.RunResponse_Exited{Exited: c.exit}}
}

// feed leaves the input open if the stream breaks, for the next one.
func (c *command) feed(stream guestv1.GuestService_RunServer) {
	for {
		next, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			c.stdin.Close()
		}
		if err != nil {
			return
		}
		c.received.Add(uint64(len(next.GetStdin())))
		// Input that the command will not read is dropped, so that its sender does not block.
		_, _ = c.stdin.Write(next.GetStdin())
	}
}

// commands are those that the host may still ask for, oldest first.
type commands struct {
	mu   sync.Mutex
	list []*command
}

func (t *commands) add(added *command) {
	t.mu.Lock()
	defer t.mu.Unlock()
	over := func(c *command) bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.dismissed && c.exit != nil
	}
	kept := 0
	for i, c := range slices.Backward(t.list) {
		if over(c) {
			if kept++; kept > keptCommands {
				t.list = slices.Delete(t.list, i, i+1)
			}
		}
	}
	t.list = append(t.list, added)
}

func (t *commands) find(id string) *command {
	t.mu.Lock()
	defer t.mu.Unlock()
	if i := slices.IndexFunc(t.list, func(c *command) bool { return c.id == id }); i >= 0 {
		return t.list[i]
	}
	return nil
}
