package test

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (w *world) restart(t *testing.T) {
	t.Helper()
	w.Client.Close()
	check(t, w.start())
}

func TestDevKeepsItsStateAcrossRestarts(t *testing.T) {
	w := private(t)
	check(t, w.start())
	h := w.target(t)
	disposable := w.guest(t, h.v4)
	name := disposable.GetEngagement()
	persistent := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Persistent: true})
	persistent.sh("echo kept >/note")
	token := w.token(t, w.ok(t, "tenant", "create", "acme"), "auditor")
	pids := []int{w.vmm(t, disposable.GetId()), w.vmm(t, persistent.GetId())}
	for _, pid := range w.services(t) {
		pids = append(pids, pid)
	}
	stable := func() string {
		config, err := w.dev.Config()
		check(t, err)
		snapshots, _ := filepath.Glob(w.dev.DataDir + "/nodeagent/snapshots/template-*/state")
		info, err := os.Stat(snapshots[0])
		check(t, err)
		return fmt.Sprint(config.Address, config.Token, config.CA, len(snapshots), info.ModTime(), w.ok(t, "engagement", "show", name))
	}
	before := stable()

	check(t, w.dev.Stop())
	for _, pid := range pids {
		check(t, ended(pid))
	}
	contains(t, w.cli(t, "sandbox", "list").stderr, "is `firebreak dev` running?")
	w.restart(t)

	equal(t, "the address, token, CA, template and engagement", stable(), before)
	_, err := w.as(t, token, "").Engagements.ListEngagements(t.Context(), &firebreakv1.ListEngagementsRequest{})
	check(t, err)
	_, err = w.GetSandbox(t.Context(), disposable.GetId())
	wantCode(t, err, codes.NotFound, "")
	equal(t, "the persistent sandbox", persistent.sh("cat /note; curl -s %s", h.v4), "kept\nhello from "+h.v4)
	contains(t, w.ok(t, "events", "-e", name), "echo kept", "its host stopped", "sandbox.boot")
	equal(t, "gaps", len(persistent.events("gap")), 0)
	persistent.program("cat", "/note")
	persistent.trusted()
	check(t, w.DeleteSandbox(t.Context(), persistent.GetId()))
	persistent.verifyLog()
}

// beacon makes a guest send to a node, on one connection and in new flows, for at most five minutes.
func beacon(g guest, h target) {
	g.sh(`(exec 3<>/dev/tcp/%s/7; for i in $(seq 3000); do echo $i >&3; echo $i >/dev/udp/%[1]s/7; sleep 0.1; done) >/dev/null 2>&1 &`, h.v4)
	eventually(g.t, func() error { return expectFrames(g.t, h.Node) })
}

// quiet returns nil if a node receives nothing for two seconds.
func quiet(t *testing.T, node *lab.Node) error {
	before := received(t, node)
	time.Sleep(2 * time.Second)
	if received(t, node) != before {
		return errors.New("packets still arrive")
	}
	return nil
}

// tunnels are open connections that keep sending: a sandbox's to a replica, and a staging target's to a service.
type tunnels struct {
	engagement string
	// greet makes an event in it.
	greet   func() error
	arrived map[string]*atomic.Int64
}

func (w *world) openTunnels(t *testing.T) tunnels {
	service := w.bareSite(t)
	s := w.stage(t, "replicas: [{name: web.replica.test, template: base, ports: [7], ready: {command: 'true'}}]\nservices: [{host: '%s:7', opaque: auto}]", service.name)
	set := replicaSet{t, w, s.GetEngagement(), "main"}
	agent := set.sandbox().standIn()
	set.await()
	_, web := set.serving("web.replica.test")
	all := tunnels{set.engagement, func() error { return agent.echo("tcp", web.name+":7", []byte{0}) }, map[string]*atomic.Int64{}}
	var sending sync.WaitGroup
	t.Cleanup(sending.Wait)
	for to, from := range map[site]standIn{web: agent, service: s.connecting()} {
		all.arrived[to.name] = to.countedEcho(t)
		conn := from.dial(to.name + ":7")
		check(t, errors.Join(roundTrip(conn, []byte{0}), conn.SetDeadline(time.Time{})))
		sending.Go(func() {
			for i := 0; i < 3000 && t.Context().Err() == nil; i++ {
				_, _ = conn.Write([]byte{0}) // One that is cut does not resume.
				time.Sleep(100 * time.Millisecond)
			}
		})
	}
	return all
}

func (all tunnels) counts() map[string]int64 {
	counts := map[string]int64{}
	for name, bytes := range all.arrived {
		counts[name] = bytes.Load()
	}
	return counts
}

// quietWith is quiet for a node and for the tunnels at once.
func (all tunnels) quietWith(t *testing.T, node *lab.Node) error {
	before := all.counts()
	err := quiet(t, node)
	if after := all.counts(); !maps.Equal(before, after) {
		return fmt.Errorf("the tunnels' bytes went from %v to %v", before, after)
	}
	return err
}

// resume waits until each has carried more than it had.
func (all tunnels) resume(t *testing.T, had map[string]int64) {
	eventually(t, func() error {
		for name, bytes := range all.counts() {
			if bytes <= had[name] {
				return fmt.Errorf("nothing more has reached %s", name)
			}
		}
		return nil
	})
}

