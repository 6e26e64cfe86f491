package test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// forkWithReplicas gives each child a branch.
func (g guest) forkWithReplicas(count uint32) []guest {
	g.t.Helper()
	req := forkOf(g.GetId(), count)
	req.WithReplicas = true
	return g.w.fork(g.t, req)
}

func TestEachBranchHasItsOwnCopyOfTheTarget(t *testing.T) {
	if testenv.Long() {
		t.Run("AndAnUpdateChangesEach", updateChangesEveryBranch)
	}
	w := twoHosts(t)
	before := w.clusterFootprint(t)
	main := w.pairOnTwoHosts(t)
	parent := main.sandbox()
	parent.rows("db", "shared")

	var children []guest
	for id := range strings.FieldsSeq(w.ok(t, "sandbox", "fork", parent.GetId(), "-n", fmt.Sprint(testenv.Size(2, 3)), "--with-replicas", "--ttl", "1h")) {
		child, err := w.GetSandbox(t.Context(), id)
		check(t, err)
		children = append(children, w.own(t, child))
	}
	all := append(slices.Clone(children), parent)
	for i, g := range all {
		g.rows("db", fmt.Sprint("sandbox", i))
		g.replicas().replica("web").rows("db", fmt.Sprint("web", i))
	}
	address := main.describe("db").GetAddress()
	for i, g := range all {
		equal(t, "the rows in "+g.GetBranch(), g.rows(address, ""), fmt.Sprintf("shared sandbox%d web%[1]d", i))
	}
	first, second := children[0].replicas(), children[1].replicas()
	contains(t, first.log("db"), "added shared\nfirebreak: forked from main\nadded sandbox0\n")
	const identity = "cat /proc/sys/kernel/random/boot_id; head -c16 /dev/urandom | md5sum"
	if a, b := strings.Fields(first.replica("db").sh(identity)), strings.Fields(second.replica("db").sh(identity)); a[0] == b[0] || a[1] == b[1] {
		t.Errorf("two copies of a replica have %v and %v", a, b)
	}

	// Others can join a branch, and a reset is for that branch alone.
	joined, forked := first.sandbox(), children[0].fork(1)[0]
	equal(t, "a new sandbox in a branch", joined.rows("db", ""), "shared sandbox0 web0")
	first.ok("reset")
	equal(t, "a plain fork, after the reset", forked.rows("db", "again"), "again")
	if ours := first.replica("db").sh("cat " + bootIDFile); ours == main.replica("db").sh("cat "+bootIDFile) {
		t.Errorf("after a reset to main's snapshot it has main's boot id, %s", ours)
	}
	equal(t, "another branch", children[1].rows("db", ""), "shared sandbox1 web1")
	contains(t, w.ok(t, "branch", "list", "-e", main.engagement, "--json"), fmt.Sprintf(`"name":%q,"engagement":%q,"parent":"main","sandboxes":3`, first.branch, main.engagement))

	// It goes when it is deleted, or with its last sandbox.
	w.ok(t, "branch", "delete", "-e", main.engagement, first.branch)
	_, err := w.GetSandbox(t.Context(), joined.GetId())
	wantCode(t, err, codes.NotFound, "no sandbox")
	_, err = w.CreateSandbox(t.Context(), &firebreakv1.CreateSandboxRequest{Engagement: main.engagement, Branch: first.branch})
	wantCode(t, err, codes.NotFound, "no branch")
	contains(t, w.cli(t, "branch", "delete", "-e", main.engagement, "main").stderr, "lasts as long as its engagement")
	for _, child := range children[1:] {
		check(t, w.DeleteSandbox(t.Context(), child.GetId()))
	}
	equal(t, "VMs", len(w.vmms()), 3)
	equal(t, "routes", len(w.stored(t, "routes")), 2)
	equal(t, "sets", len(w.stored(t, "sets")), 1)
	equal(t, "branches in the evidence", len(parent.events("branch.create", "branch.delete")), 2*len(children))

	w.ok(t, "engagement", "close", main.engagement)
	w.nothingNewInCluster(t, before)
}

func updateChangesEveryBranch(t *testing.T) {
	w := twoHosts(t)
	const file = "replicas: [{name: kept, template: base}, {name: changed, template: base, env: {IS: %s}}, {name: %[1]s, template: base}]"
	main := w.replicasFrom(t, file, "old")
	parent := main.sandbox()
	sets := []replicaSet{main, parent.forkWithReplicas(1)[0].replicas()}
	for _, s := range sets {
		s.replica("kept").sh("echo %s >/branch", s.branch)
	}
	parent.update(file, "new")
	for _, s := range sets {
		s.await()
		equal(t, "the one that is kept", s.replica("kept").sh("cat /branch"), s.branch)
		equal(t, "the one that changed", s.replica("changed").sh("echo $IS"), "new")
		equal(t, "the one that was added", s.replica("new").sh("hostname"), "new")
	}
	eventually(t, func() error { return w.setsSettled(t, main.engagement) })
	equal(t, "VMs", len(w.vmms()), 8)
}

func TestAForkWithReplicasNeedsThemReadyAndRoomForAll(t *testing.T) {
	w := twoHosts(t)
	refused := func(source string, code codes.Code, why string) {
		t.Helper()
		req := forkOf(source, 1)
		req.WithReplicas = true
		children, errs := w.tryFork(t, req)
		if len(children) > 0 {
			t.Fatalf("it made %v", children[0].Sandbox)
		}
		wantCode(t, errs[0], code, why)
	}
	g := w.guest(t)
	s := g.replicas()
	t.Cleanup(func() { w.cordon(t, "host2", false) })
	defer w.ok(t, "engagement", "close", s.engagement)
	refused(g.GetId(), codes.FailedPrecondition, "has no replicas")
	refused("snap-1", codes.InvalidArgument, "a snapshot has no replicas")

	w.cordon(t, "host2", true)
	g.update("replicas: [{name: db, template: base, node_labels: {name: host2}}]")
	s.awaitState("db", replicaPending, "no capacity yet")
	refused(g.GetId(), codes.FailedPrecondition, "db is not ready")
	w.cordon(t, "host2", false)
	s.await()
	w.cordon(t, "host2", true)
	refused(g.GetId(), codes.ResourceExhausted, "db: ")
	equal(t, "VMs", len(w.vmms()), 2)
	equal(t, "branches", len(w.stored(t, "branches")), 1)
}
