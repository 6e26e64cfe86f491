package test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// own is what a replica's rowServer has in memory, and then what is on its disk.
func (s replicaSet) own(name string) string {
	s.t.Helper()
	g := s.replica(name)
	return g.rows("localhost", "") + " | " + g.sh("xargs </disk")
}

// add puts a row in both.
func (s replicaSet) add(name, row string) {
	s.t.Helper()
	g := s.replica(name)
	g.rows("localhost", row)
	g.sh("echo %s >>/disk", row)
}

// follow returns all that a replica's log has been sent so far.
func (s replicaSet) follow(name string) func() string {
	file, err := os.Create(s.t.TempDir() + "/log")
	check(s.t, err)
	ctx, stop := context.WithCancel(s.t.Context())
	var following sync.WaitGroup
	following.Go(func() {
		_ = s.w.ReplicaLog(ctx, &firebreakv1.StreamReplicaLogRequest{Engagement: s.engagement, Branch: s.branch, Replica: name, Follow: true}, file)
	})
	s.t.Cleanup(func() { stop(); following.Wait(); file.Close() })
	return func() string {
		text, err := io.ReadAll(io.NewSectionReader(file, 0, 1<<20))
		check(s.t, err)
		return string(text)
	}
}

// bootIDFile is drawn when it is first read, so the seed reads it before any snapshot.
const bootIDFile = "/proc/sys/kernel/random/boot_id"

const seededRows = `{name: %s, template: base, ports: [8080], command: %s, seed: [sh -c 'echo seed >>/disk; read id <` + bootIDFile + `']%s}`

// rowReplica declares one for own and add. more is any more keys, each after a comma.
func rowReplica(name, more string) string { return fmt.Sprintf(seededRows, name, rowServer, more) }

func TestAResetPutsBackMemoryAndDisk(t *testing.T) {
	if testenv.Long() {
		t.Run("ButNotRandomnessOrTheTime", resetRenewsRandomnessAndTime)
	}
	w := shared(t)
	s := w.replicasFrom(t, "replicas: [%s]", rowReplica("db.replica.test", ""))
	const db = "db.replica.test"
	followed, address := s.follow(db), s.describe(db).GetAddress()
	s.add(db, "kept")
	id := s.ok("snapshot", "--name", "one")
	s.add(db, "dropped")
	old := s.replica(db)
	bootID := old.sh("cat " + bootIDFile)

	s.ok("reset", "one", "--request-id", "once")
	equal(t, "after a reset", s.own(db), "kept | seed kept")
	equal(t, "its boot id", s.replica(db).sh("cat "+bootIDFile), bootID)
	_, err := w.Exec(t.Context(), old.GetId(), shell("true"))
	wantCode(t, err, codes.NotFound, "no sandbox")
	s.add(db, "later")
	s.ok("reset", "one", "--request-id", "once")
	equal(t, "after a retry", s.own(db), "kept later | seed kept later")
	s.ok("reset")
	equal(t, "as it first was", s.own(db), " | seed")
	equal(t, "its address", s.describe(db).GetAddress(), address)

	const log = "listening\nadded kept\nadded dropped\nfirebreak: reset to one\nadded later\nfirebreak: reset to initial\n"
	equal(t, "its log", s.log(db), log)
	eventually(t, func() error { return textIs(followed(), log) })
	resets := old.events("replica.reset")
	equal(t, "resets in the evidence", len(resets), 2)
	equal(t, "the first one's snapshot", resets[0].GetReplicaSet().GetSnapshot(), id)
	equal(t, "the second one's VM", resets[1].GetReplicaSet().GetMembers()[db], s.describe(db).GetSandbox())
}

func textIs(got, want string) error {
	if got != want {
		return fmt.Errorf("got %q, want %q", got, want)
	}
	return nil
}

