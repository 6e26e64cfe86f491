package test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/demo"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func hostsOf(guests []guest) string {
	count := map[string]int{}
	for _, g := range guests {
		count[g.GetNode()]++
	}
	return fmt.Sprint(count)
}

func TestACounterGoesOnInSixteenChildrenAcrossThreeHosts(t *testing.T) {
	w := threeHosts(t)
	h, decoy := w.target(t), w.target(t)
	root := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, h.v4, h.v6)})
	// This one counts by itself, too.
	root.sh(`mkfifo /run/never; (for ((n = 1; n < 3000; n++)); do echo $n >>/run/ticks; read -rt 1 <>/run/never; done) >/dev/null 2>&1 &`)
	root.startCounter()
	parent := root.fork(1)[0]
	parent.sh("head -c 24M /dev/urandom >/dev/shm/work; " + readCounter + "; " + readCounter)
	ticks := parent.sh("tail -n1 /run/ticks")

	children := parent.forkTo(spread, 16)
	equal(t, "where they are", hostsOf(children), "map[host1:5 host2:6 host3:5]")
	for _, child := range children {
		output, command := child.try(`%s; %[1]s; until grep -qx $((%s + 3)) /run/ticks; do sleep 0.5; done
			nc -zw30 %s 80 && nc -zw30 %s 80 && echo reached; nc -zw30 %s 80; nc -zw30 %s 80`, readCounter, ticks, h.v4, h.v6, decoy.v4, decoy.v6)
		equal(t, "what it says", output, "3\n4\nreached")
		contains(t, denials(command), decoy.v4+":80: not in scope", "["+decoy.v6+"]:80: not in scope")
	}
	untouched(t, decoy.Node)
	parent.rescope(decoy.v4)
	equal(t, "the control, under a new scope on another host", children[15].sh("curl -s %s", decoy.v4), "hello from "+decoy.v4)

	events := parent.events("sandbox.create", "flow", "snapshot.transfer")
	for _, child := range children {
		var told []string
		for _, e := range events {
			if vm := e.GetVm(); e.GetSandbox() == child.GetId() {
				told = append(told, fmt.Sprint(e.GetProducer(), vm.GetLineage(), vm.GetNode(), " ", e.GetVerdict(), e.GetDestination()))
			}
		}
		contains(t, strings.Join(told, "\n"), fmt.Sprintf("nodeagent/%s[%s %s]%[1]s", child.GetNode(), root.GetId(), parent.GetId()),
			fmt.Sprintf("proxy/%s[] deny%s:80", child.GetNode(), decoy.v4))
	}
	sent := map[string]uint64{}
	for _, e := range events {
		for from, size := range e.GetSnapshot().GetReceived() {
			sent[from] += size
		}
	}
	// Two hosts each needed the 24 MiB, and neither needed the template's memory.
	if total := sent["host1"] + sent["host2"] + sent["host3"]; total < 48<<20 || total > 60<<20 {
		t.Errorf("the hosts sent %v", sent)
	}
	if sent["host2"]+sent["host3"] == 0 {
		t.Errorf("the source sent everything: %v", sent)
	}
	parent.verifyLog()
}

func TestEachHostHasItsOwnFilesAndTheSameTemplate(t *testing.T) {
	w := threeHosts(t)
	size := w.ok(t, "template", "create", uniqueName("size"), "--memory", "200MiB", "--disk", "40MiB")
	name := w.engagement(t)
	for _, template := range []string{"base", size} {
		boots := map[string]bool{}
		for _, s := range w.servicesIn(pki.NodeAgent) {
			// Each boot puts init's stack somewhere else.
			boots[w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Template: template, Placement: on(s.Machine.Name)}).sh("grep stack /proc/1/maps")] = true
		}
		equal(t, "boots of "+template, len(boots), 1)
	}
	for _, s := range w.servicesIn(pki.NodeAgent) {
		for _, m := range w.cluster.Machines {
			seen, err := os.ReadDir(proc(s.PID()) + "/root" + m.Dir)
			check(t, err)
			equal(t, fmt.Sprintf("whether the %s sees the files of %s", s, m.Name), len(seen) > 0, m == s.Machine)
		}
	}
}

