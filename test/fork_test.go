package test

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// forkOf asks for children of a sandbox or a snapshot.
func forkOf(source string, count uint32) *firebreakv1.ForkSandboxRequest {
	req := &firebreakv1.ForkSandboxRequest{Source: &firebreakv1.ForkSandboxRequest_Snapshot{Snapshot: source}, Count: count}
	if strings.HasPrefix(source, "sb-") {
		req.Source = &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: source}
	}
	return req
}

func (w *world) own(t *testing.T, sandbox *firebreakv1.Sandbox) guest {
	t.Cleanup(func() { _ = w.DeleteSandbox(context.Background(), sandbox.GetId()) })
	return guest{sandbox, t, w}
}

// tryFork returns the children that started, and the errors.
func (w *world) tryFork(t *testing.T, req *firebreakv1.ForkSandboxRequest) (children []guest, errs []error) {
	if !req.GetPersistent() && req.GetTtl() == nil {
		req.Ttl = durationpb.New(time.Hour)
	}
	for child, err := range w.Fork(t.Context(), req) {
		if err != nil {
			errs = append(errs, err)
		} else {
			children = append(children, w.own(t, child))
		}
	}
	return children, errs
}

func (w *world) fork(t *testing.T, req *firebreakv1.ForkSandboxRequest) []guest {
	t.Helper()
	children, errs := w.tryFork(t, req)
	check(t, errors.Join(errs...))
	equal(t, "children", len(children), int(req.GetCount()))
	return children
}

func (g guest) fork(count uint32) []guest {
	g.t.Helper()
	return g.w.fork(g.t, forkOf(g.GetId(), count))
}

// startCounter keeps a number in a shell's memory alone, which goes up by one each time it is read.
func (g guest) startCounter() {
	g.t.Helper()
	g.sh(`mkfifo /run/ask /run/count; (n=0; while read </run/ask; do n=$((n+1)); echo $n >/run/count; done) >/dev/null 2>&1 &`)
}

const readCounter = "echo >/run/ask; cat /run/count"

func (g guest) count() string {
	g.t.Helper()
	return g.sh(readCounter)
}

func TestPromise19ForksDifferInRandomnessAndIdentityAndHaveTheTime(t *testing.T) {
	w := shared(t)
	parent := w.guest(t)
	parent.sh("cat /proc/sys/kernel/random/boot_id; echo 0123456789abcdef0123456789abcdef >/etc/machine-id; echo parent | tee /file >/dev/shm/file")
	// In a child it would run from the very first moment, if it could.
	parent.install("draws.py")
	parent.sh("python3 /draws.py >/dev/null 2>&1 & until [ -s /dev/shm/draws ]; do sleep 0.1; done")
	snapshot := parent.snapshot("")
	parent.sh("touch /run/stop")
	time.Sleep(5 * time.Second)

	began := time.Now()
	var all []guest
	for range 2 {
		child := w.fork(t, forkOf(snapshot.GetId(), 1))[0]
		child.sh("until [ $(grep -c %s /dev/shm/draws) -gt 2 ]; do sleep 0.1; done; touch /run/stop", child.GetId())
		all = append(all, child)
	}
	all = append(all, parent.fork(1)...)
	all = append(all, all[2].fork(1)[0], parent)
	seen := map[string]string{}
	for i, g := range all {
		lines := strings.Split(g.sh("hostname; cat /proc/sys/kernel/random/boot_id /etc/machine-id; head -c16 /dev/urandom | md5sum"), "\n")
		equal(t, "its hostname", lines[0], g.GetId())
		if !regexp.MustCompile(`^\w{8}-\w{4}-4\w{3}-[89ab]\w{3}-\w{12} \w{32}$`).MatchString(lines[1] + " " + lines[2]) {
			t.Errorf("%s has the boot id %q and the machine id %q", g.GetId(), lines[1], lines[2])
		}
		for _, line := range lines {
			if other, taken := seen[line]; taken {
				t.Errorf("%s and %s both have %q", g.GetId(), other, line)
			}
			seen[line] = g.GetId()
		}
		from := time.Now().Unix()
		if now, _ := strconv.ParseInt(g.sh("date +%%s"), 10, 64); now < from-2 || now > time.Now().Unix()+2 {
			t.Errorf("the clock of %s is %d s out", g.GetId(), now-from)
		}
		g.sh("echo %d | tee -a /file >>/dev/shm/file; sync", i)
	}
	for i, g := range all {
		equal(t, "what it sees", g.sh("echo 3 >/proc/sys/vm/drop_caches; cat /file /dev/shm/file | xargs"), fmt.Sprintf("parent %d parent %[1]d", i))
	}

	// The two children of one snapshot have the same draws up to it. The one that it interrupted may mix
	// both sides; the very next must have new randomness, the right time and the child's own name.
	var draws [2][]string
	for i := range draws {
		var text strings.Builder
		_, err := w.ReadFile(t.Context(), all[i].path("/dev/shm/draws"), &text)
		check(t, err)
		draws[i] = strings.Split(text.String(), "\n")
	}
	first := 0
	for draws[0][first] == draws[1][first] {
		first++
	}
	a, b := strings.Fields(draws[0][first+1]), strings.Fields(draws[1][first+1])
	for i, draw := range [][]string{a, b} {
		if at, _ := strconv.ParseInt(draw[0], 10, 64); at < began.Add(-2*time.Second).UnixNano() || draw[2] != all[i].GetId() || a[1] == b[1] {
			t.Errorf("%s was made at %d, and first drew %v; the other drew %v", all[i].GetId(), began.UnixNano(), draw, [][]string{b, a}[i])
		}
	}
}