func TestAResetCanStartAfreshOrColdAndRefusesWhatDoesNotFit(t *testing.T) {
	w := shared(t)
	s := w.replicasFrom(t, "replicas: [%s]", rowReplica("db", ""))
	s.add("db", "kept")
	s.ok("snapshot", "--name", "one")
	s.ok("reset", "one", "--cold")
	s.await()
	equal(t, "booted from its disk", s.own("db"), " | seed kept")
	// Only an admin's fresh start has "initial" taken again.
	sets := s.ok("snapshots")
	agent := w.as(t, w.token(t, "default", "agent", "-e", s.engagement), "")
	_, err := agent.Replicas.ResetReplicas(t.Context(), &firebreakv1.ResetReplicasRequest{Engagement: s.engagement, Fresh: true})
	check(t, err)
	s.await()
	equal(t, "started again", s.own("db"), " | seed")
	equal(t, "the snapshots", s.ok("snapshots"), sets)
	if testenv.Long() {
		s.ok("reset", "--fresh")
		s.await()
		equal(t, "whether they are the same after an admin's", s.ok("snapshots") == sets, false)
	}

	// No part of a set is a snapshot that a sandbox could be made from.
	db := s.replica("db")
	parts := db.events("snapshot.create")
	_, err = w.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: s.engagement, Snapshot: parts[len(parts)-1].GetSnapshot().GetId()})
	wantCode(t, err, codes.NotFound, "no snapshot")

	other := replicaSet{t, w, w.engagement(t), "main"}
	db.update("replicas: [%s]", rowReplica("db", ", env: {NEW: x}"))
	for want, args := range map[string][]string{
		"from before the replica db was added or changed": s.args("reset", "one"),
		`no snapshot "none"`:                              s.args("reset", "none"),
		"set one or the other":                            s.args("reset", "one", "--fresh"),
		`"one" already exists`:                            s.args("snapshot", "--name", "one"),
		"may not be initial":                              s.args("snapshot", "--name", "initial"),
		"has no replicas":                                 other.args("reset", "one"),
		`no snapshot "one"`:                               other.args("delete-snapshot", "one"),
	} {
		if r := w.cli(t, args...); r.exit != 1 || !strings.Contains(r.stderr, want) {
			t.Errorf("%q: %+v; want %q", args, r, want)
		}
	}
	s.await()
	contains(t, w.cli(t, s.args("delete-snapshot", "initial")...).stderr, "lasts as long as its engagement")
	s.ok("delete-snapshot", "one")
	equal(t, "snapshots", strings.Count(s.ok("snapshots", "--json"), `"id"`), 1)
	s.ok("reset")
	equal(t, "the initial snapshot after a change", s.replica("db").sh("echo $NEW; tr '\\0' '\\n' </proc/$(pgrep perl)/environ | grep NEW"), "x\nNEW=x")
}

func resetRenewsRandomnessAndTime(t *testing.T) {
	s := shared(t).replicasFrom(t, "replicas: [{name: db, template: base}]")
	// It draws when it finds that time has jumped, which is before any command could disturb it. A busy host
	// makes it jump too, so each draw has its time.
	s.replica("db").sh(`perl -e '$| = 1; open R, "/dev/urandom"; for ($was = time, print "0\n"; ; $was = $now) {
		select undef, undef, undef, 0.02; $now = time; sysread R, $r, 16 and print $now, " ", unpack("H*", $r), "\n" if $now > $was + 3 }' >/drawn 2>&1 &
		until [ -s /drawn ]; do sleep 0.1; done`)
	s.ok("snapshot", "--name", "one")
	saved := time.Now().Unix() + 2
	time.Sleep(5 * time.Second) // For the snapshot's clock to fall behind.
	var draws [2]string
	for i := range draws {
		s.ok("reset", "one")
		db, from := s.replica("db"), time.Now().Unix()
		if now, _ := strconv.ParseInt(db.sh("date +%%s"), 10, 64); now < from-2 || now > time.Now().Unix()+2 {
			t.Fatalf("its clock is %d s out", now-from)
		}
		draws[i] = db.sh("until awk '$1 > %d {print $2; exit}' /drawn | grep .; do sleep 0.1; done", saved)
	}
	if len(draws[0]) != 32 || draws[0] == draws[1] {
		t.Errorf("after two resets it drew %q", draws)
	}
}

