package policy_test

import (
	"net/netip"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// strict has a host of each channel but the target's.
var strict = map[policy.Channel]scope.Name{
	policy.ChannelTooling: "packages.test", policy.ChannelDependency: "sso.test", policy.ChannelModel: "model.test", policy.ChannelInternet: "other.test",
}

// withChannels lists those hosts and makes the internet manual, and then changes the terms of each channel.
func withChannels(t *testing.T, rules string, change func(*policy.Terms)) *policy.Engagement {
	e := engagement(t, rules)
	for channel, name := range strict {
		terms := policy.Terms{Hosts: set(t, string(name))}
		if channel == policy.ChannelInternet {
			terms = policy.Terms{Mode: policy.Hold}
		}
		if change != nil {
			change(&terms)
		}
		with(e, channel, terms)
	}
	return e
}

func resolved(f policy.Flow, addr string) policy.Flow {
	return changed(f, func(f *policy.Flow) { f.Addr = netip.MustParseAddr(addr) })
}

const (
	gitFetch  = "|Content-Type: application/x-git-upload-pack-request"
	webSocket = "GET /|Upgrade: websocket"
)

func TestEachChannelsDefaults(t *testing.T) {
	e := withChannels(t, app, nil)
	checkAll(t, e, via("packages.test"), map[string][]string{
		"tooling allow": {"GET /simple/", "HEAD /", "GET /a.git/info/refs?service=git-upload-pack", "POST /a.git/git-upload-pack" + gitFetch + "||0000"},
		"tooling hold mutating": {
			"POST /upload", "PUT /a", "OPTIONS /", "TRACE /", "GET /||data", webSocket, "POST /a.git/git-receive-pack" + gitFetch, "POST /a.git/git-upload-pack",
			"PUT /a.git/git-upload-pack" + gitFetch, "POST /a.git/git-upload-pack?service=git-receive-pack" + gitFetch, "POST /upload;/git-upload-pack%00x/.." + gitFetch,
			"POST /upload%3f/git-upload-pack" + gitFetch, "POST /a.git/git-upload-pack|X-Original-URL: /upload" + gitFetch,
		},
		"tooling hold mutating (override)": {"GET /?_method=PUT"},
	})
	checkAll(t, e, via("model.test"), map[string][]string{"model allow": {"GET /v1/models"}, "model allow mutating": {"POST /v1/messages||{}"}})
	checkAll(t, e, via("other.test"), map[string][]string{"internet hold": {"GET /"}, "internet hold mutating": {"POST /"}})
	check(t, engagement(t, app), via("other.test"), "internet deny: not in scope")

	with(e, policy.ChannelDependency, policy.Terms{Hosts: set(t, "sso.test fonts.test"), Paths: set(t, "https://sso.test/login/*")})
	checkAll(t, e, via("sso.test"), map[string][]string{
		"dependency allow": {"GET /any", "OPTIONS /any", "POST /login/password||a=b"},
		"dependency hold mutating": {
			"POST /users", "POST /login/../users", "POST /login/%2e%2e/users", "GET /login/x|Upgrade: websocket", "POST /a.git/git-upload-pack" + gitFetch,
		},
		"dependency hold mutating (override)": {"POST /login/x" + form + "||_method=DELETE"},
	})
	check(t, e, asking(t, via("fonts.test"), "POST /login/password"), "dependency hold mutating")
	check(t, e, asking(t, plain(via("sso.test")), "POST /login/password"), "dependency hold mutating")
}

func TestEachChannelsModes(t *testing.T) {
	for channel, name := range strict {
		c, get, post := string(channel), asking(t, via(name), "GET /"), asking(t, via(name), "POST /v1/messages")
		lookup := flow(policy.Lookup, "", 0, name)

		e := withChannels(t, app, func(terms *policy.Terms) { terms.Mode = policy.Hold })
		check(t, e, lookup, c+" allow")
		check(t, e, via(name), c+" allow") // Only so far as to hear the request.
		check(t, e, get, c+" hold: is manual")
		check(t, e, post, c+" hold mutating")

		e = withChannels(t, app, func(terms *policy.Terms) { terms.Mode, terms.Mutating = policy.Hold, policy.Deny })
		check(t, e, get, c+" hold")
		check(t, e, post, c+" deny")

		e = withChannels(t, app, func(terms *policy.Terms) { terms.Mode = policy.Deny })
		for _, f := range []policy.Flow{lookup, via(name), get} {
			check(t, e, f, c+" deny")
		}
	}
	e := with(engagement(t, app), policy.ChannelInternet, policy.Terms{Mode: policy.Allow, Mutating: policy.Allow})
	check(t, e, asking(t, via("other.test"), "GET /"), "internet hold: never automatic")
}

func TestPromise07OtherChannelsTakeOnlyHTTPThatAgrees(t *testing.T) {
	e := withChannels(t, app, func(terms *policy.Terms) { terms.Opaque = policy.Allow })
	for channel, name := range strict {
		deny := string(channel) + " deny"
		e.Dedicated, e.Passthrough = set(t, string(name)), set(t, string(name))
		checkAll(t, e, via(name), map[string][]string{deny + ": do not agree": {"GET /|Host: " + app, "GET /|No-Host:", "GET https://" + app + "/"}})
		check(t, e, asking(t, sni(via(name), app), "GET /"), deny+": do not agree")
		check(t, e, asking(t, sni(via(name), ""), "GET /"), deny+": do not agree")
		check(t, e, asking(t, resolved(plain(via(name)), address), "GET /|Host: "+address), deny+": do not agree")
		for _, content := range []policy.Content{policy.Hello, policy.Raw, policy.Sealed, policy.Opaque, policy.Passthrough} {
			check(t, e, holding(via(name), content, ""), deny+": well-formed HTTP")
		}
		for _, protocol := range []policy.Protocol{policy.UDP, policy.ICMP} {
			check(t, e, changed(via(name), func(f *policy.Flow) { f.Protocol = protocol }), deny)
		}
	}
}

func TestAListingIsNoWiderThanItIsWritten(t *testing.T) {
	e := with(engagement(t, app+" !https://packages.test/private/*"), policy.ChannelTooling,
		policy.Terms{Hosts: set(t, "packages.test git.test:8443 https://files.test/pub/* 203.0.113.5")})
	check(t, e, asking(t, plain(via("packages.test")), "GET /"), "tooling allow")
	check(t, e, port(via("packages.test"), 22), "tooling deny: listed ports")
	check(t, e, asking(t, via("packages.test"), "GET /x/../private/a"), "tooling deny: excluded")
	check(t, e, port(via("git.test"), 8443), "tooling allow")
	check(t, e, via("git.test"), "tooling deny: listed ports")
	checkAll(t, e, via("files.test"), map[string][]string{"tooling allow": {"GET /pub/a"}, "tooling deny: other URLs": {"GET /a", "GET /pub/../a"}})
	check(t, e, asking(t, port(plain(via("files.test")), 443), "GET /pub/a"), "tooling deny: other URLs")
	checkAll(t, e, flow(policy.TCP, "203.0.113.5", 80), map[string][]string{"tooling allow": {"GET /|Host: 203.0.113.5"}, "tooling deny": {"GET /|Host: packages.test"}})
	check(t, e, flow(policy.TCP, "203.0.113.5", 22), "internet deny")
	check(t, e, flow(policy.UDP, "203.0.113.5", 443), "internet deny")
}

func TestTheNarrowestRuleGivesANameItsChannel(t *testing.T) {
	e := engagement(t, "*.shop.test lab.cdn.shop.test www.saas.test *.both.test")
	with(e, policy.ChannelDependency, policy.Terms{Hosts: set(t, "sso.shop.test *.cdn.shop.test *.saas.test *.both.test twice.test")})
	with(e, policy.ChannelModel, policy.Terms{Hosts: set(t, "twice.test")})
	for name, want := range map[scope.Name]policy.Channel{
		app: policy.ChannelTarget, "lab.cdn.shop.test": policy.ChannelTarget, "www.saas.test": policy.ChannelTarget,
		"sso.shop.test": policy.ChannelDependency, "a.cdn.shop.test": policy.ChannelDependency, "a.saas.test": policy.ChannelDependency,
		"a.both.test": policy.ChannelDependency, "twice.test": policy.ChannelModel, "shop.test": policy.ChannelInternet,
	} {
		if got := e.Route(name); got != want || policy.Decide(e, flow(policy.Lookup, "", 0, name)).Channel != want {
			t.Errorf("%s is on the %s channel, not %s", name, got, want)
		}
		// An answer from before the name was listed.
		if d := policy.Decide(e, flow(policy.TCP, address, 443, name)); d.Allowed() != (want == policy.ChannelTarget) {
			t.Errorf("%s by its real address: %+v", name, d)
		}
	}
	check(t, e, via(app), "target deny: resolve it again")
}

func TestPromise04NoChannelOpensAForbiddenOrExcludedAddress(t *testing.T) {
	for channel, name := range strict {
		get := asking(t, via(name), "GET /")
		for _, addr := range []string{"169.254.169.254", "100.100.100.200", "fd00:ec2::254", "127.0.0.1", "::1", "::ffff:198.51.100.1", "198.18.0.1", "192.0.2.2"} {
			e := withChannels(t, app, func(terms *policy.Terms) { terms.Addresses = engagement(t, addr).Include })
			e.Site.Own = []netip.Prefix{netip.MustParsePrefix("192.0.2.2/32")}
			check(t, e, resolved(get, addr), "forbidden deny")
			check(t, e, flow(policy.TCP, addr, 80), "forbidden deny")
		}
		e := withChannels(t, app+" !203.0.113.9 !"+secret, nil)
		if d := policy.Decide(e, resolved(get, "203.0.113.8")); d.Channel != channel || d.Verdict == policy.Deny {
			t.Errorf("the control was %+v", d)
		}
		check(t, e, resolved(get, "203.0.113.9"), "target deny: excluded")
		check(t, e, changed(resolved(get, "203.0.113.8"), func(f *policy.Flow) { f.Aliases = []scope.Name{secret} }), "target deny: excluded")
		e = withChannels(t, "!"+string(name), nil)
		check(t, e, flow(policy.Lookup, "", 0, name), "target deny: excluded")
		check(t, e, get, "target deny: excluded")
	}
}

func TestPromise16NoChannelIsOpenUnlessItIsListed(t *testing.T) {
	expired := withChannels(t, app, nil)
	expired.Expires = now
	for _, name := range strict {
		for _, e := range []*policy.Engagement{{}, engagement(t, ""), with(engagement(t, ""), policy.ChannelTooling, policy.Terms{Mode: policy.Allow}), expired} {
			for _, f := range []policy.Flow{flow(policy.Lookup, "", 0, name), via(name), asking(t, via(name), "GET /")} {
				check(t, e, f, "internet deny")
			}
		}
	}
	check(t, engagement(t, app), toApp(policy.HTTP), "internet deny: no request")
	check(t, with(engagement(t, app), policy.ChannelTarget, policy.Terms{Mutating: "sometimes"}), ask(t, "POST /"), "target deny")
}

func TestPromise25NoChannelOpensAPrivateAddressThatItDoesNotList(t *testing.T) {
	for addr, wider := range map[string]string{"10.1.2.3": "8.0.0.0/6", "172.16.0.1": "172.0.0.0/8", "100.64.0.1": "100.0.0.0/8", "fd12::1": "f800::/5"} {
		for channel, name := range strict {
			get := resolved(asking(t, via(name), "GET /"), addr)
			listing := func(rules string) *policy.Engagement {
				return withChannels(t, app, func(terms *policy.Terms) { terms.Addresses = engagement(t, rules).Include })
			}
			for _, rules := range []string{"", wider, netip.AddrPortFrom(get.Addr, 8080).String()} {
				check(t, listing(rules), get, "forbidden deny: does not list")
			}
			check(t, listing(""), flow(policy.TCP, addr, 443), "forbidden deny: does not list")
			if channel == policy.ChannelInternet {
				continue // It has no addresses of its own.
			}
			e := listing(addr)
			check(t, e, get, string(channel)+" allow")
			// That opens it to no other channel, and does not put it in scope.
			with(e, policy.ChannelInternet, policy.Terms{Mode: policy.Hold})
			check(t, e, resolved(via("other.test"), addr), "forbidden deny: does not list")
			check(t, e, flow(policy.TCP, addr, 443, app), "forbidden deny: does not list")
			e.Site.Networks = nil
			check(t, e, get, "forbidden deny: tenant's networks")
		}
	}
	e := engagement(t, "172.0.0.0/8 172.16.0.1:443")
	check(t, e, flow(policy.TCP, "172.16.0.1", 443), "target allow")
	check(t, e, flow(policy.TCP, "172.16.0.1", 22), "internet deny: other ports")
}
