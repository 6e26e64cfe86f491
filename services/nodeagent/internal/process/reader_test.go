package process

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/execs"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// A fake is a guest for the faults and the floods that a real agent does not give.
type fake struct {
	guestv1.GuestServiceClient
	*Reader
	t       *testing.T
	dir     string
	clock   wait.Clock
	replies chan any // A reply, or an error.
	full    atomic.Bool
	asked   atomic.Uint64

	logging sync.Mutex
	log     []*firebreakv1.Event
}

type fakeStream struct {
	grpc.ClientStream
	recv func() (*guestv1.WatchResponse, error)
}

func (s fakeStream) Recv() (*guestv1.WatchResponse, error) { return s.recv() }

func (f *fake) Agent() guestv1.GuestServiceClient { return f }
func (f *fake) Clock() *wait.Clock                { return &f.clock }

func (f *fake) Append(e *firebreakv1.Event) {
	f.logging.Lock()
	defer f.logging.Unlock()
	f.log = append(f.log, e)
}

func (f *fake) Watch(ctx context.Context, req *guestv1.WatchRequest, _ ...grpc.CallOption) (guestv1.GuestService_WatchClient, error) {
	f.asked.Store(req.GetAfter())
	return fakeStream{recv: func() (*guestv1.WatchResponse, error) {
		select {
		case next := <-f.replies:
			reply, _ := next.(*guestv1.WatchResponse)
			err, _ := next.(error)
			return reply, err
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}}, nil
}

func (f *fake) follow() {
	var err error
	if f.Reader, err = Follow(f, f.dir, func() bool { return !f.full.Load() }); err != nil {
		f.t.Fatal(err)
	}
	synctest.Wait()
}

func withFake(t *testing.T, test func(*fake)) {
	synctest.Test(t, func(t *testing.T) {
		f := &fake{t: t, dir: t.TempDir(), replies: make(chan any)}
		f.follow()
		defer func() { f.Leave() }()
		test(f)
	})
}

func (f *fake) reply(next any) {
	f.replies <- next
	synctest.Wait()
}

func (f *fake) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (f *fake) recorded(kind string) []*firebreakv1.Event {
	f.logging.Lock()
	defer f.logging.Unlock()
	return slices.DeleteFunc(slices.Clone(f.log), func(e *firebreakv1.Event) bool { return e.GetKind() != kind })
}

// want takes one text for each event of a kind, to be found in "COUNT WITNESS REASON".
func (f *fake) want(kind string, texts ...string) {
	f.t.Helper()
	if got := f.recorded(kind); !slices.EqualFunc(got, texts, func(e *firebreakv1.Event, text string) bool {
		return strings.Contains(fmt.Sprintf("%d %v %s", e.GetCount(), e.GetWitness(), e.GetReason()), text)
	}) {
		f.t.Errorf("%s: got %.2000s, want %q", kind, fmt.Sprint(got), texts)
	}
}

func batch(after uint64, n int, argv string) *guestv1.WatchResponse {
	return &guestv1.WatchResponse{After: after, Programs: slices.Repeat([]*guestv1.Program{{Argv: []byte(argv)}}, n)}
}

func tallied(last uint64) func(context.Context) (uint64, bool) {
	return func(context.Context) (uint64, bool) { return last, true }
}

func TestAReportBecomesAnEvent(t *testing.T) {
	withFake(t, func(f *fake) {
		f.reply(&guestv1.WatchResponse{Programs: []*guestv1.Program{
			{Pid: 7, ParentPid: 6, Uid: 5, Executable: []byte("/bin/\xff"), Argv: []byte("a\x00\x00é\xc3\x00cu"), ArgvSize: 20, Command: "cmd-1", AgeMicros: 1000},
			{AgeMicros: math.MaxUint64},
		}})
		got := f.recorded(processKind)
		want := &firebreakv1.ProcessDetail{Pid: 7, ParentPid: 6, Uid: 5, Executable: `/bin/\xff`, Argv: []string{"a", "", `é\xc3`, "cu"}, ArgvMissing: 11, Command: "cmd-1"}
		if !proto.Equal(got[0].GetProcess(), want) || got[0].GetWitness() != byGuest || time.Since(got[0].GetTime().AsTime()) != time.Millisecond {
			t.Errorf("got %v", got[0])
		}
		if age := time.Since(got[1].GetTime().AsTime()); age != maxAge {
			t.Errorf("an event was backdated by %s", age)
		}
	})
}

func TestAFloodIsBoundedAndCountedExactly(t *testing.T) {
	for name, c := range map[string]struct {
		replies, each int
		argv          string
	}{
		"of programs":  {100, execs.MaxBatch, "a"},
		"of arguments": {40, 8, strings.Repeat("\xff", execs.MaxArgv)},
	} {
		t.Run(name, func(t *testing.T) {
			withFake(t, func(f *fake) {
				began := time.Now()
				for i := range c.replies {
					f.reply(batch(uint64(i*c.each), c.each, c.argv))
				}
				f.Finish(tallied(uint64(c.replies * c.each)))
				seconds, kept, size := time.Since(began).Seconds(), len(f.recorded(processKind)), 0
				total := uint64(kept)
				for _, e := range f.recorded(processKind) {
					size += proto.Size(e.GetProcess())
				}
				for _, e := range f.recorded(gapKind) {
					total += e.GetCount()
				}
				if kept == 0 || float64(kept) > eventBurst+eventRate*seconds || float64(size) > byteBurst+byteRate*seconds || float64(len(f.recorded(gapKind))) > seconds+1 {
					t.Errorf("in %.1f s it recorded %d events of %d bytes, and %d gaps", seconds, kept, size, len(f.recorded(gapKind)))
				}
				if total != uint64(c.replies*c.each) {
					t.Errorf("it accounted for %d of %d", total, c.replies*c.each)
				}
				f.want(tamperKind)
			})
		})
	}
}

func TestABusySpoolGetsOnlyTheTotalAndTampering(t *testing.T) {
	withFake(t, func(f *fake) {
		f.full.Store(true)
		reply := batch(0, 3, "a")
		reply.Lost, reply.Signs = 5, &guestv1.Signs{Traced: 1}
		f.reply(reply)
		f.pass(5 * time.Second)
		f.want(processKind)
		f.want(gapKind)
		f.want(tamperKind, "1 WITNESS_GUEST a debugger")

		// The next nodeagent has the totals, and repeats nothing.
		f.Leave()
		f.full.Store(false)
		f.follow()
		f.reply(&guestv1.WatchResponse{After: f.asked.Load(), Signs: reply.GetSigns()})
		f.pass(5 * time.Second)
		f.want(gapKind, "5 WITNESS_GUEST processes are missing: the guest had no room", "3 WITNESS_GUEST processes are missing: the engagement's spool")
		f.want(tamperKind, "1 WITNESS_GUEST a debugger")
		if f.asked.Load() != 8 {
			t.Errorf("it went on from %d", f.asked.Load())
		}
	})
}

func TestRepliesThatBreakTheProtocolAreTampering(t *testing.T) {
	signs := &guestv1.Signs{LinkChanged: 1}
	one := func(p *guestv1.Program) any {
		return &guestv1.WatchResponse{After: 2, Signs: signs, Programs: []*guestv1.Program{p}}
	}
	for name, c := range map[string]struct {
		reply any
		want  string
	}{
		"a repeat":       {&guestv1.WatchResponse{After: 1, Signs: signs}, "from program 1, not from 2"},
		"a jump":         {&guestv1.WatchResponse{After: 3, Signs: signs}, "from program 3, not from 2"},
		"an overflow":    {&guestv1.WatchResponse{After: 2, Lost: math.MaxUint64, Signs: signs}, "more programs than"},
		"a retraction":   {&guestv1.WatchResponse{After: 2}, "miscounted"},
		"a long batch":   {batch(2, execs.MaxBatch+1, "a"), "too many programs"},
		"a long path":    {one(&guestv1.Program{Executable: make([]byte, execs.MaxPath+1)}), "a report was too large"},
		"long arguments": {one(&guestv1.Program{Argv: make([]byte, execs.MaxArgv+1)}), "a report was too large"},
		"a long command": {one(&guestv1.Program{Command: strings.Repeat("c", execs.MaxCommand+1)}), "a report was too large"},
		"a long message": {status.Error(codes.ResourceExhausted, ""), "a reply was too large"},
		"a refusal":      {status.Error(codes.Unimplemented, ""), "no longer reports"},
	} {
		t.Run(name, func(t *testing.T) {
			withFake(t, func(f *fake) {
				first := batch(0, 2, "a")
				first.Signs = signs
				f.reply(first)
				for range 10 {
					f.reply(c.reply)
				}
				f.want(tamperKind, "control link", c.want)
				f.pass(tamperDelay)
				f.want(tamperKind, "control link", "1 WITNESS_HOST", "9 WITNESS_HOST")
				f.reply(one(&guestv1.Program{}))
				f.want(processKind, "", "", "")
			})
		})
	}
}

func TestOnlyARunningGuestCanBeSilent(t *testing.T) {
	withFake(t, func(f *fake) {
		for range 20 {
			f.reply(batch(0, 0, ""))
			f.pass(execs.Heartbeat)
		}
		f.clock.Stop()
		f.reply(status.Error(codes.Unavailable, "a long pause breaks the connection"))
		f.pass(time.Hour)
		f.clock.Start()
		f.pass(execs.Heartbeat)
		f.want(silentKind)

		f.pass(time.Hour)
		f.want(silentKind, "has not answered for 40 s")
		f.reply(batch(0, 0, ""))
		f.pass(time.Minute)
		f.want(silentKind, "40 s", "40 s")
		f.want(tamperKind)
	})
}

func TestAnOlderAgentIsNotedOnce(t *testing.T) {
	withFake(t, func(f *fake) {
		f.reply(status.Error(codes.Unimplemented, "unknown method Watch"))
		f.pass(time.Hour)
		f.Leave()
		f.follow()
		f.pass(time.Hour)
		f.Finish(func(context.Context) (uint64, bool) { return 0, false })
		f.want(gapKind, "reports no processes")
		f.want(silentKind)
		f.want(tamperKind)
	})
}

func TestTheEndOfAVMIsAccountedFor(t *testing.T) {
	withFake(t, func(f *fake) {
		time.AfterFunc(time.Second, func() { f.replies <- batch(0, 2, "late") })
		began := time.Now()
		f.Finish(tallied(5))
		f.want(processKind, "", "")
		f.want(gapKind, "3 WITNESS_GUEST processes are missing: the VM ended")
		if took := time.Since(began); took > patience {
			t.Errorf("the guest put off its end by %s", took)
		}
	})
	withFake(t, func(f *fake) {
		f.Finish(func(context.Context) (uint64, bool) { return 0, false })
		f.want(gapKind, "may be missing")
	})
	withFake(t, func(f *fake) {
		f.Finish(tallied(0))
		f.want(gapKind)
	})
}

func TestALedgerFromALaterVersionIsRefused(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, ledgerFile), bytes.Repeat([]byte{2}, 200), 0o600); err != nil {
		t.Fatal(err)
	}
	if _, _, err := openLedger(dir); err == nil {
		t.Error("it was opened")
	}
}
