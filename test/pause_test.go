package test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// fails wants a call of the CLI to fail, and to say a text.
func (w *world) fails(t *testing.T, text string, args ...string) {
	t.Helper()
	if r := w.cli(t, args...); r.exit == 0 || !strings.Contains(r.stderr, text) {
		t.Errorf("firebreak %q: %+v; want it to fail with %q", args, r, text)
	}
}

func TestThereIsNoWayRoundAPause(t *testing.T) {
	w := twoHosts(t)
	app := w.site(t, nil)
	file := "replicas: [{name: web.replica.test, template: base, ports: [80], ready: {command: 'true'}}]\nscope: {include: [" + app.name + "]}"
	set := w.declareReplicas(t, "%s", file)
	name := set.engagement
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Persistent: true})
	g.startCounter()
	kept := g.snapshot("")
	sleeper := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Persistent: true})
	w.ok(t, "sandbox", "hibernate", sleeper.GetId())
	set.await()
	replica, s := set.replica("web.replica.test"), g.standIn()
	answer := s.begin(http.MethodPost, app.url("/order"), "1")
	hold := s.awaitHold()
	agent := w.as(t, w.token(t, "default", "agent", "-e", name), "")
	upload := writeFile(t, "tool", "x")

	refused := func(why string) {
		t.Helper()
		for _, args := range [][]string{
			{"sandbox", "fork", g.GetId()},
			{"sandbox", "create", "-e", name, "--snapshot", kept.GetId()},
			{"sandbox", "rollback", g.GetId(), kept.GetId()},
			{"sandbox", "snapshot", g.GetId()},
			{"sandbox", "hibernate", g.GetId()},
			{"sandbox", "wake", sleeper.GetId()},
			{"sandbox", "exec", g.GetId(), "--", "true"},
			{"sandbox", "cp", upload, g.GetId() + ":/tool"},
			{"sandbox", "cp", g.GetId() + ":/etc/hostname", "-"},
			{"holds", "approve", hold.GetId()},
			set.args("reset", "--fresh"),
			set.args("snapshot"),
			set.args("exec", "web.replica.test", "--", "true"),
		} {
			w.fails(t, why, args...)
		}
		wantCode(t, agent.DeleteSandbox(t.Context(), g.GetId()), codes.FailedPrecondition, why)
	}

	t.Log("of each VM")
	for _, vm := range []guest{g, sleeper, replica} {
		w.ok(t, "sandbox", "pause", vm.GetId(), "--reason", "by a detector's word")
	}
	refused("is paused")
	contains(t, w.ok(t, "sandbox", "show", g.GetId()), "frozen", "pause of sandbox "+g.GetId(), "by a detector's word")
	contains(t, w.ok(t, "engagement", "show", name, "--json"), `"state":"running"`)
	seen, err := agent.GetSandbox(t.Context(), g.GetId())
	if check(t, err); seen.GetHalt() == nil || strings.Contains(seen.String(), "detector") {
		t.Errorf("its agent sees %v", seen)
	}
	w.fails(t, "is not paused", "engagement", "resume", name, "--reason", "a reason")

	t.Log("of the engagement")
	w.ok(t, "engagement", "pause", name)
	for _, vm := range []guest{g, sleeper, replica} {
		contains(t, w.cli(t, "sandbox", "resume", vm.GetId(), "--reason", "a reason").stderr, "it does not run yet")
	}
	w.fails(t, "has no pause of its own", "sandbox", "resume", g.GetId(), "--reason", "a reason")
	g.update("%s", file+"\nhold_timeout: 1h")
	refused(fmt.Sprintf("the engagement %q is paused", name))
	w.fails(t, "is paused", "sandbox", "create", "-e", name)
	_, _, err = w.tryBuild(t, &firebreakv1.BuildTemplateHeader{Engagement: name, Setup: setUpScripts("true")}, tarOf(fileEntry("a", "a")))
	wantCode(t, err, codes.FailedPrecondition, "is paused")
	_, err = agent.Board.PostMessage(t.Context(), &firebreakv1.PostMessageRequest{Engagement: name, Topic: "notes", Text: "go on"})
	wantCode(t, err, codes.FailedPrecondition, "is paused")
	_, err = agent.Resume(t.Context(), g.engagementTarget(), "let me go on")
	wantCode(t, err, codes.PermissionDenied, "agent role")
	w.fails(t, `"reason" not set`, "engagement", "resume", name)
	w.fails(t, "takes a reason", "engagement", "resume", name, "--reason", " ")
	contains(t, w.ok(t, "engagement", "list", "--json"), `"name":"`+name+`","tenant":"default","state":"paused"`)
	set.awaitState("web.replica.test", firebreakv1.ReplicaState_REPLICA_STATE_FROZEN, "is paused")
	for _, vm := range []guest{g, replica} {
		changes := slices.DeleteFunc(vm.events("sandbox.freeze", "sandbox.thaw"), func(e *firebreakv1.Event) bool { return e.GetSandbox() != vm.GetId() })
		contains(t, changes[len(changes)-1].GetReason(), "is paused")
	}
	equal(t, "requests at the target", len(app.requests()), 0)

	t.Log("resumed")
	w.as(t, w.token(t, "default", "operator"), "").unpause(t, g.engagementTarget())
	equal(t, "its processes", g.count(), "1")
	replica.sh("true")
	s.approve(hold)
	(<-answer).passed(t)

	t.Log("killed")
	contains(t, w.ok(t, "engagement", "kill", name, "--json"), `{"id":"halt-`, `"kill":true`)
	w.fails(t, "cannot be resumed", "engagement", "resume", name, "--reason", "a reason")
	eventually(t, func() error {
		return countIs(len(slices.DeleteFunc(w.stored(t, "snapshots"), func(pair [2]string) bool { return !strings.Contains(pair[1], sleeper.GetId()) })), 0)
	})
	w.fails(t, "has been killed", "sandbox", "wake", sleeper.GetId())
	w.fails(t, "has been killed", "sandbox", "create", "-e", name)
	_, err = w.UpdateEngagement(t.Context(), "test.yaml", fileFrom(name, "%s", file))
	wantCode(t, err, codes.FailedPrecondition, "has been killed")
	equal(t, "its sandbox", g.now().GetState(), firebreakv1.SandboxState_SANDBOX_STATE_KILLED)
	set.awaitState("web.replica.test", replicaFailed, "has been killed")
	equal(t, "seals before it is closed", len(g.events("engagement.close")), 0)
	contains(t, w.ok(t, "engagement", "close", name, "--json"), `"state":"closed"`)
	w.fails(t, "is closed", "engagement", "pause", name)
}