func TestPromise09NoGuestReachesAnyMachineOfTheCluster(t *testing.T) {
	w := threeHosts(t)
	control, err := w.AddNode("192.0.2.99")
	check(t, err)
	check(t, control.ServeHTTP(80, "not ours"))
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, "192.0.2.0/24", "2001:db8:ffff::/64")})
	var hits atomic.Int32
	for _, m := range w.cluster.Machines {
		check(t, m.ServeTCP(9, func(*net.TCPConn) { hits.Add(1) }))
	}
	for _, g := range []guest{g, g.forkTo(on("host2"), 1)[0]} {
		for _, m := range w.cluster.Machines {
			_, command := g.try("nc -zw5 %s 9; nc -zw5 %s 9", m.Addr, m.Addr6)
			contains(t, denials(command), m.Addr+":9: forbidden: an address of a Firebreak host", m.Addr6+"]:9: forbidden")
		}
		equal(t, "the control", g.sh("curl -s 192.0.2.99"), "not ours")
	}
	equal(t, "connections", hits.Load(), 0)
}

func TestPlacementFollowsLabelsDataAndCordons(t *testing.T) {
	w := threeHosts(t)
	name := w.engagement(t)
	tied := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: on("host3")})
	equal(t, "children that keep their parent's labels", hostsOf(tied.forkTo(spread, 2)), "map[host3:2]")
	parent := w.createOn(t, "host2", &firebreakv1.CreateSandboxRequest{Engagement: name})
	equal(t, "packed beside their data, though another host is fuller", hostsOf(parent.fork(1)), "map[host2:1]")
	equal(t, "a create, on the emptiest", w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name}).GetNode(), "host1")
	contains(t, w.cli(t, "sandbox", "create", "-e", name, "--node-label", "zone=none").stderr, "has the labels")

	w.ok(t, "node", "cordon", "host3")
	contains(t, w.ok(t, "node", "list"), "host3  up,cordoned", "3/4096", "1536/", "name=host3")
	contains(t, w.cli(t, "sandbox", "fork", tied.GetId()).stderr, "cordoned")
	w.ok(t, "node", "uncordon", "host3")
	tied.fork(1)
}

func TestRacingRequestsNeverOverfillAHost(t *testing.T) {
	w := threeHosts(t)
	hosts := w.servicesIn(pki.NodeAgent)
	w.reconfigure(t, func(c *service.Config) { c.NodeAgent.MaxSandboxes = 1 }, hosts[:2]...)
	w.reconfigure(t, func(c *service.Config) { c.NodeAgent.MaxMemoryMiB = 1100 }, hosts[2])
	name, schedulers := w.engagement(t), w.servicesIn(pki.Scheduler)
	clients := []*world{w.through(t, schedulers[0]), w.through(t, schedulers[1])}

	var made []guest
	for round := range testenv.Size(3, 10) {
		for _, g := range made {
			check(t, w.DeleteSandbox(t.Context(), g.GetId()))
		}
		made = nil
		var mu sync.Mutex
		var racing sync.WaitGroup
		for i := range 12 {
			racing.Go(func() {
				s, err := clients[i%2].CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: name})
				mu.Lock()
				defer mu.Unlock()
				if err != nil {
					wantCode(t, err, codes.ResourceExhausted, "has room")
				} else {
					made = append(made, w.own(t, s))
				}
			})
		}
		racing.Wait()
		equal(t, fmt.Sprint("round ", round), hostsOf(made), "map[host1:1 host2:1 host3:2]")
	}

	// A full cluster refuses a fork before it pauses the parent, and harms no snapshot.
	parent := made[0]
	parent.startCounter()
	kept := parent.snapshot("")
	_, errs := w.tryFork(t, forkOf(parent.GetId(), 2))
	wantCode(t, errs[0], codes.ResourceExhausted, "has room")
	equal(t, "snapshots taken", len(parent.events("snapshot.create")), 1)

	// With room for some, the others fail each by itself, and a retry makes just those.
	fork := []string{"sandbox", "fork", kept.GetId(), "-n", "3", "--request-id", "three"}
	check(t, w.DeleteSandbox(t.Context(), made[1].GetId()))
	some := w.cli(t, fork...)
	equal(t, "its status, ids and errors", fmt.Sprint(some.exit, len(strings.Fields(some.stdout)), strings.Count(some.stderr, "has room")), "1 1 2")
	check(t, errors.Join(w.DeleteSandbox(t.Context(), made[2].GetId()), w.DeleteSandbox(t.Context(), made[3].GetId())))
	all := w.ok(t, fork...)
	contains(t, all, strings.TrimSpace(some.stdout))
	for id := range strings.FieldsSeq(all) {
		equal(t, "its count", w.own(t, &firebreakv1.Sandbox{Id: id}).count(), "1")
	}
	equal(t, "VMs", len(w.vmms()), 4)
	fork = append(fork[:3:3], "-e", name, "--request-id", "last")
	check(t, w.DeleteSandbox(t.Context(), parent.GetId()))
	last := w.own(t, &firebreakv1.Sandbox{Id: w.ok(t, fork...)})
	check(t, w.DeleteSnapshot(t.Context(), kept.GetId()))
	equal(t, "a retry after its source has gone", w.ok(t, fork...), last.GetId())
}

