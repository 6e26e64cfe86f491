package test

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestAForkCrossesHostsAndARestartedNodeagentAdopts(t *testing.T) {
	w := twoHosts(t)
	h, decoy := w.target(t), w.target(t)
	name := uniqueName("app") + ".test"
	w.resolve(t, name, "A "+h.v4)
	parent := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, name)})
	parent.startCounter()
	parent.sh("echo kept >/note; nc -zw30 %s 80; %s", name, readCounter)
	g := parent.forkTo(on("host2"), 1)[0]
	count := 1
	// The address is in scope only by the name that its parent looked up.
	works := func(when string) {
		t.Helper()
		count++
		output, command := g.try("cat /note; %s; nc -zw30 %s 80 && echo reached; nc -zw30 %s 80", readCounter, h.v4, decoy.v4)
		equal(t, when, output, fmt.Sprintf("kept\n%d\nreached", count))
		contains(t, denials(command), "not in scope")
	}
	works("on another host")

	nodeagent, pid := w.cluster.Service(pki.NodeAgent, "host2"), w.vmms()[g.GetId()]
	for how, stop := range map[string]func(){"killed": nodeagent.Kill, "stopped": nodeagent.Stop} {
		_, finished := g.try("echo done before; exit 4")
		started, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{
			Sandbox: g.GetId(), Spec: shell("echo one; sleep 1; seq 50000; read -r word; echo $word; exit 5"), OpenStdin: true,
		})
		check(t, err)
		id := started.GetCommand().GetId()
		eventually(t, func() error { return countIs(min(1, int(g.command(id).GetStdoutSize())), 1) })
		stop()
		time.Sleep(2 * time.Second) // For the command to write with nobody listening.
		w.revive(t, nodeagent)
		eventually(t, func() error {
			_, err := w.Commands.WriteStdin(t.Context(), &firebreakv1.WriteStdinRequest{Sandbox: g.GetId(), Id: id, Data: []byte("two\n")})
			return err
		})

		equal(t, "the VMM", w.vmms()[g.GetId()], pid)
		works("after its nodeagent was " + how)
		output, command := g.follow(id)
		if lines := strings.Fields(output); len(lines) != 50002 || lines[50000] != "50000" || lines[50001] != "two" || command.GetExitCode() != 5 {
			t.Errorf("a command that was running printed %d lines, and ended as %v", len(lines), command)
		}
		output, command = g.follow(finished.GetId())
		equal(t, "one that had finished", fmt.Sprint(output, command.GetExitCode()), "done before\n4")
	}
	equal(t, "adoptions", len(g.events("sandbox.adopt")), 2)
	equal(t, "reports of a program that ran with no nodeagent", len(g.programs("seq", "50000")), 2)
	equal(t, "and of one that ran before", len(g.programs("bash", "-c", "echo done before; exit 4")), 2)
	equal(t, "tampering", len(g.events("agent.tamper")), 0)
	equal(t, "a fork of an adopted VM, back on the first host", g.forkTo(on("host1"), 1)[0].count(), fmt.Sprint(count+1))

	proxy := w.cluster.Service(pki.Proxy, "host2")
	g.sh(`exec 3<>/dev/tcp/%s/7; (read -r <&3; echo ended >/run/reader) >/dev/null 2>&1 &`, h.v4)
	proxy.Kill()
	before := received(t, h.Node)
	g.sh("until [ -s /run/reader ]; do sleep 0.1; done; ! nc -zw2 %s 80", h.v4)
	if more := received(t, h.Node) - before; more > 2 { // The end of the old connection.
		t.Errorf("%d packets passed with no proxy", more)
	}
	w.revive(t, proxy)
	g.sh("until nc -zw2 %s 80; do sleep 0.1; done", h.v4)
	works("after its proxy was killed")
	untouched(t, decoy.Node)

	check(t, w.DeleteSandbox(t.Context(), g.GetId()))
	check(t, ended(pid))
}