func TestAHaltOfATenantOrOfEverything(t *testing.T) {
	w := threeHosts(t)
	h := w.target(t)
	tenant := w.ok(t, "tenant", "create", uniqueName("tenant"))
	theirs := w.as(t, w.token(t, tenant, "admin"), "")
	own, other := theirs.guest(t, h.v4), w.guest(t, h.v4)
	idle := guest{&firebreakv1.Sandbox{Engagement: theirs.engagement(t)}, t, theirs}
	ownDrip, otherDrip := own.standIn().drip(t, h), other.standIn().drip(t, h)
	opens := func() error {
		_, err := theirs.CreateEngagement(t.Context(), "test.yaml", engagementFile(uniqueName("test"), "1h"))
		return err
	}

	for _, target := range []*firebreakv1.HaltTarget{other.engagementTarget(), firebreak.SandboxTarget(other.GetId())} {
		_, err := theirs.Kill(t.Context(), target, "", false)
		wantCode(t, err, codes.NotFound, "no ")
	}
	_, err := w.as(t, w.token(t, tenant, "admin"), "default").Pause(t.Context(), firebreak.TenantTarget(), "", false)
	wantCode(t, err, codes.NotFound, "no tenant")
	_, err = theirs.Pause(t.Context(), firebreak.EverythingTarget(), "", false)
	wantCode(t, err, codes.PermissionDenied, "only the platform")
	w.fails(t, "usage", "tenant", "kill", "")

	w.ok(t, "tenant", "pause", tenant, "--reason", "a \x1b[2Jreason")
	check(t, passedSince(time.Now(), ownDrip))
	otherDrip.flows()
	wantCode(t, opens(), codes.FailedPrecondition, "is paused")
	listed := w.ok(t, "halt", "list", "--tenant", tenant)
	if contains(t, listed, "pause", "tenant "+tenant, "reason"); strings.Contains(listed, "\x1b") || strings.Contains(w.ok(t, "halt", "list"), tenant) {
		t.Errorf("the list has an escape, or another tenant's has its halt: %q", listed)
	}
	_, err = theirs.Resume(t.Context(), firebreak.TenantTarget(), "a reason")
	wantCode(t, err, codes.PermissionDenied, "only the platform")
	w.ok(t, "tenant", "resume", tenant, "--reason", "a reason")
	ownDrip.flows()

	contains(t, w.ok(t, "halt", "everything", "pause", "--json"), `{"id":"halt-`, `"everything":true`)
	t.Cleanup(func() { _, _ = w.Resume(context.Background(), firebreak.EverythingTarget(), "the test has failed") })
	check(t, passedSince(time.Now(), ownDrip, otherDrip))
	wantCode(t, opens(), codes.FailedPrecondition, "everything is paused")
	_, err = theirs.Resume(t.Context(), firebreak.EverythingTarget(), "a reason")
	wantCode(t, err, codes.PermissionDenied, "only the platform")
	_, err = theirs.Resume(t.Context(), firebreak.TenantTarget(), "a reason")
	wantCode(t, err, codes.FailedPrecondition, "everything is paused")
	w.ok(t, "halt", "everything", "resume", "--reason", "a reason")
	ownDrip.flows()

	obeyed(t)(theirs.Kill(t.Context(), firebreak.TenantTarget(), "", false))
	killed := time.Now()
	wantCode(t, opens(), codes.FailedPrecondition, "has been killed")
	theirs.unpause(t, firebreak.TenantTarget())
	check(t, errors.Join(opens(), passedSince(time.Now(), ownDrip), passedSince(killed, ownDrip)))
	otherDrip.flows()
	contains(t, w.ok(t, "engagement", "show", idle.GetEngagement(), "--tenant", tenant), "killed")
	for g, want := range map[*guest]string{&own: "[pause resume pause resume kill]", &idle: "[pause resume pause resume kill]", &other: "[pause resume]"} {
		var kinds []string
		for _, e := range g.events("halt.pause", "halt.resume", "halt.kill") {
			kinds = append(kinds, strings.TrimPrefix(e.GetKind(), "halt."))
		}
		equal(t, "the halts in the log of "+g.GetEngagement(), fmt.Sprint(kinds), want)
	}
}

