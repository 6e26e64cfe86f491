package command

import (
	"context"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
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
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

const (
	// DefaultTimeout applies to a command that states none.
	DefaultTimeout = 10 * time.Minute
	// MainID is that of an image's own command, whose timeout is never.
	MainID = "cmd-main"
	never  = 100 * 365 * 24 * time.Hour
	// maxSpecBytes bounds a command's arguments and environment together, as Linux does.
	maxSpecBytes = 2 << 20
	tallyTimeout = 5 * time.Second

	running     = firebreakv1.CommandState_COMMAND_STATE_RUNNING
	exited      = firebreakv1.CommandState_COMMAND_STATE_EXITED
	signaled    = firebreakv1.CommandState_COMMAND_STATE_SIGNALED
	timedOut    = firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT
	cancelled   = firebreakv1.CommandState_COMMAND_STATE_CANCELLED
	outputLimit = firebreakv1.CommandState_COMMAND_STATE_OUTPUT_LIMIT
	lost        = firebreakv1.CommandState_COMMAND_STATE_LOST
)

// A Command is one run of a program.
type Command struct {
	table     *Table
	id, actor string
	began     time.Time
	argv      []string // Abridged.
	request   request
	// refused means that it certainly never ran, so a retry may start another.
	refused atomic.Bool

	terminal  bool
	recording recording

	// stream changes only under the turn of stdin. stops is how often the VM had paused when it was opened.
	stream guestv1.GuestService_RunClient
	stops  int
	ctx    context.Context //nolint:containedctx // For its streams.
	hangUp context.CancelCauseFunc
	// due is when it times out, by the sandbox's clock.
	due            time.Time
	missing        atomic.Uint64
	stdin          input
	stdout, stderr output
	tallied        bool

	changed wait.Signal   // There is more output, or it has ended.
	done    chan struct{} // It has ended.

	saving sync.Mutex // For its record.

	mu sync.Mutex
	// stopping is why we asked the guest to kill it, which overrides what the guest reports.
	stopping firebreakv1.CommandState
	final    *firebreakv1.Command

	// Guarded by the table's lock.
	retired  bool
	reserved int64
}

// Start runs a command once it is in the evidence, or returns the one that the same request started. It goes on when ctx ends.
func (t *Table) Start(ctx context.Context, actor string, req *firebreakv1.StartCommandRequest) (*Command, error) {
	r := requestOf(req)
	earlier, release, err := t.claim(ctx, r)
	if err != nil {
		return nil, err
	}
	defer release()
	if earlier != nil {
		return earlier, nil
	}
	return t.start(ctx, ids.New("cmd"), actor, req, r)
}

// StartMain starts the image's own command, if it has one.
func (t *Table) StartMain(ctx context.Context, actor string) error {
	argv := template.Main(t.sandbox.Config())
	if len(argv) == 0 {
		return nil
	}
	_, err := t.start(ctx, MainID, actor, &firebreakv1.StartCommandRequest{Spec: &firebreakv1.CommandSpec{Argv: argv, Timeout: durationpb.New(never)}}, request{})
	return err
}

func (t *Table) start(ctx context.Context, id, actor string, req *firebreakv1.StartCommandRequest, r request) (*Command, error) {
	spec, openStdin := template.Apply(t.sandbox.Config(), req.GetSpec()), req.GetOpenStdin() || req.GetTerminal() != nil
	if size := proto.Size(spec) - len(spec.GetStdin()); size > maxSpecBytes {
		return nil, status.Errorf(codes.InvalidArgument, "the arguments and environment come to %d bytes, and the limit is %d", size, maxSpecBytes)
	}
	if req.GetTerminal() != nil && len(spec.GetStdin()) > EvidenceBytes {
		return nil, errTooManyKeys
	}
	t.launches.RLock()
	defer t.launches.RUnlock()
	if err := t.sandbox.Admit(); err != nil {
		return nil, err
	}
	timeout := DefaultTimeout
	if spec.GetTimeout() != nil {
		timeout = spec.GetTimeout().AsDuration()
	}
	c := t.newCommand(id, actor, time.Now(), timeout, openStdin)
	c.argv, c.request, c.terminal = abridged(spec.GetArgv()), r, req.GetTerminal() != nil
	c.stdin.given.Store(uint64(len(spec.GetStdin())))
	if err := t.add(c); err != nil {
		c.hangUp(nil)
		return nil, err
	}
	var meanwhile sync.WaitGroup
	meanwhile.Go(func() { c.openTally(ctx) })
	// A nodeagent that takes over must know of every command that the guest may have.
	err := c.saveRecord()
	if err == nil {
		err = t.sandbox.Commit(ctx, c.startEvent(spec, req.GetTerminal()))
	}
	if meanwhile.Wait(); err != nil {
		c.refused.Store(true)
		final := &firebreakv1.Command{State: lost, ExitCode: -1, Reason: "it was not started"}
		c.closeTally(final)
		c.conclude(final)
		_ = os.Remove(c.recordPath())
		return nil, err
	}
	start := &guestv1.Start{Id: c.id, Argv: spec.GetArgv(), Env: t.sandbox.Variables(), Directory: spec.GetDirectory(), User: spec.GetUser(), Terminal: guestSize(req.GetTerminal())}
	maps.Copy(start.Env, spec.GetEnv())
	if _, err := c.open(&guestv1.RunRequest{Item: &guestv1.RunRequest_Start{Start: start}}); err != nil {
		if c.finish(nil, err); status.Code(err) != codes.Unavailable {
			c.refused.Store(true) // By the guest.
			_ = os.Remove(c.recordPath())
		}
		return nil, err
	}
	go c.feed(spec.GetStdin(), !openStdin) //nolint:errcheck // A command need not read its input.
	go c.watch(timeout)
	return c, nil
}

// newCommand returns one whose turn of stdin is taken, until its stream is open.
func (t *Table) newCommand(id, actor string, began time.Time, timeout time.Duration, openStdin bool) *Command {
	c := &Command{table: t, id: id, actor: actor, began: began, due: t.sandbox.Clock().Now().Add(timeout), done: make(chan struct{})}
	c.ctx, c.hangUp = context.WithCancelCause(t.sandbox.Context())
	c.recording.patience, c.recording.hurry = context.WithCancel(c.ctx)
	c.stdin.turn, c.stdin.streamed, c.stdin.evidence = make(chan struct{}, 1), openStdin, spool.NewBody("stdin", EvidenceBytes)
	c.stdin.turn <- struct{}{}
	c.stdout.path, c.stdout.evidence = filepath.Join(t.dir, c.id+".out"), spool.NewBody("stdout", EvidenceBytes)
	c.stderr.path, c.stderr.evidence = filepath.Join(t.dir, c.id+".err"), spool.NewBody("stderr", EvidenceBytes)
	return c
}

// watch follows the command to its end. With no stream yet, it attaches first.
func (c *Command) watch(timeout time.Duration) {
	clock := c.table.sandbox.Clock()
	stopTimer := clock.AfterFunc(c.ctx, timeout, func() { _ = c.stop(timedOut) })
	var exit *guestv1.Exit
	var err error
	if c.stream == nil {
		err = c.attach()
	}
	for err == nil {
		if exit, err = c.collect(); status.Code(err) != codes.Unavailable {
			break
		}
		// A long pause breaks the connection, through no fault of the guest's.
		if stops, ended := clock.Running(c.ctx); ended == nil && stops != c.stops {
			c.stdin.turn <- struct{}{}
			err = c.attach()
		} else if ended != nil {
			err = context.Cause(c.ctx)
		}
	}
	stopTimer()
	c.table.sandbox.AwaitProcesses(exit.GetLastProgram())
	c.finish(exit, err)
}

var errNoStart = status.Error(codes.Unavailable, "the sandbox's agent did not start the command in time")

// open needs the turn of stdin. It returns the guest's first reply.
func (c *Command) open(first *guestv1.RunRequest, options ...grpc.CallOption) (reply *guestv1.RunResponse, err error) {
	clock := c.table.sandbox.Clock()
	defer clock.AfterFunc(c.ctx, c.table.limits.Patience, func() { c.hangUp(errNoStart) })()
	defer func() { err = explain(c.ctx, err) }()

	if c.stops, err = clock.Running(c.ctx); err != nil {
		return nil, err
	}
	if c.stream, err = c.table.sandbox.Agent().Run(c.ctx, options...); err != nil {
		return nil, err
	}
	if err := c.stream.Send(first); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	if reply, err = c.stream.Recv(); err == nil && !reply.GetStarted() {
		return nil, errors.New("it answered out of turn")
	}
	return reply, err
}

// explain prefers our own reason for hanging up to the error that the call then gave.
func explain(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	if cause := context.Cause(ctx); cause != nil && !errors.Is(cause, context.Canceled) {
		return cause
	}
	return machine.GuestError(err)
}

// collect stores the command's output until it exits.
func (c *Command) collect() (*guestv1.Exit, error) {
	full := false
	for {
		reply, err := c.stream.Recv()
		if err != nil {
			return nil, explain(c.ctx, err)
		}
		out, data := &c.stdout, reply.GetStdout()
		if reply.GetStderr() != nil {
			if data = reply.GetStderr(); !c.terminal { // Or else nothing that is shown may miss the recording.
				out = &c.stderr
			}
		}
		switch {
		case reply.GetExited() != nil:
			return reply.GetExited(), nil
		case full:
		case !c.mayShow():
			full = true
		case c.table.reserve(c, int64(len(data))) && out.write(data) == nil:
			c.changed.Notify()
			c.recordShown(data)
		default:
			full = true
			c.markStopping(outputLimit) // Before it can exit by itself, with output missing.
			go c.stop(outputLimit)      //nolint:errcheck // It fails the sandbox itself.
		}
	}
}

func (c *Command) markStopping(why firebreakv1.CommandState) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.stopping == firebreakv1.CommandState_COMMAND_STATE_UNSPECIFIED {
		c.stopping = why
	}
}

