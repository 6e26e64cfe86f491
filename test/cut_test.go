package test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// holdOpen echoes on a port, and counts the connections that are open there.
func holdOpen(t *testing.T, node *lab.Node, port int, open *atomic.Int32) {
	t.Helper()
	check(t, node.ServeTCP(port, func(conn *net.TCPConn) {
		open.Add(1)
		defer open.Add(-1)
		_, _ = io.Copy(conn, conn)
	}))
}

func answered(t *testing.T, conn net.Conn) net.Conn {
	t.Helper()
	utter(t, conn, "x\n")
	readUntil(t, conn, "x\n")
	return conn
}

func TestPromise14PauseKillExpiryAndANarrowerScopeCutOpenConnections(t *testing.T) {
	w := threeHosts(t)
	before := w.clusterFootprint(t)
	forwarder := w.cluster.Service(pki.Proxy, "host3")
	forwardAt := forwarder.Machine.Addr + ":3128"
	w.reconfigure(t, func(c *service.Config) { c.Proxy.Forward.Listen = forwardAt }, forwarder)

	h, backend := w.target(t), w.bareSite(t)
	const replica = "replicas: [{name: web.replica.test, template: base, ports: [%d], node_labels: {name: host1}, ready: {command: 'true'}}]\n"
	wide := fmt.Sprintf(replica+"scope: {include: [%s]}\nservices: [{host: '%s:9', opaque: auto}]\n", 9, h.v4, backend.name)
	staged := w.stage(t, "%s", wide)
	staged.proxy.Host = forwardAt
	name, staging := staged.GetEngagement(), fmt.Sprintf("staging: {sources: [%s], proxy_secret: %s}", staged.host.addr, staged.secret())
	var guests []standIn
	var drips []*drip
	for _, host := range threeHostNames {
		guests = append(guests, w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: on(host)}).standIn())
	}
	set := replicaSet{t, w, name, "main"}
	set.await()
	fromWeb, web := set.serving("web.replica.test")
	var open atomic.Int32
	for _, node := range []*lab.Node{h.Node, backend.Node, web.Node} {
		holdOpen(t, node, 9, &open)
	}
	for _, g := range guests {
		drips = append(drips, g.drip(t, h))
	}
	lease := guests[1].mint("?port=any", "")
	update := func(file, expires string) {
		t.Helper()
		_, err := w.UpdateEngagement(t.Context(), "test.yaml", strings.Replace(fileFrom(name, "%s", file+staging), "expires: 2h", "expires: "+expires, 1))
		check(t, err)
	}

	// cuts opens one of every kind of connection, and wants both ends of each to be cut. stop returns the
	// moment after which nothing may pass.
	cuts := func(stop func() time.Time) {
		t.Helper()
		var conns []net.Conn
		for i, g := range guests {
			drips[i].flows()
			conns = append(conns, answered(t, g.dial(h.v4+":9")))
			g.sh("exec 3<>/dev/tcp/%s/9; echo >&3; read <&3; sleep 600 >/dev/null 2>&1 &", h.v4) // From the VM itself.
		}
		target, attached := fromWeb.dial(lease.leased()), guests[1].dial(lease.leased())
		joined(t, attached, target)
		forwarded, err := staged.connecting().DialContext(t.Context(), "tcp", backend.name+":9")
		check(t, err)
		defer forwarded.Close()
		conns = append(conns, target, attached, answered(t, guests[1].dial(web.name+":9")), answered(t, forwarded))
		equal(t, "connections at servers", open.Load(), 8)

		check(t, passedSince(stop(), drips...))
		hungUp(t, conns...)
		eventually(t, func() error { return countIs(int(open.Load()), 0) })
		frames := received(t, h.Node)
		_, err = staged.connecting().DialContext(t.Context(), "tcp", backend.name+":9")
		equal(t, "whether a new CONNECT is refused", err != nil, true)
		check(t, passedSince(time.Now(), drips...))
		equal(t, "packets afterwards", received(t, h.Node), frames)
	}

	t.Log("a pause")
	var halt *firebreakv1.Halt
	cuts(func() time.Time {
		// A scanner's connection, whose handshake with the proxy never ends.
		check(t, guests[0].Node(w.Lab).Firewall("tcp sport 9 tcp flags syn,ack / syn,ack drop"))
		scanning, stop := context.WithCancel(t.Context())
		var scan sync.WaitGroup
		scan.Go(func() { _, _ = guests[0].DialContext(scanning, "tcp", h.v4+":9") })
		defer func() {
			stop()
			scan.Wait()
			guests[0].run("nft flush ruleset")
		}()
		eventually(t, func() error { return countIs(int(open.Load()), 9) })
		halt = w.pause(t, guests[0].engagementTarget())
		return time.Now()
	})
	w.unpause(t, guests[0].engagementTarget())

	t.Log("a narrower scope")
	cuts(func() time.Time {
		update(fmt.Sprintf(replica, 10)+"channels: {listener: deny, target-egress: deny}\n", "2h")
		return time.Now()
	})
	update(wide, "2h")

	t.Log("expiry")
	cuts(func() time.Time {
		update(wide, "1s")
		// A host's timer, and not a call that has returned, cuts the flows.
		eventually(t, func() error { return errors.Join(countIs(int(open.Load()), 0), passedSince(time.Now(), drips...)) })
		return time.Now()
	})
	update(wide, "2h")
	for _, g := range guests {
		g.reachable()
	}

	t.Log("a kill")
	cuts(func() time.Time {
		obeyed(t)(w.Kill(t.Context(), guests[0].engagementTarget(), "it is over", false))
		return time.Now()
	})
	for _, g := range append(guests, fromWeb) {
		equal(t, "the process of a VM that was killed", w.vmms()[g.GetId()], 0)
	}

	// Each host's own record shows that nothing passed there in between.
	spans := map[string][]time.Time{}
	events := guests[0].events()
	for _, e := range events {
		from := e.GetProducer()
		switch kind := e.GetKind(); {
		case (kind == "halt.enforce" || kind == "halt.lift") && e.GetHalt().GetHalt().GetId() == halt.GetId():
			equal(t, "the next event of "+from, kind, []string{"halt.enforce", "halt.lift"}[len(spans[from])%2])
			spans[from] = append(spans[from], e.GetTime().AsTime())
		case len(spans[from]) == 1 && e.GetVerdict() == "allow":
			t.Errorf("between halt.enforce and halt.lift: %v", e)
		}
	}
	equal(t, fmt.Sprint("three proxies, three nodeagents and the listener, of ", slices.Sorted(maps.Keys(spans))), len(spans), 7)
	for from, span := range spans {
		if len(span) != 2 || span[0].Before(halt.GetTime().AsTime()) || !span[0].Before(span[1]) {
			t.Errorf("%s enforced and lifted at %v", from, span)
		}
	}
	decided := guests[0].events("halt.pause", "halt.resume", "halt.kill")
	equal(t, "decisions", len(decided), 3)
	for i, want := range []string{"halt.pause it strayed", "halt.resume it was looked at", "halt.kill it is over"} {
		equal(t, "a decision", decided[i].GetKind()+" "+decided[i].GetReason(), want)
		equal(t, "who made it", decided[i].GetActor(), halt.GetActor())
	}
	equal(t, "alerts that halting caused", len(slices.DeleteFunc(events, func(e *firebreakv1.Event) bool { return e.GetAlert().GetDetector() != "bypass" })), 0)
	for _, g := range append(guests, fromWeb) {
		g.Close()
	}
	w.ok(t, "engagement", "close", name)
	w.nothingNewInCluster(t, before)
	eventually(t, func() error {
		return countIs(len(slices.DeleteFunc(w.stored(t, "halts"), func(pair [2]string) bool { return !strings.Contains(pair[0], "/"+name+"/") })), 0)
	})
}