func TestEmulationNeedsThePlatformAndTheEngagement(t *testing.T) {
	if testenv.Driver() != "qemu-emulated" {
		t.Skip("needs hosts that emulate, and this run is on " + testenv.Driver())
	}
	w := twoHosts(t)
	silent := uniqueName("silent")
	_, err := w.CreateEngagement(t.Context(), "e.yaml", "name: "+silent+"\nexpires: 1h\n")
	check(t, err)
	_, err = w.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: silent})
	wantCode(t, err, codes.FailedPrecondition, "the engagement does not set allow_emulation")

	for engagement, why := range map[string]string{silent: "the engagement does not set allow_emulation", "": "the build names no engagement that sets allow_emulation"} {
		_, _, err = w.tryBuild(t, &firebreakv1.BuildTemplateHeader{From: "base", Engagement: engagement, Setup: setUpScripts(":")}, nil)
		wantCode(t, err, codes.FailedPrecondition, why)
	}

	g, sleeper := w.guest(t), w.persistent(t)
	equal(t, "with both", g.GetIsolation(), firebreakv1.Isolation_ISOLATION_EMULATED)
	kept := g.snapshot("")
	w.ok(t, "sandbox", "hibernate", sleeper.GetId())
	w.reconfigure(t, func(c *service.Config) { c.Scheduler.AllowEmulation = false }, w.servicesIn(pki.Scheduler)...)
	for _, args := range [][]string{
		{"create", "-e", g.GetEngagement()}, {"fork", g.GetId()}, {"fork", kept.GetId()}, {"rollback", g.GetId(), kept.GetId()}, {"wake", sleeper.GetId()},
	} {
		contains(t, w.cli(t, append([]string{"sandbox"}, args...)...).stderr, "has working KVM, and the platform does not allow emulation")
	}
	equal(t, "VMs", len(w.vmms()), 1)
}

