package test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func (g guest) start(req *firebreakv1.StartCommandRequest) *firebreakv1.Command {
	g.t.Helper()
	req.Sandbox = g.GetId()
	c, err := g.w.Start(g.t.Context(), req)
	check(g.t, err)
	return c
}

func (g guest) awaitOutput(id string, size uint64) {
	g.t.Helper()
	eventually(g.t, func() error {
		if c := g.command(id); c.GetStdoutSize() < size {
			return fmt.Errorf("it is %v", c)
		}
		return nil
	})
}

func TestDetachedCommandsAreListedSignalledAndAttachedInForksToo(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guest(t)
	detach := []string{"sandbox", "exec", g.GetId(), "--detach", "--request-id", "once", "--", "sh", "-c",
		`trap 'echo heard in $(cat /proc/sys/kernel/hostname); echo bye >&2; exit 7' USR1; echo ready; sleep 600 & wait`}
	id := w.ok(t, detach...)
	equal(t, "what a retry starts", w.ok(t, detach...), id)
	contains(t, w.cli(t, append(detach, "another")...).stderr, `"once" was used for another command`)
	g.awaitOutput(id, 6)
	_, finished := g.try("true")
	equal(t, "starts", len(g.events("command.start")), 2)

	contains(t, w.ok(t, "sandbox", "commands", g.GetId()), id, "running", "trap", finished.GetId(), "exited")
	var listed struct{ ID, State string }
	check(t, json.Unmarshal([]byte(w.ok(t, "sandbox", "commands", g.GetId(), "--running", "--json")), &listed))
	equal(t, "what is running", listed.ID+" "+listed.State, id+" running")
	var paged []string
	for c, err := range w.ListCommands(t.Context(), &firebreakv1.ListCommandsRequest{Sandbox: g.GetId(), PageSize: 1}) {
		check(t, err)
		paged = append(paged, c.GetId())
	}
	equal(t, "the pages", strings.Join(paged, " "), id+" "+finished.GetId())

	child := g.fork(1)[0]
	contains(t, w.ok(t, "sandbox", "commands", child.GetId()), id, "running", "trap")
	w.ok(t, "sandbox", "signal", child.GetId(), id, "usr1")
	equal(t, "the child's", w.cli(t, "sandbox", "attach", child.GetId(), id), run{"heard in " + child.GetId() + "\n", "bye\n", 7})
	equal(t, "the parent's state", g.command(id).GetState(), firebreakv1.CommandState_COMMAND_STATE_RUNNING)
	check(t, w.Signal(t.Context(), g.GetId(), id, 10))
	g.follow(id) // An offset must be within what has been written.
	equal(t, "the parent's, from offsets", w.cli(t, "sandbox", "attach", g.GetId(), id, "--stdout-offset", "2", "--stderr-offset", "3"), run{"ady\nheard in " + g.GetId() + "\n", "\n", 7})
	equal(t, "the signal's event", g.events("command.signal")[1].GetCommand().GetSignal(), 10)

	wantCode(t, w.Signal(t.Context(), g.GetId(), id, 15), codes.FailedPrecondition, "has ended")
	contains(t, w.cli(t, "sandbox", "signal", g.GetId(), id, "LOUD").stderr, `unknown signal "LOUD"`)
	equal(t, "attaching to nothing", w.cli(t, "sandbox", "attach", g.GetId(), "cmd-none").exit, 125)
	sleeper := w.ok(t, "sandbox", "exec", g.GetId(), "-d", "--", "sleep", "600")
	contains(t, w.ok(t, "sandbox", "cancel", g.GetId(), sleeper, "--json"), `"state":"cancelled"`)
}

