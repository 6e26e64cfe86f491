package test

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func (g guest) snapshot(name string) *firebreakv1.Snapshot {
	g.t.Helper()
	taken, err := g.w.Snapshot(g.t.Context(), g.GetId(), name)
	check(g.t, err)
	g.t.Cleanup(func() { _ = g.w.DeleteSnapshot(context.Background(), taken.GetId()) })
	return taken
}

// persistent starts a persistent sandbox in a new engagement.
func (w *world) persistent(t *testing.T, rules ...string) guest {
	t.Helper()
	return w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, rules...), Persistent: true})
}

// now returns the sandbox's record as it is now.
func (g guest) now() *firebreakv1.Sandbox {
	g.t.Helper()
	s, err := g.w.GetSandbox(g.t.Context(), g.GetId())
	check(g.t, err)
	return s
}

func (g guest) awaitState(want firebreakv1.SandboxState) {
	g.t.Helper()
	eventually(g.t, func() error {
		if s, err := g.w.GetSandbox(g.t.Context(), g.GetId()); s.GetState() != want {
			return fmt.Errorf("%s is %s, not %s: %w", g.GetId(), s.GetState(), want, err)
		}
		return nil
	})
}

const (
	running    = firebreakv1.SandboxState_SANDBOX_STATE_RUNNING
	hibernated = firebreakv1.SandboxState_SANDBOX_STATE_HIBERNATED
)

func (w *world) snapshotFile(id, name string) string {
	return filepath.Join(w.dev.DataDir, "nodeagent", "snapshots", id, name)
}

func TestSnapshotsOutliveTheirParentAndARestartAndAreFreed(t *testing.T) {
	w := private(t)
	check(t, w.start())
	parent := w.guest(t)
	name := parent.GetEngagement()
	parent.startCounter()
	parent.sh("echo on disk >/note; " + readCounter)
	id := w.ok(t, "sandbox", "snapshot", parent.GetId(), "--name", "counted", "--request-id", "once")
	equal(t, "a retry", w.ok(t, "sandbox", "snapshot", parent.GetId(), "--name", "counted", "--request-id", "once"), id)
	contains(t, w.cli(t, "sandbox", "snapshot", parent.GetId(), "--name", "counted").stderr, "already exists")
	equal(t, "the parent goes on", parent.count(), "2")
	unnamed := parent.snapshot("")
	sleeper := w.fork(t, &firebreakv1.ForkSandboxRequest{Source: forkOf(id, 1).GetSource(), Count: 1, Persistent: true})[0]
	w.ok(t, "sandbox", "hibernate", sleeper.GetId())
	check(t, w.DeleteSandbox(t.Context(), parent.GetId()))

	check(t, w.dev.Stop())
	w.restart(t)
	listed := w.ok(t, "snapshot", "list", "-e", name)
	contains(t, listed, id, "counted", unnamed.GetId(), parent.GetId(), "ready")
	equal(t, "lines, without the hibernation's", strings.Count(listed, "\n"), 2)
	warm := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Snapshot: "counted"})
	equal(t, "its origin", warm.GetParent()+" "+warm.GetSnapshot(), parent.GetId()+" "+id)
	cold := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Snapshot: id, Cold: true})
	equal(t, "a cold boot", cold.sh("cat /note; ls /run/count 2>/dev/null || echo no process"), "on disk\nno process")
	w.ok(t, "sandbox", "wake", sleeper.GetId())
	equal(t, "after a hibernation and a restart", sleeper.count(), "2")

	// What was made from a snapshot goes on without it, and can be saved in its turn.
	w.ok(t, "snapshot", "delete", "counted", unnamed.GetId(), "-e", name)
	contains(t, w.cli(t, "sandbox", "create", "-e", name, "--snapshot", "counted").stderr, `no snapshot "counted"`)
	equal(t, "from a deleted snapshot", warm.sh("cat /note; "+readCounter), "on disk\n2")
	equal(t, "its child", warm.fork(1)[0].count(), "3")
	contains(t, w.ok(t, "events", "-e", name, "--kind", "snapshot"), "snapshot.create   "+id+" counted", "snapshot.delete   "+id)

	for _, sandbox := range w.sandboxes(t, nil) {
		check(t, w.DeleteSandbox(t.Context(), sandbox))
	}
	if left := w.footprint(t); strings.Contains(left, "snap-") || strings.Contains(left, "/vms/") || strings.Count(left, "memfd:snapshot") > 1 {
		t.Errorf("left behind:\n%s", left)
	}
}

