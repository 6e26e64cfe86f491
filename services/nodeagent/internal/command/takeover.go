package command

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
)

// A command outlives its stream to the guest. Its record lets another nodeagent take it over: a
// later one on the same host, or that of a sandbox restored from a snapshot.

// ErrLeft, as the cause of a sandbox's context, means that the nodeagent is stopping and the VM is
// not. Its commands are left running.
var ErrLeft = status.Error(codes.Unavailable, "the sandbox's nodeagent is restarting; the sandbox and its commands go on")

const recordSuffix = ".record"

func (c *Command) recordPath() string { return filepath.Join(c.table.dir, c.id+recordSuffix) }

func (c *Command) record() *meshv1.CommandRecord {
	return &meshv1.CommandRecord{
		Command: c.State(), Actor: c.actor, Timeout: durationpb.New(c.due.Sub(c.table.sandbox.Clock().Now())),
		StdinOpen: c.stdin.isOpen(), StdoutOffset: c.stdout.skipped.Load(), StderrOffset: c.stderr.skipped.Load(),
		StdinSize: c.stdin.given.Load(), RequestId: c.request.id, RequestDigest: c.request.digest,
	}
}

// saveRecord does not sync, since no command outlives a crash of its host.
func (c *Command) saveRecord() error {
	c.saving.Lock()
	defer c.saving.Unlock()
	encoded, err := proto.Marshal(c.record())
	if err != nil {
		return err
	}
	return disk.Replace(c.recordPath(), encoded)
}

// Running describes the commands that a snapshot taken now would have. Their output so far stays here.
func (t *Table) Running() []*meshv1.CommandRecord {
	t.mu.Lock()
	commands := slices.Clone(t.commands)
	t.mu.Unlock()
	var records []*meshv1.CommandRecord
	for _, c := range commands {
		if record := c.record(); record.GetCommand().GetState() == running {
			record.Command = &firebreakv1.Command{Id: c.id, State: running, StartTime: timestamppb.New(c.began), Argv: c.argv, Terminal: c.terminal}
			record.RequestId, record.RequestDigest = "", nil
			record.StdoutOffset, record.StderrOffset = c.stdout.offset(), c.stderr.offset()
			records = append(records, record)
		}
	}
	return records
}

// Inherit takes over the commands in the snapshot that the sandbox was restored from, each with
// what was left of its timeout.
func (t *Table) Inherit(records []*meshv1.CommandRecord) error {
	for _, record := range records {
		c, err := t.restore(record, record.GetTimeout().AsDuration())
		if err != nil {
			return err
		}
		t.sandbox.Append(c.event("command.inherit", &firebreakv1.CommandDetail{}))
		c.openTally(c.ctx)
		err = c.saveRecord()
		go c.watch(record.GetTimeout().AsDuration())
		if err != nil {
			return err
		}
	}
	return nil
}

// Adopt takes over the commands that an earlier nodeagent left in the table's directory. idleSince says how
// much of the time since a moment does not count against their timeouts.
func (t *Table) Adopt(idleSince func(time.Time) time.Duration) error {
	entries, err := os.ReadDir(t.dir)
	if err != nil {
		return err
	}
	var records []*meshv1.CommandRecord
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), recordSuffix) {
			continue
		}
		record := &meshv1.CommandRecord{}
		encoded, readErr := os.ReadFile(filepath.Join(t.dir, entry.Name()))
		info, statErr := entry.Info()
		if err := errors.Join(readErr, statErr, proto.Unmarshal(encoded, record)); err != nil {
			return fmt.Errorf("reading %s: %w", entry.Name(), err)
		}
		record.Timeout = durationpb.New(record.GetTimeout().AsDuration() - time.Since(info.ModTime()) + idleSince(info.ModTime()))
		records = append(records, record)
	}
	slices.SortFunc(records, func(a, b *meshv1.CommandRecord) int {
		return a.GetCommand().GetStartTime().AsTime().Compare(b.GetCommand().GetStartTime().AsTime())
	})
	for _, record := range records {
		// One that ended meanwhile gets a moment to say so, before it is taken to have timed out.
		timeout := max(record.GetTimeout().AsDuration(), 2*time.Second)
		c, err := t.restore(record, timeout)
		if err != nil {
			return err
		}
		if c.final == nil {
			go c.watch(timeout)
		}
	}
	return nil
}

var idPattern = regexp.MustCompile(`^cmd-[a-z0-9]+$`)

func (t *Table) restore(record *meshv1.CommandRecord, timeout time.Duration) (*Command, error) {
	state := record.GetCommand()
	if !idPattern.MatchString(state.GetId()) {
		return nil, fmt.Errorf("%.64q is not a command's id", state.GetId())
	}
	c := t.newCommand(state.GetId(), record.GetActor(), state.GetStartTime().AsTime(), timeout, record.GetStdinOpen())
	c.argv, c.terminal, c.request = state.GetArgv(), state.GetTerminal(), request{record.GetRequestId(), record.GetRequestDigest()}
	c.stdin.closed.Store(!record.GetStdinOpen())
	c.stdout.skipped.Store(record.GetStdoutOffset())
	c.stderr.skipped.Store(record.GetStderrOffset())
	c.stdin.given.Store(record.GetStdinSize())
	c.missing.Store(state.GetMissingOutputSize())
	c.stdout.reopen(state.GetState() == running)
	c.stderr.reopen(state.GetState() == running)
	c.reserved = int64(c.stdout.size.Load() + c.stderr.size.Load())
	if state.GetState() != running {
		c.final, c.retired = state, true
		c.hangUp(nil)
		close(c.done)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	t.commands, t.bytes = append(t.commands, c), t.bytes+c.reserved
	if !c.retired {
		t.running++
		t.active.Add(1)
	}
	return c, nil
}

// errInputCut ends a command that would otherwise take part of its input for the whole.
var errInputCut = status.Error(codes.Unavailable, "some of its input was on its way when its sandbox was saved, or its nodeagent restarted")

// attach needs the turn of stdin, and gives it up.
func (c *Command) attach() error {
	attach := &guestv1.Attach{Id: c.id, StdoutOffset: c.stdout.offset(), StderrOffset: c.stderr.offset()}
	reply, err := c.open(&guestv1.RunRequest{Item: &guestv1.RunRequest_Attach{Attach: attach}}, grpc.WaitForReady(true))
	if err == nil && reply.GetStdinSize() < c.stdin.given.Load() {
		err = errInputCut
	}
	if err != nil {
		c.stdin.closed.Store(true)
		<-c.stdin.turn
		return err
	}
	if missing := reply.GetStdoutMissing() + reply.GetStderrMissing(); missing > 0 {
		c.stdout.skipped.Add(reply.GetStdoutMissing())
		c.stderr.skipped.Add(reply.GetStderrMissing())
		c.missing.Add(missing)
		_ = c.saveRecord() // Otherwise the same bytes are counted again.
	}
	_ = c.feed(nil, c.stdin.closed.Load())
	return nil
}
