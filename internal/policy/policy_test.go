package policy_test

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Metadata and private addresses are tested here alone. No packet is ever addressed to one.

var now = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// engagement reads rules separated by spaces, with "!" before an exclusion. It uses the more
// lenient parser for both, so that Decide is tested on rules that should never have got in. But an
// included path has a meaning of its own.
func engagement(t *testing.T, rules string) *policy.Engagement {
	t.Helper()
	var include, exclude []scope.Rule
	for text := range strings.FieldsSeq(rules) {
		text, excluded := strings.CutPrefix(text, "!")
		rule, err := scope.ParseExclude(text)
		if rule.HasPath() && !excluded {
			rule, err = scope.ParseInclude(text)
		}
		if err != nil {
			t.Fatalf("%s: %v", text, err)
		}
		if excluded {
			exclude = append(exclude, rule)
		} else {
			include = append(include, rule)
		}
	}
	return &policy.Engagement{
		Expires: now.Add(time.Hour), Include: scope.NewSet(include...), Exclude: scope.NewSet(exclude...),
		Site: policy.Site{Networks: policy.AllPrivateNetworks()},
	}
}

func flow(protocol policy.Protocol, addr string, port uint16, names ...scope.Name) policy.Flow {
	a, _ := netip.ParseAddr(addr)
	return policy.Flow{Time: now, Protocol: protocol, Addr: a, Port: port, Names: names}
}

func expect(t *testing.T, e *policy.Engagement, f policy.Flow, verdict policy.Verdict, reason string) {
	t.Helper()
	if d := policy.Decide(e, f); d.Verdict != verdict || !strings.Contains(d.Reason, reason) {
		t.Errorf("Decide(%+v) = %+v; want %s because of %q", f, d, verdict, reason)
	}
}

var relayed = []policy.Protocol{policy.TCP, policy.UDP, policy.ICMP, policy.Lookup}

func TestPortsProtocolsAndExclusions(t *testing.T) {
	e := engagement(t, "198.51.100.0/28 203.0.113.5:5432 https://app.shop.test *.api.shop.test "+
		"!198.51.100.9 !198.51.100.2:22 !https://198.51.100.3 !old.api.shop.test !v2.api.shop.test:22")
	expect(t, e, flow(policy.TCP, "198.51.100.15", 1), policy.Allow, "198.51.100.0/28")
	expect(t, e, flow(policy.TCP, "198.51.100.16", 1), policy.Deny, "not in scope")
	expect(t, e, flow(policy.Other, "198.51.100.1", 0), policy.Deny, "only TCP")
	for _, p := range relayed {
		expect(t, e, flow(p, "198.51.100.9", 80), policy.Deny, "excluded by 198.51.100.9")
	}
	expect(t, e, flow(policy.TCP, "198.51.100.2", 22), policy.Deny, "excluded")
	expect(t, e, flow(policy.TCP, "198.51.100.2", 23), policy.Allow, "")
	expect(t, e, flow(policy.ICMP, "198.51.100.2", 0), policy.Allow, "")
	expect(t, e, flow(policy.UDP, "198.51.100.3", 443), policy.Deny, "excluded")

	expect(t, e, flow(policy.UDP, "203.0.113.5", 5432), policy.Allow, "")
	expect(t, e, flow(policy.TCP, "203.0.113.5", 22), policy.Deny, "other ports")
	expect(t, e, flow(policy.ICMP, "203.0.113.5", 0), policy.Deny, "other ports")

	expect(t, e, flow(policy.TCP, "203.0.113.7", 443, "app.shop.test"), policy.Allow, "https://app.shop.test")
	expect(t, e, flow(policy.UDP, "203.0.113.7", 443, "app.shop.test"), policy.Deny, "other ports")
	expect(t, e, flow(policy.TCP, "203.0.113.7", 443), policy.Deny, "not in scope")

	expect(t, e, flow(policy.Lookup, "", 0, "old.api.shop.test"), policy.Deny, "excluded")
	expect(t, e, flow(policy.Lookup, "", 0, "v2.api.shop.test"), policy.Allow, "")
	expect(t, e, flow(policy.TCP, "203.0.113.8", 22, "v1.api.shop.test", "v2.api.shop.test"), policy.Deny, "excluded")
}

func TestExpiry(t *testing.T) {
	e := engagement(t, "198.51.100.1")
	f := flow(policy.TCP, "198.51.100.1", 80)
	f.Time = e.Expires.Add(-time.Nanosecond)
	expect(t, e, f, policy.Allow, "")
	f.Time = e.Expires
	expect(t, e, f, policy.Deny, "expired")
}

func TestPromise02NamesAreCanonicalisedOnce(t *testing.T) {
	e := engagement(t, "shop.test bücher.test 2001:db8::1")
	for text, want := range map[string]bool{
		"SHOP.test": true, "shop.test.": true, "shop.test:8443": true, "ｓｈｏｐ.test": true,
		"xn--bcher-kva.test": true, "BÜCHER.test": true, "[2001:DB8::1]:80": true,
		"https://other.test@shop.test/": true, "https://a:b@shop.test:444/x": true,
		"https://shop.test@other.test/": false, "https://other.test/shop.test": false,
		"https://other.test#@shop.test": false, "https://other.test?@shop.test": false,
		`https://other.test\@shop.test`: false, "myshop.test": false, "shop.test.other.test": false,
		"shop.test..": false, "shоp.test": false, "shop.test\x00.other.test": false, "shop%2etest": false,
	} {
		d, err := scope.ParseDestination(text)
		if got := err == nil && policy.Decide(e, policy.FlowTo(d, now)).Allowed(); got != want {
			t.Errorf("%q in scope = %v (%v)", text, got, err)
		}
	}
}

