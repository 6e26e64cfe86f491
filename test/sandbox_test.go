package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func (w *world) sandboxes(t *testing.T, filter *firebreakv1.ListSandboxesRequest) []string {
	t.Helper()
	var ids []string
	for sandbox, err := range w.ListSandboxes(t.Context(), filter) {
		check(t, err)
		ids = append(ids, sandbox.GetId())
	}
	return ids
}

func TestTheBaseTemplateHasItsToolsAndSize(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	contains(t, g.sh("set -e; nmap --version; ffuf -V; sqlmap --version </dev/null; curl --version; dig -v; nc -h; ping -V; git --version; python3 -V; pip --version"),
		"Nmap version", "ffuf version", "#stable", "curl ", "DiG", "OpenBSD netcat", "iputils", "git version", "Python 3", "pip ")
	contains(t, w.ok(t, "template", "list", "--json"), `{"id":"base","name":"base","image":"base","cpus":1,"memory_mib":512,"disk_mib":4096,`)
	equal(t, "its size", g.sh("nproc; free -m | awk '/Mem/{print int($2/100)}'; df -BG / | awk 'NR==2{print $2}'"), "1\n4\n4G")

	isolation := firebreakv1.Isolation_ISOLATION_KVM
	if testenv.Driver() == "qemu-emulated" {
		isolation = firebreakv1.Isolation_ISOLATION_EMULATED
	}
	equal(t, "isolation", g.GetIsolation(), isolation)
	// Every create restores the one boot, which fixed where init's stack is.
	const boot = "grep stack /proc/1/maps"
	equal(t, "the boot", w.guest(t).sh(boot), g.sh(boot))
}

func TestSandboxesAreListedByMetadata(t *testing.T) {
	w := shared(t)
	name := w.engagement(t)
	create := func(metadata map[string]string) string {
		return w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Metadata: metadata}).GetId()
	}
	a, b, c := create(map[string]string{"kind": "recon", "step": "1"}), create(map[string]string{"kind": "recon", "note": ""}), create(nil)
	for _, want := range []struct {
		metadata map[string]string
		ids      []string
	}{
		{nil, []string{a, b, c}}, {map[string]string{"kind": "recon"}, []string{a, b}}, {map[string]string{"kind": "recon", "step": "1"}, []string{a}},
		{map[string]string{"note": ""}, []string{b}}, {map[string]string{"kind": "other"}, nil},
	} {
		slices.Sort(want.ids)
		got := w.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: name, Metadata: want.metadata, PageSize: 1})
		equal(t, fmt.Sprint(want.metadata), fmt.Sprint(got), fmt.Sprint(want.ids))
	}
	contains(t, w.ok(t, "sandbox", "list", "-e", name, "-m", "step=1"), a, "kind=recon step=1")

	sandbox, err := w.GetSandbox(t.Context(), c)
	check(t, err)
	if ttl := sandbox.GetExpireTime().AsTime().Sub(sandbox.GetCreateTime().AsTime()); ttl.Truncate(5*time.Minute) != 15*time.Minute {
		t.Errorf("the default TTL is %s", ttl)
	}
	check(t, w.DeleteSandbox(t.Context(), c))
	wantCode(t, w.DeleteSandbox(t.Context(), c), codes.NotFound, c)
}

func TestARequestIDMakesOneSandbox(t *testing.T) {
	w := shared(t)
	req := &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), RequestId: "try/1"}
	ids, errs := make([]string, 6), make([]error, 6)
	var racing sync.WaitGroup
	for i := range ids {
		racing.Go(func() {
			sandbox, err := w.CreateSandbox(t.Context(), req)
			ids[i], errs[i] = sandbox.GetId(), err
		})
	}
	racing.Wait()
	check(t, errors.Join(errs...))
	g := w.create(t, req)
	equal(t, "the ids", fmt.Sprint(slices.Compact(ids)), fmt.Sprint([]string{g.GetId()}))
	equal(t, "VMs started", len(g.events("sandbox.create")), 1)

	_, err := w.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: req.GetEngagement(), RequestId: "try/1", Persistent: true})
	wantCode(t, err, codes.InvalidArgument, "different request")
	check(t, w.DeleteSandbox(t.Context(), g.GetId()))
	_, err = w.CreateSandbox(t.Context(), req)
	wantCode(t, err, codes.FailedPrecondition, "has since ended")
}