func TestAForkKeepsNamesAndCommandsButNoConnections(t *testing.T) {
	w := shared(t)
	h, other := w.target(t), w.target(t)
	name, unasked := uniqueName("app")+".test", uniqueName("db")+".test"
	check(t, errors.Join(w.Resolver.Set(name, "A "+h.v4), w.Resolver.Set(unasked, "A "+other.v4)))
	parent := w.guest(t, name, unasked)
	parent.sh(`exec 3<>/dev/tcp/%s/7; (read -r line <&3; echo "ended $line" >/run/reader) >/dev/null 2>&1 &
		mkfifo /run/say; (cat /run/say >&3) >/dev/null 2>&1 &`, name)
	start := func(script string, timeout time.Duration) string {
		spec := shell(script)
		spec.Timeout = durationpb.New(timeout)
		started, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{Sandbox: parent.GetId(), Spec: spec, OpenStdin: true})
		check(t, err)
		return started.GetCommand().GetId()
	}
	session := start(`secret=kept; echo before; read -r who; echo "$secret $who"; exit 3`, time.Hour)
	eventually(t, func() error { return countIs(int(parent.command(session).GetStdoutSize()), len("before\n")) })
	doomed := start("sleep 600", 15*time.Second)

	child := parent.fork(1)[0]
	equal(t, "an address that its parent had looked up", child.sh("curl -s -H 'Host: %s' %s", name, h.v4), "hello from "+h.v4)
	_, command := child.try("curl -s %s", other.v4)
	contains(t, denials(command), "not in scope")
	untouched(t, other.Node)

	equal(t, "the child's connection", child.sh("until [ -s /run/reader ]; do sleep 0.1; done; cat /run/reader"), "ended")
	equal(t, "the parent's connection", parent.sh("echo alive >/run/say; until [ -s /run/reader ]; do sleep 0.1; done; cat /run/reader"), "ended alive")

	for g, want := range map[guest]string{child: "kept child\n", parent: "before\nkept parent\n"} {
		who := map[guest]string{child: "child", parent: "parent"}[g]
		_, err := w.Commands.WriteStdin(t.Context(), &firebreakv1.WriteStdinRequest{Sandbox: g.GetId(), Id: session, Data: []byte(who + "\n")})
		check(t, err)
		output, finished := g.follow(session)
		equal(t, "the output in the "+who, output, want)
		equal(t, "its status", finished.GetExitCode(), 3)
	}
	_, finished := child.follow(doomed)
	equal(t, "an inherited timeout", finished.GetState(), firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT)
	equal(t, "inherited commands in the evidence", len(child.events("command.inherit")), 2)
}

