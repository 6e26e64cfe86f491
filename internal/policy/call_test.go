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