func TestARestartedNodeagentSweepsOrphansAndKeepsTime(t *testing.T) {
	w := threeHosts(t)
	before := w.clusterFootprint(t)
	name := w.engagement(t)
	create := func(req *firebreakv1.CreateSandboxRequest) guest {
		req.Engagement, req.Placement = name, on("host1")
		return w.create(t, req)
	}
	dead, durable, deleted, timed := create(&firebreakv1.CreateSandboxRequest{}), create(&firebreakv1.CreateSandboxRequest{Persistent: true}),
		create(&firebreakv1.CreateSandboxRequest{}), create(&firebreakv1.CreateSandboxRequest{})
	durable.sh("echo kept >/note; sync")
	unwanted := deleted.snapshot("")
	spec := shell("sleep 600")
	spec.Timeout = durationpb.New(8 * time.Second)
	slow, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{Sandbox: timed.GetId(), Spec: spec})
	check(t, err)

	nodeagent, pids := w.cluster.Service(pki.NodeAgent, "host1"), w.vmms()
	nodeagent.Kill()
	check(t, errors.Join(syscall.Kill(pids[dead.GetId()], syscall.SIGKILL), syscall.Kill(pids[durable.GetId()], syscall.SIGKILL), w.DeleteSnapshot(t.Context(), unwanted.GetId())))
	wantCode(t, w.DeleteSandbox(t.Context(), deleted.GetId()), codes.Unavailable, "")
	for _, stray := range []string{"vms/sb-stray/disk.ext4", "snapshots/draft-stray/memory", "snapshots/snap-stray/memory"} {
		path := filepath.Join(nodeagent.Config.Dir, stray)
		check(t, errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), os.WriteFile(path, nil, 0o600)))
	}
	w.revive(t, nodeagent)

	eventually(t, func() error {
		return countIs(len(w.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: name})), 2)
	})
	equal(t, "a persistent sandbox whose VM died", durable.sh("cat /note"), "kept")
	_, command := timed.follow(slow.GetCommand().GetId())
	equal(t, "an adopted command", command.GetState(), firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT)
	w.ok(t, "engagement", "close", name)
	w.nothingNewInCluster(t, before)
}

// cpuTicks is how long a process has run for.
func cpuTicks(t *testing.T, pid int) int {
	stat, err := os.ReadFile(proc(pid) + "/stat")
	check(t, err)
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')'):]))
	ticks, err := strconv.Atoi(fields[12])
	check(t, err)
	return ticks
}

// spin keeps a guest busy for at most ten minutes, so that isFrozen can tell from outside.
const spin = `timeout 600 sh -c 'while :; do :; done' >/dev/null 2>&1 &`

func isFrozen(t *testing.T, pid int) bool {
	before := cpuTicks(t, pid)
	time.Sleep(time.Second)
	return cpuTicks(t, pid)-before < 2
}

func awaitFrozen(t *testing.T, pid int, want bool) {
	t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); isFrozen(t, pid) != want; {
		if time.Now().After(deadline) {
			t.Fatalf("whether it is frozen never became %v", want)
		}
	}
}

