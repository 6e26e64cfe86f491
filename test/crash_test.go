package test

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// crashPoints has each named point in the source, the service that it is in, and an operation that
// passes it.
var crashPoints = []struct {
	name      string
	in        pki.Role
	operation string
}{
	{"launch.reserved", pki.Scheduler, "create"}, {"create.recorded", pki.NodeAgent, "create"}, {"create.spawned", pki.NodeAgent, "create"},
	{"create.restored", pki.NodeAgent, "create"}, {"create.attached", pki.Proxy, "create"}, {"create.saved", pki.NodeAgent, "create"},
	{"launch.started", pki.Scheduler, "create"}, {"evidence.packed", pki.Monitor, "create"}, {"evidence.stored", pki.Monitor, "create"},

	{"snapshot.reserved", pki.Scheduler, "snapshot"}, {"snapshot.paused", pki.NodeAgent, "snapshot"}, {"snapshot.written", pki.NodeAgent, "snapshot"},
	{"snapshot.committed", pki.NodeAgent, "snapshot"}, {"snapshot.taken", pki.Scheduler, "snapshot"},

	{"launch.reserving", pki.Scheduler, "fork"}, {"snapshot.paused", pki.NodeAgent, "fork"}, {"drop.erased", pki.Scheduler, "fork"},
	{"transfer.serving", pki.NodeAgent, "fork"}, {"transfer.receiving", pki.NodeAgent, "fork"}, {"transfer.received", pki.NodeAgent, "fork"},

	{"delete.marked", pki.Scheduler, "delete"}, {"delete.recorded", pki.NodeAgent, "delete"}, {"delete.destroyed", pki.Scheduler, "delete"},
	{"drop.unlisted", pki.NodeAgent, "delete a snapshot"}, {"close.marked", pki.Scheduler, "close"},

	{"create.saved", pki.NodeAgent, "roll back"}, {"launch.started", pki.Scheduler, "roll back"},
	{"snapshot.committed", pki.NodeAgent, "drain"}, {"create.saved", pki.NodeAgent, "drain"}, {"move.hibernated", pki.Scheduler, "drain"},

	{"build.booted", pki.NodeAgent, "build"}, {"build.built", pki.Scheduler, "build"},
}

func TestEveryNamedPointIsTested(t *testing.T) {
	tested, named := map[string]bool{boardPoint: true, callbackPoint: true, alertPoint: true}, map[string]bool{}
	for _, point := range crashPoints {
		tested[point.name] = true
	}
	for _, point := range slices.Concat(redactionPoints, purgePoints, storingPoints, unstoringPoints, sealingPoints, restorePoints) {
		tested[point] = true
	}
	for _, point := range setCrashPoints {
		tested[point.name] = true
	}
	for _, text := range sources(t, ".go") {
		for _, match := range regexp.MustCompile(`fault\.Point\("([a-z.]+)"\)`).FindAllStringSubmatch(text, -1) {
			named[match[1]] = true
		}
	}
	equal(t, "the points", fmt.Sprint(tested), fmt.Sprint(named))
}

// A crash is one operation, with a sandbox on host1 to do it to.
type crash struct {
	parent guest
	// do is safe to repeat. It returns the events that it has been told of, as "kind id".
	do func() (acknowledged []string, err error)
	// result returns the sandboxes that must have the parent's process, once do has succeeded.
	result func() []guest
}

func (w *world) planCrash(t *testing.T, operation string) crash {
	ctx := t.Context()
	parent := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t), Persistent: operation == "drain" || operation == "roll back"})
	parent.startCounter()
	c := crash{parent: parent, result: func() []guest { return []guest{parent} }}
	gone := func(err error) error {
		if status.Code(err) == codes.NotFound {
			return nil
		}
		return err
	}
	switch id := parent.GetId(); operation {
	case "create":
		c.do = func() ([]string, error) {
			s, err := w.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: parent.GetEngagement(), RequestId: "once", Placement: on("host1")})
			if err == nil {
				_, err = w.Exec(ctx, s.GetId(), shell("true"))
			}
			return []string{"sandbox.create " + s.GetId(), "command.start " + s.GetId(), "command.end " + s.GetId()}, err
		}
	case "snapshot":
		var reply *firebreakv1.CreateSnapshotResponse
		c.do = func() (_ []string, err error) {
			reply, err = w.Snapshots.CreateSnapshot(ctx, &firebreakv1.CreateSnapshotRequest{Sandbox: id, Name: "one", RequestId: "once"})
			return []string{"snapshot.create " + id}, err
		}
		c.result = func() []guest { return append(w.fork(t, forkOf(reply.GetSnapshot().GetId(), 1)), parent) }
	case "fork":
		var children []guest
		c.do = func() (acknowledged []string, _ error) {
			req := forkOf(id, 2)
			req.RequestId, req.Placement = "once", on("host2")
			var errs []error
			children, errs = w.tryFork(t, req)
			for _, child := range children {
				acknowledged = append(acknowledged, "sandbox.create "+child.GetId())
			}
			return acknowledged, errors.Join(errs...)
		}
		c.result = func() []guest { return append(children, parent) }
	case "delete":
		c.do = func() ([]string, error) { return []string{"sandbox.end " + id}, gone(w.DeleteSandbox(ctx, id)) }
		c.result = func() []guest { return nil }
	case "close":
		c.do = func() ([]string, error) {
			_, err := w.CloseEngagement(ctx, parent.GetEngagement())
			return []string{"sandbox.end " + id, "engagement.close "}, err
		}
		c.result = func() []guest { return nil }
	case "delete a snapshot":
		taken := parent.snapshot("")
		c.do = func() ([]string, error) {
			return []string{"snapshot.delete " + id}, gone(w.DeleteSnapshot(ctx, taken.GetId()))
		}
	case "build":
		header := &firebreakv1.BuildTemplateHeader{Name: uniqueName("crash"), MemoryMib: 192, DiskMib: 32, Engagement: parent.GetEngagement(), Setup: setUpScripts(":")}
		files := tarOf(programEntries(t, "sh")...)
		// A build is never taken up again, so a repeat only removes what one that did finish has made.
		build := sync.OnceFunc(func() { _, _ = w.BuildTemplate(ctx, header, files, nil) })
		c.do = func() ([]string, error) {
			build()
			return nil, gone(w.deleteTemplate(header.GetName()))
		}
	case "roll back":
		taken := parent.snapshot("")
		parent.count()
		c.do = func() ([]string, error) {
			_, err := w.RollBack(ctx, id, taken.GetId())
			return []string{"sandbox.rollback " + id}, err
		}
	case "drain":
		t.Cleanup(func() { w.cordon(t, "host1", false) })
		c.do = func() ([]string, error) {
			stream, err := w.Cluster.DrainNode(ctx, &firebreakv1.DrainNodeRequest{Name: "host1"})
			if err == nil {
				err = rpc.Relay(stream.Recv, func(*firebreakv1.DrainNodeResponse) error { return nil })
			}
			if now, _ := w.GetSandbox(ctx, id); err == nil && (now.GetState() != running || now.GetNode() == "host1") {
				err = fmt.Errorf("it is %s on %s", now.GetState(), now.GetNode())
			}
			return []string{"sandbox.hibernate " + id, "sandbox.wake " + id}, err
		}
	}
	return c
}

