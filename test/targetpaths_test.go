package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// The promises about HTTP, streams and limits, on the paths that lead to and from a target.

// A way is one such path, for one subtest.
type way struct {
	standIn
	// host returns the nth of two servers at its far end, which serves nothing yet.
	host func(n int) site
	// allow lets any request pass to some hosts, in a file that has more.
	allow func(more string, hosts ...site)
}

// asServices declares hosts as real services.
func asServices(hosts []site) string {
	var list []string
	for _, h := range hosts {
		list = append(list, "{host: "+h.name+", mutating: auto}")
	}
	return "services: [" + strings.Join(list, ", ") + "]\n"
}

func TestPromises06To23HoldToAndFromAReplica(t *testing.T) {
	w := twoHosts(t)
	const replicas = `replicas:
  - {name: one.replica.test, template: base, ports: [80, 443], node_labels: {name: host1}, ready: {command: "true"}}
  - {name: two.replica.test, template: base, ports: [80, 443], node_labels: {name: host2}, ready: {command: "true"}}
`
	names := []string{"one.replica.test", "two.replica.test"}
	set := w.replicasFrom(t, replicas)
	agent := w.createOn(t, "host2", &firebreakv1.CreateSandboxRequest{Engagement: set.engagement}).standIn()
	in := func(t *testing.T) replicaSet { return replicaSet{t, w, set.engagement, set.branch} }

	t.Run("ToAReplica", func(t *testing.T) {
		open := func(t *testing.T) way {
			s := agent.over(t, lab.HTTP1)
			return way{s, func(n int) site {
				_, h := in(t).serving(names[n])
				return h
			}, func(more string, _ ...site) { s.update("%s", replicas+"channels: {target: {mutating: auto}}\n"+more) }}
		}
		t.Run("06And07", func(t *testing.T) { noHostLeadsPastAReplica(t, open(t)) })
		t.Run("22", func(t *testing.T) {
			p := open(t)
			app := w.wireOn(t, p.host(0))
			for _, mode := range testenv.Size([]string{"auto"}, []string{"auto", "manual"}) {
				p.update(replicas+"channels: {target: {mutating: %s}}", mode)
				oddRequestsArrive(t, p.standIn, mode, map[string]*wire{app.name: app})
			}
		})
		holdOnEveryWay(t, open)
	})
	t.Run("ToAService", func(t *testing.T) {
		replica := in(t).replica(names[0]).standIn()
		holdTowardsServices(t, replica, replicas)
	})
}

func TestPromises06To23HoldInsideAConnect(t *testing.T) {
	t.Parallel()
	s := forwarding(t).stage(t, "")
	holdTowardsServices(t, s.connecting(), fmt.Sprintf("staging: {sources: [%s], proxy_secret: %s}\n", s.host.addr, s.secret()))
}

// noHostLeadsPastAReplica shows that a replica is a dedicated target: it gets whatever is sent to it, and
// nobody else does, unless the name that is asked for is excluded.
func noHostLeadsPastAReplica(t *testing.T, p way) {
	app, other, decoy := p.w.wireOn(t, p.host(0)), p.w.siteOn(t, p.host(1), nil), p.w.site(t, nil)
	p.denyEveryHold()
	p.allow("scope: {include: [" + decoy.name + "]}")
	anyHostArrives(t, p.standIn, app, other.name)
	for _, name := range []string{other.name, decoy.name} {
		p.aimedAt(app.addr, lab.HTTP1).get("https://" + name).passed(t)
	}
	equal(t, "connections to the other replica", other.plain.Connections()+other.secure.Connections(), 0)
	for _, scheme := range webSchemes {
		p.dialFramed(scheme, other.name).get("/", decoy.name).passed(t)
	}
	untouched(t, decoy.Node)
	p.get(decoy.url("/")).passed(t)

	p.allow("scope: {exclude: [" + decoy.name + "]}")
	before := len(other.requests())
	for _, scheme := range webSchemes {
		c, streams := talkOn(p.dialWeb(scheme, other.name)), p.dialFramed(scheme, other.name)
		c.ask(plainGet("/", other.name)).passed(t)
		c.ask(plainGet("/", decoy.name)).denied(t, "excluded by")
		streams.get("/", other.name).passed(t)
		streams.get("/", decoy.name).denied(t, "excluded by")
	}
	for _, version := range httpVersions {
		p.aimedAt(other.addr, version).get(decoy.url("/"), "Host", other.name).stopped(t, "an excluded SNI")
	}
	equal(t, "requests at the replica", len(other.requests())-before, 4)
}

// holdTowardsServices takes a target, and the part of its file that makes it one.
func holdTowardsServices(t *testing.T, target standIn, file string) {
	w := target.w
	open := func(t *testing.T) way {
		s := target.over(t, lab.HTTP1)
		return way{s, func(int) site { return w.bareSite(t) }, func(more string, hosts ...site) { s.update("%s", file+asServices(hosts)+more) }}
	}
	t.Run("06", func(t *testing.T) {
		p, f := open(t), w.front(t)
		p.denyEveryHold()
		p.allow("", f.site)
		for _, at := range []string{f.name, f.addr} {
			f.askForNeighbour(p.standIn, at, func(a answer, what string) { a.stopped(t, what) })
		}
		p.eachVersion(func(t *testing.T, s standIn) { s.get(f.url("/")).passed(t) })
		f.onlyItsOwn(t)

		p.allow("", f.site, site{name: f.neighbour})
		equal(t, "the control", p.get("https://"+f.neighbour).passed(t), "hello from "+f.neighbour)
	})
	t.Run("07", func(t *testing.T) {
		p, app, f := open(t), w.wire(t), w.front(t)
		p.denyEveryHold()
		p.allow("", app.site, f.site)
		everyRequestAgrees(t, p.standIn, app, f.neighbour)
		everyStreamAgrees(t, p.standIn, f)
	})
	holdOnEveryWay(t, open)
}

func holdOnEveryWay(t *testing.T, open func(*testing.T) way) {
	run := func(name string, test func(*testing.T, way)) { t.Run(name, func(t *testing.T) { test(t, open(t)) }) }
	run("08", func(t *testing.T, p way) {
		one, two := p.w.wireOn(t, p.host(0)), p.w.siteOn(t, p.host(1), nil)
		p.denyEveryHold()
		adminIsExcluded(t, p.standIn, one, two, func(exclude string) { p.allow("scope: {"+exclude+"}", one.site, two) })
	})
	run("18", func(t *testing.T, p way) {
		const rate, n = 20, 30
		app := p.w.siteOn(t, p.host(0), nil)
		p.allow(fmt.Sprintf("limits: {requests_per_second: %d}", rate), app)
		paced(t, rate, 500*time.Millisecond, n, 0, app.plain.Count, func() error {
			return together(n, n, func(int) error { return p.get("http://" + app.name).failure() })
		})
	})
	run("23WebSocket", func(t *testing.T, p way) {
		app := p.w.siteOn(t, p.host(0), greetAndEcho)
		p.allow("", app)
		socketsEcho(t, p.standIn, app.name)
	})
	run("23GRPC", func(t *testing.T, p way) {
		app := p.host(0)
		p.allow("", app)
		grpcWorks(t, p.standIn, app, 80)
	})
	run("23ServerSentEvents", func(t *testing.T, p way) {
		next := make(ticker, 1)
		app := p.w.siteOn(t, p.host(0), next)
		p.allow("", app)
		next.eventsArrive(p.standIn, "http://"+app.name, app.url("/"))
	})
}