func TestPromise03AddressesInDisguise(t *testing.T) {
	e := engagement(t, "198.51.100.0/24 ::/0 !198.51.100.9")
	expect(t, e, flow(policy.TCP, "2001:db8::1", 80), policy.Allow, "")
	for _, addr := range []string{
		"::ffff:198.51.100.9", "::198.51.100.9", "::ffff:0:198.51.100.9", "64:ff9b::198.51.100.9",
		"64:ff9b:1:c633:64:900::", "2002:c633:6409::1", "2001:0:c633:6409::39cc:9bf6", "::ffff:169.254.169.254",
	} {
		expect(t, e, flow(policy.TCP, addr, 80), policy.Deny, "forbidden")
	}
	for _, text := range []string{"3325256713", "0xc6336409", "0306.063.0144.011", "198.51.100.09", "0xc6.0x33.0x64.0x9", "198.51.25609", "198.51.100.9."} {
		if d, err := scope.ParseDestination(text); err == nil {
			t.Errorf("%q was read as %+v", text, d)
		}
		if _, err := scope.ParseExclude(text); err == nil {
			t.Errorf("%q was accepted as a rule", text)
		}
	}
	for _, text := range []string{"64:ff9b::198.51.100.9", "2002:c633:6409::/48"} {
		if _, err := scope.ParseExclude(text); err == nil {
			t.Errorf("%q was accepted as a rule", text)
		}
	}
	mapped, err := scope.ParseDestination("[::ffff:198.51.100.9]:80")
	if err != nil {
		t.Fatal(err)
	}
	expect(t, e, policy.FlowTo(mapped, now), policy.Deny, "excluded by 198.51.100.9")
}

func TestPromise04NoScopeOrNameOpensAForbiddenAddress(t *testing.T) {
	for _, addr := range []string{
		"169.254.169.254", "169.254.170.2", "100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254",
		"fd20:ce::254", "fe80::1", "127.0.0.1", "127.8.8.8", "::1", "0.0.0.0", "::", "224.0.0.251", "ff02::1",
		"255.255.255.255", "198.18.0.1", "198.19.255.255", "fd46:6972:6562::2", "fec0::1", "192.0.2.2",
	} {
		e := engagement(t, "app.shop.test "+addr)
		e.Site.Own = []netip.Prefix{netip.MustParsePrefix("192.0.2.2/32")}
		for _, p := range relayed {
			f := flow(p, addr, 80, "app.shop.test")
			expect(t, e, f, policy.Deny, "forbidden")
			if channel := policy.Decide(e, f).Channel; channel != policy.ChannelForbidden {
				t.Errorf("%s is on channel %s", addr, channel)
			}
		}
	}
	e := engagement(t, "app.shop.test !203.0.113.9")
	expect(t, e, flow(policy.Lookup, "203.0.113.9", 0, "app.shop.test"), policy.Deny, "excluded")
	expect(t, e, flow(policy.TCP, "203.0.113.9", 80, "app.shop.test"), policy.Deny, "excluded")
}

func TestPromise16AnEmptyScopeAllowsNothing(t *testing.T) {
	for _, e := range []*policy.Engagement{{}, engagement(t, ""), engagement(t, "!198.51.100.9")} {
		for _, p := range relayed {
			expect(t, e, flow(p, "198.51.100.1", 80, "shop.test"), policy.Deny, "")
		}
	}
	expect(t, engagement(t, "198.51.100.1"), policy.Flow{Time: now, Protocol: policy.TCP}, policy.Deny, "")
}

func TestPromise25PrivateAddressesMustBeListed(t *testing.T) {
	for addr, wider := range map[string]string{
		"10.1.2.3": "8.0.0.0/6", "172.16.0.1": "172.0.0.0/8", "172.31.255.255": "172.0.0.0/8",
		"192.168.1.1": "192.128.0.0/9", "100.64.0.1": "100.0.0.0/8", "fd12::1": "f800::/5",
	} {
		for _, p := range relayed {
			f := flow(p, addr, 80, "app.shop.test")
			expect(t, engagement(t, "app.shop.test"), f, policy.Deny, "does not list")
			expect(t, engagement(t, wider), f, policy.Deny, "does not list")

			listed := engagement(t, addr)
			expect(t, listed, f, policy.Allow, "")
			listed.Site.Networks = nil
			expect(t, listed, f, policy.Deny, "tenant's networks")
		}
	}
	e := engagement(t, "app.shop.test 10.1.2.3:443")
	expect(t, e, flow(policy.TCP, "10.1.2.3", 443, "app.shop.test"), policy.Allow, "")
	expect(t, e, flow(policy.TCP, "10.1.2.3", 22, "app.shop.test"), policy.Deny, "other ports")
	expect(t, engagement(t, "app.shop.test"), flow(policy.TCP, "172.32.0.1", 80, "app.shop.test"), policy.Allow, "")
}