func TestAHostThatIsCutOff(t *testing.T) {
	w := threeHosts(t)
	nodeagent, lostAfter := w.cluster.Service(pki.NodeAgent, "host3"), testenv.Size(30*time.Second, time.Minute)
	if !testenv.Long() {
		w.reconfigure(t, func(c *service.Config) { c.NodeAgent.LostAfter = lostAfter }, nodeagent)
	}
	before := w.clusterFootprint(t)
	h := w.target(t)
	name := w.engagement(t, h.v4)
	create := func(req *firebreakv1.CreateSandboxRequest) guest {
		req.Engagement = cmp.Or(req.GetEngagement(), name)
		return w.createOn(t, "host3", req)
	}
	g, durable := create(&firebreakv1.CreateSandboxRequest{}), create(&firebreakv1.CreateSandboxRequest{Persistent: true})
	expiring := create(&firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t)})
	expiring.sh(spin)
	g.startCounter()
	durable.startCounter()
	beacon(g, h)
	cut := func() time.Time {
		check(t, w.cluster.Partition(nodeagent.Machine))
		t.Cleanup(func() { check(t, w.cluster.Heal()) })
		return time.Now()
	}

	// For a short time: it stalls, enforces TTL and expiry by itself, and then carries on.
	brief := create(&firebreakv1.CreateSandboxRequest{Ttl: durationpb.New(8 * time.Second)})
	_, err := w.UpdateEngagement(t.Context(), "e.yaml", engagementFile(expiring.GetEngagement(), "8s"))
	check(t, err)
	pids := w.vmms()
	began := cut()
	eventually(t, func() error { return errors.Join(quiet(t, h.Node), ended(pids[brief.GetId()])) })
	awaitFrozen(t, pids[expiring.GetId()], true)
	eventually(t, func() error {
		return countIs(int(w.node(t, "host3").GetState()), int(firebreakv1.NodeState_NODE_STATE_DOWN))
	})
	time.Sleep(time.Until(began.Add(lostAfter - 10*time.Second)))
	check(t, w.cluster.Heal())
	g.reachable()
	equal(t, "back in time", g.sh("%s; until curl -sm2 %s; do :; done", readCounter, h.v4), "1\nhello from "+h.v4)
	w.ok(t, "engagement", "close", expiring.GetEngagement())

	// For longer: its VMs freeze, and are lost. None is started elsewhere.
	g.sh(spin)
	durable.sh("echo kept >/note")
	began = cut()
	awaitFrozen(t, pids[g.GetId()], true)
	for _, g := range []guest{g, durable} {
		g.awaitState(firebreakv1.SandboxState_SANDBOX_STATE_LOST)
	}
	if took := time.Since(began); took < lostAfter {
		t.Errorf("its sandboxes were lost after %s", took)
	}
	equal(t, "the host", w.node(t, "host3").GetState(), firebreakv1.NodeState_NODE_STATE_LOST)
	_, err = w.Exec(t.Context(), g.GetId(), shell("true"))
	wantCode(t, err, codes.FailedPrecondition, "is lost")
	equal(t, "VMs anywhere", fmt.Sprint(w.vmms()), fmt.Sprint(map[string]int{g.GetId(): pids[g.GetId()], durable.GetId(): pids[durable.GetId()]}))

	frames := received(t, h.Node)
	check(t, w.cluster.Heal())
	eventually(t, func() error { return errors.Join(ended(pids[g.GetId()]), ended(pids[durable.GetId()])) })
	if more := received(t, h.Node) - frames; more > 4 { // The end of its connection.
		t.Errorf("a lost sandbox sent %d packets when its host was back", more)
	}
	durable.awaitState(running)
	durable.reachable()
	equal(t, "the persistent one", durable.sh("cat /note; ls /run/count 2>/dev/null || echo no process"), "kept\nno process")
	equal(t, "the other", g.now().GetState(), firebreakv1.SandboxState_SANDBOX_STATE_LOST)
	contains(t, w.ok(t, "events", "-e", name, "--sandbox", g.GetId()), "sandbox.freeze", "its host is cut off", "sandbox.lost", "sandbox.end")
	w.ok(t, "engagement", "close", name)
	w.nothingNewInCluster(t, before)
}

func TestANodeagentThatRestartsWhileCutOffStillContains(t *testing.T) {
	w := threeHosts(t)
	nodeagent := w.cluster.Service(pki.NodeAgent, "host3")
	g := w.createOn(t, "host3", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t)})
	g.startCounter()
	g.sh(spin)
	brief := w.createOn(t, "host3", &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Ttl: durationpb.New(8 * time.Second)})
	pids := w.vmms()
	nodeagent.Kill()
	check(t, w.cluster.Partition(nodeagent.Machine))
	contains(t, fmt.Sprint(nodeagent.Start(t.Context())), "etcd at")
	check(t, errors.Join(ended(pids[brief.GetId()]), w.cluster.Heal()))
	equal(t, "whether the other is frozen", isFrozen(t, pids[g.GetId()]), true)
	w.revive(t, nodeagent)
	g.reachable()
	equal(t, "afterwards", g.count(), "1")
}

// reachable waits for the scheduler's connection to a host that has come back.
func (g guest) reachable() {
	g.t.Helper()
	eventually(g.t, func() error {
		_, err := g.w.Exec(g.t.Context(), g.GetId(), shell("true"))
		return err
	})
}