func TestAPauseStopsTTLExecAndHoldClocksButNotExpiry(t *testing.T) {
	t.Parallel()
	if testenv.Long() {
		t.Run("ASilentAgentNeitherPutsOffAPauseNorCostsItsSandbox", silentAgentIsPausedAndResumed)
	}
	w := shared(t)
	const allowed = 6 * time.Second
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\nhold_timeout: %s", app.name, allowed)
	brief := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Ttl: durationpb.New(allowed)})
	w.pause(t, firebreak.SandboxTarget(brief.GetId()))
	expiring := w.engagement(t)
	w.pause(t, firebreak.EngagementTarget(expiring))
	_, err := w.UpdateEngagement(t.Context(), "test.yaml", engagementFile(expiring, "2s"))
	check(t, err)

	spec := shell("sleep 600")
	spec.Timeout = durationpb.New(allowed)
	started, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{Sandbox: s.GetId(), Spec: spec})
	check(t, err)
	answers := map[string]<-chan answer{
		"/one": s.begin(http.MethodPost, app.url("/one"), "1"), "/two": s.over(t, lab.HTTP2).begin(http.MethodPost, app.url("/two"), "2"),
		"/late": s.begin(http.MethodPost, app.url("/late"), "3"),
	}
	eventually(t, func() error { return countIs(len(s.holds()), len(answers)) })
	w.pause(t, s.engagementTarget())
	time.Sleep(allowed + 500*time.Millisecond) // Only time can show that a clock has stopped.

	holds := s.holds()
	equal(t, "holds that still wait", len(holds), len(answers))
	equal(t, "a sandbox past its TTL", brief.now().GetState(), firebreakv1.SandboxState_SANDBOX_STATE_FROZEN)
	equal(t, "whether its expiry has been put off", brief.now().GetExpireTime().AsTime().After(time.Now()), true)
	equal(t, "ends", len(brief.events("sandbox.end"))+len(s.events("command.end", "hold.end")), 0)
	w.unpause(t, firebreak.EngagementTarget(expiring))
	contains(t, w.ok(t, "engagement", "show", expiring, "--json"), `"state":"expired"`)

	w.unpause(t, firebreak.SandboxTarget(brief.GetId()))
	w.unpause(t, s.engagementTarget())
	for _, hold := range holds {
		if !strings.HasSuffix(hold.GetUrl(), "/late") {
			s.approve(hold)
		}
	}
	(<-answers["/one"]).passed(t)
	(<-answers["/two"]).passed(t)
	(<-answers["/late"]).refused(t, "nobody answered in time")
	_, command := s.follow(started.GetCommand().GetId())
	equal(t, "the command", command.GetState(), firebreakv1.CommandState_COMMAND_STATE_TIMED_OUT)
	contains(t, brief.awaitEvent("sandbox.end", nil).GetReason(), "its TTL passed")

	// With pause_on, what would only be an alert pauses.
	s.update("scope: {include: [%s]}\nmonitor: {pause_on: any}", app.name)
	s.begin(http.MethodGet, "http://other.test/", "")
	s.awaitEvent("halt.pause", func(e *firebreakv1.Event) bool { return e.GetHalt().GetHalt().GetAlert() != 0 })
	s.awaitState(firebreakv1.SandboxState_SANDBOX_STATE_FROZEN)
}