func TestASandboxWhoseClientVanishedIsGoneAtItsTTL(t *testing.T) {
	w := shared(t)
	name := w.engagement(t)
	w.guest(t).sh("true") // So that every connection between the services is open.
	before := w.footprint(t)
	filter := &firebreakv1.ListSandboxesRequest{Engagement: name}

	// One client leaves during a command, and another before its create has returned.
	vanishing, err := w.dev.Client()
	check(t, err)
	req := &firebreakv1.CreateSandboxRequest{Engagement: name, Ttl: durationpb.New(5 * time.Second)}
	sandbox, err := vanishing.CreateSandbox(t.Context(), req)
	check(t, err)
	_, err = vanishing.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{Sandbox: sandbox.GetId(), Spec: shell("sleep 600")})
	if status.Code(err) != codes.FailedPrecondition && status.Code(err) != codes.NotFound { // On a very slow host it is gone already.
		check(t, err)
	}
	go vanishing.CreateSandbox(context.Background(), req) //nolint:errcheck // Its client goes first.
	g := guest{sandbox, t, w}
	eventually(t, func() error { return countIs(len(g.events("sandbox.create")), 2) })
	vanishing.Close()

	eventually(t, func() error { return countIs(len(w.sandboxes(t, filter)), 0) })
	w.nothingNew(t, before)
	ends := g.events("sandbox.end")
	equal(t, "ends", len(ends), 2)
	for _, end := range ends {
		equal(t, "why", end.GetReason(), "its TTL passed")
		if late := end.GetTime().AsTime().Sub(sandbox.GetExpireTime().AsTime()); end.GetSandbox() == sandbox.GetId() && (late < 0 || late > 15*time.Second) {
			t.Errorf("it ended %s after its TTL", late)
		}
	}
}

func countIs(got, want int) error {
	if got != want {
		return fmt.Errorf("there are %d, not %d", got, want)
	}
	return nil
}

func TestCreatesAndDeletesLeaveNothing(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	name := w.engagement(t, h.v4)
	cycle := func() {
		g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name})
		// It goes with a command, a connection and a UDP flow still open.
		g.sh("exec 3<>/dev/tcp/%s/7 4<>/dev/udp/%[1]s/7; echo hello | tee /file >&4; sleep 600 & echo started", h.v4)
		check(t, w.DeleteSandbox(t.Context(), g.GetId()))
	}
	cycle()
	before := w.footprint(t)
	for range testenv.Size(8, 50) {
		cycle()
	}
	w.nothingNew(t, before)
	equal(t, "sandboxes", len(w.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: name})), 0)
	equal(t, "files of VMs", strings.Contains(w.footprint(t), "/vms/"), false)
}

func TestBadInputNamesItsCauseAndMakesNothing(t *testing.T) {
	w := shared(t)
	g := w.guest(t)
	g.sh("true")
	w.ok(t, "template", "create", "huge", "--memory", "256GiB")
	name, before := g.GetEngagement(), w.footprint(t)

	for cause, c := range map[string]struct {
		code codes.Code
		req  *firebreakv1.CreateSandboxRequest
	}{
		`no template "kali"`:   {codes.NotFound, &firebreakv1.CreateSandboxRequest{Engagement: name, Template: "kali"}},
		`no engagement "none"`: {codes.NotFound, &firebreakv1.CreateSandboxRequest{Engagement: "none"}},
		"engagement":           {codes.InvalidArgument, &firebreakv1.CreateSandboxRequest{Engagement: "../x"}},
		"ttl":                  {codes.InvalidArgument, &firebreakv1.CreateSandboxRequest{Engagement: name, Ttl: durationpb.New(-time.Second)}},
		"one or the other":     {codes.InvalidArgument, &firebreakv1.CreateSandboxRequest{Engagement: name, Persistent: true, Ttl: durationpb.New(time.Hour)}},
		"metadata":             {codes.InvalidArgument, &firebreakv1.CreateSandboxRequest{Engagement: name, Metadata: map[string]string{"k": strings.Repeat("v", 2000)}}},
		"larger than max":      {codes.ResourceExhausted, &firebreakv1.CreateSandboxRequest{Engagement: name, RequestId: strings.Repeat("x", 17<<20)}},
		"needs 262144 MiB":     {codes.ResourceExhausted, &firebreakv1.CreateSandboxRequest{Engagement: name, Template: "huge", RequestId: "again"}},
	} {
		for range 2 {
			_, err := w.CreateSandbox(t.Context(), c.req)
			wantCode(t, err, c.code, cause)
		}
	}
	for cause, spec := range map[string]*firebreakv1.CommandSpec{
		"must start with a program": {}, "argv": {Argv: []string{"a\x00b"}}, "env": {Argv: []string{"true"}, Env: map[string]string{"A=B": ""}},
		`no user "mallory"`: {Argv: []string{"true"}, User: "mallory"}, `no directory "/none"`: {Argv: []string{"true"}, Directory: "/none"},
		"the limit is": {Argv: slices.Repeat([]string{strings.Repeat("x", 100_000)}, 30)},
	} {
		_, err := w.Exec(t.Context(), g.GetId(), spec)
		wantCode(t, err, codes.InvalidArgument, cause)
	}
	_, err := w.CreateEngagement(t.Context(), "bad.yaml", "name: half-made\nexpires: 1h\nscop: {}\n")
	wantCode(t, err, codes.InvalidArgument, `bad.yaml:3: unknown key "scop"`)
	_, err = w.CreateEngagement(t.Context(), "again.yaml", engagementFile(name, "1h", "a.test"))
	wantCode(t, err, codes.AlreadyExists, name)

	contains(t, w.cli(t, "engagement", "show", "half-made").stderr, "no engagement")
	equal(t, "engagement events", len(g.events("engagement")), 1)
	equal(t, "sandboxes", fmt.Sprint(w.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: name})), fmt.Sprint([]string{g.GetId()}))
	w.nothingNew(t, before)
	w.ok(t, "template", "delete", "huge")
}