// stop ends every process that the command started. If the guest does not confirm that, the only
// way left to end them is to end the sandbox.
func (c *Command) stop(why firebreakv1.CommandState) error {
	c.markStopping(why)
	c.recording.hurry()
	sandbox := c.table.sandbox
	ctx, cancel := context.WithCancel(sandbox.Context())
	defer cancel()
	sandbox.Clock().AfterFunc(ctx, c.table.limits.Patience, cancel)
	var err error
	for again := true; again; {
		stops, _ := sandbox.Clock().Running(ctx)
		_, err = sandbox.Agent().Kill(ctx, &guestv1.KillRequest{Id: c.id}, grpc.WaitForReady(true))
		now, _ := sandbox.Clock().Running(ctx)
		again = err != nil && ctx.Err() == nil && now != stops // A pause broke the connection.
	}
	if err == nil {
		select {
		case <-c.done:
			return nil
		case <-ctx.Done():
		}
	}
	sandbox.Fail("its agent did not end a command when told to")
	return context.Cause(sandbox.Context())
}

// Cancel ends the command and all that it started, even if the command itself has exited.
func (c *Command) Cancel(actor string) error {
	if err := c.table.sandbox.Frozen(); err != nil {
		return err
	}
	event := c.event("command.cancel", &firebreakv1.CommandDetail{})
	event.Actor = actor
	c.table.sandbox.Append(event) // Stopping things must work even when the log is stalled.
	return c.stop(cancelled)
}