func TestPromise15NothingPassesWithoutTheProxyEtcdTheMonitorOrRoomInTheSpool(t *testing.T) {
	w := threeHosts(t)
	h := w.target(t)
	proxy, monitor := w.cluster.Service(pki.Proxy, "host3"), w.servicesIn(pki.Monitor)[0]
	name := w.engagementFrom(t, "scope: {include: [%s]}\nchannels: {target: {mutating: auto}}", h.v4)
	etcdTimeout, monitorTimeout := testenv.Size(2*time.Second, 5*time.Second), testenv.Size(time.Second, 30*time.Second)
	w.reconfigure(t, func(c *service.Config) {
		if c.SpoolMiB, c.MonitorTimeout = 16, time.Hour; !testenv.Long() { // The long run has the default.
			c.Proxy.EtcdTimeout = etcdTimeout
		}
	}, proxy)
	s := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Placement: on("host3")}).standIn()
	d := s.drip(t, h)

	t.Log("without etcd")
	conn := answered(t, s.dial(h.v4+":7"))
	check(t, w.cluster.Partition(proxy.Machine))
	defer w.cluster.Heal() //nolint:errcheck // The next test would fail.
	check(t, errors.Join(passedSince(time.Now().Add(etcdTimeout), d), w.cluster.Heal()))
	d.flows()
	answered(t, conn) // A stall resets nothing.

	t.Log("with a full spool")
	other := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, h.v4), Placement: on("host3")}).standIn().drip(t, h)
	goOn := suspend(t, monitor)
	filling, full := context.WithCancel(t.Context())
	filled := make(chan int, 1)
	go func() {
		n := 0
		// Only a request's head is written ahead. Its end waits for room, and holds up its connection.
		for ; n < 1000 && filling.Err() == nil; n++ {
			req, _ := http.NewRequestWithContext(filling, http.MethodPost, "http://"+h.v4, nil)
			req.Close, req.Header["X-Filler"] = true, []string{strings.Repeat("x", 50<<10)}
			answerFrom(s.client.Do(req))
		}
		filled <- n
	}()
	eventually(t, func() error { return passedSince(time.Now(), d) })
	full()
	if n := <-filled; n > 16<<20/(50<<10) {
		t.Errorf("%d requests were sent, and the spool has no room for so many", n)
	}
	other.flows()
	w.pause(t, s.engagementTarget())
	hungUp(t, conn)
	goOn()
	w.unpause(t, s.engagementTarget())
	d.flows()
	s.awaitEvent("stall", func(e *firebreakv1.Event) bool { return strings.Contains(e.GetReason(), "spool is full") })
	s.awaitEvent("halt.pause", nil)

	t.Log("without the proxy")
	proxy.Kill()
	check(t, passedSince(time.Now(), d, other))
	frames := received(t, h.Node)
	s.try("echo >/dev/udp/%s/7; ping -c1 -W0.2 %[1]s", h.v4)
	equal(t, "packets from the VM", received(t, h.Node), frames)

	t.Log("without the monitor")
	proxy.Config.MonitorTimeout = testenv.Size(monitorTimeout, 0) // 0 is the default.
	w.revive(t, proxy)
	check(t, s.Attach(t.Context()))
	d.flows()
	goOn = suspend(t, monitor)
	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	if unread, err := s.DialContext(ctx, "tcp", h.v4+":7"); err == nil { // Or else it has stalled already.
		defer unread.Close()
	}
	check(t, passedSince(time.Now().Add(monitorTimeout), d))
	goOn()
	d.flows()
}