func TestARollBackKeepsTheSandboxAndFailsWhole(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	g := w.guest(t, h.v4)
	g.startCounter()
	const look = "cat /note /proc/sys/kernel/random/boot_id; hostname"
	was := g.sh("echo first >/note; " + look)
	first := g.snapshot("first")
	g.sh("echo second >/note; " + readCounter)
	old := w.vmm(t, g.GetId())

	after, err := w.RollBack(t.Context(), g.GetId(), "first")
	check(t, errors.Join(err, ended(old)))
	equal(t, "its disk and identity", g.sh(look), was)
	equal(t, "its memory and network", g.sh("%s; curl -s %s", readCounter, h.v4), "1\nhello from "+h.v4)
	equal(t, "its expiry", after.GetExpireTime().AsTime(), g.GetExpireTime().AsTime())
	equal(t, "the snapshot in the evidence", g.events("sandbox.rollback")[0].GetVm().GetSnapshot(), first.GetId())

	// A child can go back to an ancestor's, and a stranger to nobody's but its own.
	child := g.fork(1)[0]
	_, err = w.RollBack(t.Context(), child.GetId(), "first")
	check(t, err)
	equal(t, "a child", child.sh("hostname; "+readCounter), child.GetId()+"\n1")
	_, err = w.RollBack(t.Context(), g.GetId(), child.snapshot("").GetId())
	wantCode(t, err, codes.FailedPrecondition, "nor of an ancestor")

	broken := g.snapshot("broken")
	check(t, os.Truncate(w.snapshotFile(broken.GetId(), "state"), 100))
	if _, err := w.RollBack(t.Context(), g.GetId(), "broken"); err == nil {
		t.Error("a damaged snapshot was restored")
	}
	equal(t, "after a roll-back that failed", g.count(), "2")

	_, _ = w.Exec(t.Context(), g.GetId(), shell("echo c >/proc/sysrq-trigger"))
	g.awaitState(firebreakv1.SandboxState_SANDBOX_STATE_FAILED)
	w.ok(t, "sandbox", "rollback", g.GetId(), "first")
	equal(t, "after a crash", g.count(), "1")
}

func TestHibernationFreesTheHostAndKeepsEverything(t *testing.T) {
	w := shared(t)
	h := w.target(t)
	g := w.persistent(t, h.v4)
	g.startCounter()
	g.count()
	reserved := func() uint32 { return w.node(t, "local").GetSandboxes() }
	vmm, before := w.vmm(t, g.GetId()), reserved()
	for range 2 {
		asleep, err := w.Hibernate(t.Context(), g.GetId())
		check(t, errors.Join(err, ended(vmm)))
		equal(t, "its state", asleep.GetState(), hibernated)
	}
	equal(t, "reserved", reserved(), before-1)
	_, err := w.Exec(t.Context(), g.GetId(), shell("true"))
	wantCode(t, err, codes.FailedPrecondition, "sandbox wake")
	wantCode(t, w.DeleteSnapshot(t.Context(), g.now().GetHibernation()), codes.NotFound, "no snapshot")
	for range 2 {
		w.ok(t, "sandbox", "wake", g.GetId())
	}
	equal(t, "awake", g.sh("%s; curl -s %s; echo unsynced >/note", readCounter, h.v4), "2\nhello from "+h.v4)

	w.ok(t, "sandbox", "hibernate", g.GetId())
	w.ok(t, "sandbox", "wake", g.GetId(), "--cold")
	equal(t, "its disk alone", g.sh("cat /note; ls /run/count 2>/dev/null || echo no process"), "unsynced\nno process")
	w.ok(t, "sandbox", "hibernate", g.GetId())
	stored := w.snapshotFile(g.now().GetHibernation(), "")
	check(t, w.DeleteSandbox(t.Context(), g.GetId()))
	if _, err := os.Stat(stored); err == nil {
		t.Error("its snapshot is still there")
	}
	var kinds []string
	for _, e := range g.events("sandbox") {
		kinds = append(kinds, strings.TrimPrefix(e.GetKind(), "sandbox."))
	}
	equal(t, "its life", strings.Join(kinds, " "), "create hibernate wake hibernate wake hibernate end")
	contains(t, w.cli(t, "sandbox", "hibernate", w.guest(t).GetId()).stderr, "only a persistent one")
}