func (c *Command) finish(exit *guestv1.Exit, err error) {
	c.flushShown()
	if exit == nil && errors.Is(context.Cause(c.table.sandbox.Context()), ErrLeft) {
		c.table.retire(c)
		return
	}
	final := &firebreakv1.Command{ExitCode: -1}
	c.mu.Lock()
	stopping := c.stopping
	c.mu.Unlock()
	witness := firebreakv1.Witness_WITNESS_HOST
	switch {
	case stopping != firebreakv1.CommandState_COMMAND_STATE_UNSPECIFIED && (err == nil || c.table.sandbox.Context().Err() != nil):
		final.State = stopping
	case err != nil:
		final.State, final.Reason = lost, status.Convert(err).Message()
	case exit.GetSignal() != 0:
		final.State, final.Signal, witness = signaled, exit.GetSignal()&0x7f, firebreakv1.Witness_WITNESS_GUEST
	default:
		final.State, final.ExitCode, witness = exited, exit.GetCode()&0xff, firebreakv1.Witness_WITNESS_GUEST
	}
	c.closeTally(final)

	detail := &firebreakv1.CommandDetail{State: final.GetState(), ExitCode: final.GetExitCode(), Signal: final.GetSignal()}
	event := c.event("command.end", detail, c.stdin.body(), c.stdout.evidence.Proto(), c.stderr.evidence.Proto())
	event.Witness, event.Reason = witness, final.GetReason()
	c.table.sandbox.Append(event)
	c.conclude(final)
	if status.Code(err) == codes.Unavailable {
		// It may still be running, with nothing to time it. Its caller need not wait to find out.
		go c.stop(lost) //nolint:errcheck // It fails the sandbox itself.
	}
}

