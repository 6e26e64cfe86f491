package test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// noise is size bytes that do not compress, and are the same each time.
func noise(size int64) io.Reader { return io.LimitReader(rand.NewChaCha8([32]byte{}), size) }

func hashOf(t *testing.T, r io.Reader) string {
	t.Helper()
	sum := sha256.New()
	_, err := io.Copy(sum, r)
	check(t, err)
	return fmt.Sprintf("%x", sum.Sum(nil))
}

func TestACommandGetsItsInputEnvironmentDirectoryAndUser(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	g.sh("useradd -m -G staff tester")
	for want, spec := range map[string]*firebreakv1.CommandSpec{
		"root /root\n":                {Argv: []string{"sh", "-c", "echo $(id -un) $PWD"}},
		"$HOME; *|":                   {Argv: []string{"printf", "%s|", "$HOME; *"}},
		"in\x00\xff":                  {Argv: []string{"cat"}, Stdin: []byte("in\x00\xff")},
		"":                            {Argv: []string{"cat"}},
		"a=b c\n":                     {Argv: []string{"printenv", "X"}, Env: map[string]string{"X": "a=b c"}},
		"/usr/lib\n":                  {Argv: []string{"pwd"}, Directory: "/usr/lib"},
		"tester staff /home/tester\n": {Argv: []string{"sh", "-c", "echo $(id -Gn) $PWD >/dev/stdout"}, User: "tester"},
		"uid=1234 gid=50(staff) groups=50(staff)\n": {Argv: []string{"id"}, User: "1234:staff"},
	} {
		result, err := w.Exec(t.Context(), g.GetId(), spec)
		check(t, err)
		equal(t, fmt.Sprint(spec.GetArgv()), string(result.GetStdout())+string(result.GetStderr()), want)
	}
}

func TestExitSignalAndTimeoutAreDistinct(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	for _, c := range []struct {
		args       []string
		exit       int
		json, says string
	}{
		{[]string{"--", "sh", "-c", "echo out; echo err >&2; exit 137"}, 137, `"state":"exited","exit_code":137,"signal":0`, "err"},
		{[]string{"--", "sh", "-c", "kill -9 $$"}, 137, `"state":"signaled","exit_code":-1,"signal":9`, "signal 9 SIGKILL"},
		{[]string{"--timeout", "1s", "--", "sleep", "600"}, 124, `"state":"timed_out","exit_code":-1,"signal":0`, "timed out"},
		{[]string{"--", "no-such-tool"}, 127, `"state":"exited","exit_code":127`, "no-such-tool: command not found"},
		{[]string{"--", "/etc/passwd"}, 126, `"state":"exited","exit_code":126`, "permission denied"},
	} {
		r := w.cli(t, append([]string{"sandbox", "exec", g.GetId()}, c.args...)...)
		equal(t, fmt.Sprint(c.args), r.exit, c.exit)
		contains(t, r.stderr, c.says)
		r = w.cli(t, append([]string{"sandbox", "exec", "--json", g.GetId()}, c.args...)...)
		equal(t, fmt.Sprint(c.args), r.exit, c.exit)
		contains(t, r.stdout, c.json)
	}
}

func TestOnlyATimeoutOrACancelEndsTheProcessTree(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	// The children leave its session and group, ignore SIGTERM, and keep its output open.
	const tree = `trap '' TERM; (setsid sleep %d &); (nohup sleep %[1]d &); until [ $(pgrep -cfx 'sleep %[1]d') = 2 ]; do :; done; echo started; `
	alive := func(n int) string { return g.sh("pgrep -cfx 'sleep %d' || true", n) }

	output, exited := g.try(tree, 601)
	equal(t, "the output", output, "started")
	equal(t, "children after an exit", alive(601), "2")

	spec := shell(fmt.Sprintf(tree+"sleep 600", 602))
	spec.Timeout = durationpb.New(8 * time.Second)
	result, err := w.Exec(t.Context(), g.GetId(), spec)
	if check(t, err); len(result.GetStdout()) == 0 { // A busy host had not started the children yet.
		spec.Timeout = durationpb.New(patience / 2)
		result, err = w.Exec(t.Context(), g.GetId(), spec)
		check(t, err)
	}
	equal(t, "the state", result.GetCommand().GetState(), firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT)
	equal(t, "the output before the timeout", string(result.GetStdout()), "started\n")
	equal(t, "children after a timeout", alive(602), "0")
	equal(t, "another command's children", alive(601), "2")

	_, err = w.Commands.CancelCommand(t.Context(), &firebreakv1.CancelCommandRequest{Sandbox: g.GetId(), Id: exited.GetId()})
	check(t, err)
	equal(t, "children after a cancel", alive(601), "0")

	// A background child may go on writing after its command has ended.
	g.sh("(until [ -e /go ]; do sleep 0.1; done; head -c 1M /dev/zero && touch /wrote) &")
	g.sh("touch /go; until [ -e /wrote ]; do sleep 0.1; done")
}