func TestAHostThatLostKVMDoesNotEmulateItsSandboxes(t *testing.T) {
	if testenv.Driver() != "qemu-emulated" {
		t.Skip("needs hosts that emulate, and this run is on " + testenv.Driver())
	}
	w := twoHosts(t)
	g := w.persistent(t)
	nodeagent := w.cluster.Service(pki.NodeAgent, g.GetNode())
	nodeagent.Stop()
	// A fake for one fault: the record says that it last ran on KVM.
	path, record := filepath.Join(nodeagent.Config.Dir, "vms", g.GetId(), "record"), &meshv1.VMRecord{}
	encoded, err := os.ReadFile(path)
	check(t, errors.Join(err, proto.Unmarshal(encoded, record)))
	record.Sandbox.Isolation = firebreakv1.Isolation_ISOLATION_KVM
	encoded, err = proto.Marshal(record)
	check(t, errors.Join(err, os.WriteFile(path, encoded, 0o600), syscall.Kill(w.vmms()[g.GetId()], syscall.SIGKILL)))
	w.revive(t, nodeagent)
	g.awaitState(firebreakv1.SandboxState_SANDBOX_STATE_FAILED)
	contains(t, g.now().GetStateReason(), "now only emulates")
	_, err = os.Stat(filepath.Join(filepath.Dir(path), "disk.ext4"))
	check(t, errors.Join(err, countIs(len(w.vmms()), 0)))
}

func TestDrain(t *testing.T) {
	w := threeHosts(t)
	h := w.target(t)
	name := w.engagement(t, h.v4)
	create := func(persistent bool) guest {
		g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: name, Persistent: persistent})
		g.startCounter()
		g.sh("echo kept >/note; " + readCounter)
		return g
	}
	mover, sleeper, disposable := create(true), create(true), create(false)
	tied := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Persistent: true, Placement: on("host1")})
	kept := disposable.snapshot("")
	w.ok(t, "sandbox", "hibernate", sleeper.GetId())

	defer w.cordon(t, "host1", false)
	drained := w.cli(t, "node", "drain", "host1", "--json")
	contains(t, drained.stdout, `{"id":"`+mover.GetId(), `{"id":"`+kept.GetId(), `{"id":"`+sleeper.now().GetHibernation())
	contains(t, drained.stderr, tied.GetId(), "has the labels")
	equal(t, "its status, with one that could not go", drained.exit, 1)
	equal(t, "what stays", tied.sh("echo tied")+disposable.count()+disposable.now().GetNode(), "tied2host1")
	equal(t, "what is reserved there", w.node(t, "host1").GetSandboxes(), 2)

	// Nothing that moved needs the host any more.
	nodeagent := w.cluster.Service(pki.NodeAgent, "host1")
	nodeagent.Stop()
	defer w.revive(t, nodeagent)
	w.ok(t, "sandbox", "wake", sleeper.GetId())
	for _, g := range []guest{mover, sleeper, w.fork(t, forkOf(kept.GetId(), 1))[0]} {
		equal(t, "after the drain", g.sh("cat /note; hostname; %s; curl -s %s", readCounter, h.v4), "kept\n"+g.GetId()+"\n2\nhello from "+h.v4)
	}
}