func TestRetriesStartOneCommandAndRepeatNoInput(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.guest(t)
	var racers sync.WaitGroup
	for range 8 {
		racers.Go(func() {
			if _, err := w.Commands.Exec(t.Context(), &firebreakv1.ExecRequest{Sandbox: g.GetId(), Spec: shell("echo ran >>/runs"), RequestId: "one"}); err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	equal(t, "the runs", g.sh("cat /runs"), "ran")

	// One that was refused never ran, so its retry does.
	late := &firebreakv1.ExecRequest{Sandbox: g.GetId(), Spec: &firebreakv1.CommandSpec{Argv: []string{"pwd"}, Directory: "/late"}, RequestId: "two"}
	_, err := w.Commands.Exec(t.Context(), late)
	wantCode(t, err, codes.InvalidArgument, "no directory")
	g.sh("mkdir /late")
	reply, err := w.Commands.Exec(t.Context(), late)
	check(t, err)
	equal(t, "the retry", string(reply.GetStdout()), "/late\n")

	cat := g.start(&firebreakv1.StartCommandRequest{Spec: shell("cat"), OpenStdin: true})
	write := func(offset uint64, data string, last bool) error {
		_, err := w.Commands.WriteStdin(t.Context(), &firebreakv1.WriteStdinRequest{Sandbox: g.GetId(), Id: cat.GetId(), Offset: &offset, Data: []byte(data), Close: last})
		return err
	}
	check(t, write(0, "abc", false))
	check(t, write(0, "abc", false))
	check(t, write(2, "cde", false))
	wantCode(t, write(6, "g", false), codes.OutOfRange, "given 5 bytes")
	equal(t, "its input so far", g.command(cat.GetId()).GetStdinSize(), 5)
	check(t, write(5, "f", true))
	output, _ := g.follow(cat.GetId())
	check(t, write(5, "f", true))
	equal(t, "what it read", output, "abcdef")
}

// hundredMiB prints that much, none of which repeats, cheaply enough for an emulated guest. After a tenth, it waits for its input to end.
const hundredMiB = `python3 -c "
import sys
block = bytes(range(256)) * 4
for n in range(100 << 10):
    if n == 10 << 10: sys.stdin.read()
    sys.stdout.buffer.write(b'%08d' % n + block[8:])"`

func hundredMiBHash() string {
	sum, block := sha256.New(), make([]byte, 1024)
	for i := range block {
		block[i] = byte(i)
	}
	for n := range 100 << 10 {
		sum.Write(append(fmt.Appendf(nil, "%08d", n), block[8:]...))
	}
	return fmt.Sprintf("%x", sum.Sum(nil))
}

type writerFunc func([]byte) error

func (f writerFunc) Write(p []byte) (int, error) { return len(p), f(p) }

func TestAClientThatIsCutOffEndsWithTheExactBytesAndASlowOneCostsNoMemory(t *testing.T) {
	w := twoHosts(t)
	g := w.guest(t)
	scheduler := w.servicesIn(pki.Scheduler)[0]
	watched := append(w.servicesIn(pki.NodeAgent), scheduler)
	resident := map[int]int{}
	for _, s := range watched {
		check(t, os.WriteFile(proc(s.PID())+"/clear_refs", []byte("5"), 0)) // Resets its peak.
		resident[s.PID()] = kibibytes(t, s.PID(), "VmRSS")
	}
	c := g.start(&firebreakv1.StartCommandRequest{Spec: shell(hundredMiB), OpenStdin: true})
	sum, size := sha256.New(), uint64(0)

	leaveAfter := func(limit uint64, first func()) {
		ctx, leave := context.WithCancel(t.Context())
		defer leave()
		first = sync.OnceFunc(first)
		_, err := w.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: c.GetId(), StdoutOffset: size}, writerFunc(func(data []byte) error {
			first()
			if size += uint64(len(data)); size > limit {
				leave()
			}
			_, err := sum.Write(data)
			return err
		}), nil)
		wantCode(t, err, codes.Canceled, "")
	}

	// One client leaves while the command runs. The next reads nothing until it has written all.
	leaveAfter(1<<20, func() {})
	check(t, w.Stdin(t.Context(), c).Close())
	leaveAfter(20<<20, func() {
		for n := uint64(1); n <= 10; n++ {
			g.awaitOutput(c.GetId(), n*10<<20)
		}
	})
	for _, s := range watched {
		growth := (kibibytes(t, s.PID(), "VmHWM") - resident[s.PID()]) >> 10
		if t.Logf("the %s grew by %d MiB", s, growth); growth > 50 {
			t.Errorf("the %s keeps what a slow client has not read", s)
		}
	}

	// The next is cut off by the scheduler's death, and sees to that by itself.
	dead, back := make(chan struct{}), make(chan error, 1)
	go func() {
		<-dead
		back <- scheduler.Start(context.Background())
	}()
	kill := sync.OnceFunc(func() { scheduler.Kill(); close(dead) })
	ended, err := w.Follow(t.Context(), &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: c.GetId(), StdoutOffset: size}, writerFunc(func(data []byte) error {
		if size += uint64(len(data)); size > 50<<20 {
			kill()
		}
		_, err := sum.Write(data)
		return err
	}), nil)
	kill()
	check(t, <-back)
	check(t, err)
	equal(t, "the output", fmt.Sprintf("%d %d %x", ended.GetExitCode(), size, sum.Sum(nil)), fmt.Sprint("0 ", 100<<20, " ", hundredMiBHash()))
}

