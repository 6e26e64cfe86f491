package command

import (
	"context"
	"fmt"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

const (
	// RecordedBytes is how much of what a terminal shows the evidence keeps.
	RecordedBytes = 64 << 20
	// recordingDelay is the longest that output waits for more to share its event.
	recordingDelay = time.Second
)

var errTooManyKeys = status.Errorf(codes.InvalidArgument, "a terminal takes at most %d bytes at once", EvidenceBytes)

// A recording is what a terminal has shown that is not yet in the evidence.
type recording struct {
	mu    sync.Mutex
	shown []byte
	timer *time.Timer

	// patience is how long output may wait for room in the log: until the command is to be stopped.
	patience context.Context //nolint:containedctx // Part of the command's lifetime.
	hurry    context.CancelFunc
}

// mayShow holds a terminal to the monitor's speed, so that it never stalls its engagement. What cannot be recorded is not shown.
func (c *Command) mayShow() bool {
	return !c.terminal || c.table.sandbox.Pace(c.recording.patience) == nil
}

// recordShown is for data that has just been added to the command's output.
func (c *Command) recordShown(data []byte) {
	before := c.stdout.size.Load() - uint64(len(data))
	if !c.terminal || before > RecordedBytes {
		return
	}
	r := &c.recording
	var event *firebreakv1.Event
	r.mu.Lock()
	r.shown = append(r.shown, data[:min(uint64(len(data)), RecordedBytes-before)]...)
	switch over := before+uint64(len(data)) > RecordedBytes; {
	case over || len(r.shown) >= EvidenceBytes:
		if event = c.takeShown(); over {
			event.Reason = fmt.Sprintf("only the first %d MiB are recorded; the command's end has the size and hash of it all", RecordedBytes>>20)
		}
	case r.timer == nil:
		r.timer = time.AfterFunc(recordingDelay, c.flushShown)
	}
	if r.mu.Unlock(); event != nil { // Keys do not wait behind it.
		c.table.sandbox.AppendPaced(r.patience, event)
	}
}

func (c *Command) flushShown() {
	c.recording.mu.Lock()
	defer c.recording.mu.Unlock()
	if len(c.recording.shown) > 0 {
		c.table.sandbox.Append(c.takeShown())
	}
}

// takeShown needs the recording's lock.
func (c *Command) takeShown() *firebreakv1.Event {
	r := &c.recording
	if r.timer != nil {
		r.timer.Stop()
	}
	event := c.event("command.output", &firebreakv1.CommandDetail{}, spool.BodyOf("stdout", r.shown, len(r.shown)))
	event.Witness, r.shown, r.timer = firebreakv1.Witness_WITNESS_GUEST, nil, nil
	return event
}

func guestSize(size *firebreakv1.TerminalSize) *guestv1.Size {
	if size == nil {
		return nil
	}
	return &guestv1.Size{Columns: size.GetColumns(), Rows: size.GetRows()}
}

// Resize changes the size of the command's terminal.
func (c *Command) Resize(ctx context.Context, actor string, size *firebreakv1.TerminalSize) error {
	if !c.terminal {
		return status.Error(codes.FailedPrecondition, "the command has no terminal")
	}
	c.flushShown()
	return c.steer(ctx, actor, c.event("command.resize", &firebreakv1.CommandDetail{Terminal: size}), func(ctx context.Context) error {
		_, err := c.table.sandbox.Agent().Resize(ctx, &guestv1.ResizeRequest{Id: c.id, Size: guestSize(size)})
		return err
	})
}