func TestFailuresCloseTheNetwork(t *testing.T) {
	w := private(t)
	w.DevFlags = []string{"--forward-proxy", forwardProxy}
	check(t, w.start())
	open := w.openTunnels(t)

	t.Run("WithoutEtcdTrafficStallsAndTTLsHold", func(t *testing.T) {
		h := w.target(t)
		g := w.guest(t, h.v4)
		beacon(g, h)
		brief := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Ttl: durationpb.New(15 * time.Second)})
		vmm, etcd := w.vmm(t, brief.GetId()), w.services(t)["etcd"]
		check(t, syscall.Kill(etcd, syscall.SIGSTOP))
		defer syscall.Kill(etcd, syscall.SIGCONT) //nolint:errcheck // In case the test stops early.
		eventually(t, func() error { return errors.Join(open.quietWith(t, h.Node), ended(vmm)) })

		stalledAt := open.counts()
		check(t, syscall.Kill(etcd, syscall.SIGCONT))
		open.resume(t, stalledAt)
		eventually(t, func() error { return countIs(min(len(g.events("stall")), 1), 1) })
		for _, e := range g.events("flow.end") {
			if e.GetFlow().GetProtocol() == "tcp" {
				t.Errorf("the stall ended a connection: %v", e)
			}
		}
	})

	t.Run("WithoutTheMonitorEverythingStalls", func(t *testing.T) {
		h := w.target(t)
		g := w.guest(t, h.v4)
		beacon(g, h)
		monitor := w.services(t)["monitor"]
		check(t, syscall.Kill(monitor, syscall.SIGSTOP))
		defer syscall.Kill(monitor, syscall.SIGCONT) //nolint:errcheck // In case the test stops early.
		check(t, open.greet())
		g.sh("echo while it is down")
		eventually(t, func() error {
			if _, err := w.Exec(t.Context(), g.GetId(), shell("sleep 1")); !strings.Contains(fmt.Sprint(err), "stalled") {
				return fmt.Errorf("a command: %w", err)
			}
			return open.quietWith(t, h.Node)
		})

		note := firebreak.Path{Sandbox: g.GetId(), Path: "/etc/hostname"}
		_, connecting := w.DialPort(t.Context(), g.GetId(), 1)
		for _, err := range []error{connecting, w.MoveFile(t.Context(), note, "/moved"), w.RemoveFile(t.Context(), note)} {
			wantCode(t, err, codes.Unavailable, "stalled")
		}

		stalledAt := open.counts()
		check(t, syscall.Kill(monitor, syscall.SIGCONT))
		open.resume(t, stalledAt)
		eventually(t, func() error { return countIs(min(len(g.events("stall")), 1), 1) })
		contains(t, w.ok(t, "events", "-e", g.GetEngagement()), "while it is down")
		equal(t, "gaps", len(g.events("gap")), 0)
	})

	w.ok(t, "engagement", "close", open.engagement)
	for _, service := range []string{"proxy", "nodeagent", "dev"} {
		t.Run("AfterKilling_"+service, func(t *testing.T) {
			h := w.target(t)
			g := w.guest(t, h.v4)
			persistent := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: g.GetEngagement(), Persistent: true})
			persistent.sh("echo kept >/note; sync")
			beacon(g, h)
			vmm, pids := w.vmm(t, g.GetId()), w.services(t)
			pids["dev"] = w.dev.PID()
			check(t, syscall.Kill(pids[service], syscall.SIGKILL))
			if w.dev.Wait() == nil {
				t.Error("dev reported success")
			}
			eventually(t, func() error { return errors.Join(ended(vmm), quiet(t, h.Node)) })

			w.restart(t)
			eventually(t, func() error { return countIs(len(w.sandboxes(t, nil)), 1) })
			equal(t, "the persistent sandbox", persistent.sh("cat /note"), "kept")
			equal(t, "a gap is marked", len(g.events("gap")) > 0, service != "dev")
			contains(t, w.ok(t, "events", "-e", g.GetEngagement()), "/dev/udp/")
		})
	}
}

func TestAGuestCannotFillItsHostsDisk(t *testing.T) {
	w := private(t)
	check(t, syscall.Mount("small", w.dir, "tmpfs", 0, "size=2g"))
	defer syscall.Unmount(w.dir, syscall.MNT_DETACH) //nolint:errcheck // It was just mounted.
	check(t, w.start())
	neighbour, g := w.guest(t), w.guest(t)
	_, _, err := w.tryBuild(t, &firebreakv1.BuildTemplateHeader{}, tarOf(fileEntry("a", "a")))
	wantCode(t, err, codes.ResourceExhausted, "images leave 4 GiB to sandboxes")
	// Something else has taken all but 100 MiB above the reserve.
	var stat syscall.Statfs_t
	other, err := os.Create(w.dir + "/other")
	check(t, errors.Join(err, syscall.Statfs(w.dir, &stat)))
	check(t, errors.Join(syscall.Fallocate(int(other.Fd()), 0, 0, int64(stat.Bavail)*stat.Bsize-612<<20), other.Close()))
	contains(t, w.cli(t, "sandbox", "create", "-e", g.GetEngagement(), "--template", w.ok(t, "template", "create", "new", "--memory", "1GiB")).stderr, "needs 1536")

	_, err = w.Exec(t.Context(), g.GetId(), shell("while dd if=/dev/zero bs=8M count=1 conv=fsync >>/full; do sleep 0.05; done"))
	wantCode(t, err, codes.Aborted, "its host's disk was nearly full")
	neighbour.sh("dd if=/dev/zero of=/file bs=1M count=16 conv=fsync")
	equal(t, "gaps", len(neighbour.events("gap")), 0)
}
