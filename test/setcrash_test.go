package test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

type setCrashPoint struct {
	name      string
	in        pki.Role
	operation string
	usual     bool
}

// setCrashPoints is crashPoints for replicas. Those that are not usual are tried only at full size.
var setCrashPoints = []setCrashPoint{
	{"replicas.declared", pki.Scheduler, "start", false}, {"replicas.reserved", pki.Scheduler, "start", false},
	{"replica.started", pki.NodeAgent, "start", false}, {"replica.seeded", pki.NodeAgent, "start", true},
	{"set.reserved", pki.Scheduler, "snapshot", false}, {"set.paused", pki.Scheduler, "snapshot", false},
	{"snapshot.paused", pki.NodeAgent, "snapshot", false}, {"set.saved", pki.Scheduler, "snapshot", false},
	{"reset.reserved", pki.Scheduler, "reset", false}, {"create.saved", pki.NodeAgent, "reset", false}, {"reset.started", pki.Scheduler, "reset", false},
	{"reset.swapped", pki.Scheduler, "reset", true}, {"reset.cleared", pki.Scheduler, "reset", false}, {"replica.admitted", pki.NodeAgent, "reset", false},
	{"launch.reserved", pki.Scheduler, "fork", false}, {"reset.started", pki.Scheduler, "fork", false}, {"branch.erased", pki.Scheduler, "delete a branch", false},
}

// setBystanders have no points of their own. At full size each is killed at these of the others'.
var setBystanders = map[pki.Role][]string{
	pki.Proxy: {"start/replica.started", "snapshot/set.paused", "reset/reset.reserved", "fork/reset.started"},
	pki.Etcd:  {"start/replica.seeded", "snapshot/set.saved", "reset/reset.swapped", "fork/launch.reserved"},
}

// A setCrash is one operation on a set.
type setCrash struct {
	// do is safe to repeat, and event is what it records.
	do    func() error
	event string
	// verify is for when it has succeeded.
	verify func()
}

func (w *world) planSetCrash(t *testing.T, s replicaSet, operation string) setCrash {
	ctx := t.Context()
	start := func() error {
		_, err := w.UpdateEngagement(ctx, "test.yaml", fileFrom(s.engagement, "replicas: [%s, %s]",
			rowReplica("web", ", depends_on: [db], node_labels: {name: host1}"), rowReplica("db", ", node_labels: {name: host2}")))
		if err == nil {
			_, err = w.AwaitReplicas(ctx, s.engagement, "")
		}
		return err
	}
	has := func(s replicaSet, want string) {
		s.await()
		for _, name := range []string{"web", "db"} {
			s.replica(name).reachable()
			equal(t, "what "+name+" has", s.own(name), want)
			equal(t, "starts of "+name, strings.Count(s.log(name), "listening"), 1)
		}
	}
	if operation == "start" {
		return setCrash{start, "replica.ready", func() { has(s, " | seed") }}
	}
	check(t, start())
	s.add("web", "row")
	s.add("db", "row")
	switch operation {
	case "snapshot":
		return setCrash{func() error {
			_, err := w.Replicas.SnapshotReplicas(ctx, &firebreakv1.SnapshotReplicasRequest{Engagement: s.engagement, Name: "one", RequestId: "once"})
			return err
		}, "replica.snapshot", func() {
			has(s, "row | seed row")
			s.add("db", "more")
			s.ok("reset", "one")
			has(s, "row | seed row")
		}}
	case "reset":
		return setCrash{func() error {
			_, err := w.Replicas.ResetReplicas(ctx, &firebreakv1.ResetReplicasRequest{Engagement: s.engagement, RequestId: "once"})
			return err
		}, "replica.reset", func() { has(s, " | seed") }}
	case "fork":
		req := forkOf(s.sandbox().GetId(), 1)
		req.WithReplicas, req.RequestId = true, "once"
		var children []guest
		return setCrash{func() error {
			var errs []error
			children, errs = w.tryFork(t, req)
			return errors.Join(errs...)
		}, "branch.create", func() {
			has(children[0].replicas(), "row | seed row")
			equal(t, "branches", len(w.stored(t, "branches")), 2)
		}}
	}
	branch := s.sandbox().forkWithReplicas(1)[0].GetBranch()
	return setCrash{func() error {
		_, err := w.Replicas.DeleteBranch(ctx, &firebreakv1.DeleteBranchRequest{Engagement: s.engagement, Name: branch})
		return state.IgnoreNotFound(err)
	}, "branch.delete", func() { equal(t, "VMs", len(w.vmms()), 3) }}
}

// setsSettled returns nil once every branch's replicas are ready, and nothing else is left of any.
func (w *world) setsSettled(t *testing.T, engagement string) error {
	replicas, parts := 0, 0
	for b, err := range w.ListBranches(t.Context(), engagement) {
		all, unlisted := w.ListReplicas(t.Context(), engagement, b.GetName())
		if err != nil || unlisted != nil || slices.ContainsFunc(all, func(r *firebreakv1.Replica) bool { return r.GetState() != replicaReady }) {
			return fmt.Errorf("%v: %w", all, errors.Join(err, unlisted))
		}
		replicas += len(all)
	}
	vms := replicas
	for s, err := range w.ListSandboxes(t.Context(), nil) {
		if vms++; err != nil || s.GetState() != running {
			return fmt.Errorf("%v: %w", s, err)
		}
	}
	for set, err := range w.ListReplicaSnapshots(t.Context(), engagement) {
		if parts += len(set.GetReplicas()); err != nil || set.GetState() != firebreakv1.SnapshotState_SNAPSHOT_STATE_READY {
			return fmt.Errorf("%v: %w", set, err)
		}
	}
	return errors.Join(countIs(len(w.vmms()), vms), countIs(len(w.stored(t, "sandboxes")), vms),
		countIs(len(w.stored(t, "routes")), replicas), countIs(len(w.stored(t, "snapshots")), parts))
}

func TestPromise20ASetOfReplicasIsWholeWhereverAServiceIsKilled(t *testing.T) {
	w := twoHosts(t)
	before := w.clusterFootprint(t)
	for _, at := range setCrashPoints {
		name := at.operation + "/" + at.name
		for _, role := range []pki.Role{at.in, pki.Proxy, pki.Etcd} {
			if own := role == at.in; own && at.usual || testenv.Long() && (own || slices.Contains(setBystanders[role], name)) {
				t.Run(name+"/"+string(role), func(t *testing.T) { w.crashSet(t, at, w.servicesIn(role), before) })
			}
		}
	}
}

// crashSet kills services at a point. before is the cluster's footprint.
func (w *world) crashSet(t *testing.T, at setCrashPoint, victims []*lab.Service, before []string) {
	s := w.declareReplicas(t, "scope: {include: []}")
	c := w.planSetCrash(t, s, at.operation)
	waiting := armIn(t, at.name, w.servicesIn(at.in)...)
	result := inBackground(c.do)
	waiting.await()
	for _, victim := range victims {
		victim.Kill()
	}
	waiting.release()
	w.revive(t, victims...)

	// First with no help from the client, which may then try again.
	eventually(t, func() error { return w.setsSettled(t, s.engagement) })
	if result() != nil {
		eventually(t, c.do)
	}
	c.verify()
	witness := s.replica("db")
	w.ok(t, "engagement", "close", s.engagement)
	w.nothingNewInCluster(t, before)
	if len(witness.events(c.event)) == 0 {
		t.Errorf("the log lacks %s", c.event)
	}
	witness.verifyLog()
}