// settled returns nil once nothing is half done, and the VMs are just those of the sandboxes.
func (w *world) settled(t *testing.T) error {
	count := 0
	for s, err := range w.ListSandboxes(t.Context(), nil) {
		if count++; err != nil || s.GetState() != running {
			return fmt.Errorf("%v: %w", s, err)
		}
	}
	kept := 0
	for s, err := range w.ListSnapshots(t.Context(), nil) {
		if kept++; err != nil || s.GetState() != firebreakv1.SnapshotState_SNAPSHOT_STATE_READY {
			return fmt.Errorf("%v: %w", s, err)
		}
	}
	return errors.Join(countIs(len(w.vmms()), count), countIs(len(w.stored(t, "snapshots")), kept))
}

// At full size it kills each service at each point. Otherwise it kills the one that the point is in,
// and each of the others at one point.
func TestPromise20NothingLeaksAndNoEventIsLostWhereverAServiceIsKilled(t *testing.T) {
	w := threeHosts(t)
	before := w.clusterFootprint(t)
	of := func(role pki.Role) []*lab.Service {
		all := w.servicesIn(role)
		if role == pki.Etcd {
			return all[sequenceOfMembers.Add(1)%3:][:1]
		}
		return all
	}
	// The usual size has each operation, and each victim.
	usual := map[string]pki.Role{
		"create/create.spawned": pki.NodeAgent, "create/create.attached": pki.Proxy, "create/launch.started": pki.Scheduler,
		"create/evidence.packed": pki.Monitor, "snapshot/snapshot.paused": pki.Etcd, "snapshot/snapshot.written": pki.NodeAgent,
		"fork/transfer.receiving": pki.NodeAgent, "delete/delete.marked": pki.NodeAgent, "delete a snapshot/drop.unlisted": pki.NodeAgent,
		"close/close.marked": pki.Scheduler, "roll back/create.saved": pki.NodeAgent, "drain/snapshot.committed": pki.NodeAgent,
		"build/build.booted": pki.NodeAgent,
	}
	for _, at := range crashPoints {
		for _, victim := range []pki.Role{pki.Scheduler, pki.NodeAgent, pki.Proxy, pki.Monitor, pki.Etcd} {
			name := at.operation + "/" + at.name
			if usual[name] != victim && !testenv.Long() {
				continue
			}
			t.Run(name+"/"+string(victim), func(t *testing.T) {
				c := w.planCrash(t, at.operation)
				defer w.CloseEngagement(t.Context(), c.parent.GetEngagement()) //nolint:errcheck // So that one failure is not every later case's.
				told := c.parent.events()
				waiting := armIn(t, at.name, of(at.in)...)
				var acknowledged []string
				var err error
				var doing sync.WaitGroup
				doing.Go(func() { acknowledged, err = c.do() })
				waiting.await()
				victims := of(victim)
				for _, s := range victims {
					s.Kill()
				}
				waiting.release()
				w.revive(t, victims...)
				doing.Wait()

				// First with no help from the client, which may then try again.
				eventually(t, func() error { return w.settled(t) })
				if err != nil {
					eventually(t, func() error {
						acknowledged, err = c.do()
						return err
					})
				}
				for _, g := range c.result() {
					g.reachable()
					equal(t, "its count", g.count(), "1")
				}
				eventually(t, func() error {
					_, err := w.CloseEngagement(t.Context(), c.parent.GetEngagement())
					return err
				})
				w.nothingNewInCluster(t, before)

				events := c.parent.events()
				for _, want := range acknowledged {
					if !slices.ContainsFunc(events, func(e *firebreakv1.Event) bool { return e.GetKind()+" "+e.GetSandbox() == want }) {
						t.Errorf("the log lacks %s", want)
					}
				}
				if !slices.EqualFunc(events[:len(told)], told, func(a, b *firebreakv1.Event) bool { return proto.Equal(a, b) }) {
					t.Error("events that had been read have changed")
				}
				c.parent.verifyLog()
			})
		}
	}
}

var sequenceOfMembers atomic.Int32
