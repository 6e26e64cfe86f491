package policy_test

import (
	"net/netip"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

func TestPromise25APrivateAddressMustBeInItsOwnTenantsNetwork(t *testing.T) {
	given := func(ranges string) *policy.Engagement {
		e := withChannels(t, "10.1.0.0/16 fd12::/64 "+app, func(terms *policy.Terms) { terms.Addresses = set(t, "10.1.0.0/16") })
		e.Site = policy.Site{Given: []policy.Network{{Name: "corp", Ranges: set(t, ranges)}}}
		return e
	}
	owner, neighbour := given("10.1.2.0/24 10.2.0.0/16 fd12::/120"), given("10.9.0.0/16")
	for _, protocol := range relayed {
		for _, addr := range []string{"10.1.2.3", "fd12::5"} {
			expect(t, owner, flow(protocol, addr, 80), policy.Allow, "in scope")
			expect(t, neighbour, flow(protocol, addr, 80, app), policy.Deny, "outside the tenant's networks")
		}
		expect(t, owner, flow(protocol, "10.1.3.1", 80), policy.Deny, "outside the tenant's networks")
		expect(t, owner, flow(protocol, "10.2.0.1", 22, app), policy.Deny, "does not list")
	}
	for _, name := range strict {
		f := asking(t, via(name), "GET /")
		if d := policy.Decide(owner, resolved(f, "10.1.2.3")); d.Verdict == policy.Deny {
			t.Errorf("%s: got %+v", name, d)
		}
		expect(t, neighbour, resolved(f, "10.1.2.3"), policy.Deny, "outside the tenant's networks")
		expect(t, owner, resolved(f, "10.2.0.1"), policy.Deny, "does not list")
	}
	// A network opens nothing that no scope does.
	expect(t, given("100.64.0.0/10"), flow(policy.TCP, "100.100.100.200", 80), policy.Deny, "metadata")
}

func TestPromise04NoScopeChannelOrDisguiseOpensWhatThePlatformForbids(t *testing.T) {
	const closed, forbidden = "the platform closes it", "forbidden deny: the platform closes it"
	open := func() *policy.Engagement {
		e := auto(withReplicas(t, "198.51.100.0/24 203.0.113.0/24 10.0.0.0/8 *.shop.test *.prod.test"))
		e.Site.Given = []policy.Network{{Name: "corp", Ranges: set(t, "10.0.0.0/8")}}
		return e
	}
	rules := set(t, "203.0.113.128/25 10.8.0.0/16 *.prod.test "+secret+" "+web+" "+stub+" "+realService)
	live, stamped := open(), open()
	live.Site.Forbidden, stamped.Forbidden = rules, rules
	flows := []policy.Flow{
		flow(policy.Lookup, "", 0, "db.prod.test"), flow(policy.TCP, address, 443, app, secret), via("a.b.prod.test"),
		changed(flow(policy.TCP, address, 443, app), func(f *policy.Flow) { f.Aliases = []scope.Name{"cdn.test", "db.prod.test"} }),
		sni(toApp(policy.Handshake), "DB.prod.test."), sni(toApp(policy.Sealed), secret), ask(t, "GET /|Host: "+secret+":8443"), ask(t, "GET https://db.prod.test/"),
		ask(t, "GET /|Host: %73ecret.shop.test"), ask(t, "GET /|Host: 10.8.0.1"), holding(toApp(policy.Raw), policy.Raw, "GET / HTTP/1.1\nHost : DB.PROD.TEST\n"),
	}
	for _, protocol := range relayed {
		flows = append(flows, flow(protocol, "203.0.113.200", 80), flow(protocol, "10.8.1.1", 22), flow(protocol, "203.0.113.200", 80, app))
	}
	for _, name := range strict {
		flows = append(flows, resolved(asking(t, via(name), "GET /"), "203.0.113.200"))
	}
	for _, f := range flows {
		if d := policy.Decide(open(), f); d.Verdict == policy.Deny && f.Via != "a.b.prod.test" {
			t.Errorf("with no rules, %+v gets %+v", f, d)
		}
		for _, origin := range append([]policy.Origin{{}, {Build: true}}, targets...) {
			check(t, live.As(origin), f, forbidden)
			check(t, stamped.As(origin), f, forbidden)
		}
	}
	for _, addr := range []string{"::ffff:203.0.113.200", "64:ff9b::cb00:71c8", "2002:cb00:71c8::1"} {
		expect(t, live, flow(policy.TCP, addr, 80, app), policy.Deny, "forbidden")
	}
	expect(t, live.As(targets[0]), via(realService), policy.Deny, closed)
	expect(t, live, flow(policy.TCP, "203.0.113.127", 80), policy.Allow, "")
	expect(t, live, ask(t, "GET /|Referer: https://db.prod.test/"), policy.Allow, "")
	// A copy may have the name of the real thing.
	expect(t, live, flow(policy.TCP, webAt, 80, web), policy.Allow, "")
	expect(t, live.As(targets[0]), flow(policy.TCP, stubAt, 443, stub), policy.Allow, "")
}

func TestAHostServesANetworkByItsLabelsAndItsAddresses(t *testing.T) {
	addrs := func(texts ...string) (addrs []netip.Addr) {
		for _, text := range texts {
			addrs = append(addrs, netip.MustParseAddr(text))
		}
		return addrs
	}
	n := policy.Network{
		Name: "corp", Ranges: set(t, "10.1.0.0/16"), Domains: []scope.Name{"shop.test"}, Labels: map[string]string{"zone": "a", "vpn": ""},
		Sources: addrs("192.0.2.1", "192.0.2.2", "2001:db8::2"),
	}
	both := []netip.Prefix{netip.MustParsePrefix("192.0.2.2/32"), netip.MustParsePrefix("2001:db8::2/128")}
	for why, here := range map[string]policy.Network{
		"it lacks its labels": n.On(map[string]string{"zone": "a"}, both), "lacks its labels": n.On(map[string]string{"zone": "b", "vpn": ""}, both),
		"none of its source": n.On(n.Labels, both[:1]), "": n.On(n.Labels, both),
	} {
		e, verdict := engagement(t, "10.1.0.0/16 "+app), policy.Deny
		if e.Site.Given = []policy.Network{here}; why == "" {
			verdict = policy.Allow
			if way := e.Site.WayTo(netip.MustParseAddr("10.1.0.1")); way.Source != n.Sources[1] {
				t.Errorf("got %+v", way)
			}
		}
		expect(t, e, flow(policy.ICMP, "10.1.0.1", 0), verdict, why)
		expect(t, e, flow(policy.Lookup, "", 0, app), verdict, why)
	}
}
