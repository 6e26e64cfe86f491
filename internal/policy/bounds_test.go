package policy_test

import (
	"fmt"
	"strings"
	"testing"
	"time"
	_ "time/tzdata"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestWindows(t *testing.T) {
	at := func(text string) time.Time {
		parsed, err := time.Parse("2006-01-02 15:04:05", "2030-"+text)
		testenv.Check(t, err)
		return parsed
	}
	zone := func(name string) *time.Location {
		location, err := time.LoadLocation(name)
		testenv.Check(t, err)
		return location
	}
	monday, saturday := []time.Weekday{time.Monday}, []time.Weekday{time.Saturday}
	// Times are in UTC. 7 January is a Monday, and New York's clocks go forward on Sunday 10 March.
	for name, c := range map[string]struct {
		window       policy.Window
		open, closes string
	}{
		"once":                    {policy.Window{Start: at("01-07 09:00:30"), End: at("01-08 10:00:30")}, "01-07 09:00:30", "01-08 10:00:30"},
		"office hours":            {policy.Window{Zone: zone("America/New_York"), Days: monday, Open: 9 * 60, Close: 17 * 60}, "01-07 14:00:00", "01-07 22:00:00"},
		"in summer":               {policy.Window{Zone: zone("America/New_York"), Days: monday, Open: 9 * 60, Close: 17 * 60}, "07-01 13:00:00", "07-01 21:00:00"},
		"a day ahead":             {policy.Window{Zone: zone("Asia/Kolkata"), Days: monday, Open: 0, Close: 60}, "01-06 18:30:00", "01-06 19:30:00"},
		"until midnight":          {policy.Window{Zone: time.UTC, Days: monday, Open: 22 * 60}, "01-07 22:00:00", "01-08 00:00:00"},
		"all day":                 {policy.Window{Zone: time.UTC, Days: monday}, "01-07 00:00:00", "01-08 00:00:00"},
		"into the next week":      {policy.Window{Zone: time.UTC, Days: saturday, Open: 22 * 60, Close: 6 * 60}, "01-05 22:00:00", "01-06 06:00:00"},
		"while the clocks change": {policy.Window{Zone: zone("America/New_York"), Days: saturday, Open: 22 * 60, Close: 6 * 60}, "03-10 03:00:00", "03-10 10:00:00"},
	} {
		e := withChannels(t, app, nil)
		e.Expires, e.Windows = at("12-31 00:00:00"), []policy.Window{{Start: now, End: now.Add(time.Hour)}, c.window}
		opens, closes := at(c.open), at(c.closes)
		for when, want := range map[time.Time]bool{
			opens.Add(-24 * time.Hour): false, opens.Add(-1): false, opens: true, closes.Add(-1): true, closes: false, closes.Add(24*time.Hour - 1): false,
		} {
			then := func(f policy.Flow) policy.Decision { f.Time = when; return policy.Decide(e, f) }
			for _, f := range []policy.Flow{ask(t, "GET /"), flow(policy.UDP, address, 53, app), flow(policy.ICMP, address, 0, app)} {
				if d := then(f); d.Allowed() != want || (!want && !strings.Contains(d.Reason, "windows")) {
					t.Errorf("%s, at %v: %+v", name, when, d)
				}
			}
			if !then(asking(t, via("packages.test"), "GET /")).Allowed() || !then(flow(policy.Lookup, "", 0, app)).Allowed() {
				t.Errorf("%s: a window is only about traffic to targets", name)
			}
		}
		for _, edge := range []time.Time{opens, closes, e.Expires} {
			if next := e.NextChange(edge.Add(-time.Second)); !next.Equal(edge) {
				t.Errorf("%s: the change at %v is expected at %v", name, edge, next)
			}
		}
	}
}

func subjectOf(e *policy.Engagement, f policy.Flow) policy.Subject {
	return policy.SubjectOf(f, policy.Decide(e, f))
}

func TestSubjectsAndGroups(t *testing.T) {
	e := withChannels(t, app+" 2001:db8::1", nil)
	groups := map[string]bool{}
	for _, c := range []struct {
		want string
		like []policy.Flow
	}{
		{"POST https://app.shop.test/a", []policy.Flow{
			ask(t, "POST /a"), ask(t, "POST /a?b|Cookie: c||d"), ask(t, "POST https://app.shop.test/a|Host: APP.shop.test:443"), resolved(ask(t, "POST /a"), "198.51.100.2"),
		}},
		{"PUT https://app.shop.test/a", []policy.Flow{ask(t, "PUT /a")}},
		{"POST https://app.shop.test/A", []policy.Flow{ask(t, "POST /A")}},
		{"POST https://app.shop.test/a", []policy.Flow{ask(t, "POST /a|X-Original-URL: /b")}},
		{"POST http://app.shop.test/a", []policy.Flow{plain(ask(t, "POST /a"))}},
		{"POST https://app.shop.test:8443/a", []policy.Flow{port(ask(t, "POST /a"), 8443)}},
		{"POST http://[2001:db8::1]/a", []policy.Flow{
			asking(t, flow(policy.TCP, "2001:db8::1", 80), "POST /a|Host: [2001:db8::1]"), asking(t, flow(policy.TCP, "2001:db8::1", 80), "POST /a|Host: "+app),
		}},
		{"POST https://packages.test/a", []policy.Flow{asking(t, via("packages.test"), "POST /a")}},
		{"(mismatch) https://app.shop.test/a", []policy.Flow{ask(t, "POST /a|Host: other.test")}},
		{"(mismatch) https://app.shop.test/a", []policy.Flow{ask(t, "GET /a|Host: other.test")}},
		{"(override) https://app.shop.test/a", []policy.Flow{ask(t, "POST /a?_method=PUT")}},
		{"(raw) https://app.shop.test", []policy.Flow{toApp(policy.Raw), holding(toApp(policy.Raw), policy.Raw, "x"), toApp(policy.Sealed)}},
		{"(opaque) app.shop.test:22", []policy.Flow{port(plain(toApp(policy.Opaque)), 22), port(toApp(policy.Opaque), 22)}},
	} {
		group := subjectOf(e, c.like[0]).Group()
		for _, f := range c.like {
			if s := subjectOf(e, f); s.Method+" "+s.URL() != c.want || s.Group() != group || groups[group] {
				t.Errorf("%s %s is not %s, in a group of its own", s.Method, s.URL(), c.want)
			}
		}
		groups[group] = true
	}
}

func TestPromise12APeerIsNeverKnownByHostAlone(t *testing.T) {
	for i, c := range []struct {
		f    policy.Flow
		want string
	}{
		{ask(t, "GET /"), app},
		{asking(t, via("model.test"), "GET /"), "model.test"},
		{asking(t, flow(policy.TCP, address, 80), "GET /|Host: "+address+":80"), address},
		{asking(t, flow(policy.TCP, address, 80), "GET /|Host: "+app), ""},
		{asking(t, flow(policy.TCP, address, 80), "GET /|Host: 198.51.100.2"), ""},
		{sni(ask(t, "GET /"), ""), ""},
		{ask(t, "GET https://other.test/"), ""},
		{asking(t, sni(via("other.test"), app), "GET /|Host: "+app), ""},
	} {
		if got := c.f.Peer(); got != c.want {
			t.Errorf("case %d: %q, want %q", i, got, c.want)
		}
	}
}

func TestPromise17APatternMatchesNoMoreThanItSays(t *testing.T) {
	shared, dedicated := engagement(t, app), engagement(t, address)
	for text, c := range map[string]struct {
		e       *policy.Engagement
		in, out []policy.Flow
	}{
		"post https://app.shop.test/search*": {
			shared, []policy.Flow{ask(t, "POST /search"), ask(t, "POST /searches/a?b")},
			[]policy.Flow{
				ask(t, "PUT /search"), ask(t, "post /search"), ask(t, "POST /"), ask(t, "POST /search/../users"), ask(t, "POST /search/%2e%2e/users"),
				ask(t, "POST /search|X-Original-URL: /users"), ask(t, "POST /search?_method=DELETE"), ask(t, "POST /search|Host: other.test"),
				port(ask(t, "POST /search"), 8443), port(plain(ask(t, "POST /search")), 443), toApp(policy.Raw),
			},
		},
		"* *.shop.test": {
			dedicated, []policy.Flow{ask(t, "POST /"), plain(ask(t, "DELETE /a"))},
			[]policy.Flow{ask(t, "POST /|Host: other.test"), asking(t, flow(policy.TCP, address, 80), "POST /"), ask(t, "POST /?_method=PUT"), toApp(policy.Raw), toApp(policy.Opaque)},
		},
		"198.51.100.0/28":                  {dedicated, []policy.Flow{ask(t, "POST /|Host: other.test")}, []policy.Flow{resolved(ask(t, "POST /|Host: "+address), "198.51.100.16")}},
		"(RAW) app.shop.test":              {shared, []policy.Flow{toApp(policy.Raw)}, []policy.Flow{ask(t, "POST /")}},
		"(raw) https://app.shop.test/a*":   {shared, nil, []policy.Flow{holding(toApp(policy.Raw), policy.Raw, "POST /a")}},
		"(opaque) app.shop.test:22":        {shared, []policy.Flow{port(toApp(policy.Opaque), 22)}, []policy.Flow{port(toApp(policy.Opaque), 23), port(toApp(policy.Raw), 22)}},
		"(override) https://app.shop.test": {shared, []policy.Flow{ask(t, "GET /?_method=PUT")}, []policy.Flow{ask(t, "GET /?_method=PUT|Host: other.test")}},
	} {
		first, err := policy.ParsePattern(text)
		testenv.Check(t, err)
		pattern, err := policy.ParsePattern(first.String())
		testenv.Check(t, err)
		for i, f := range append(c.in, c.out...) {
			if s := subjectOf(c.e, f); pattern.Matches(s) != (i < len(c.in)) || first.Matches(s) != pattern.Matches(s) {
				t.Errorf("%s is wrong about case %d, %s %s", text, i, s.Method, s.URL())
			}
		}
	}
	for _, text := range []string{"", "*", "POST *", "POST /search", "POST a.test b.test", "GET|POST a.test", "P* a.test", "(any) a.test", "POST *.test"} {
		if p, err := policy.ParsePattern(text); err == nil {
			t.Errorf("%q was read as %s", text, p)
		}
	}
}

func TestBudgets(t *testing.T) {
	e := with(engagement(t, app), policy.ChannelTooling, policy.Terms{Limit: policy.Limit{Egress: 1}})
	if got := e.Budgets(policy.ChannelTarget, toApp(policy.Unseen)); got != nil {
		t.Errorf("with no limits: %v", got)
	}
	with(e, policy.ChannelTarget, policy.Terms{Limit: policy.Limit{Egress: 2}})
	e.Limits = policy.Limits{Total: policy.Limit{Egress: 3}, PerTarget: policy.Limit{Egress: 4}}
	for i, rule := range set(t, "*.shop.test 198.51.100.0/28:22").Rules() {
		e.Limits.Targets = append(e.Limits.Targets, policy.TargetLimit{Hosts: rule, Limit: policy.Limit{Egress: uint64(5 + i)}})
	}
	for _, c := range []struct {
		channel policy.Channel
		f       policy.Flow
		want    string
	}{
		{policy.ChannelTarget, toApp(policy.Unseen), "each target (198.51.100.1) 4, *.shop.test 5, the target channel 2, the engagement 3"},
		{policy.ChannelTarget, flow(policy.TCP, "198.51.100.2", 22), "each target (198.51.100.2) 4, 198.51.100.0/28:22 6, the target channel 2, the engagement 3"},
		{policy.ChannelTarget, flow(policy.ICMP, address, 0), "each target (198.51.100.1) 4, the target channel 2, the engagement 3"},
		{policy.ChannelTooling, resolved(via("packages.shop.test"), address), "the tooling channel 1, the engagement 3"},
		{policy.ChannelModel, via("model.test"), "the engagement 3"},
	} {
		var got []string
		for _, b := range e.Budgets(c.channel, c.f) {
			got = append(got, fmt.Sprint(b.Owner, " ", b.Egress))
		}
		if strings.Join(got, ", ") != c.want {
			t.Errorf("got %q, want %s", got, c.want)
		}
	}
}

func TestAPinIsForOneCertificateAtItsHosts(t *testing.T) {
	e := engagement(t, app)
	for _, rule := range set(t, app+":443 198.51.100.0/28").Rules() {
		e.Pins = append(e.Pins, policy.Pin{Hosts: rule, SHA256: "aa"})
	}
	for _, c := range []struct {
		host   string
		port   uint16
		sha256 string
		want   bool
	}{
		{app, 443, "aa", true}, {address, 8443, "aa", true}, {app, 443, "ab", false}, {app, 443, "", false}, {app, 8443, "aa", false},
		{secret, 443, "aa", false}, {"198.51.100.16", 443, "aa", false}, {"", 443, "aa", false},
	} {
		if e.Pinned(c.host, c.port, c.sha256) != c.want {
			t.Errorf("%+v", c)
		}
	}
}