func TestPromise15KillWorksWhileEtcdRefusesWrites(t *testing.T) {
	w := threeHosts(t)
	h := w.target(t)
	doomed, kept := w.engagement(t, h.v4), w.engagement(t, h.v4)
	var drips []*drip
	var vms []string
	for _, host := range threeHostNames {
		g := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: doomed, Placement: on(host)})
		drips, vms = append(drips, g.standIn().drip(t, h)), append(vms, g.GetId())
	}
	s := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: kept, Placement: on("host1")}).standIn()
	paused := s.drip(t, h)

	disarm := w.refuseWrites(t)
	_, err := w.CreateEngagement(t.Context(), "test.yaml", engagementFile(uniqueName("test"), "1h"))
	wantCode(t, err, codes.Unavailable, "space exceeded")
	outcome := obeyed(t)(w.Kill(t.Context(), firebreak.EngagementTarget(doomed), "", false))
	check(t, passedSince(time.Now(), drips...))
	contains(t, fmt.Sprint(outcome.GetNotices()), "etcd has not taken it")
	for _, vm := range vms {
		equal(t, "the process of a VM that was killed", w.vmms()[vm], 0)
	}
	paused.flows()

	// A host that is down is named. When it is back it passes nothing, even before it is told.
	proxy := w.cluster.Service(pki.Proxy, "host1")
	proxy.Kill()
	outcome, err = w.Pause(t.Context(), s.engagementTarget(), "", testenv.Long())
	check(t, err)
	equal(t, "who has not acknowledged", fmt.Sprint(outcome.GetUnacknowledged()), "[host1]")
	goOn := suspend(t, w.servicesIn(pki.Scheduler)...)
	check(t, proxy.Start(t.Context()))
	check(t, s.Attach(t.Context()))
	check(t, passedSince(time.Now(), paused))
	goOn()
	s.awaitEvent("halt.enforce", func(e *firebreakv1.Event) bool { return strings.HasPrefix(e.GetProducer(), "proxy") })
	check(t, passedSince(time.Now(), paused))
	_, err = w.Resume(t.Context(), s.engagementTarget(), "a reason")
	wantCode(t, err, codes.Unavailable, "stays halted")
	stored := func() int {
		return len(slices.DeleteFunc(w.stored(t, "halts"), func(pair [2]string) bool {
			return !strings.Contains(pair[0], "/"+doomed+"/") && !strings.Contains(pair[0], "/"+kept+"/")
		}))
	}
	equal(t, "halts in etcd", stored(), 0)

	// With nobody to tell it again, it keeps the halt across a crash and its reading of etcd, and stores it.
	obeyed(t)(w.Pause(t.Context(), s.engagementTarget(), "", false))
	goOn = suspend(t, w.servicesIn(pki.Scheduler)...)
	proxy.Kill()
	check(t, proxy.Start(t.Context()))
	check(t, s.Attach(t.Context()))
	check(t, passedSince(time.Now(), paused))
	disarm()
	eventually(t, func() error { return countIs(stored(), 2) })
	goOn()

	contains(t, w.ok(t, "engagement", "show", doomed), "killed")
	for _, id := range outcome.GetSnapshots() {
		eventually(t, func() error {
			_, err := w.Snapshots.DeleteSnapshot(t.Context(), &firebreakv1.DeleteSnapshotRequest{Id: id})
			return err
		})
	}
	equal(t, "forensic snapshots", len(outcome.GetSnapshots()), testenv.Size(0, 1))
	w.unpause(t, s.engagementTarget())
	paused.flows()
	check(t, passedSince(outcome.GetHalt().GetTime().AsTime(), drips...))
}

