package test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A busy machine can only make traffic late, so these tests bound rates from above. That they are
// also reached is shown on a fake clock, in package meter.

// limitLevels are the places in an engagement file for a limit, given a target's address and the limit's keys.
var limitLevels = map[string]struct{ file, owner string }{
	"engagement": {"channels: {target: {mutating: auto}}\nlimits: {%[2]s}", "the engagement"},
	"channel":    {"channels: {target: {mutating: auto, limits: {%[2]s}}}", "the target channel"},
	"per_target": {"channels: {target: {mutating: auto}}\nlimits: {per_target: {%[2]s}}", ""},
	"targets":    {"channels: {target: {mutating: auto}}\nlimits: {targets: [{host: %[1]s, %[2]s}]}", "198.51.100."},
}

func limitedAt(level, addr, limit string) string {
	return fmt.Sprintf("scope: {include: [%[1]s]}\n"+limitLevels[level].file, addr, limit)
}

// eachLevel runs subtests at once, however few cores there are, since they mostly wait.
func eachLevel(t *testing.T, f func(t *testing.T, level string)) {
	var running sync.WaitGroup
	for level := range limitLevels {
		running.Go(func() { t.Run(level, func(t *testing.T) { f(t, level) }) })
	}
	running.Wait()
}

// together calls f for each of n, so many at a time.
func together(n, atOnce int, f func(i int) error) error {
	var group errgroup.Group
	group.SetLimit(atOnce)
	for i := range n {
		group.Go(func() error { return f(i) })
	}
	return group.Wait()
}

func (a answer) failure() error {
	if a.err != nil || a.status != http.StatusOK {
		return errors.New(a.String())
	}
	return nil
}

// paced runs a load that must succeed and bring n to a target, or up to again more, and watches the target's count. It may
// never be further ahead of the rate than lead, and one more. It returns the rate over the whole.
func paced(t *testing.T, rate float64, lead time.Duration, n, again int, count func() int, load func() error) float64 {
	t.Helper()
	before, began, done := count(), time.Now(), make(chan error, 1)
	go func() { done <- load() }()
	var excess error
	for ended := false; !ended; {
		select {
		case err := <-done:
			check(t, err)
			ended = true
		case <-time.After(50 * time.Millisecond):
		}
		if got, took := count()-before, time.Since(began); excess == nil && float64(got) > rate*(took+lead).Seconds()+1 {
			excess = fmt.Errorf("%d reached the target in %s, at %v a second", got, took, rate)
		}
	}
	if excess != nil {
		t.Error(excess)
	}
	if got := count() - before; got < n || got > n+again {
		t.Errorf("%d reached the target, want %d to %d", got, n, n+again)
	}
	return float64(n) / time.Since(began).Seconds()
}

// roundTrip sends a message, and reads as much back.
func roundTrip(conn net.Conn, message []byte) error {
	_ = conn.SetDeadline(time.Now().Add(patience))
	if _, err := conn.Write(message); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, make([]byte, len(message)))
	return err
}