func replicasFreezeAtExpiry(t *testing.T) {
	w := twoHosts(t)
	declared := "replicas: [" + rowReplica("db", "") + "]"
	s := w.replicasFrom(t, "%s", declared)
	s.add("db", "kept")
	s.replica("db").sh(restless)
	for _, step := range []struct {
		point string
		args  []string
	}{{"set.paused", s.args("snapshot", "--name", "one")}, {"reset.started", s.args("reset", "one")}} {
		waiting := armIn(t, step.point, w.servicesIn(pki.Scheduler)...)
		command := w.access.Command(t.Context(), step.args...)
		result := inBackground(func() error { return w.Host.Do(command.Run) })
		waiting.await()
		_, err := w.UpdateEngagement(t.Context(), "test.yaml", strings.Replace(fileFrom(s.engagement, "%s", declared), "expires: 2h", "expires: 2s", 1))
		check(t, err)
		s.awaitState("db", firebreakv1.ReplicaState_REPLICA_STATE_FROZEN, "expired")
		waiting.release()
		check(t, result())
		awaitFrozen(t, s.pid("db"), true)
		contains(t, w.cli(t, s.args("wait")...).stderr, "will not be ready: its engagement has expired")
		contains(t, w.cli(t, s.args("reset")...).stderr, "expired at")
		contains(t, w.cli(t, s.args("exec", "db", "--", "true")...).stderr, "frozen")

		s.replica("db").update("%s", declared)
		s.await()
		awaitFrozen(t, s.pid("db"), false)
		equal(t, "once it is extended", s.own("db"), "kept | seed kept")
		equal(t, "VMs", len(w.vmms()), 1)
	}
}

func waitFailsWithoutInitial(t *testing.T) {
	w := twoHosts(t)
	scheduler, host := w.servicesIn(pki.Scheduler)[0], w.cluster.Service(pki.NodeAgent, "host1")
	paused := armIn(t, "set.paused", scheduler)
	s := w.declareReplicas(t, "replicas: [{name: db, template: base, node_labels: {name: host1}}]")
	for try := range 3 { // A restart spoils each.
		paused.await()
		host.Stop()
		w.revive(t, host)
		s.replica("db").reachable()
		if try < 2 {
			armIn(t, "set.paused", scheduler)
		}
		check(t, os.Remove(paused.files[0]+fault.Reached))
	}
	for _, command := range []string{"wait", "list", "reset"} {
		r := w.cli(t, s.args(command)...)
		contains(t, r.stderr, "no initial snapshot", "ran again")
		equal(t, "whether "+command+" succeeds", r.exit == 0, command == "list")
	}
	s.ok("reset", "--fresh")
	s.await()
	s.ok("reset")
}

// pairOnTwoHosts has web on host1 and db on host2.
func (w *world) pairOnTwoHosts(t *testing.T) replicaSet {
	t.Helper()
	return w.replicasFrom(t, "replicas: [%s, %s]", rowReplica("web", ", peers: [db], node_labels: {name: host1}"), rowReplica("db", ", node_labels: {name: host2}"))
}

func (s replicaSet) pid(name string) int { return s.w.vmms()[s.describe(name).GetSandbox()] }

// inBackground returns a function that waits for do.
func inBackground(do func() error) func() error {
	done := make(chan error, 1)
	go func() { done <- do() }()
	return sync.OnceValue(func() error { return <-done })
}

// restless is spin for a guest that must leave the machine to others: it works for a part of each second.
const restless = `timeout 600 perl -e 'while (1) { $t = (times)[0]; 1 while (times)[0] < $t + 0.05; select undef, undef, undef, 0.3 }' >/dev/null 2>&1 &`

