// Package test runs the built product end to end: real services and real guests, in a lab of
// network namespaces with no uplink.
package test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

var (
	check      = testenv.Check
	eventually = testenv.Eventually

	sequence atomic.Int32
	cleanUps []func()
)

func TestMain(m *testing.M) {
	code := m.Run()
	for _, cleanUp := range cleanUps {
		cleanUp()
	}
	os.Exit(code)
}

// A world is a lab with Firebreak running in it.
type world struct {
	*lab.Lab
	*firebreak.Client
	// One of dev and cluster is set, and access is its.
	dev     *lab.Dev
	cluster *lab.Cluster
	access  *lab.Access
	// forks has guest return a fork on host2 of a sandbox on host1.
	forks bool
	dir   string
}

func buildWorld() (*world, error) {
	dir, err := os.MkdirTemp("", "firebreak-test-")
	if err != nil {
		return nil, err
	}
	l, err := lab.New()
	return &world{Lab: l, dir: dir}, err
}

func (w *world) start(env ...string) (err error) {
	if w.dev, err = w.StartDev(context.Background(), testenv.Prefix().Program(), w.dir, testenv.Driver(), env...); err != nil {
		return err
	}
	w.access = &w.dev.Access
	w.Client, err = w.access.Client()
	return err
}

func (w *world) remove() {
	if w.Client != nil {
		w.Client.Close()
	}
	if w.dev != nil {
		_ = w.dev.Stop()
	}
	if w.cluster != nil {
		w.cluster.Close()
	}
	w.Lab.Close()
	_ = os.RemoveAll(w.dir)
}

var sharedWorld = sync.OnceValues(func() (*world, error) {
	w, err := buildWorld()
	if err != nil {
		return nil, err
	}
	cleanUps = append(cleanUps, w.remove)
	return w, w.start()
})

// shared returns the world that most tests use, one after another.
func shared(t *testing.T) *world {
	t.Helper()
	testenv.NeedRoot(t)
	w, err := sharedWorld()
	check(t, err)
	w.logOnFailure(t)
	return w
}

// private returns a world that is not started yet, for a test that stops or breaks things.
func private(t *testing.T) *world {
	t.Helper()
	testenv.NeedRoot(t)
	w, err := buildWorld()
	check(t, err)
	t.Cleanup(w.remove)
	w.logOnFailure(t)
	return w
}

func (w *world) logOnFailure(t *testing.T) {
	t.Cleanup(func() {
		if t.Failed() && w.dev != nil {
			t.Log("dev's log:\n" + w.dev.Log())
		}
		if t.Failed() && w.cluster != nil {
			for _, s := range w.cluster.Services {
				text := s.Log()
				t.Logf("the log of the %s:\n%s", s, text[max(0, len(text)-4000):])
			}
		}
	})
}

// A target is a lab host with both kinds of address, a web server, and echo on TCP and UDP port 7.
type target struct {
	*lab.Node
	v4, v6 string
}

func (w *world) target(t *testing.T, more ...string) target {
	t.Helper()
	n := sequence.Add(1)
	h := target{v4: fmt.Sprint("203.0.113.", n), v6: fmt.Sprintf("2001:db8::%x", n)}
	var err error
	h.Node, err = w.AddNode(append(more, h.v4, h.v6)...)
	check(t, err)
	check(t, errors.Join(h.ServeHTTP(80, "hello from "+h.v4), h.ServeTCP(7, lab.Echo("")), h.EchoUDP(7)))
	return h
}

func received(t *testing.T, node *lab.Node) uint64 {
	t.Helper()
	frames, err := node.Received()
	check(t, err)
	return frames
}

// untouched fails the test unless a node has received nothing at all.
func untouched(t *testing.T, node *lab.Node) {
	t.Helper()
	if frames := received(t, node); frames != 0 {
		t.Fatalf("the decoy received %d packets", frames)
	}
}

// engagementFile takes rules with "!" before each exclusion.
func engagementFile(name, expires string, rules ...string) string {
	var include, exclude []string
	for _, rule := range rules {
		if rest, excluded := strings.CutPrefix(rule, "!"); excluded {
			exclude = append(exclude, `"`+rest+`"`)
		} else {
			include = append(include, `"`+rule+`"`)
		}
	}
	return fmt.Sprintf("name: %s\nexpires: %s\nallow_emulation: true\nscope:\n  include: [%s]\n  exclude: [%s]\n", name, expires, strings.Join(include, ", "), strings.Join(exclude, ", "))
}