func TestACallThatComesLateOrIsUndoneLosesNothing(t *testing.T) {
	w := twoHosts(t)
	g := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Persistent: true})
	g.startCounter()
	kept := g.snapshot("")
	g.count()
	nodeagent, scheduler := w.cluster.Service(pki.NodeAgent, "host1"), w.servicesIn(pki.Scheduler)[0]

	// A second scheduler's call for a hibernation that the first has called off.
	host := meshv1.NewNodeServiceClient(w.dialService(t, nodeagent, credentialsOf(t, scheduler).Client(pki.NodeAgent)))
	_, err := host.TakeSnapshot(t.Context(), &meshv1.TakeSnapshotRequest{Record: &meshv1.SnapshotRecord{
		Purpose: meshv1.Purpose_PURPOSE_HIBERNATE, Snapshot: &firebreakv1.Snapshot{Id: "snap-late", Tenant: "default", Engagement: g.GetEngagement(), Sandbox: g.GetId()},
	}})
	check(t, err)
	g.reachable()
	equal(t, "after a late hibernation", g.count(), "2")

	// A roll-back's new VM has started, but its scheduler dies and its snapshot is deleted.
	waiting := armIn(t, "launch.started", scheduler)
	var rolling sync.WaitGroup
	rolling.Go(func() { _, _ = w.RollBack(t.Context(), g.GetId(), kept.GetId()) })
	waiting.await()
	check(t, w.DeleteSnapshot(t.Context(), kept.GetId()))
	scheduler.Kill()
	waiting.release()
	w.revive(t, scheduler)
	rolling.Wait()
	eventually(t, func() error { return w.settled(t) })
	equal(t, "after a roll-back that was undone", g.count(), "3")
	equal(t, "ends", len(g.events("sandbox.end")), 0)
}

func TestAMemberOfEtcdThatIsCutOffFromTheOthersIsPassedOver(t *testing.T) {
	w := threeHosts(t)
	g, member := w.guest(t), w.servicesIn(pki.Etcd)[2]
	check(t, w.Router.Firewall(fmt.Sprintf("ip daddr %s tcp dport 2380 drop\nip saddr %[1]s tcp dport 2380 drop", member.Machine.Addr)))
	defer w.cluster.Heal() //nolint:errcheck // The next test would fail.
	status := etcdserverpb.NewMaintenanceClient(w.dialService(t, member, credentialsOf(t, member).Client(pki.Etcd)))
	eventually(t, func() error {
		reply, err := status.Status(t.Context(), &etcdserverpb.StatusRequest{})
		return errors.Join(err, countIs(int(min(reply.GetLeader(), 1)), 0))
	})
	g.reachable()
	for range 10 {
		_, err := w.GetSandbox(t.Context(), g.GetId())
		check(t, err)
	}
	g.forkTo(spread, 3)
}

func TestExpiryFreezesAndLaterCloses(t *testing.T) {
	w := twoHosts(t)
	g := w.guest(t)
	g.startCounter()
	g.sh("echo finding >/report; " + spin)
	started, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{Sandbox: g.GetId(), Spec: shell("read -r word; echo $word"), OpenStdin: true})
	check(t, err)
	pid := w.vmms()[g.GetId()]
	expire := func(after string) {
		_, err := w.UpdateEngagement(t.Context(), "e.yaml", engagementFile(g.GetEngagement(), after))
		check(t, err)
	}
	g.awaitOutput(g.start(&firebreakv1.StartCommandRequest{Spec: shell(portServers)}).GetId(), 6)
	forwarded, err := w.DialPort(t.Context(), g.GetId(), 7003)
	check(t, err)
	defer forwarded.Close()
	expire("1s")
	awaitFrozen(t, pid, true)
	defer time.AfterFunc(time.Minute, func() { forwarded.Close() }).Stop()
	_, err = forwarded.Read(make([]byte, 1))
	wantCode(t, err, codes.FailedPrecondition, "expired")
	equal(t, "its state", g.now().GetState(), firebreakv1.SandboxState_SANDBOX_STATE_FROZEN)
	contains(t, w.cli(t, "sandbox", "exec", g.GetId(), "--", "true").stderr, "frozen: its engagement has expired")
	contains(t, w.cli(t, "sandbox", "fork", g.GetId()).stderr, "expired at")
	equal(t, "a finding", w.ok(t, "sandbox", "cp", g.GetId()+":/report", "-"), "finding")
	kept := g.snapshot("")
	awaitFrozen(t, pid, true)
	// At full size, long enough for the connection to its agent to be given up.
	time.Sleep(testenv.Size(time.Second, 35*time.Second))

	expire("1h")
	equal(t, "after an extension", g.count(), "1")
	id := started.GetCommand().GetId()
	_, err = w.Commands.WriteStdin(t.Context(), &firebreakv1.WriteStdinRequest{Sandbox: g.GetId(), Id: id, Data: []byte("thawed\n")})
	check(t, err)
	output, _ := g.follow(id)
	equal(t, "a command that was frozen", output, "thawed\n")
	equal(t, "a snapshot from while it was frozen", w.fork(t, forkOf(kept.GetId(), 1))[0].count(), "1")

	w.reconfigure(t, func(c *service.Config) { c.Scheduler.CloseAfter = 3 * time.Second }, w.servicesIn(pki.Scheduler)...)
	expire("1s")
	eventually(t, func() error {
		return countIs(strings.Count(w.ok(t, "engagement", "show", g.GetEngagement()), "closed"), 1)
	})
	equal(t, "VMs", len(w.vmms()), 0)
	contains(t, w.ok(t, "events", "-e", g.GetEngagement()), "sandbox.freeze", "sandbox.thaw", "it expired, and was not extended", "snapshot.delete")
}