func TestASetIsSavedAtOneMomentAndReplacedAsOne(t *testing.T) {
	if testenv.Long() {
		t.Run("EvenAtExpiry", replicasFreezeAtExpiry)
		t.Run("WaitFailsWithoutAnInitialSnapshot", waitFailsWithoutInitial)
	}
	w := twoHosts(t)
	before := w.clusterFootprint(t)
	s := w.pairOnTwoHosts(t)
	host1, host2, scheduler := w.cluster.Service(pki.NodeAgent, "host1"), w.cluster.Service(pki.NodeAgent, "host2"), w.servicesIn(pki.Scheduler)[0]
	snapshot := func(name string) func() error {
		return inBackground(func() error {
			_, err := w.SnapshotReplicas(t.Context(), s.engagement, "", name)
			return err
		})
	}
	for _, name := range []string{"web", "db"} {
		s.replica(name).sh(restless)
	}

	// One host is slow. The other's replica, which has been saved, waits for it, and so does a command.
	slow := armIn(t, "snapshot.paused", host1)
	taken := snapshot("one")
	slow.await()
	db := s.replica("db")
	awaitFrozen(t, s.pid("db"), true)
	command := inBackground(func() error {
		_, err := w.Exec(t.Context(), db.GetId(), shell("echo late >>/disk"))
		return err
	})
	equal(t, "whether it is still frozen", isFrozen(t, s.pid("db")), true)
	slow.release()
	check(t, errors.Join(taken(), command()))
	equal(t, "afterwards", s.own("db"), " | seed late")

	// A replica that ran between the first save and the last spoils the set.
	slow = armIn(t, "set.paused", scheduler)
	taken = snapshot("spoilt")
	slow.await()
	host2.Stop()
	w.revive(t, host2)
	db.reachable()
	slow.release()
	wantCode(t, taken(), codes.Aborted, "ran again")
	equal(t, "sets", len(w.stored(t, "sets")), 2)

	// No new replica runs while an old one is left.
	old := w.vmms()
	swapped := armIn(t, "reset.swapped", scheduler)
	reset := inBackground(func() error {
		_, err := w.ResetReplicas(t.Context(), s.engagement, "", "one")
		return err
	})
	swapped.await()
	equal(t, "VMs", len(w.vmms()), 4)
	for _, name := range []string{"web", "db"} {
		s.awaitState(name, replicaStarting, "being reset")
		equal(t, "whether the new "+name+" is frozen", isFrozen(t, s.pid(name)), true)
	}
	contains(t, w.cli(t, s.args("reset")...).stderr, "are being reset")
	swapped.release()
	check(t, reset())
	for _, pid := range old {
		check(t, ended(pid))
	}
	equal(t, "after the reset", s.own("db"), " | seed")
	data, err := os.ReadFile(filepath.Join(host2.Config.Dir, "vms", s.describe("db").GetSandbox(), "record"))
	record := &meshv1.VMRecord{}
	check(t, errors.Join(err, proto.Unmarshal(data, record)))
	equal(t, "whether the next nodeagent would freeze it", record.GetReplica().GetGated(), false)

	// If one cannot be restored, none is.
	s.add("web", "kept")
	old = w.vmms()
	failing := armIn(t, "create.recorded", host2)
	reset = inBackground(func() error {
		_, err := w.ResetReplicas(t.Context(), s.engagement, "", "one")
		return err
	})
	failing.await()
	s.ok("delete-snapshot", "one")
	failing.release()
	wantCode(t, reset(), codes.Aborted, "the replicas are as they were")
	equal(t, "VMs after a reset that failed", fmt.Sprint(w.vmms()), fmt.Sprint(old))
	equal(t, "the other replica", s.own("web"), "kept | seed kept")

	w.ok(t, "engagement", "close", s.engagement)
	w.nothingNewInCluster(t, before)
}