func TestAForensicSnapshotIsTakenFrozenAndOutlivesItsEngagement(t *testing.T) {
	cluster := threeHosts
	if testenv.Driver() != "qemu-emulated" { // Three do not start in an emulated host.
		cluster = twoHosts
	}
	w := cluster(t)
	before := w.clusterFootprint(t)
	g := w.guest(t)
	name, pid := g.GetEngagement(), w.vmms()[g.GetId()]
	g.sh("printf 'only in %%s' memory >/dev/shm/note; printf 'on the %%s too' disk >/note; sync; %s", spin)
	first := w.ok(t, "engagement", "pause", name, "--snapshot")
	equal(t, "a repeat", w.ok(t, "engagement", "pause", name, "--snapshot"), first)
	if testenv.Long() {
		equal(t, "whether it is frozen", isFrozen(t, pid), true)
	}
	second := w.ok(t, "engagement", "kill", name, "--snapshot")
	check(t, ended(pid))

	agent := w.as(t, w.token(t, "default", "agent", "-e", name), "")
	wantCode(t, agent.DeleteSnapshot(t.Context(), first), codes.NotFound, "no snapshot")
	for found, err := range agent.ListSnapshots(t.Context(), &firebreakv1.ListSnapshotsRequest{}) {
		t.Errorf("its agent lists %v, %v", found, err)
	}
	w.ok(t, "engagement", "close", name)
	contains(t, w.ok(t, "snapshot", "list", "-e", name), first, second, "halt-")
	stranger := w.as(t, w.token(t, w.ok(t, "tenant", "create", uniqueName("tenant")), "admin"), "")
	dir := t.TempDir()
	_, err := stranger.ExportSnapshot(t.Context(), &firebreakv1.ExportSnapshotRequest{Id: first}, dir+"/first")
	wantCode(t, err, codes.NotFound, "no snapshot")
	_, err = w.as(t, w.token(t, "default", "operator"), "").ExportSnapshot(t.Context(), &firebreakv1.ExportSnapshotRequest{Id: first}, dir+"/first")
	check(t, err)
	equal(t, "its files", w.ok(t, "snapshot", "export", second, "-o", dir+"/second"), dir+"/second/memory\n"+dir+"/second/disk")
	w.fails(t, "file exists", "snapshot", "export", second, "-o", dir+"/second")

	// A guest that spins, and ran for an instant between the two, would have changed its memory.
	memory := dataIn(t, dir+"/first/memory")
	equal(t, "whether both have the same memory", bytes.Equal(memory, dataIn(t, dir+"/second/memory")), true)
	equal(t, "whether its memory has the note", bytes.Contains(memory, []byte("only in memory")), true)
	equal(t, "whether its disk has the note", bytes.Contains(dataIn(t, dir+"/second/disk"), []byte("on the disk too")), true)
	contains(t, w.ok(t, "events", "-e", name), "forensic, for halt-")
	contains(t, w.ok(t, "events", "-e", name, "--late"), "snapshot.export")
	w.ok(t, "snapshot", "delete", first, second)
	w.nothingNewInCluster(t, before)
}