// echo makes a round trip on a socket of its own.
func (s standIn) echo(network, address string, message []byte) error {
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	conn, err := s.DialContext(ctx, network, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	return roundTrip(conn, message)
}

// ping sends n echo requests at once, and waits for every reply.
func (s standIn) ping(addr string, n int) error {
	var conn net.Conn
	if err := s.Do(func() (err error) { conn, err = net.Dial("ip4:icmp", addr); return err }); err != nil {
		return err
	}
	defer conn.Close()
	errs := []error{conn.SetDeadline(time.Now().Add(patience))}
	for i := range byte(n) {
		_, err := conn.Write([]byte{8, 0, 0xf7, 0xff - i, 0, 0, 0, i})
		errs = append(errs, err)
	}
	for range n {
		_, err := conn.Read(make([]byte, 100))
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// countedEcho serves echo on TCP and UDP port 7, and counts the bytes that come by TCP.
func (s site) countedEcho(t *testing.T) *atomic.Int64 {
	var bytes atomic.Int64
	check(t, errors.Join(s.EchoUDP(7), s.ServeTCP(7, func(conn *net.TCPConn) {
		for buffer := make([]byte, 64<<10); ; {
			n, err := conn.Read(buffer)
			bytes.Add(int64(n))
			if _, _ = conn.Write(buffer[:n]); err != nil {
				return
			}
		}
	})))
	return &bytes
}

// onTwoHosts returns stand-ins for a sandbox, a fork beside it, and a fork on another host.
func (w *world) onTwoHosts(t *testing.T, format string, args ...any) []standIn {
	parent := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagementFrom(t, format, args...)})
	return []standIn{parent.standIn(), parent.forkTo(on("host1"), 1)[0].standIn(), parent.forkTo(on("host2"), 1)[0].standIn()}
}

func TestPromise18LimitsHoldAcrossForksAndHosts(t *testing.T) {
	w := twoHosts(t)
	app := w.site(t, nil)
	bytes := app.countedEcho(t)
	const rate, capacity = 30, 1_000_000
	all := w.onTwoHosts(t, "scope: {include: [%s]}\nlimits: {requests_per_second: %d}", app.addr, rate)

	// Hosts may be half a second ahead, which is under 10% of a run this long.
	n := rate * testenv.Size(7, 60)
	got := paced(t, rate, 500*time.Millisecond, n, 0, app.secure.Count, func() error {
		return together(n, 30, func(i int) error { return all[i%len(all)].get("https://" + app.addr).failure() })
	})
	if t.Logf("%.1f requests a second, under a limit of %d", got, rate); got > rate*1.1 {
		t.Error("that is over by more than 10%")
	}

	all[0].update("scope: {include: [%s]}\nlimits: {egress: %d}", app.addr, capacity)
	check(t, together(len(all), len(all), func(i int) error {
		conn, err := all[i].DialContext(t.Context(), "tcp", app.addr+":7")
		if err != nil {
			return err
		}
		defer conn.Close()
		for range 1000 {
			if err := roundTrip(conn, make([]byte, 2000)); err != nil {
				return nil // The cap has cut it.
			}
		}
		return errors.New("it sent twice the cap")
	}))
	if t.Logf("%d bytes, under a cap of %d", bytes.Load(), capacity); bytes.Load() > capacity || bytes.Load() < capacity*9/10 {
		t.Error("that is over it, or under by more than 10%")
	}

	// What a killed proxy knew of the cap is not lost.
	proxy, far := w.cluster.Service(pki.Proxy, "host2"), all[2]
	proxy.Kill()
	check(t, proxy.Start(context.Background()))
	check(t, far.Attach(t.Context()))
	far.get("http://"+app.addr, "Padding", strings.Repeat("x", 16_000)).refused(t, "egress cap of 1MB for the engagement")
}

func TestPromise18AFloodStarvesNoOtherGuest(t *testing.T) {
	w := twoHosts(t)
	flooded, other := w.site(t, nil), w.site(t, nil)
	const file = "scope: {include: [%s, %s]}\nlimits: {requests_per_second: %d}"
	all := w.onTwoHosts(t, file, flooded.addr, other.addr, 10)
	stranger := w.createOn(t, "host1", &firebreakv1.CreateSandboxRequest{Engagement: w.engagementFrom(t, file, flooded.addr, other.addr, 10)}).standIn()

	// It takes the flood 50 s to get through. Served in order of arrival, the others would come after it.
	const flood = 500
	done := make(chan error, 1)
	go func() {
		done <- together(flood, flood, func(int) error { return all[0].get("http://" + flooded.addr).failure() })
	}()
	eventually(t, func() error {
		if flooded.plain.Connections() < flood-20 || flooded.plain.Count() < 10 {
			return errors.New("the flood has not built up")
		}
		return nil
	})
	others := []standIn{all[1], all[2], stranger}
	check(t, together(len(others), len(others), func(i int) error {
		return together(5, 1, func(int) error { return others[i].get("http://" + other.addr).failure() })
	}))
	if t.Logf("the others were done after %d of the flood", flooded.plain.Count()); flooded.plain.Count() > flood-50 {
		t.Error("they waited for it")
	}
	all[0].update(file, flooded.addr, other.addr, 10_000)
	check(t, <-done)
}

func TestEachRateHoldsAtEachLevel(t *testing.T) {
	t.Parallel()
	w := shared(t)
	eachLevel(t, func(t *testing.T, level string) {
		const rate, segment = 20, 1460
		n := rate * testenv.Size(1, 4)
		app := w.site(t, nil)
		bytes := app.countedEcho(t)
		s := w.standIn(t, "%s", limitedAt(level, app.addr, ""))
		h2 := s.over(t, lab.HTTP2)
		frames := func() int { return int(received(t, app.Node)) }
		each := func(f func() error) func() error {
			return func() error { return together(n, n, func(int) error { return f() }) }
		}
		// Those that count frames come before any connection, whose last ones could be late.
		for _, c := range []struct {
			name, kind string
			count      func() int
			load       func() error
		}{
			{"UDP", "packets", frames, each(func() error { return s.echo("udp", app.addr+":7", []byte("hello")) })},
			{"ICMP", "packets", frames, func() error { return s.ping(app.addr, n) }},
			{"SYN", "packets", frames, each(func() error {
				if err := s.echo("tcp", app.addr+":81", nil); !errors.Is(err, syscall.ECONNREFUSED) {
					return fmt.Errorf("a closed port gave %w", err)
				}
				return nil
			})},
			{"TCP", "packets", func() int { return int(bytes.Load() / segment) }, func() error { return s.echo("tcp", app.addr+":7", make([]byte, n*segment)) }},
			{"connections", "connections", app.plain.Connections, each(func() error { return s.get("http://"+app.addr, "Connection", "close").failure() })},
			{"HTTP1", "requests", app.plain.Count, func() error {
				return together(n, 2, func(int) error { return s.get("http://" + app.addr).failure() })
			}},
			{"HTTP2", "requests", app.secure.Count, each(func() error { return h2.get("https://" + app.addr).failure() })},
		} {
			s.update("%s", limitedAt(level, app.addr, fmt.Sprint(c.kind, "_per_second: ", rate)))
			again := map[string]int{"SYN": n / 2}[c.name] // One that is sent again as its refusal is on the way is a new one.
			t.Run(c.name, func(t *testing.T) { paced(t, rate, 50*time.Millisecond, n, again, c.count, c.load) })
		}
	})
}

func TestALimitHoldsUpOnlyItsOwnTrafficAndGoesWithAnUpdate(t *testing.T) {
	t.Parallel()
	w := shared(t)
	slow, other, mirror := w.site(t, nil), w.site(t, nil), w.site(t, nil)
	const file = "scope: {include: [%s, %s]}\nchannels:\n\ttooling: {hosts: [%s]%s}\n\ttarget: {%s}\nlimits: {%s}"
	s := w.standIn(t, file, slow.name, other.name, mirror.name, "", "", "")
	const limit = "requests_per_second: 0.01" // The first goes at once, and the second would outlast any patience.
	for _, c := range []struct {
		name, tooling, target, limits string
		held, free                    site
	}{
		{"the target channel", "", "limits: {" + limit + "}", "", slow, mirror},
		{"the tooling channel", ", limits: {" + limit + "}", "", "", mirror, other},
		{"each target", "", "", "per_target: {" + limit + "}", slow, other},
		{"a listed target", "", "", "targets: [{host: " + slow.name + ", " + limit + "}]", slow, other},
	} {
		s.update(file, slow.name, other.name, mirror.name, c.tooling, c.target, c.limits)
		s.get(c.held.url("/")).passed(t)
		before, second := c.held.secure.Count(), s.begin(http.MethodGet, c.held.url("/"), "")
		s.get(c.free.url("/")).passed(t)
		time.Sleep(time.Second) // For it to arrive, if it is going to.
		equal(t, "requests past the limit on "+c.name, c.held.secure.Count(), before)
		s.update(file, slow.name, other.name, mirror.name, "", "", "")
		(<-second).passed(t)
	}
}

func TestAnExhaustedCapDeniesAndSaysSo(t *testing.T) {
	t.Parallel()
	w := shared(t)
	eachLevel(t, func(t *testing.T, level string) {
		if level == "per_target" {
			_, err := w.CreateEngagement(t.Context(), "test.yaml", fileFrom(uniqueName("test"), "%s", limitedAt(level, "198.51.100.1", "egress: 1MB")))
			contains(t, fmt.Sprint(err), "egress") // It would need a record of every address for ever.
			return
		}
		app := w.site(t, nil)
		bytes := app.countedEcho(t)
		s := w.standIn(t, "%s", limitedAt(level, app.addr, "egress: 100kB"))
		reason := []string{"egress cap of 100kB for " + limitLevels[level].owner, "engagement update"}

		// TCP, UDP and ICMP draw on one cap, to the byte.
		check(t, errors.Join(s.echo("tcp", app.addr+":7", make([]byte, 98_920)), s.echo("udp", app.addr+":7", make([]byte, 1000)), s.ping(app.addr, 10)))
		if err := s.echo("udp", app.addr+":7", []byte{0}); !errors.Is(err, syscall.EHOSTUNREACH) {
			t.Errorf("a datagram got %v, want it prohibited", err)
		}
		if err := s.ping(app.addr, 1); !errors.Is(err, syscall.EHOSTUNREACH) {
			t.Errorf("a ping got %v, want it prohibited", err)
		}
		if err := s.echo("tcp", app.addr+":7", []byte{0}); !errors.Is(err, syscall.ECONNRESET) {
			t.Errorf("a stream got %v, want it reset", err)
		}
		s.get("http://"+app.addr).refused(t, reason...)
		s.eachVersion(func(t *testing.T, s standIn) { s.get("https://"+app.addr).refused(t, reason...) })
		equal(t, "bytes", bytes.Load(), 98_920)
		equal(t, "requests", len(app.requests()), 0)
		for _, kind := range []string{"flow", "stream", "http"} {
			contains(t, s.awaitEvent(kind, func(e *firebreakv1.Event) bool { return e.GetVerdict() == "deny" }).GetReason(), reason...)
		}

		// A raised cap lets traffic go again, and stops a body part of the way through.
		s.update("%s", limitedAt(level, app.addr, "egress: 200kB"))
		s.get("https://" + app.addr).passed(t)
		s.eachVersion(func(t *testing.T, s standIn) {
			s.send(http.MethodPost, "https://"+app.addr, strings.Repeat("x", 150_000)).refused(t, "egress cap of 200kB")
		})
	})
}

func TestDatagramsBeyondTheBacklogAreReportedAsAnIncompleteScan(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	check(t, app.EchoUDP(7))
	g := w.guestFrom(t, "scope: {include: [%s]}\nlimits: {packets_per_second: 0.01}", app.name)
	// The look-up at the end shows that the backlog has not stopped the gateway, and that it has read them all.
	r := w.cli(t, "sandbox", "exec", g.GetId(), "--", "bash", "-c", fmt.Sprintf(
		"getent hosts %s; exec 3<>/dev/udp/%s/7; echo >&3; read <&3; for i in {1..100}; do echo >&3; done; getent hosts %[1]s", app.name, app.addr))
	equal(t, "its status", r.exit, 0)
	contains(t, r.stderr, "incomplete scan")
	var shed uint64
	for _, e := range g.events("flow") {
		if e.GetVerdict() == "shed" {
			contains(t, e.GetReason(), "faster than the engagement's limits allow")
			shed += e.GetCount()
		}
	}
	if shed != 100-16 && shed != 100-15 { // The first may not have given up its place yet.
		t.Fatalf("%d of 100 were shed, with room for 16", shed)
	}
	equal(t, "packets", received(t, app.Node), 1)

	g.update("scope: {include: [%s]}", app.name)
	eventually(t, func() error {
		if got := received(t, app.Node); got != 1+100-shed {
			return fmt.Errorf("%d packets came", got)
		}
		return nil
	})
}

func TestAScanUnderALimitFindsWhatADirectOneDoes(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	check(t, app.EchoUDP(7))
	s := w.standIn(t, "scope: {include: [%s]}\nlimits: {packets_per_second: 50}", app.addr)
	contains(t, s.run("nmap -n -Pn -sS -sU -pT:1-100,443,U:5-9 %s", app.addr),
		"99 closed tcp ports", "80/tcp  open", "443/tcp open", "7/udp   open", "4 closed udp ports")
}

func TestProbesThatAScannerGaveUpOnAreShedAndAClientWaits(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\nlimits: {connections_per_second: 0.01}", app.addr)
	s.get("http://" + app.addr).passed(t)
	client := s.begin(http.MethodGet, "https://"+app.addr, "")
	s.run("nmap -n -Pn -sS -p1-20 --max-retries 0 --min-rate 1000 %s", app.addr)
	eventually(t, func() error {
		var shed uint64
		for _, e := range s.events("flow") {
			if e.GetVerdict() == "shed" && strings.Contains(e.GetReason(), "probes faster than the engagement's limits allow") {
				shed += e.GetCount()
			}
		}
		if shed != 20 {
			return fmt.Errorf("%d were shed", shed)
		}
		return nil
	})
	s.update("scope: {include: [%s]}", app.addr)
	(<-client).passed(t)
}
