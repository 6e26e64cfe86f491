package policy_test

import (
	"net/netip"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	web, webAt      = "web.replica.test", "198.18.129.1"
	db, dbAt        = "db.replica.test", "198.18.129.2"
	stub, stubAt    = "stub.test", "198.18.130.1"
	callback        = "abc." + guestnet.ListenerName
	realService     = "payments.test"
	realMailService = "mail.test"
)

// withReplicas has web, which may reach db; a virtual service and two real ones; and a host of each other channel.
func withReplicas(t *testing.T, rules string) *policy.Engagement {
	e := withChannels(t, rules, nil)
	e.Replicas = []policy.Replica{
		{Names: []scope.Name{web}, Rule: set(t, web).Rules()[0], Addr: netip.MustParseAddr(webAt), TCP: []uint16{80}, UDP: []uint16{53}, Peers: []scope.Name{db}},
		{Names: []scope.Name{db, "db"}, Rule: set(t, db).Rules()[0], Addr: netip.MustParseAddr(dbAt)},
	}
	for _, host := range []string{stub, realService, realMailService + ":25"} {
		terms := policy.Terms{Mode: policy.Allow, Mutating: policy.Hold, Opaque: policy.Hold, Hosts: set(t, host)}
		e.Services = append(e.Services, policy.Service{Host: terms.Hosts.Rules()[0], Terms: terms})
	}
	e.Services[0].Addr, e.Services[0].Mutating = netip.MustParseAddr(stubAt), policy.Allow
	return e
}

var targets = []policy.Origin{{Replica: web}, {Staging: true}}

func TestASandboxReachesOnlyAReplicasDeclaredPorts(t *testing.T) {
	e := withReplicas(t, "")
	check(t, e, flow(policy.Lookup, "", 0, web), "target allow")
	check(t, e, flow(policy.ICMP, webAt, 0), "target allow")
	check(t, e, flow(policy.UDP, webAt, 53), "target allow")
	checkAll(t, e, flow(policy.TCP, webAt, 80), map[string][]string{"target allow": {"GET /|Host: any.test"}, "target hold mutating": {"POST /"}})
	for _, f := range []policy.Flow{
		flow(policy.TCP, webAt, 53), flow(policy.UDP, webAt, 80), flow(policy.TCP, dbAt, 5432), flow(policy.ICMP, dbAt, 0), flow(policy.Lookup, "", 0, "db"),
	} {
		check(t, e, f, "target deny: declared ports")
	}
	check(t, withReplicas(t, "!"+web), flow(policy.TCP, webAt, 80), "target deny: excluded")
	check(t, withReplicas(t, "!http://"+web+"/admin/*"), asking(t, flow(policy.TCP, webAt, 80), "GET /admin/x|Host: any.test"), "target deny: excluded")
}

func TestAReplicaReachesOnlyItsPeers(t *testing.T) {
	e := withReplicas(t, "")
	for _, content := range []policy.Content{policy.Unseen, policy.Opaque, policy.Raw, policy.Passthrough} {
		check(t, e.As(policy.Origin{Replica: web}), holding(flow(policy.TCP, dbAt, 5432), content, "x"), "service allow")
	}
	for _, from := range []policy.Origin{{Replica: db}, {Replica: "gone.test"}, {Staging: true}} {
		check(t, e.As(from), flow(policy.TCP, webAt, 80), "forbidden deny: not one of its peers")
		check(t, e.As(from), flow(policy.Lookup, "", 0, web), "forbidden deny")
	}
	check(t, with(e, policy.ChannelService, policy.Terms{Mode: policy.Deny}).As(targets[0]), flow(policy.TCP, dbAt, 5432), "service deny")
}

func TestPromise10ATargetsRequestGoesToTheListenerOrAServiceOrWaits(t *testing.T) {
	for _, from := range targets {
		e := withReplicas(t, app+" 198.51.100.0/24").As(from)
		checkAll(t, e, via(callback), map[string][]string{"listener allow": {"GET /"}, "listener allow mutating": {"POST /"}})
		check(t, e, holding(port(via(callback), 25), policy.Opaque, "EHLO"), "listener allow")
		check(t, e, asking(t, flow(policy.TCP, stubAt, 443), "POST /"), "service allow mutating")
		check(t, e, flow(policy.TCP, stubAt, 22), "service deny")
		checkAll(t, e, via(realService), map[string][]string{
			"service allow": {"GET /"}, "service hold mutating": {"POST /"}, "service deny": {"GET /|Host: other.test"},
		})
		check(t, e, holding(port(plain(via(realMailService)), 25), policy.Opaque, ""), "service hold")

		// What a sandbox may reach is not the target's to reach.
		for _, name := range []scope.Name{app, "packages.test", "model.test", "other.test"} {
			check(t, e, asking(t, via(name), "GET /"), "target-egress hold")
		}
		check(t, e, asking(t, port(via(realService), 8443), "GET /"), "target-egress hold")
		check(t, e, asking(t, flow(policy.TCP, "198.51.100.7", 80), "GET /|Host: 198.51.100.7"), "target-egress hold")
		check(t, e, holding(flow(policy.TCP, "198.51.100.7", 6379), policy.Opaque, "PING"), "target-egress hold")
		check(t, e, holding(via("other.test"), policy.Raw, "x"), "target-egress deny")
		check(t, e, flow(policy.UDP, "198.51.100.7", 53), "target-egress deny")
		check(t, e, flow(policy.ICMP, "198.51.100.7", 0), "target-egress deny")
		check(t, e, flow(policy.TCP, guestnet.Board.String(), 80), "forbidden deny")

		with(e, policy.ChannelTargetEgress, policy.Terms{Mode: policy.Allow, Mutating: policy.Allow, Opaque: policy.Allow})
		check(t, e, asking(t, via("other.test"), "GET /"), "target-egress hold: never automatic")
		check(t, e, holding(via("other.test"), policy.Opaque, "x"), "target-egress hold: never automatic")
	}
}