func TestAnIncompatibleHostIsOfferedTheDisk(t *testing.T) {
	w := private(t)
	check(t, w.startCluster(1, 1, nil))
	g := w.persistent(t)
	g.startCounter()
	g.sh("echo kept >/note")
	kept, sleeper := g.snapshot(""), w.fork(t, &firebreakv1.ForkSandboxRequest{Source: forkOf(g.GetId(), 1).GetSource(), Count: 1, Persistent: true})[0]
	w.ok(t, "sandbox", "hibernate", sleeper.GetId())

	// A second host runs another release, with another image.
	release := filepath.Join(w.dir, "release")
	output, err := exec.Command("sh", "-ec", `mkdir -p "$2"; cp -r "$1/bin" "$1/share" "$2"; [ ! -d "$1/libexec" ] || cp -r "$1/libexec" "$2"
		cd "$2/share/firebreak/images/base"; truncate -s +4096 root.erofs
		printf '{"format": 1, "digest": "%064d", "root": "%s"}' 1 $(sha256sum <root.erofs | cut -c-64) >image.json`, "sh", string(testenv.Prefix()), release).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	w.access.Program = filepath.Join(release, "bin", "firebreak")
	m, err := w.cluster.AddMachine("host2")
	check(t, err)
	proxy, nodeagent, err := w.cluster.AddHost(m)
	check(t, errors.Join(err, w.cluster.Join(t.Context(), m, w.ok(t, "node", "token", "host2"))))
	w.revive(t, proxy, nodeagent)

	contains(t, w.cli(t, "sandbox", "fork", g.GetId(), "--node-label", "name=host2").stderr, "boot its disk with --cold")
	contains(t, w.cli(t, "node", "drain", "host1").stderr, g.GetId(), "boot its disk with --cold")
	equal(t, "after a drain that could not move it", g.count(), "1")
	w.ok(t, "node", "drain", "host1", "--cold")

	// The first host is upgraded in place. Its snapshots' disks still open there.
	first := w.cluster.Service(pki.NodeAgent, "host1")
	first.Stop()
	w.revive(t, first)
	w.cordon(t, "host1", false)
	contains(t, w.cli(t, "sandbox", "wake", sleeper.GetId()).stderr, "boot its disk with --cold")
	w.ok(t, "sandbox", "wake", sleeper.GetId(), "--cold")
	fromKept := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Snapshot: kept.GetId(), Cold: true, Placement: on("host1")})
	equal(t, "where it moved", g.now().GetNode(), "host2")
	for _, g := range []guest{g, sleeper, fromKept, g.forkTo(on("host1"), 1)[0]} {
		equal(t, "its disk and image", g.sh("cat /note; nmap --version | head -c4"), "kept\nNmap")
	}
}

func TestACorruptChunkIsNeverRun(t *testing.T) {
	w := threeHosts(t)
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t)})
	const marker = "a marker in the guest's memory"
	want := g.sh(`yes "%s" | head -c 1M >/dev/shm/work; md5sum /dev/shm/work`, marker)
	kept := g.snapshot("")
	from := func(host string) (guest, error) {
		s, err := w.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Snapshot: kept.GetId(), Placement: on(host)})
		return w.own(t, s), err
	}
	_, err := from("host2")
	check(t, err)
	flip := func(host string) {
		file, err := os.OpenFile(filepath.Join(w.cluster.Service(pki.NodeAgent, host).Config.Dir, "snapshots", kept.GetId(), "memory"), os.O_RDWR, 0)
		check(t, err)
		defer file.Close()
		memory, err := unix.Mmap(int(file.Fd()), 0, 512<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		check(t, err)
		memory[bytes.Index(memory, bytes.Repeat([]byte(marker[1:]+"\na"), 100))-1] ^= 0x20
		check(t, unix.Munmap(memory))
	}
	flip("host1")
	flip("host2")
	_, err = from("host3")
	wantCode(t, err, codes.DataLoss, "does not match its hash")
	equal(t, "VMs on host3", len(lab.VMMs(w.cluster.Service(pki.NodeAgent, "host3").Machine.Dir)), 0)

	flip("host2")
	child, err := from("host3")
	check(t, err)
	equal(t, "from the host with a good copy", child.sh("md5sum /dev/shm/work"), want)
	// The second try asked only for what the first had not got.
	transfers := g.events("snapshot.transfer")
	if first, last := transfers[0].GetSnapshot().GetReceived(), transfers[1].GetSnapshot().GetReceived(); last["host1"]+last["host2"] > first["host1"]*3/4 {
		t.Errorf("a whole pull took %v, and the resumed one %v", first, last)
	}
}

func TestDemoCluster(t *testing.T) {
	testenv.NeedRoot(t)
	cmd := exec.CommandContext(t.Context(), testenv.Prefix().Program(), "demo", "--cluster", "--driver", testenv.Driver())
	dir := t.TempDir()
	cmd.Env = append(os.Environ(), "TMPDIR="+dir)
	story, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, story)
	}
	equal(t, "children that counted on", strings.Count(string(story), "4, reached, denied"), demo.Forks)
	contains(t, string(story), "running on host3", "snapshot.transfer", "received 0 packets", "The demo passed")
	left, _ := os.ReadDir(dir)
	equal(t, "directories left", len(left), 0)
}