var names atomic.Int32

func uniqueName(prefix string) string { return fmt.Sprint(prefix, "-", names.Add(1)) }

func (w *world) engagement(t *testing.T, rules ...string) string {
	t.Helper()
	name := uniqueName("test")
	_, err := w.CreateEngagement(t.Context(), "test.yaml", engagementFile(name, "2h", rules...))
	check(t, err)
	return name
}

// A guest is a sandbox under test.
type guest struct {
	*firebreakv1.Sandbox
	t *testing.T
	w *world
}

// guest starts a sandbox in a new engagement with the given rules.
func (w *world) guest(t *testing.T, rules ...string) guest {
	t.Helper()
	req := &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, rules...), Ttl: durationpb.New(time.Hour)}
	if w.forks {
		return w.createOn(t, "host1", req).forkTo(on("host2"), 1)[0]
	}
	return w.create(t, req)
}

func (w *world) create(t *testing.T, req *firebreakv1.CreateSandboxRequest) guest {
	t.Helper()
	sandbox, err := w.CreateSandbox(t.Context(), req)
	check(t, err)
	t.Cleanup(func() { _ = w.DeleteSandbox(context.Background(), sandbox.GetId()) })
	return guest{sandbox, t, w}
}

func (g guest) rescope(rules ...string) {
	g.t.Helper()
	_, err := g.w.UpdateEngagement(g.t.Context(), "test.yaml", engagementFile(g.GetEngagement(), "2h", rules...))
	check(g.t, err)
}

func shell(script string) *firebreakv1.CommandSpec {
	return &firebreakv1.CommandSpec{Argv: []string{"bash", "-c", script}}
}

// try runs a script, whatever its status.
func (g guest) try(format string, args ...any) (string, *firebreakv1.Command) {
	g.t.Helper()
	result, err := g.w.Exec(g.t.Context(), g.GetId(), shell(fmt.Sprintf(format, args...)))
	check(g.t, err)
	return strings.TrimSpace(string(result.GetStdout()) + string(result.GetStderr())), result.GetCommand()
}

// sh runs a script that must succeed.
func (g guest) sh(format string, args ...any) string {
	g.t.Helper()
	output, command := g.try(format, args...)
	if command.GetExitCode() != 0 {
		g.t.Fatalf("%s\nended as %v:\n%s", fmt.Sprintf(format, args...), command, output)
	}
	return output
}

func (g guest) path(path string) firebreak.Path {
	return firebreak.Path{Sandbox: g.GetId(), Path: path}
}

func (g guest) events(kinds ...string) []*firebreakv1.Event {
	g.t.Helper()
	var events []*firebreakv1.Event
	for e, err := range g.w.Events(g.t.Context(), &firebreakv1.StreamEventsRequest{Engagement: g.GetEngagement(), Kinds: kinds}) {
		check(g.t, err)
		events = append(events, e)
	}
	return events
}

// A run is one finished call of the CLI.
type run struct {
	stdout, stderr string
	exit           int
}

func (w *world) finish(t *testing.T, cmd *exec.Cmd) run {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := w.Host.Do(cmd.Run); err != nil && cmd.ProcessState == nil {
		t.Fatal(err)
	}
	return run{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

func (w *world) cli(t *testing.T, args ...string) run {
	t.Helper()
	return w.finish(t, w.access.Command(t.Context(), args...))
}

// ok returns the output of a call that must succeed.
func (w *world) ok(t *testing.T, args ...string) string {
	t.Helper()
	r := w.cli(t, args...)
	if r.exit != 0 {
		t.Fatalf("firebreak %q: %+v", args, r)
	}
	return strings.TrimSpace(r.stdout)
}

func wantCode(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if status.Code(err) != code || !strings.Contains(fmt.Sprint(err), text) {
		t.Errorf("got %v; want %s about %q", err, code, text)
	}
}

func contains(t *testing.T, text string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(text, want) {
			t.Errorf("missing %q in:\n%s", want, text)
		}
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func denials(c *firebreakv1.Command) string {
	var text strings.Builder
	for _, d := range c.GetDenials() {
		fmt.Fprintf(&text, "%s: %s\n", d.GetDestination(), d.GetReason())
	}
	return text.String()
}