func TestASnapshotIsRefusedInAnotherEngagement(t *testing.T) {
	w := shared(t)
	g, stranger := w.guest(t), w.guest(t)
	taken, other := g.snapshot("mine"), stranger.GetEngagement()
	for _, args := range [][]string{
		{"create", "-e", other, "--snapshot", taken.GetId()}, {"create", "-e", other, "--snapshot", taken.GetId(), "--cold"},
		{"fork", taken.GetId(), "-e", other}, {"fork", g.GetId(), "-e", other}, {"rollback", stranger.GetId(), taken.GetId()},
	} {
		contains(t, w.cli(t, append([]string{"sandbox"}, args...)...).stderr, `belongs to the engagement "`+g.GetEngagement())
	}
	contains(t, w.cli(t, "sandbox", "create", "-e", other, "--snapshot", "mine").stderr, `no snapshot "mine"`)
	equal(t, "sandboxes there", len(w.sandboxes(t, &firebreakv1.ListSandboxesRequest{Engagement: other})), 1)

	// The host checks too, whatever a scheduler tells it.
	manifest, err := os.ReadFile(w.snapshotFile(taken.GetId(), "manifest"))
	check(t, err)
	sum := sha256.Sum256(manifest)
	host := meshv1.NewNodeServiceClient(w.dial(t, "nodeagent", credentials.NewTLS(w.credentials(t, "scheduler").Client(pki.NodeAgent))))
	eventually(t, func() error { // It has no claim, so it may be swept first.
		_, err := host.CreateVM(t.Context(), &meshv1.CreateVMRequest{
			Sandbox: stranger.Sandbox, Claim: &meshv1.Claim{Vm: stranger.GetId() + "-x", Start: &meshv1.Start{Snapshot: taken.GetId()}},
			Source: &meshv1.Source{Snapshot: &meshv1.SnapshotRef{Id: taken.GetId(), ManifestSha256: sum[:]}},
		})
		if err == nil {
			t.Fatal("the host restored it")
		}
		if !strings.Contains(err.Error(), "belongs to another engagement") {
			return err
		}
		return nil
	})
}

func TestClosingClearsUpAndSealsTheLog(t *testing.T) {
	w := shared(t)
	w.guest(t).fork(1)
	before := w.footprint(t)
	h := w.target(t)
	g := w.persistent(t, h.v4)
	name, token := g.GetEngagement(), w.token(t, "default", "agent", "-e", g.GetEngagement())
	g.snapshot("kept")
	beacon(g.fork(1)[0], h)
	w.ok(t, "sandbox", "hibernate", g.GetId())

	for range 2 {
		contains(t, w.ok(t, "engagement", "close", name, "--json"), `"state":"closed"`)
	}
	check(t, quiet(t, h.Node))
	w.nothingNew(t, before)
	equal(t, "what is listed", w.ok(t, "sandbox", "list", "-e", name, "--json")+w.ok(t, "snapshot", "list", "-e", name, "--json"), "")
	_, err := w.as(t, token, "").Engagements.ListEngagements(t.Context(), &firebreakv1.ListEngagementsRequest{})
	wantCode(t, err, codes.Unauthenticated, "revoked")
	for _, args := range [][]string{
		{"sandbox", "create", "-e", name}, {"token", "create", "--role", "agent", "-e", name},
		{"engagement", "update", "-f", writeFile(t, "e.yaml", engagementFile(name, "1h"))},
	} {
		contains(t, w.cli(t, args...).stderr, "is closed")
	}
	events := g.events()
	equal(t, "the last event", events[len(events)-1].GetKind(), "engagement.close")
	equal(t, "ends", len(g.events("sandbox.end")), 2)

	monitor := meshv1.NewIngestServiceClient(w.dial(t, "monitor", credentials.NewTLS(w.credentials(t, "proxy").Client(pki.Monitor))))
	_, err = monitor.Ingest(t.Context(), &meshv1.IngestRequest{Tenant: "default", Engagement: name, Stream: "s", FirstSequence: 1, Events: []*firebreakv1.Event{{Kind: "straggler"}}})
	check(t, err)
	equal(t, "events after the seal", len(g.events()), len(events))
	contains(t, w.ok(t, "events", "-e", name, "--late"), "straggler")
	g.verifyLog()
}

