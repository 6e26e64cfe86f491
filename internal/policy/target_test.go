package policy_test

import (
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const form = "|Content-Type: application/x-www-form-urlencoded"

func TestWhatIsMutating(t *testing.T) {
	reads := []string{"GET /", "HEAD /", "OPTIONS *", "TRACE /", "GET /|Content-Length: 0", "GET /?method=POST&a_method=PUT&x=_method"}
	writes := []string{
		"POST /", "PUT /", "PATCH /", "DELETE /", "get /", "PROPFIND /", strings.Repeat("A", 500) + " /", "GET /||x", "HEAD /|Content-Length: 5",
		"GET /|Upgrade: websocket", "POST /|Content-Type: text/plain||_method=PUT",
	}
	overrides := []string{
		"GET /|X-HTTP-Method-Override: DELETE", "GET /|x_http_method: PUT", "GET /|X-Method-Override:", "GET /?_method=PUT", "GET /?a;%5FMETHOD=PUT",
		"GET /?+.method=PUT", "GET /?_method[]=PUT", "GET /?%5fmethod%00%zz=PUT", "GET /?X-HTTP-Method-Override=PUT", "POST /" + form + "||a=b&_method=DELETE",
	}
	for mode, want := range map[policy.Verdict][2]string{
		"":           {"target hold mutating", "target hold mutating (override)"},
		policy.Hold:  {"target hold mutating", "target hold mutating (override)"},
		policy.Allow: {"target allow mutating", "target allow mutating"},
		policy.Deny:  {"target deny", "target deny"},
	} {
		e := with(engagement(t, app), policy.ChannelTarget, policy.Terms{Mutating: mode})
		checkAll(t, e, toApp(policy.HTTP), map[string][]string{"target allow": reads, want[0]: writes})
		checkAll(t, e, toApp(policy.HTTP), map[string][]string{want[1]: overrides})
	}
	checkAll(t, engagement(t, app), toApp(policy.HTTP), map[string][]string{
		"target hold mutating: POST may change": {"POST /"}, "target hold mutating: GET with a body": {"GET /||x"},
		"target hold mutating: WebSocket": {"GET /|Upgrade: websocket"},
	})
	posted := ask(t, "POST /"+form+"||a=b")
	check(t, engagement(t, app), posted, "target hold mutating")
	check(t, engagement(t, app), changed(posted, func(f *policy.Flow) { f.Whole = false }), "target hold mutating (override): past what was read")
	check(t, with(engagement(t, app), policy.ChannelTarget, policy.Terms{Mode: policy.Deny}), toApp(policy.Unseen), "target deny: set to deny")
}

func TestPromise07NameSNIAndHostMustAgree(t *testing.T) {
	const mismatch = "target hold (mismatch): scope.dedicated"
	agreeing := []string{"GET /", "GET /|Host: APP.Shop.test.", "GET /|Host: app.shop.test:443", "GET https://app.shop.test/"}
	others := []string{
		"GET /|Host: other.test", "GET /|Host: www.shop.test", "GET /|No-Host:", "GET /|Host:", "GET /|Host: " + address, "GET https://other.test/",
		"GET https://app.shop.test/|Host: other.test", "GET https://app.shop.test/|No-Host:", "GET /|Host: app.shop.test@other.test",
		"GET /|Host: app.shop.test:443@other.test", "GET /|Host: app.shop.test, other.test", "GET /|Host: app.shop.test.other.test",
		"GET /|Host: ａpp.shop.test", "GET /|Host: app.shop.test..", "GET /|Host: [app.shop.test]", "GET /|Host: [app.shop.test]:443",
	}
	shared := auto(engagement(t, "*.shop.test"))
	for _, f := range []policy.Flow{toApp(policy.HTTP), plain(toApp(policy.HTTP)), port(toApp(policy.HTTP), 9000)} {
		checkAll(t, shared, f, map[string][]string{"target allow": agreeing, mismatch: others})
	}
	for _, name := range []string{"", "other.test", "www.shop.test", app + ":443"} {
		check(t, shared, sni(ask(t, "GET /"), name), mismatch)
		check(t, shared, sni(toApp(policy.Handshake), name), "target hold (raw): scope.dedicated")
		check(t, shared, sni(toApp(policy.Hello), name), "target hold (raw): scope.dedicated")
	}
	check(t, shared, sni(ask(t, "GET /|Host: other.test"), "other.test"), mismatch)
	check(t, shared, sni(ask(t, "GET /"), "APP.shop.test"), "target allow")

	// Two names that the proxy resolved to one address are still two sites.
	both := changed(toApp(policy.HTTP), func(f *policy.Flow) { f.Names = []scope.Name{app, "www.shop.test"} })
	check(t, shared, asking(t, both, "GET /|Host: www.shop.test"), mismatch)
	check(t, shared, asking(t, sni(both, "www.shop.test"), "GET /|Host: www.shop.test"), "target allow")
	check(t, auto(engagement(t, app+" www.shop.test:22")), asking(t, sni(both, "www.shop.test"), "GET /|Host: www.shop.test"), mismatch)

	hidden := func(content policy.Content) policy.Flow {
		return changed(toApp(content), func(f *policy.Flow) { f.ECH = true })
	}
	check(t, shared, toApp(policy.Hello), "target allow")
	check(t, shared, hidden(policy.Hello), "target hold (raw)")
	check(t, shared, hidden(policy.Handshake), "target allow") // The proxy's own hello hides nothing.
	check(t, shared, toApp(policy.Raw), "target hold mutating (raw): scope.dedicated")
	check(t, shared, toApp(policy.Sealed), "target hold mutating (raw): scope.dedicated")

	dedicated := auto(engagement(t, "*.shop.test"))
	dedicated.Dedicated = set(t, app)
	for _, e := range []*policy.Engagement{dedicated, auto(engagement(t, address))} {
		checkAll(t, e, sni(toApp(policy.HTTP), "other.test"), map[string][]string{"target allow": append(others, agreeing...)})
		check(t, e, sni(hidden(policy.Hello), "other.test"), "target allow")
		check(t, e, toApp(policy.Raw), "target allow mutating")
		check(t, e, toApp(policy.Sealed), "target allow mutating")
	}
	dedicated.Dedicated = set(t, app+":8443 www.shop.test")
	check(t, dedicated, ask(t, "GET /|Host: other.test"), mismatch)
	dedicated.Include = set(t, "www.shop.test")
	check(t, dedicated, port(toApp(policy.Unseen), 8443), "internet deny: not in scope")
}

func TestWhatCannotBeReadIsHeldWhereItCouldMatter(t *testing.T) {
	raw := holding(toApp(policy.Raw), policy.Raw, "GET / HTTP/1.1\nHost: other.test\n\n")
	check(t, engagement(t, address), raw, "target hold mutating: it is odd, so it may change something")
	check(t, with(engagement(t, address), policy.ChannelTarget, policy.Terms{Mutating: policy.Deny}), raw, "target deny")
	for rules, want := range map[string]string{
		address + " !https://" + address + "/admin": "target hold mutating (raw): /admin is excluded",
		address + " !https://www.shop.test/admin":   "target hold mutating (raw): /admin is excluded",
		address + " !http://" + app + "/admin":      "target allow mutating",
		address + " !other.test":                    "target hold mutating (raw): other.test is excluded",
		address + " !" + secret:                     "target allow mutating",
		"https://" + address + "/public/*":          "target hold mutating (raw): only some paths",
	} {
		check(t, auto(engagement(t, rules)), raw, want)
	}
	check(t, auto(engagement(t, address+" !"+secret)), toApp(policy.Sealed), "target hold mutating (raw): is excluded")

	e := auto(engagement(t, address))
	e.Brokered = set(t, "https://"+app)
	check(t, e, toApp(policy.Sealed), "target hold mutating (raw): scrubbed")
	if !e.Brokers(raw) || !e.Brokers(via(app)) || e.Brokers(port(raw, 80)) || e.Brokers(via(secret)) {
		t.Error("a credential is bound to one endpoint")
	}
}

func TestOpaqueStreams(t *testing.T) {
	opaque := port(plain(toApp(policy.Opaque)), 5432)
	for mode, want := range map[policy.Verdict]string{"": "target allow", policy.Hold: "target hold: neither TLS nor HTTP", policy.Deny: "target deny"} {
		for _, rules := range []string{app, address} {
			check(t, with(engagement(t, rules), policy.ChannelTarget, policy.Terms{Opaque: mode}), opaque, want)
		}
	}
	for _, web := range []uint16{80, 443, 8080, 8443} {
		check(t, engagement(t, app), port(opaque, web), "target hold (raw): scope.dedicated")
		check(t, engagement(t, address), port(opaque, web), "target allow")
	}
	check(t, engagement(t, "https://"+app+":5432"), opaque, "target hold (raw)")
	check(t, engagement(t, "http://"+address+":5432/public/*"), opaque, "target deny: only some paths")
	check(t, engagement(t, app), port(toApp(policy.Opaque), 5432), "target allow")
	check(t, engagement(t, app), sni(port(toApp(policy.Opaque), 5432), "other.test"), "target hold (mismatch)")
}

func TestQUICPassesOnlyWhereAnyBytesMay(t *testing.T) {
	quic := changed(flow(policy.UDP, address, 443, app), func(f *policy.Flow) { f.Content = policy.QUIC })
	check(t, auto(engagement(t, address)), quic, "target allow mutating")
	for _, e := range []*policy.Engagement{
		auto(engagement(t, app)), engagement(t, address), auto(engagement(t, address+" !"+secret)), auto(engagement(t, address+" !https://"+app+"/admin")),
	} {
		check(t, e, quic, "target deny: QUIC")
		check(t, e, holding(quic, policy.Unseen, ""), "target allow")
	}
}

func TestPassthroughCountsAsOpaque(t *testing.T) {
	listed := func(rules string) *policy.Engagement {
		e := engagement(t, rules)
		e.Passthrough = set(t, app+":443")
		return e
	}
	hello := toApp(policy.Passthrough)
	hidden := changed(hello, func(f *policy.Flow) { f.ECH = true })
	check(t, listed(app), hello, "target allow")
	check(t, with(listed(app), policy.ChannelTarget, policy.Terms{Opaque: policy.Hold}), hello, "target hold: unread")
	check(t, with(listed(app), policy.ChannelTarget, policy.Terms{Opaque: policy.Deny}), hello, "target deny: unread")
	check(t, listed(""), hello, "internet deny: not in scope")
	check(t, engagement(t, app), hello, "target deny: not listed") // As when an update takes it off the list.
	check(t, listed(app), sni(hello, "other.test"), "target hold (mismatch)")
	check(t, listed(app), sni(hello, ""), "target hold (mismatch)")
	check(t, listed(app), hidden, "target hold (mismatch)")
	check(t, listed(address), sni(hidden, "other.test"), "target allow")
	check(t, listed(address+" !"+secret), hello, "target allow")
	check(t, listed(address+" !"+secret), sni(hello, secret), "target deny: excluded")
	check(t, listed(address+" !"+secret), hidden, "target hold (exclusion)")
	check(t, listed(app+" !https://"+app+"/admin"), hello, "target hold (exclusion)")
	check(t, listed("https://"+app+"/public/*"), hello, "target hold (exclusion)")
	check(t, listed(address+" !https://www.shop.test/admin"), hello, "target allow")
	check(t, listed(address+" !https://www.shop.test/admin"), sni(hello, "www.shop.test"), "target hold (exclusion)")

	neighbour := changed(hello, func(f *policy.Flow) { f.Names, f.SNI = []scope.Name{app, secret}, secret })
	if e := listed("*.shop.test"); !e.PassesThrough(hello) || e.PassesThrough(port(hello, 8443)) || e.PassesThrough(neighbour) || e.PassesThrough(via(app)) {
		t.Error("only the listed endpoint passes through")
	}
}

func TestPromise08PathExclusionsHoldInEverySpelling(t *testing.T) {
	var excluded []string
	for path := range strings.FieldsSeq(`/admin /admin/ /admin/users /admin?x /admin#x
		/./admin/x /x/../admin/x /../admin/x /x/y/../../admin /admin/../public /x/%2e%2e/admin/x /x/.%2E/admin /x%2f..%2fadmin
		//admin/x ///admin /x//../admin /x//../../admin //other.test/admin/x /\admin/x /x\..\admin
		/%61dmin/x /%2561dmin/x /admin%2fx /%2fadmin/x /%u0061dmin/x /%c1%a1dmin/x /admin%00.png /%EF%BD%81dmin/x /admin%20/x /admin./x
		/ADMIN/x /aDmIn /%41dmin/x
		/admin;a=b/x /;a/admin/x /x/..;/admin/x /admin%3ba/x /.;/admin
		https://app.shop.test/admin/x HTTPS://APP.shop.test:443//admin`) {
		excluded = append(excluded, "GET "+path, "POST "+path)
	}
	excluded = append(excluded, "GET /|X-Original-URL: /admin/x", "GET /|x_rewrite_url: https://app.shop.test/%61dmin", "GET /"+strings.Repeat("|X-Original-URL: /", 20),
		"GET /admin/x|Host: other.test", "GET /admin/x|No-Host:", "GET /admin/x|Host: "+address)
	others := []string{"GET /", "GET /administrator", "GET /x/admin/y", "GET /x?/../admin/", "GET /x/./y;z%20"}
	for _, include := range []string{app, address} {
		for _, host := range []string{app, "*.shop.test", address} {
			e := auto(engagement(t, include+" !https://"+host+"/admin/*"))
			checkAll(t, e, toApp(policy.HTTP), map[string][]string{"target deny: excluded by": excluded, "target allow": others})
			check(t, e, toApp(policy.Unseen), "target allow")
			check(t, e, plain(ask(t, "GET /admin/x")), "target allow")
		}
	}

	// However the endpoint is reached.
	e := engagement(t, address+" www.shop.test !https://"+app+"/admin/*")
	byAddress := changed(toApp(policy.HTTP), func(f *policy.Flow) { f.Names, f.SNI = nil, "" })
	checkAll(t, e, byAddress, map[string][]string{
		"target deny: excluded by": {"GET /admin/x"}, "target hold (exclusion)": {"GET /admin/x|Host: " + address}, "target allow": {"GET /|Host: " + address},
	})
	www := asking(t, changed(byAddress, func(f *policy.Flow) { f.Names, f.SNI = []scope.Name{"www.shop.test"}, "www.shop.test" }), "GET /admin/x|Host: www.shop.test")
	check(t, e, www, "target allow")
	www.Aliases = []scope.Name{app}
	check(t, e, www, "target deny: excluded by")
}

func TestAPathIsInScopeOnlyIfEveryReadingIs(t *testing.T) {
	checkAll(t, engagement(t, "https://"+app+"/public/*"), toApp(policy.HTTP), map[string][]string{
		"target allow":           {"GET /public/", "GET /public/a/b?c", "GET /public/a%20b", "GET /public/a/../b"},
		"target hold (mismatch)": {"GET /public/a|Host: other.test"},
		"target deny: only other paths": {
			"GET /", "GET /publicity", "GET /PUBLIC/a", "GET /public/../a", "GET /public/%2e%2e/a", "GET /public/..;/a", "GET /public/%252e%252e/a",
			"GET /a/../public/b", "GET /public/a|X-Original-URL: /b", "POST /a", "GET /a|Host: other.test",
		},
	})
}

func TestAnExcludedNameIsEnforcedOnSNIAndHost(t *testing.T) {
	e := auto(engagement(t, address+" !"+secret+" !*.old.shop.test !198.51.100.9 !www.shop.test:22"))
	checkAll(t, e, toApp(policy.HTTP), map[string][]string{
		"target deny: excluded by": {
			"GET /|Host: " + secret, "GET /|Host: SECRET.shop.test.:443", "GET https://" + secret + "/", "GET /|Host: a.old.shop.test",
			"GET /|Host: 198.51.100.9", "GET /|Host: [::ffff:198.51.100.9]:443",
		},
		"target hold (exclusion)": {
			"GET /|Host: " + secret + ":x", "GET /|Host: x@" + secret, "GET /|Host: x, " + secret, "GET /|Host: ｓecret.shop.test", "GET /|Host: %73ecret.shop.test",
		},
		"target allow": {"GET /|Host: nosecret.shop.test", "GET /|Host: www.shop.test", "GET /|Host: <x>"},
	})
	for _, f := range []policy.Flow{ask(t, "GET /"), toApp(policy.Handshake), toApp(policy.Hello), toApp(policy.Opaque), toApp(policy.Raw)} {
		check(t, e, sni(f, secret), "target deny: excluded by")
	}
	check(t, e, holding(toApp(policy.Raw), policy.Raw, "GET / HTTP/1.1\nhost:SECRET.shop.test.\n\n"), "target hold mutating (raw): is excluded")
}