func TestPromise25NoTargetReachesAPrivateOrForbiddenAddress(t *testing.T) {
	for _, from := range targets {
		e := withReplicas(t, "10.0.0.0/8 !203.0.113.9").As(from)
		e.Site.Own = []netip.Prefix{netip.MustParsePrefix("192.0.2.1/32")}
		for _, addr := range []string{"169.254.169.254", "127.0.0.1", "::ffff:169.254.169.254", "10.1.2.3", "fd00::1", "192.0.2.1", "198.18.129.200", guestnet.Tester.String()} {
			check(t, e, flow(policy.TCP, addr, 80), "forbidden deny")
			for _, name := range []scope.Name{realService, "other.test"} {
				check(t, e, resolved(asking(t, via(name), "GET /"), addr), "forbidden deny")
			}
		}
		check(t, e, resolved(asking(t, via(realService), "GET /"), "203.0.113.9"), "target deny: excluded")
	}
}

func TestPromise04NoOtherNameLeadsToAVirtualAddress(t *testing.T) {
	for _, from := range append(targets, policy.Origin{}) {
		e := withReplicas(t, app).As(from)
		for _, addr := range []string{webAt, dbAt, stubAt, guestnet.Board.String(), guestnet.Listener.String()} {
			check(t, e, flow(policy.Lookup, addr, 0, app), "forbidden deny")
			check(t, e, resolved(asking(t, via(realService), "GET /"), addr), "forbidden deny")
		}
		check(t, e, flow(policy.Lookup, "", 0, "other."+guestnet.Domain), "forbidden deny")
	}
}

func TestServicesAreNotForSandboxes(t *testing.T) {
	e := withReplicas(t, "")
	check(t, e, flow(policy.TCP, stubAt, 443), "forbidden deny")
	check(t, e, asking(t, via(realService), "GET /"), "internet hold")
	check(t, e, holding(via("other.test"), policy.Opaque, "x"), "internet deny")
	check(t, e, asking(t, flow(policy.TCP, guestnet.Board.String(), 80), "POST /"), "board allow mutating")
	check(t, e, holding(flow(policy.TCP, guestnet.Board.String(), 80), policy.Opaque, "x"), "board deny")
}

func TestPromise12ServicesSecretsAreTheTargetsAndNoPlaceGetsAny(t *testing.T) {
	e := withReplicas(t, app)
	for _, from := range append(targets, policy.Origin{}) {
		for name, want := range map[scope.Name]bool{realService: from.IsTarget(), "model.test": !from.IsTarget(), callback: false} {
			if got := e.As(from).Entrusts(asking(t, via(name), "GET /")); got != want {
				t.Errorf("%+v to %s is entrusted: %v", from, name, got)
			}
		}
		if e.As(from).Entrusts(asking(t, flow(policy.TCP, webAt, 80, web), "GET /|Host: "+web)) {
			t.Errorf("%+v may give a replica a secret", from)
		}
	}
}

func TestABuildHasTheToolingChannelAlone(t *testing.T) {
	e := withReplicas(t, app).As(policy.Origin{Build: true})
	check(t, e, asking(t, via("packages.test"), "GET /"), "tooling allow")
	for _, f := range []policy.Flow{
		ask(t, "GET /"), via("model.test"), via("other.test"), via(callback), flow(policy.Lookup, "", 0, app),
		flow(policy.TCP, webAt, 80), flow(policy.TCP, guestnet.Board.String(), 80),
	} {
		expect(t, e, f, policy.Deny, "tooling channel alone")
	}
}

func TestPromise17ATargetsHoldIsNotASandboxs(t *testing.T) {
	e := with(withReplicas(t, ""), policy.ChannelListener, policy.Terms{Opaque: policy.Hold})
	f := holding(port(plain(via(callback)), 4444), policy.Opaque, "x")
	check(t, e, f, "listener hold")
	check(t, e.As(targets[0]), f, "listener hold")
	if subjectOf(e, f).Group() == subjectOf(e.As(targets[0]), f).Group() {
		t.Error("one approval would release both")
	}
}

func TestAttachingIsOpaqueEvenIfItStartsAsHTTP(t *testing.T) {
	e := with(withReplicas(t, ""), policy.ChannelListener, policy.Terms{Opaque: policy.Hold})
	check(t, e, asking(t, port(plain(via(callback)), 4444), "POST /"), "listener hold mutating: may attach")
	check(t, e, asking(t, via(callback), webSocket), "listener hold mutating: may attach")
	check(t, e, asking(t, via(callback), "POST /"), "listener allow mutating")
}

func TestANameResolvesByItsNarrowestService(t *testing.T) {
	e := withReplicas(t, "")
	wide := set(t, "*.shop.test")
	narrow := set(t, app)
	e.Services = []policy.Service{
		{Host: wide.Rules()[0], Terms: policy.Terms{Mode: policy.Deny, Hosts: wide}}, {Host: narrow.Rules()[0], Terms: policy.Terms{Mode: policy.Allow, Hosts: narrow}},
	}
	check(t, e.As(targets[0]), flow(policy.Lookup, "", 0, app), "service allow")
	check(t, e.As(targets[0]), flow(policy.Lookup, "", 0, "other.shop.test"), "service deny")
}