func TestAGuestThatBreaksItselfHarmsNoOther(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	neighbour := w.guest(t, h.v4)
	template := w.ok(t, "template", "create", uniqueName("small"), "--memory", "256MiB", "--disk", testenv.Size("64MiB", "4GiB"))
	victim := func(t *testing.T) guest {
		t.Cleanup(func() {
			equal(t, "the neighbour", neighbour.sh("curl -s %s | tee /file", h.v4), "hello from "+h.v4)
		})
		return w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: neighbour.GetEngagement(), Template: template})
	}

	t.Run("FillsItsDisk", func(t *testing.T) {
		g := victim(t)
		output, command := g.try("dd if=/dev/zero of=/full bs=1M count=5000")
		contains(t, output, "No space left")
		equal(t, "its status", command.GetExitCode(), 1)
		_, err := w.WriteFile(t.Context(), g.path("/root/more"), strings.NewReader(strings.Repeat("x", 8<<20)))
		wantCode(t, err, codes.ResourceExhausted, "no space left")
		equal(t, "what the failed write left", g.sh("rm /full; ls -A /root | grep -v -e bashrc -e profile -e ssh || true"), "")
	})
	t.Run("ExhaustsItsMemory", func(t *testing.T) {
		g := victim(t)
		_, command := g.try("exec dd if=/dev/zero of=/dev/null bs=1G count=1")
		if command.GetExitCode() == 0 {
			t.Errorf("it got a GiB: %v", command)
		}
		_, command = g.try("exec tail /dev/zero")
		equal(t, "its signal", command.GetSignal(), 9)
		equal(t, "afterwards", g.sh("echo alive"), "alive")
	})
	t.Run("KillsEverythingItCan", func(t *testing.T) {
		g := victim(t)
		g.try("kill -TERM 1; kill -KILL 1; kill -KILL -1; ip link del eth0; ip link set eth0 down; ip addr flush eth0")
		equal(t, "afterwards", g.sh("echo alive"), "alive")
	})
	equal(t, "what was taken for tampering", len(neighbour.events("agent.tamper")), 0)
	for name, script := range map[string]string{"KillsItsAgent": "kill -SEGV 1", "CrashesItsKernel": "echo c >/proc/sysrq-trigger"} {
		t.Run(name, func(t *testing.T) {
			g := victim(t)
			pid := w.vmm(t, g.GetId())
			if _, err := w.Exec(t.Context(), g.GetId(), shell(script+"; sleep 600")); err == nil {
				t.Error("its caller got no error")
			}
			eventually(t, func() error {
				if s, err := w.GetSandbox(t.Context(), g.GetId()); s.GetState() != firebreakv1.SandboxState_SANDBOX_STATE_FAILED {
					return fmt.Errorf("%v, %w", s, err)
				}
				return ended(pid)
			})
			_, err := w.Exec(t.Context(), g.GetId(), shell("true"))
			wantCode(t, err, codes.FailedPrecondition, "its VM stopped")
			g.awaitEvent("process.gap", func(e *firebreakv1.Event) bool { return e.GetSandbox() == g.GetId() })
		})
	}
	if !testenv.Long() { // The rest is a minute's wait.
		return
	}
	t.Run("SilencesItsAgent", func(t *testing.T) {
		g := victim(t)
		g.install("control_link.py")
		r := w.cli(t, "sandbox", "exec", g.GetId(), "--", "python3", "/control_link.py", "sh", "-c", "ip link set ctl0 down; sleep 600")
		equal(t, "the CLI's status", r.exit, 125)
		contains(t, r.stderr, "the command was lost", "not answering")
		equal(t, "who saw its silence", g.awaitEvent("agent.silent", nil).GetWitness(), firebreakv1.Witness_WITNESS_HOST)
		// Nothing can confirm that the command has ended, so the sandbox must.
		eventually(t, func() error {
			if s, err := w.GetSandbox(t.Context(), g.GetId()); s.GetState() != firebreakv1.SandboxState_SANDBOX_STATE_FAILED {
				return fmt.Errorf("%v, %w", s, err)
			}
			return nil
		})
	})
}
