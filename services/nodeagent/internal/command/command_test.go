package command

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A liar is a fake sandbox, for the faults of an agent that root has replaced. It sends each command
// the same replies, and then nothing; told to kill one, it says that it has.
type liar struct {
	guestv1.GuestServiceClient
	ctx     context.Context //nolint:containedctx // The sandbox's lifetime.
	end     context.CancelCauseFunc
	replies []*guestv1.RunResponse
	stalled error
	runs    int
	// recorded is how much of terminals' output has been given to the log.
	recorded int
	// room is how much of that it takes, if not 0.
	room int
	// steered counts signals and resizes, which it never answers.
	steered int
	clock   wait.Clock
}

func (l *liar) ID() string                        { return "sb-1" }
func (l *liar) Agent() guestv1.GuestServiceClient { return l }
func (l *liar) Context() context.Context          { return l.ctx }
func (l *liar) Clock() *wait.Clock                { return &l.clock }
func (l *liar) Frozen() error                     { return nil }
func (l *liar) Admit() error                      { return nil }
func (l *liar) Variables() map[string]string      { return map[string]string{} }
func (l *liar) Config() *firebreakv1.ImageConfig  { return nil }
func (l *liar) AwaitProcesses(uint64)             {}
func (l *liar) Fail(reason string)                { l.end(errors.New(reason)) }

func (l *liar) Commit(_ context.Context, e *firebreakv1.Event) error {
	if l.stalled == nil {
		l.Append(e)
	}
	return l.stalled
}

func (l *liar) Append(e *firebreakv1.Event) {
	if e.GetKind() == "command.output" {
		l.recorded += len(e.GetBodies()[0].GetData())
	}
}

func (l *liar) AppendPaced(ctx context.Context, e *firebreakv1.Event) {
	_ = l.Pace(ctx)
	l.Append(e)
}

func (l *liar) Pace(ctx context.Context) error {
	if l.room == 0 || l.recorded < l.room {
		return nil
	}
	<-ctx.Done()
	return ctx.Err()
}

func (l *liar) Signal(ctx context.Context, _ *guestv1.SignalRequest, _ ...grpc.CallOption) (*guestv1.SignalResponse, error) {
	l.steered++
	<-ctx.Done()
	return nil, ctx.Err()
}

func (l *liar) Resize(ctx context.Context, _ *guestv1.ResizeRequest, _ ...grpc.CallOption) (*guestv1.ResizeResponse, error) {
	_, err := l.Signal(ctx, nil)
	return nil, err
}

func (l *liar) Kill(context.Context, *guestv1.KillRequest, ...grpc.CallOption) (*guestv1.KillResponse, error) {
	return &guestv1.KillResponse{}, nil
}

func (l *liar) Run(ctx context.Context, _ ...grpc.CallOption) (guestv1.GuestService_RunClient, error) {
	l.runs++
	return &script{ctx: ctx, replies: l.replies}, nil
}

type script struct {
	grpc.ClientStream
	ctx     context.Context //nolint:containedctx // A stream has one.
	replies []*guestv1.RunResponse
}

func (s *script) Send(*guestv1.RunRequest) error { return nil }
func (s *script) CloseSend() error               { return nil }

func (s *script) Recv() (*guestv1.RunResponse, error) {
	if len(s.replies) == 0 {
		<-s.ctx.Done()
		return nil, s.ctx.Err()
	}
	next := s.replies[0]
	s.replies = s.replies[1:]
	return next, nil
}

type noProxy struct{ meshv1.ProxyServiceClient }

func (noProxy) OpenTally(context.Context, *meshv1.OpenTallyRequest, ...grpc.CallOption) (*meshv1.OpenTallyResponse, error) {
	return nil, io.EOF
}

func (noProxy) CloseTally(context.Context, *meshv1.CloseTallyRequest, ...grpc.CallOption) (*meshv1.CloseTallyResponse, error) {
	return nil, io.EOF
}

var (
	started = &guestv1.RunResponse{Item: &guestv1.RunResponse_Started{Started: true}}
	kibi    = &guestv1.RunResponse{Item: &guestv1.RunResponse_Stdout{Stdout: make([]byte, 1024)}}
	success = &guestv1.RunResponse{Item: &guestv1.RunResponse_Exited{Exited: &guestv1.Exit{}}}
	spec    = &firebreakv1.CommandSpec{Argv: []string{"x"}, Timeout: durationpb.New(time.Minute)}
)