// A cancelWriter ends a context at the first output.
type cancelWriter context.CancelFunc

func (cancel cancelWriter) Write(p []byte) (int, error) {
	cancel()
	return len(p), nil
}

func TestACommandOutlivesItsStream(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	started, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{
		Sandbox: g.GetId(), Spec: shell("echo first; read line; echo $line; echo problem >&2; exit 3"), OpenStdin: true,
	})
	check(t, err)
	id := started.GetCommand().GetId()

	// Output arrives while it runs, and then its reader leaves.
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	_, err = w.Follow(ctx, &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: id}, cancelWriter(leave), nil)
	wantCode(t, err, codes.Canceled, "")
	got, err := w.Commands.GetCommand(t.Context(), &firebreakv1.GetCommandRequest{Sandbox: g.GetId(), Id: id})
	check(t, err)
	equal(t, "the state", got.GetCommand().GetState(), firebreakv1.CommandState_COMMAND_STATE_RUNNING)

	_, err = w.Commands.WriteStdin(t.Context(), &firebreakv1.WriteStdinRequest{Sandbox: g.GetId(), Id: id, Data: []byte("second\n"), Close: true})
	check(t, err)
	var stdout, stderr strings.Builder
	command, err := w.Follow(t.Context(), &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: id, StdoutOffset: 3}, &stdout, &stderr)
	check(t, err)
	equal(t, "from the offset", fmt.Sprint(stdout.String(), stderr.String(), command.GetExitCode()), "st\nsecond\nproblem\n3")
	_, err = w.Follow(t.Context(), &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: id, StdoutOffset: 99}, nil, nil)
	wantCode(t, err, codes.OutOfRange, "offset")

	// Run, by contrast, takes its command with it.
	ctx, leave = context.WithCancel(t.Context())
	defer leave()
	_, err = w.Run(ctx, g.GetId(), shell("echo started; exec sleep 603"), firebreak.Streams{Stdout: cancelWriter(leave)})
	equal(t, "the error", err, context.Canceled)
	eventually(t, func() error { return countIs(len(g.events("command.end")), 2) })
	equal(t, "its state", g.events("command.end")[1].GetCommand().GetState(), firebreakv1.CommandState_COMMAND_STATE_CANCELLED)
}

func TestLargeInputAndOutputAreStreamedExactly(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	const size = 12 << 20
	cmd := w.dev.Command(t.Context(), "sandbox", "exec", g.GetId(), "--", "tee", "/copy")
	cmd.Stdin = noise(size)
	r := w.finish(t, cmd)
	equal(t, "the output", hashOf(t, strings.NewReader(r.stdout)), hashOf(t, noise(size)))

	// The blocking call returns the start, and says that there is more.
	result, err := w.Exec(t.Context(), g.GetId(), shell("cat /copy"))
	check(t, err)
	equal(t, "the size", result.GetCommand().GetStdoutSize(), size)
	equal(t, "the start", hashOf(t, bytes.NewReader(result.GetStdout())), hashOf(t, noise(1<<20)))

	// A command need not read what it is sent.
	cmd = w.dev.Command(t.Context(), "sandbox", "exec", g.GetId(), "--", "true")
	cmd.Stdin = noise(size)
	equal(t, "with unread input", w.finish(t, cmd), run{})
}