func (c *Command) conclude(final *firebreakv1.Command) {
	c.hangUp(nil)
	c.stdout.file.Close()
	c.stderr.file.Close()
	// The event has these now, and a finished command is kept for long.
	c.stdout.evidence, c.stderr.evidence = nil, nil
	final.EndTime = timestamppb.Now()
	c.mu.Lock()
	c.final = final
	c.mu.Unlock()
	_ = c.saveRecord() // Otherwise a nodeagent that takes over asks the guest again.
	c.table.retire(c)
	close(c.done)
	c.changed.Notify()
}

// Done is closed when the command has ended.
func (c *Command) Done() <-chan struct{} { return c.done }

// State describes the command as it is now.
func (c *Command) State() *firebreakv1.Command {
	state := &firebreakv1.Command{State: running}
	c.mu.Lock()
	if c.final != nil {
		state = proto.CloneOf(c.final)
	}
	c.mu.Unlock()
	state.Id, state.Sandbox, state.StartTime = c.id, c.table.sandbox.ID(), timestamppb.New(c.began)
	state.StdoutSize, state.StderrSize, state.MissingOutputSize = c.stdout.size.Load(), c.stderr.size.Load(), c.missing.Load()
	state.Argv, state.Terminal, state.StdinSize = c.argv, c.terminal, c.stdin.given.Load()
	state.StdinOpen = state.GetState() == running && c.stdin.isOpen()
	return state
}

// A command runs without a tally when the proxy is down: it then has no network either.
func (c *Command) openTally(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tallyTimeout)
	defer cancel()
	_, err := c.table.proxy.OpenTally(ctx, &meshv1.OpenTallyRequest{Sandbox: c.table.sandbox.ID(), Command: c.id})
	c.tallied = err == nil
}

func (c *Command) closeTally(final *firebreakv1.Command) {
	ctx, cancel := context.WithTimeout(context.Background(), tallyTimeout)
	defer cancel()
	tally, err := c.table.proxy.CloseTally(ctx, &meshv1.CloseTallyRequest{Sandbox: c.table.sandbox.ID(), Command: c.id})
	final.Denials, final.DeniedCount, final.ShedCount = tally.GetDenials(), tally.GetDeniedCount(), tally.GetShedCount()
	final.DenialsUnknown = err != nil || !c.tallied
}

func (c *Command) startEvent(spec *firebreakv1.CommandSpec, terminal *firebreakv1.TerminalSize) *firebreakv1.Event {
	return c.event("command.start", &firebreakv1.CommandDetail{
		Argv: spec.GetArgv(), Env: slices.Sorted(maps.Keys(spec.GetEnv())), Directory: spec.GetDirectory(), User: spec.GetUser(), Terminal: terminal,
	}, spool.BodyOf("stdin", spec.GetStdin(), EvidenceBytes))
}

func (c *Command) event(kind string, detail *firebreakv1.CommandDetail, bodies ...*firebreakv1.Body) *firebreakv1.Event {
	detail.Id = c.id
	return &firebreakv1.Event{
		Kind: kind, Actor: c.actor, Detail: &firebreakv1.Event_Command{Command: detail},
		Bodies: slices.DeleteFunc(bodies, func(b *firebreakv1.Body) bool { return b.GetSize() == 0 }),
	}
}