func withGuest(t *testing.T, replies []*guestv1.RunResponse, test func(*testing.T, *liar, *Table)) {
	synctest.Test(t, func(t *testing.T) {
		l := &liar{replies: replies}
		l.ctx, l.end = context.WithCancelCause(t.Context())
		table, err := NewTable(l, noProxy{}, t.TempDir()+"/output", Limits{Running: 2, Kept: 3, OutputBytes: 2048, Patience: time.Second})
		if err != nil {
			t.Fatal(err)
		}
		test(t, l, table)
		l.end(nil)
		table.Wait()
		synctest.Wait()
	})
}

func run(t *testing.T, table *Table) *firebreakv1.Command {
	t.Helper()
	c, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec})
	if err != nil {
		t.Fatal(err)
	}
	<-c.Done()
	return c.State()
}

func TestAGuestThatNeverStartsACommandGivesAnError(t *testing.T) {
	withGuest(t, nil, func(t *testing.T, _ *liar, table *Table) {
		if _, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec}); !errors.Is(err, errNoStart) {
			t.Errorf("got %v", err)
		}
	})
}

func TestAGuestThatOutstaysATimeoutIsEnded(t *testing.T) {
	withGuest(t, []*guestv1.RunResponse{started}, func(t *testing.T, l *liar, table *Table) {
		began := time.Now()
		c := run(t, table)
		if c.GetState() != timedOut || l.ctx.Err() == nil || time.Since(began) != time.Minute+time.Second || !c.GetDenialsUnknown() {
			t.Errorf("after %s: %v, and the sandbox: %v", time.Since(began), c, l.ctx.Err())
		}
	})
}

func TestOutputIsBoundedAndNeverSilentlyCut(t *testing.T) {
	withGuest(t, []*guestv1.RunResponse{started, kibi, kibi, success}, func(t *testing.T, l *liar, table *Table) {
		first, second := run(t, table), run(t, table)
		if _, err := table.Get(first.GetId()); second.GetState() != exited || status.Code(err) != codes.NotFound {
			t.Errorf("old output did not make way: %v, %v", second, err)
		}
		l.replies = []*guestv1.RunResponse{started, kibi, kibi, kibi, success}
		if c := run(t, table); c.GetState() != outputLimit || c.GetStdoutSize() != 2048 {
			t.Errorf("got %v", c)
		}
	})
}

func TestNothingRunsUnrecordedOrPastTheLimit(t *testing.T) {
	withGuest(t, []*guestv1.RunResponse{started}, func(t *testing.T, l *liar, table *Table) {
		l.stalled = errors.New("stalled")
		if _, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec}); !errors.Is(err, l.stalled) || l.runs > 0 {
			t.Errorf("got %v after %d runs", err, l.runs)
		}
		l.stalled = nil
		for _, want := range []codes.Code{codes.OK, codes.OK, codes.ResourceExhausted} {
			if _, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec}); status.Code(err) != want {
				t.Errorf("got %v, want %s", err, want)
			}
		}
	})
}

func TestATimeoutDoesNotRunWhileTheVMIsPaused(t *testing.T) {
	withGuest(t, []*guestv1.RunResponse{started}, func(t *testing.T, l *liar, table *Table) {
		c, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec})
		l.clock.Stop()
		time.Sleep(time.Hour)
		if err != nil || c.State().GetState() != running || l.ctx.Err() != nil {
			t.Errorf("after an hour's pause: %v, %v", c.State(), err)
		}
		l.clock.Start()
		if <-c.Done(); c.State().GetState() != timedOut {
			t.Errorf("got %v", c.State())
		}
	})
}

func TestOutputThatWentMissingIsCounted(t *testing.T) {
	late := &guestv1.RunResponse{Item: started.GetItem(), StdoutMissing: 100}
	withGuest(t, []*guestv1.RunResponse{late, kibi, success}, func(t *testing.T, _ *liar, table *Table) {
		record := &meshv1.CommandRecord{Command: &firebreakv1.Command{Id: "cmd-1", State: running}, Timeout: spec.GetTimeout()}
		if err := table.Inherit([]*meshv1.CommandRecord{record}); err != nil {
			t.Fatal(err)
		}
		c, _ := table.Get("cmd-1")
		if <-c.Done(); c.State().GetMissingOutputSize() != 100 || c.State().GetStdoutSize() != 1024 {
			t.Errorf("got %v", c.State())
		}
	})
}