func TestAFullDiskRefusesAndDamagesNoSnapshot(t *testing.T) {
	w := private(t)
	check(t, syscall.Mount("small", w.dir, "tmpfs", 0, "size=3g"))
	defer syscall.Unmount(w.dir, syscall.MNT_DETACH) //nolint:errcheck // It was just mounted.
	check(t, w.start(fault.Variable+"=1"))
	g := w.persistent(t)
	g.startCounter()
	g.count()
	good := g.snapshot("good")
	fill := func(leave int64) {
		free, err := disk.Free(w.dir)
		other, createErr := os.CreateTemp(w.dir, "other")
		check(t, errors.Join(err, createErr, syscall.Fallocate(int(other.Fd()), 0, 0, free-leave), other.Close()))
	}
	empty := func() {
		others, _ := filepath.Glob(w.dir + "/other*")
		for _, other := range others {
			check(t, os.Remove(other))
		}
	}
	files := func() string {
		return regexp.MustCompile(`(?m)^(.*/(output|faults)/.*|\w+ holds .*)\n?`).ReplaceAllString(w.footprint(t), "")
	}

	// A build's upload stops where it would leave less than 4 GiB. Filling so large a disk would take that much memory.
	resize := func(size int64) {
		check(t, syscall.Mount("", w.dir, "", syscall.MS_REMOUNT, fmt.Sprint("size=", size)))
	}
	free, err := disk.Free(w.dir)
	check(t, err)
	resize(3<<30 - free + 4<<30 + 64<<20)
	_, _, unbuilt := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{}, tarOf(fileEntry("large", strings.Repeat("x", 200<<20))))
	wantCode(t, unbuilt, codes.ResourceExhausted, "of disk free and needs 4096")
	resize(3 << 30)

	// It fills up in the middle of a snapshot, after the check for room.
	point := arm(t, "snapshot.paused", w.config(t, "nodeagent").Dir)
	before := files()
	refused := make(chan error)
	go func() {
		_, err := w.Snapshot(t.Context(), g.GetId(), "bad")
		refused <- err
	}()
	point.await()
	fill(8 << 20)
	point.release()
	wantCode(t, <-refused, codes.ResourceExhausted, "no space left")
	empty()

	// Far below the reserve of 512 MiB, since the failed snapshot may still be giving space back.
	fill(256 << 20)
	_, err = w.Snapshot(t.Context(), g.GetId(), "bad")
	wantCode(t, err, codes.ResourceExhausted, "disk")
	_, err = w.Hibernate(t.Context(), g.GetId())
	wantCode(t, err, codes.ResourceExhausted, "disk")
	_, err = w.RollBack(t.Context(), g.GetId(), "good")
	wantCode(t, err, codes.ResourceExhausted, "disk")
	for _, source := range []string{g.GetId(), good.GetId()} {
		children, errs := w.tryFork(t, forkOf(source, 1))
		equal(t, "children", len(children), 0)
		wantCode(t, errs[0], codes.ResourceExhausted, "disk")
	}
	eventually(t, func() error { return countIs(strings.Count(w.ok(t, "node", "list"), "disk-full"), 1) })
	equal(t, "files", files(), before)
	equal(t, "the sandbox", g.count(), "2")

	empty()
	eventually(t, func() error { return countIs(strings.Count(w.ok(t, "node", "list"), "disk-full"), 0) })
	equal(t, "the old snapshot", w.fork(t, forkOf(good.GetId(), 1))[0].count(), "2")
	equal(t, "a new one, under the name that failed", w.fork(t, forkOf(g.snapshot("bad").GetId(), 1))[0].count(), "3")
}

func TestAPersistentSandboxFromBeforeClaimsOpens(t *testing.T) {
	w := private(t)
	check(t, w.start())
	g := w.persistent(t)
	g.sh("echo kept >/note; sync")
	nodeagent := w.services(t)["nodeagent"]
	check(t, syscall.Kill(nodeagent, syscall.SIGSTOP))
	etcd := etcdserverpb.NewKVClient(w.dial(t, "etcd", credentials.NewTLS(w.credentials(t, "scheduler").Client(pki.Etcd))))
	gone, err := etcd.DeleteRange(t.Context(), &etcdserverpb.DeleteRangeRequest{Key: []byte("/firebreak/claims/"), RangeEnd: []byte("/firebreak/claims0")})
	check(t, errors.Join(err, syscall.Kill(nodeagent, syscall.SIGKILL), os.Remove(filepath.Join(w.dev.DataDir, "nodeagent", "vms", g.GetId(), "origin"))))
	equal(t, "claims removed", gone.GetDeleted(), 1)
	_ = w.dev.Wait()
	w.restart(t)
	equal(t, "its child", g.fork(1)[0].sh("cat /note"), "kept")
}