func TestAReplicaOutlivesItsNodeagentAndItsHostAndIsResetWhenItsVMDies(t *testing.T) {
	w := twoHosts(t)
	s := w.replicasFrom(t, "replicas: [%s]", rowReplica("db", ""))
	first := s.describe("db")
	nodeagent, followed := w.cluster.Service(pki.NodeAgent, first.GetNode()), s.follow("db")
	s.add("db", "one")
	nodeagent.Kill()
	w.revive(t, nodeagent)
	s.replica("db").reachable()
	s.add("db", "two")

	defer w.cordon(t, first.GetNode(), false)
	w.ok(t, "node", "drain", first.GetNode())
	s.await()
	moved := s.describe("db")
	if moved.GetNode() == first.GetNode() || !slices.ContainsFunc(w.stored(t, "routes"), func(pair [2]string) bool { return strings.HasSuffix(pair[1], moved.GetNode()) }) {
		t.Errorf("after a drain it is on %s, with the routes %q", moved.GetNode(), w.stored(t, "routes"))
	}
	s.add("db", "three")
	equal(t, "what it has", s.own("db"), "one two three | seed one two three")
	log := "listening\nadded one\nadded two\nfirebreak: moved to " + moved.GetNode() + "\nadded three\n"
	eventually(t, func() error { return errors.Join(textIs(s.log("db"), log), textIs(followed(), log)) })

	kill := func() {
		for _, pid := range w.vmms() {
			check(t, syscall.Kill(pid, syscall.SIGKILL))
		}
	}
	if testenv.Long() { // As when its host restarts.
		s.replica("db").sh("sync")
		nodeagent = w.cluster.Service(pki.NodeAgent, moved.GetNode())
		nodeagent.Kill()
		kill()
		w.revive(t, nodeagent)
		eventually(t, func() error { return countIs(strings.Count(followed(), "listening"), 2) })
		s.await()
		equal(t, "booted again", s.own("db"), " | seed one two three")
	}
	kill()
	s.awaitState("db", replicaFailed, "its VM stopped")
	contains(t, s.log("db"), "added three")
	s.ok("reset")
	equal(t, "after a reset", s.own("db"), " | seed")

	if testenv.Long() { // Its host is lost, and the set starts again on the other.
		w.cordon(t, first.GetNode(), false)
		w.reconfigure(t, func(c *service.Config) { c.NodeAgent.LostAfter = 10 * time.Second }, nodeagent)
		pid := s.pid("db")
		nodeagent.Kill()
		s.awaitState("db", firebreakv1.ReplicaState_REPLICA_STATE_LOST, "cut off")
		s.ok("reset", "--fresh")
		s.await()
		equal(t, "its host", s.describe("db").GetNode(), first.GetNode())
		w.revive(t, nodeagent)
		eventually(t, func() error { return ended(pid) })
	}
}

// At full size it has as many as an engagement may.
func TestAWideSetIsResetAsOne(t *testing.T) {
	w := twoHosts(t)
	var declared []string
	for i := range testenv.Size(4, engagement.MaxReplicas) {
		declared = append(declared, fmt.Sprintf("{name: r%d, template: base}", i))
	}
	s := w.replicasFrom(t, "replicas: [%s]", strings.Join(declared, ", "))
	old := w.vmms()
	replicas, err := w.ResetReplicas(t.Context(), s.engagement, "", "")
	check(t, err)
	hosts := map[string]int{}
	for _, r := range replicas {
		if hosts[r.GetNode()]++; r.GetState() != replicaReady || old[r.GetSandbox()] != 0 {
			t.Errorf("after a reset: %v", r)
		}
	}
	equal(t, "those on each host", fmt.Sprint(hosts), fmt.Sprintf("map[host1:%d host2:%[1]d]", len(declared)/2))
	equal(t, "VMs", len(w.vmms()), len(declared))
}