func TestACommandThatLostInputIsNotLeftToSucceed(t *testing.T) {
	short := &guestv1.RunResponse{Item: started.GetItem(), StdinSize: 99}
	withGuest(t, []*guestv1.RunResponse{short, success}, func(t *testing.T, _ *liar, table *Table) {
		record := &meshv1.CommandRecord{Command: &firebreakv1.Command{Id: "cmd-1", State: running}, Timeout: spec.GetTimeout(), StdinSize: 100}
		if err := table.Inherit([]*meshv1.CommandRecord{record}); err != nil {
			t.Fatal(err)
		}
		c, _ := table.Get("cmd-1")
		if <-c.Done(); c.State().GetState() != lost {
			t.Errorf("got %v", c.State())
		}
	})
}

func TestATerminalIsRecordedUpToItsLimitWhicheverStreamTheGuestNames(t *testing.T) {
	mebi := &guestv1.RunResponse{Item: &guestv1.RunResponse_Stderr{Stderr: make([]byte, 1<<20)}}
	replies := slices.Concat([]*guestv1.RunResponse{started, kibi}, slices.Repeat([]*guestv1.RunResponse{mebi}, 66), []*guestv1.RunResponse{success})
	withGuest(t, replies, func(t *testing.T, l *liar, table *Table) {
		table.limits.OutputBytes = 1 << 30
		c, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec, Terminal: &firebreakv1.TerminalSize{}})
		if err != nil {
			t.Fatal(err)
		}
		if <-c.Done(); l.recorded != RecordedBytes || c.State().GetStdoutSize() != 66<<20+1024 {
			t.Errorf("%d bytes were recorded of %v", l.recorded, c.State())
		}
	})
}

func TestATerminalWaitsForTheLogAndShowsNothingUnrecorded(t *testing.T) {
	replies := slices.Concat([]*guestv1.RunResponse{started}, slices.Repeat([]*guestv1.RunResponse{kibi}, 1024), []*guestv1.RunResponse{success})
	withGuest(t, replies, func(t *testing.T, l *liar, table *Table) {
		table.limits.OutputBytes, l.room = 1<<30, 2*EvidenceBytes
		c, err := table.Start(t.Context(), "", &firebreakv1.StartCommandRequest{Spec: spec, Terminal: &firebreakv1.TerminalSize{}})
		if synctest.Wait(); err != nil || c.State().GetState() != running {
			t.Fatalf("got %v, %v", c.State(), err)
		}
		if err := c.Cancel(""); err != nil || l.recorded != l.room || c.State().GetStdoutSize() != uint64(l.room) {
			t.Errorf("%d bytes were recorded of %v: %v", l.recorded, c.State(), err)
		}
	})
}

func TestKeysSignalsAndResizesAreRecordedFirstAndTimed(t *testing.T) {
	withGuest(t, []*guestv1.RunResponse{started}, func(t *testing.T, l *liar, table *Table) {
		req := &firebreakv1.StartCommandRequest{Spec: &firebreakv1.CommandSpec{Argv: []string{"x"}, Stdin: make([]byte, EvidenceBytes+1)}, Terminal: &firebreakv1.TerminalSize{}}
		if _, err := table.Start(t.Context(), "", req); !errors.Is(err, errTooManyKeys) {
			t.Errorf("more keys than an event has: %v", err)
		}
		req.Spec = spec
		c, err := table.Start(t.Context(), "", req)
		if err != nil {
			t.Fatal(err)
		}
		steer := func(want error, steered int) {
			if signal, resize := c.Signal(t.Context(), "", 2), c.Resize(t.Context(), "", req.GetTerminal()); !errors.Is(signal, want) || !errors.Is(resize, want) || l.steered != steered {
				t.Errorf("got %v and %v, after %d calls", signal, resize, l.steered)
			}
		}
		l.stalled = errors.New("stalled")
		steer(l.stalled, 0)
		if err := c.WriteStdin(t.Context(), "", &firebreakv1.WriteStdinRequest{Data: []byte("a")}); !errors.Is(err, l.stalled) || c.State().GetStdinSize() > 0 {
			t.Errorf("a key: %v", err)
		}
		l.stalled = nil
		steer(errSilent, 2)
	})
}