func (g guest) command(id string) *firebreakv1.Command {
	g.t.Helper()
	reply, err := g.w.Commands.GetCommand(g.t.Context(), &firebreakv1.GetCommandRequest{Sandbox: g.GetId(), Id: id})
	check(g.t, err)
	return reply.GetCommand()
}

// follow returns a command's standard output, once it has ended.
func (g guest) follow(id string) (string, *firebreakv1.Command) {
	g.t.Helper()
	stream, err := g.w.Commands.StreamCommand(g.t.Context(), &firebreakv1.StreamCommandRequest{Sandbox: g.GetId(), Id: id})
	check(g.t, err)
	for output := ""; ; {
		piece, err := stream.Recv()
		check(g.t, err)
		if output += string(piece.GetStdout()); piece.GetFinished() != nil {
			return output, piece.GetFinished()
		}
	}
}

func TestTheTreeDrawsForksOfForks(t *testing.T) {
	w := shared(t)
	root := w.guest(t)
	ids := strings.Fields(w.ok(t, "sandbox", "fork", root.GetId(), "-n", "1"))
	ids = append(ids, w.ok(t, "sandbox", "fork", root.GetId(), "-m", "try=second"))
	ids = append(ids, w.ok(t, "sandbox", "fork", ids[0]))
	defer w.ok(t, "engagement", "close", root.GetEngagement())
	w.ok(t, "sandbox", "delete", ids[0])
	equal(t, "the tree", w.ok(t, "sandbox", "tree", "-e", root.GetEngagement()), fmt.Sprintf(`%s  running on local
├── %s  deleted
│   └── %s  running on local
└── %s  running on local try=second`, root.GetId(), ids[0], ids[2], ids[1]))
	contains(t, w.ok(t, "sandbox", "tree", ids[0], "--json"), `"depth":1`, `"lineage":["`+root.GetId()+`","`+ids[0]+`"]`)
	contains(t, w.cli(t, "sandbox", "tree", "sb-none").stderr, "no sandbox")
}

func TestAWideForkStreamsItsChildrenAndLeavesNothing(t *testing.T) {
	w := shared(t)
	small := w.ok(t, "template", "create", uniqueName("small"), "--memory", "192MiB", "--disk", "32MiB")
	parent := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Template: small, Ttl: durationpb.New(time.Hour)})
	parent.startCounter()
	equal(t, "the parent's count", parent.count(), "1")
	before := w.footprint(t)

	// More than one transaction's worth, and more than start at once.
	count := testenv.Size(max(34, 3*runtime.NumCPU()), 256)
	req := forkOf(parent.GetId(), uint32(min(count, 256)))
	req.Ttl = durationpb.New(time.Hour)
	// About 120 idle emulated guests use up a core, and none can start then. So on a small machine the
	// oldest make room.
	room, started := 20*runtime.NumCPU(), 0
	var children []guest
	var retiring sync.WaitGroup // At once, since one by one they would fall behind the starts.
	defer retiring.Wait()
	retire := func(child guest) {
		result, err := w.Exec(t.Context(), child.GetId(), shell(readCounter))
		if err := errors.Join(err, w.DeleteSandbox(t.Context(), child.GetId())); err != nil {
			t.Error(err)
		}
		equal(t, "its count", string(result.GetStdout()), "2\n")
	}
	for child, err := range w.Fork(t.Context(), req) {
		check(t, err)
		if started++; started == 1 {
			contains(t, w.ok(t, "sandbox", "list", "-e", parent.GetEngagement()), "creating")
		}
		if children = append(children, w.own(t, child)); len(children) > room {
			oldest := children[0]
			retiring.Go(func() { retire(oldest) })
			children = children[1:]
		}
	}
	retiring.Wait()
	equal(t, "children", started, int(req.GetCount()))
	for _, child := range children {
		retire(child)
	}
	w.nothingNew(t, before)
}
