package policy

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestPromise26TheControlPlaneCallsNoForbiddenOrUnlistedAddress(t *testing.T) {
	own := []netip.Prefix{netip.MustParsePrefix("192.0.2.2/32"), netip.MustParsePrefix("10.0.0.2/32")}
	for _, c := range []struct {
		addr, listed string
		noNetworks   bool
		refusal      string
	}{
		{addr: "203.0.113.5"},
		{addr: "2001:db8::5", noNetworks: true},
		{addr: "10.1.2.3", listed: "10.1.0.0/16"},
		{addr: "fd12::5", listed: "fd12::5"},
		{addr: "10.1.2.3", refusal: "does not list"},
		{addr: "100.64.0.1", listed: "10.1.0.0/16", refusal: "does not list"},
		{addr: "fd12::5", refusal: "does not list"},
		{addr: "172.16.0.1", listed: "172.0.0.0/8", refusal: "does not list"},
		{addr: "10.1.2.3", listed: "10.1.2.3", noNetworks: true, refusal: "outside the tenant's networks"},
		{addr: "192.0.2.2", listed: "192.0.2.2", refusal: "a Firebreak host"},
		{addr: "10.0.0.2", listed: "10.0.0.0/8", refusal: "a Firebreak host"},
		{addr: "169.254.169.254", listed: "169.254.169.254", refusal: "metadata"},
		{addr: "100.100.100.200", listed: "100.64.0.0/10", refusal: "metadata"},
		{addr: "fd00:ec2::254", listed: "fd00:ec2::254", refusal: "metadata"},
		{addr: "127.0.0.1", listed: "127.0.0.1", refusal: "loopback"},
		{addr: "0.0.0.0", refusal: "the local host"},
		{addr: "::", refusal: "forbidden"},
		{addr: "::ffff:10.1.2.3", refusal: "IPv4 inside IPv6"},
		{addr: "64:ff9b::a9fe:a9fe", refusal: "IPv4 inside IPv6"},
		{addr: "198.18.0.1", refusal: "a sandbox or gateway"},
	} {
		site, listed := Site{Own: own}, scope.NewSet()
		if !c.noNetworks {
			site.Networks = AllPrivateNetworks()
		}
		if c.listed != "" {
			rule, err := scope.ParseInclude(c.listed)
			testenv.Check(t, err)
			listed = scope.NewSet(rule)
		}
		if d := DecideCall(site, listed, netip.MustParseAddr(c.addr)); d.Allowed() != (c.refusal == "") || !strings.Contains(d.Reason, c.refusal) {
			t.Errorf("%+v: got %+v", c, d)
		}
	}
}

func TestPromise26TheControlPlaneKeepsToThePlatformsRulesAndNetworks(t *testing.T) {
	set := func(texts ...string) scope.Set {
		var rules []scope.Rule
		for _, text := range texts {
			rule, err := scope.ParseHosts(text)
			testenv.Check(t, err)
			rules = append(rules, rule)
		}
		return scope.NewSet(rules...)
	}
	site := Site{Forbidden: set("203.0.113.128/25", "10.1.9.0/24", "*.prod.test"), Given: []Network{
		{Name: "near", Ranges: set("10.1.0.0/16")},
		{Name: "far", Ranges: set("10.2.0.0/16", "198.51.100.0/24"), Domains: []scope.Name{"far.test"}, Unserved: "it lacks its labels"},
	}}
	for addr, refusal := range map[string]string{
		"203.0.113.5": "", "10.1.2.3": "", "203.0.113.200": "the platform closes", "10.1.9.1": "the platform closes",
		"10.2.0.1": "does not serve", "198.51.100.1": "does not serve", "10.3.0.1": "outside the tenant's networks",
	} {
		if d := DecideCall(site, set("10.0.0.0/8"), netip.MustParseAddr(addr)); d.Allowed() != (refusal == "") || !strings.Contains(d.Reason, refusal) {
			t.Errorf("%s: got %+v", addr, d)
		}
	}
	for name, allowed := range map[scope.Name]bool{"hooks.test": true, "hooks.prod.test": false, "hooks.far.test": false} {
		if DecideCallLookup(site, name).Allowed() != allowed || DecideCall(site, set(), netip.MustParseAddr("203.0.113.5"), name).Allowed() != allowed {
			t.Errorf("%s: want allowed to be %v", name, allowed)
		}
	}
}