func TestAFanOutSurvivesTheLeaderAndAMemberOfEtcd(t *testing.T) {
	w := threeHosts(t)
	before := w.clusterFootprint(t)
	parent := w.guest(t)
	parent.startCounter()
	parent.count()
	leaders := map[string]func(*testing.T) *lab.Service{
		"TheLeadingScheduler": func(t *testing.T) *lab.Service {
			eventually(t, func() error { return countIs(len(w.stored(t, "election/reconciler")), 2) })
			return w.cluster.Service(pki.Scheduler, w.stored(t, "election/reconciler")[0][1])
		},
		"TheLeadingMemberOfEtcd": func(t *testing.T) *lab.Service {
			for _, s := range w.servicesIn(pki.Etcd) {
				reply, err := etcdserverpb.NewMaintenanceClient(w.dialService(t, s, credentialsOf(t, s).Client(pki.Etcd))).Status(t.Context(), &etcdserverpb.StatusRequest{})
				if check(t, err); reply.GetLeader() == reply.GetHeader().GetMemberId() {
					return s
				}
			}
			t.Fatal("etcd has no leader")
			return nil
		},
	}
	for who, find := range leaders {
		for _, at := range testenv.Size([]string{"launch.started"}, []string{"launch.reserving", "snapshot.taken", "launch.started"}) {
			t.Run(who+"/"+at, func(t *testing.T) {
				victim, schedulers := find(t), w.servicesIn(pki.Scheduler)
				if schedulers[1] == victim {
					slices.Reverse(schedulers)
				}
				client, waiting := w.through(t, schedulers...), armIn(t, at, schedulers[0])
				req := forkOf(parent.GetId(), uint32(testenv.Size(6, 34)))
				req.Placement, req.RequestId = spread, uniqueName("request")
				var children []guest
				var errs []error
				var forking sync.WaitGroup
				forking.Go(func() { children, errs = client.tryFork(t, req) })
				waiting.await()
				victim.Kill()
				defer w.revive(t, victim)
				waiting.release()
				forking.Wait()
				check(t, errors.Join(errs...))

				// The client has retried by itself. Another retry, and the list, agree with it.
				want := []string{parent.GetId()}
				for _, child := range children {
					want = append(want, child.GetId())
					child.reachable()
					equal(t, "its count", child.count(), "2")
				}
				again := []string{parent.GetId()}
				for _, child := range client.fork(t, req) {
					again = append(again, child.GetId())
				}
				equal(t, "children", len(children), int(req.GetCount()))
				for what, got := range map[string][]string{
					"a second retry": again, "the list": client.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: parent.GetEngagement()}),
					"the VMs": slices.Collect(maps.Keys(w.vmms())),
				} {
					equal(t, what, fmt.Sprint(slices.Sorted(slices.Values(got))), fmt.Sprint(slices.Sorted(slices.Values(want))))
				}
			})
		}
	}
	w.ok(t, "engagement", "close", parent.GetEngagement())
	w.nothingNewInCluster(t, before)
}