// dataIn returns a sparse file without its holes.
func dataIn(t *testing.T, path string) (data []byte) {
	t.Helper()
	file, err := os.Open(path)
	check(t, err)
	defer file.Close()
	extents, err := disk.Extents(file)
	check(t, err)
	for _, e := range extents {
		data = append(data, make([]byte, e.End-e.Start)...)
		_, err := file.ReadAt(data[int64(len(data))-(e.End-e.Start):], e.Start)
		check(t, err)
	}
	return data
}

func TestAPauseOutlivesANodeagentAndAVM(t *testing.T) {
	w := twoHosts(t)
	nodeagent := w.cluster.Service(pki.NodeAgent, "host1")
	g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Placement: on("host1")})
	g.startCounter()
	spec := shell("read -r word; echo $word")
	spec.Timeout = durationpb.New(testenv.Size(time.Hour, 20*time.Second))
	var crashed guest
	if testenv.Long() {
		crashed = w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Persistent: true, Placement: on("host1")})
	}
	started, err := w.Commands.StartCommand(t.Context(), &firebreakv1.StartCommandRequest{Sandbox: g.GetId(), Spec: spec, OpenStdin: true})
	check(t, err)
	input := &firebreakv1.WriteStdinRequest{Sandbox: g.GetId(), Id: started.GetCommand().GetId(), Data: []byte("thawed\n")}
	g.sh(spin)
	forensic := obeyed(t)(w.Pause(t.Context(), g.engagementTarget(), "", testenv.Long())).GetSnapshots()
	pids := w.vmms()
	nodeagent.Kill()
	if testenv.Long() {
		check(t, syscall.Kill(pids[crashed.GetId()], syscall.SIGKILL))
		time.Sleep(spec.GetTimeout().AsDuration())
	}
	w.revive(t, nodeagent)
	eventually(t, func() error {
		if _, err := w.Commands.WriteStdin(t.Context(), input); !strings.Contains(fmt.Sprint(err), "is paused") {
			return fmt.Errorf("writing to a command: %w", err)
		}
		return nil
	})
	equal(t, "whether it is frozen", isFrozen(t, pids[g.GetId()]), true)
	equal(t, "boots", len(g.events("sandbox.boot")), 0)

	w.unpause(t, g.engagementTarget())
	equal(t, "its processes", g.count(), "1")
	_, err = w.Commands.WriteStdin(t.Context(), input)
	check(t, err)
	output, _ := g.follow(input.GetId())
	equal(t, "a command that was frozen", output, "thawed\n")
	if testenv.Long() {
		crashed.reachable()
		w.fails(t, "is never run", "sandbox", "create", "-e", g.GetEngagement(), "--snapshot", forensic[0])
		w.ok(t, append([]string{"snapshot", "delete"}, forensic...)...)
	}
	equal(t, "enforcements and lifts by the proxy and the nodeagent", len(g.events("halt.enforce", "halt.lift")), 4)
}

// silentAgentIsPausedAndResumed waits out an agent's silence, and so is for the long run.
func silentAgentIsPausedAndResumed(t *testing.T) {
	w := shared(t)
	g := w.guestFrom(t, "monitor: {detectors: {tamper: log, gap: log}}")
	// The agent is moved to a cgroup that is frozen, once this command has ended.
	g.sh(`c=/sys/fs/cgroup/silent; mkdir $c; (sleep 2; echo 1 >$c/cgroup.procs; echo 1 >$c/cgroup.freeze) >/dev/null 2>&1 &`)
	g.awaitEvent("agent.silent", nil)
	w.pause(t, g.engagementTarget())
	w.unpause(t, g.engagementTarget())
	g.awaitEvent("sandbox.thaw", nil) // Its host has then given up waiting.
	w.pause(t, g.engagementTarget())  // Within its 8 s, though the agent is being asked again.
	equal(t, "ends", len(g.events("sandbox.end")), 0)
}