func TestInputOutputRequestIDsAndALongerTTLOutliveTheNodeagent(t *testing.T) {
	w := twoHosts(t)
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Ttl: durationpb.New(15 * time.Second)})
	_, err := w.ExtendSandbox(t.Context(), g.GetId(), time.Hour)
	check(t, err)
	req := &firebreakv1.StartCommandRequest{Spec: shell("cat"), OpenStdin: true, RequestId: "once"}
	cat := g.start(req)
	stdin, followed := w.Stdin(t.Context(), cat), make(chan error, 1)
	var output bytes.Buffer
	go func() {
		_, err := w.Follow(t.Context(), &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: cat.GetId()}, &output, nil)
		followed <- err
	}()
	_, err = io.WriteString(stdin, "before ")
	check(t, err)
	g.awaitOutput(cat.GetId(), 7)

	nodeagent := w.servicesIn(pki.NodeAgent)[0]
	nodeagent.Kill()
	written := make(chan error, 1)
	go func() {
		_, err := io.WriteString(stdin, "after")
		written <- err
	}()
	time.Sleep(time.Until(g.GetExpireTime().AsTime()))
	w.revive(t, nodeagent)
	check(t, <-written)
	check(t, stdin.Close())
	check(t, <-followed)
	equal(t, "the output", output.String(), "before after")
	equal(t, "what a retry starts", g.start(req).GetId(), cat.GetId())
}

func TestATTLIsExtendedWithinItsCap(t *testing.T) {
	t.Parallel()
	w := shared(t)
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagementFrom(t, "caps: {ttl: 10m}"), Ttl: durationpb.New(20 * time.Second)})
	later := w.ok(t, "sandbox", "extend", g.GetId(), "--ttl", "5m")
	equal(t, "a shorter one", w.ok(t, "sandbox", "extend", g.GetId(), "--ttl", "1s"), later)
	contains(t, w.cli(t, "sandbox", "extend", g.GetId(), "--ttl", "10m").stderr, "cap on a TTL is 10m")
	contains(t, g.awaitEvent("sandbox.extend", nil).GetReason(), later)
	brief := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Ttl: durationpb.New(20 * time.Second)})
	extended, err := w.ExtendSandbox(t.Context(), brief.GetId(), 22*time.Second)
	check(t, err)
	time.Sleep(time.Until(g.GetExpireTime().AsTime()) + time.Second)
	equal(t, "past its first TTL", g.sh("echo alive"), "alive")

	// The new one passes too.
	if end := brief.awaitEvent("sandbox.end", nil); end.GetReason() != "its TTL passed" || end.GetTime().AsTime().Before(extended.GetExpireTime().AsTime()) {
		t.Errorf("it was to last until %s: %v", extended.GetExpireTime().AsTime(), end)
	}
	_, err = w.ExtendSandbox(t.Context(), w.persistent(t).GetId(), time.Hour)
	wantCode(t, err, codes.FailedPrecondition, "has no TTL")
}
