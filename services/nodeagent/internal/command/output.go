package command

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

// EvidenceBytes is how much of each of a command's three streams the evidence keeps. It always has
// the size and hash of the whole.
const EvidenceBytes = 64 << 10

// An output is one of a command's streams, in a file, so that no reader's pace affects memory.
// It has one writer.
type output struct {
	path     string
	file     *os.File // Opened by the first write.
	size     atomic.Uint64
	evidence *spool.Body
	// skipped is how much the guest sent that is not in the file: before a snapshot, or lost on the way.
	skipped atomic.Uint64
}

// offset is how much of the stream the guest need not send again.
func (o *output) offset() uint64 { return o.skipped.Load() + o.size.Load() }

// reopen takes up what an earlier nodeagent had written.
func (o *output) reopen(running bool) {
	file, err := os.Open(o.path)
	if err != nil {
		return // There was no output.
	}
	defer file.Close()
	size, _ := file.Seek(0, io.SeekEnd)
	o.size.Store(uint64(size))
	if running {
		_, _ = io.Copy(o.evidence, io.NewSectionReader(file, 0, size))
	}
}

func (o *output) write(data []byte) (err error) {
	if o.file == nil {
		if o.file, err = os.OpenFile(o.path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
			return err
		}
	}
	if _, err := o.file.Write(data); err != nil {
		return err
	}
	_, _ = o.evidence.Write(data)
	o.size.Add(uint64(len(data)))
	return nil
}

// read returns up to limit bytes from an offset.
func (o *output) read(offset, limit uint64) ([]byte, error) {
	size := o.size.Load()
	if offset >= size {
		return nil, nil
	}
	file, err := os.Open(o.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, status.Error(codes.NotFound, "the command's output is no longer kept")
	} else if err != nil {
		return nil, err
	}
	defer file.Close()
	data := make([]byte, min(size-offset, limit))
	_, err = file.ReadAt(data, int64(offset))
	return data, err
}

// Head returns the start of the command's output so far.
func (c *Command) Head(limit uint64) (stdout, stderr []byte, err error) {
	if stdout, err = c.stdout.read(0, limit); err == nil {
		stderr, err = c.stderr.read(0, limit)
	}
	return stdout, stderr, err
}

// Stream sends output from the offsets as it comes, and last the finished command.
func (c *Command) Stream(ctx context.Context, stdoutOffset, stderrOffset uint64, send func(*firebreakv1.StreamCommandResponse) error) error {
	if stdoutOffset > c.stdout.size.Load() || stderrOffset > c.stderr.size.Load() {
		return status.Error(codes.OutOfRange, "an offset is past the end of the output so far")
	}
	for {
		changed, state := c.changed.Next(), c.State()
		stdout, err := c.stdout.read(stdoutOffset, chunk.Size)
		if err == nil && len(stdout) > 0 {
			err = send(&firebreakv1.StreamCommandResponse{Item: &firebreakv1.StreamCommandResponse_Stdout{Stdout: stdout}})
		}
		if err != nil {
			return err
		}
		stderr, err := c.stderr.read(stderrOffset, chunk.Size)
		if err == nil && len(stderr) > 0 {
			err = send(&firebreakv1.StreamCommandResponse{Item: &firebreakv1.StreamCommandResponse_Stderr{Stderr: stderr}})
		}
		if err != nil {
			return err
		}
		stdoutOffset, stderrOffset = stdoutOffset+uint64(len(stdout)), stderrOffset+uint64(len(stderr))
		switch {
		case len(stdout)+len(stderr) > 0:
		case state.GetState() != firebreakv1.CommandState_COMMAND_STATE_RUNNING:
			return send(&firebreakv1.StreamCommandResponse{Item: &firebreakv1.StreamCommandResponse_Finished{Finished: state}})
		default:
			select {
			case <-changed:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
	}
}
