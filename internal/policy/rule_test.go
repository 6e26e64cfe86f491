package policy_test

import (
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// rules reads each text as a treatment, a space and an expression.
func rules(t *testing.T, texts ...string) (rules []policy.Rule) {
	t.Helper()
	for _, text := range texts {
		treat, when, _ := strings.Cut(text, " ")
		rule, err := policy.NewRule(when, policy.Treat(treat))
		testenv.Check(t, err)
		rules = append(rules, rule)
	}
	return rules
}

func ruled(t *testing.T, mutating policy.Verdict, texts ...string) *policy.Engagement {
	t.Helper()
	return with(engagement(t, address), policy.ChannelTarget, policy.Terms{Mutating: mutating, Rules: rules(t, texts...)})
}

func TestRulesRefineWhatIsMutating(t *testing.T) {
	e := ruled(t, policy.Hold,
		`read method == "POST" && path == "/search"`,
		`mutating path.startsWith("/logout") || query.contains("action=delete")`,
		`hold "x-debug" in headers && headers["x-debug"] == "a, b"`,
		`deny path == "/search" || path == "/reset"`,
		`read scheme == "https" && host == "app.shop.test" && port == 443 && path == "/graphql" && !body.contains("mutation")`)
	checkAll(t, e, toApp(policy.HTTP), map[string][]string{
		"target allow":                    {"GET /", "POST /search?q=1", "POST /graphql||query"},
		"target hold mutating: rule 2":    {"GET /logout", "GET /x/../%6cogout", "GET /?action=%64elete%zz"},
		"target hold: rule 3":             {"GET /|X-Debug: a|x-debug: b"},
		"target deny: rule 4":             {"GET /search", "POST /reset", "GET //reset", "GET /|X-Original-URL: /reset", "POST /x/../search"},
		"target hold mutating":            {"POST /", "POST /graphql||mutation", "POST /graphql|Content-Encoding: gzip||query", "POST /graphql|Host: other.test||query"},
		"target hold mutating: WebSocket": {"GET /graphql|Upgrade: websocket"},
		"target hold mutating (override)": {"POST /graphql?_method=PUT||query"},
	})
	check(t, e, changed(ask(t, "POST /graphql||query"), func(f *policy.Flow) { f.Whole = false }), "target hold mutating")
	if !e.TermsFor(policy.ChannelTarget, policy.Flow{}).NeedsBody() || e.TermsFor(policy.ChannelTooling, policy.Flow{}).NeedsBody() || ruled(t, "", `deny path == "body"`).TermsFor(policy.ChannelTarget, policy.Flow{}).NeedsBody() {
		t.Error("only a rule about the body needs it")
	}
	check(t, ruled(t, policy.Deny, `hold true`), ask(t, "GET /"), "target hold: rule 1")
	check(t, ruled(t, policy.Deny, `hold true`), ask(t, "POST /"), "target deny: POST may change")

	e = withChannels(t, app, func(terms *policy.Terms) { terms.Rules = rules(t, `read path == "/audit"`, `deny path == "/x"`) })
	checkAll(t, e, via("packages.test"), map[string][]string{"tooling allow": {"POST /audit"}, "tooling deny: rule 2": {"GET /x"}})
	check(t, e, asking(t, via("other.test"), "POST /audit"), "internet hold")
}

func TestNoSpellingGetsRoundARule(t *testing.T) {
	e := ruled(t, policy.Allow, `mutating path.startsWith("/api/")`, `deny method == "DELETE"`, `deny host == "app.shop.test" && path == "/reset"`)
	checkAll(t, e, toApp(policy.HTTP), map[string][]string{
		"target allow mutating": {"DELETE /api/x", "PUT /x", "POST /x?_method=patch"},
		"target deny: rule 2":   {"DELETE /api/../x", "delete /x", "POST /x?_method=delete", "GET /x|X-HTTP-Method: DELETE", "POST /x" + form + "||_method=%44ELETE"},
		"target deny: rule 3":   {"GET /api/../reset", "GET /reset|Host: other.test", "GET /reset|Host: " + address, "GET /reset|Host: <x>", "GET /reset|No-Host:"},
	})
	check(t, e, asking(t, flow(policy.TCP, address, 80), "GET /reset"), "target deny: rule 3")
	check(t, e, toApp(policy.Raw), "target hold mutating (raw): rules could apply")
	check(t, ruled(t, policy.Allow, `read true`), toApp(policy.Raw), "target allow mutating")

	// A body that has not all been seen could hold anything.
	e = ruled(t, policy.Allow, `deny path == "/sql" && body.contains("DROP")`)
	for text, want := range map[string]string{"POST /sql||SELECT": "target deny", "POST /other||DROP": "target allow mutating", "GET /sql": "target allow"} {
		check(t, e, changed(ask(t, text), func(f *policy.Flow) { f.Whole = false }), want)
	}
	check(t, e, ask(t, "POST /sql||SELECT"), "target allow mutating")
}

func TestPromise16AFailingRuleDenies(t *testing.T) {
	for _, when := range []string{`headers["absent"] == "x"`, `1 / (port - 443) == 0`, `int(path) > 0`, `path.matches(query)`, `body.split("").all(a, body.split("").all(b, a == b))`} {
		for _, treat := range []string{"read ", "mutating ", "hold ", "deny "} {
			check(t, ruled(t, policy.Allow, treat+when), ask(t, "POST /?(||"+strings.Repeat("x", 5000)), "target deny: rule 1 of the target channel failed")
		}
	}
	for channel, name := range strict {
		e := withChannels(t, app, func(terms *policy.Terms) { terms.Rules = rules(t, `read headers["absent"] == "x"`) })
		check(t, e, asking(t, via(name), "GET /"), string(channel)+" deny: failed")
	}
	check(t, with(engagement(t, app), policy.ChannelTarget, policy.Terms{Rules: []policy.Rule{{}}}), ask(t, "GET /"), "target deny: failed")

	for when, want := range map[string]string{
		`verb == "GET"`: "at character 1", `method ==`: "at character", `path`: "true or false", `port == "80"`: "at character 6", `path.matches("(")`: "regexp",
	} {
		if _, err := policy.NewRule(when, policy.TreatDeny); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v", when, err)
		}
	}
	if _, err := policy.NewRule("true", "allow"); err == nil {
		t.Error("an unknown treatment was accepted")
	}
}