// The other tests shorten these.
func TestTheDefaultTimesAreThosePromised(t *testing.T) {
	c, err := service.LoadConfig(writeFile(t, "service.yaml", "dir: unused\nlisten: 127.0.0.1:0\n"))
	check(t, err)
	equal(t, "the times without etcd and the monitor, to a freeze, and from expiry to closing",
		fmt.Sprint(c.Proxy.EtcdTimeout, c.Listener.EtcdTimeout, c.MonitorTimeout, c.NodeAgent.LostAfter, c.Scheduler.CloseAfter), "5s 5s 30s 1m0s 24h0m0s")
}

func TestAHostThatNoCallReachesLearnsOfAHaltFromEtcd(t *testing.T) {
	w := threeHosts(t)
	h := w.target(t)
	s := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagement(t, h.v4), Placement: on("host2")}).standIn()
	d, conn := s.drip(t, h), answered(t, s.dial(h.v4+":7"))
	var rules []string
	for _, role := range []pki.Role{pki.Proxy, pki.NodeAgent} {
		addr, port, _ := net.SplitHostPort(w.cluster.Service(role, "host2").Config.Listen)
		rules = append(rules, fmt.Sprintf("ip daddr %s tcp dport %s reject with tcp reset", addr, port))
	}
	check(t, w.Router.Firewall(rules...))
	defer func() {
		check(t, w.cluster.Heal())
		s.reachable()
	}()

	outcome, err := w.Pause(t.Context(), s.engagementTarget(), "", false)
	check(t, err)
	equal(t, "who has not acknowledged", fmt.Sprint(outcome.GetUnacknowledged()), "[host2]")
	hungUp(t, conn)
	check(t, passedSince(time.Now(), d))
	contains(t, s.awaitEvent("sandbox.freeze", nil).GetReason(), "is paused")
	equal(t, "who the log says has not", fmt.Sprint(s.awaitEvent("halt.outcome", nil).GetHalt().GetUnacknowledged()), "[host2]")
	contains(t, w.cli(t, "engagement", "resume", s.GetEngagement(), "--reason", "a reason").stderr, "the proxy of host2 has not acknowledged")
	d.flows()
	s.awaitEvent("sandbox.thaw", nil)
}
