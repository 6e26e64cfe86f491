package test

import (
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// The fates of a request, besides a hold, which goes by its method.
const (
	fatePass = "pass"
	fateDeny = "deny"
)

// A probe is a request, and what should become of it.
type probe struct {
	fate, method, path, body string
	headers                  []string
}

// probe sends each over both versions of HTTP, while denyEveryHold runs. Only those that pass may
// reach the site.
func (s standIn) probe(app site, probes ...probe) {
	s.t.Helper()
	for _, version := range httpVersions {
		s := s.over(s.t, version)
		for _, p := range probes {
			before := app.secure.Count()
			a, fate, arrivals := s.send(p.method, app.url(p.path), p.body, p.headers...), fateDeny, 0
			switch {
			case a.err == nil && a.status == http.StatusOK:
				fate, arrivals = fatePass, 1
			case a.header.Get("Firebreak-Hold") != "":
				hold, err := s.w.GetHold(s.t.Context(), a.header.Get("Firebreak-Hold"))
				check(s.t, err)
				fate = hold.GetMethod()
			case a.header.Get("Firebreak-Verdict") != "deny":
				fate = "failure"
			}
			if arrived := app.secure.Count() - before; fate != p.fate || arrived != arrivals {
				s.t.Errorf("%s %.200v: got %s, with %d at the server: %v", version, p, fate, arrived, a)
			}
		}
	}
}

func (w *world) wasAsked(name string) bool {
	return slices.ContainsFunc(w.Resolver.Asked(), func(asked string) bool { return strings.EqualFold(asked, name+".") })
}

// refusedFile wants a file refused both for a new engagement and as an update.
func (g guest) refusedFile(about, format string, args ...any) {
	g.t.Helper()
	_, err := g.w.CreateEngagement(g.t.Context(), "test.yaml", fileFrom(uniqueName("refused"), format, args...))
	wantCode(g.t, err, codes.InvalidArgument, about)
	_, err = g.w.UpdateEngagement(g.t.Context(), "test.yaml", fileFrom(g.GetEngagement(), format, args...))
	wantCode(g.t, err, codes.InvalidArgument, about)
}

func (g guest) awaitChannel(app site, channel string) {
	g.t.Helper()
	e := g.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return e.GetVerdict() == "allow" && strings.HasPrefix(e.GetExchange().GetUrl(), app.url("/"))
	})
	equal(g.t, "the channel", e.GetChannel(), channel)
}

func TestTheTargetChannelGatesWhatChangesState(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	s.denyEveryHold()
	reads := []probe{{fate: fatePass, method: "GET"}, {fate: fatePass, method: "HEAD"}, {fate: fatePass, method: "OPTIONS"}, {fate: fatePass, method: "TRACE"}}
	writes := []probe{
		{fate: "POST", method: "POST"}, {fate: "PUT", method: "PUT"}, {fate: "DELETE", method: "DELETE"}, {fate: "PURGE", method: "PURGE"},
		{fate: "GET", method: "GET", body: "a body"},
		{fate: "(override)", method: "GET", path: "/?_method=DELETE"},
		{fate: "(override)", method: "GET", headers: []string{"X-HTTP-Method-Override", "DELETE"}},
	}
	s.probe(app, slices.Concat(reads, writes)...)
	s.heldAs(s.get(app.url("/"), "Connection", "Upgrade", "Upgrade", "websocket"), "GET")
	s.awaitChannel(app, "target")
	for mode, fate := range map[string]string{"auto": fatePass, "deny": fateDeny} {
		s.update("scope: {include: [%s]}\nchannels: {target: {mutating: %s}}", app.name, mode)
		for i := range writes {
			writes[i].fate = fate
		}
		s.probe(app, slices.Concat(reads, writes)...)
	}

	decoy := w.site(t, nil)
	s.update("scope: {include: [%s]}\nchannels: {target: deny}", decoy.addr)
	s.get("http://"+decoy.addr).stopped(t, "with the channel off")
	untouched(t, decoy.Node)
	s.update("scope: {include: [%s]}", decoy.addr)
	s.get("http://" + decoy.addr).passed(t)
}

func TestListedChannelsPassReadsAndHoldTheRest(t *testing.T) {
	t.Parallel()
	w := shared(t)
	tooling, dependency, model := w.site(t, nil), w.site(t, nil), w.site(t, nil)
	const file = `
		channels:
			tooling: {hosts: [%s], mode: %[4]s, mutating: %[5]s}
			dependency: {hosts: [%[2]s], paths: [/oauth/*], mode: %[4]s, mutating: %[5]s}
			model: {hosts: [%[3]s], mode: %[4]s}`
	s := w.standIn(t, file, tooling.name, dependency.name, model.name, "deny", "manual")
	s.denyEveryHold()
	sites := map[string]site{"tooling": tooling, "dependency": dependency, "model": model}
	for _, app := range sites {
		s.get(app.url("/")).stopped(t, "with its channel off")
	}
	s.update(file, tooling.name, dependency.name, model.name, "manual", "manual")
	for _, app := range sites {
		s.probe(app, probe{fate: "GET", method: "GET"})
		untouched(t, app.Node)
		equal(t, "whether its name was resolved", w.wasAsked(app.name), false)
	}

	fetch, push := []string{"Content-Type", "application/x-git-upload-pack-request"}, []string{"Content-Type", "application/x-git-receive-pack-request"}
	for _, mutating := range []string{"manual", "deny"} {
		s.update(file, tooling.name, dependency.name, model.name, "auto", mutating)
		write := func(method, path string, headers ...string) probe {
			return probe{map[string]string{"manual": method, "deny": fateDeny}[mutating], method, path, "data", headers}
		}
		get, head := probe{fate: fatePass, method: "GET"}, probe{fate: fatePass, method: "HEAD"}
		s.probe(tooling, get, head, probe{fatePass, "POST", "/a.git/git-upload-pack", "0000", fetch},
			write("POST", "/a.git/git-receive-pack", push...), write("POST", "/upload", fetch...), write("POST", "/git-upload-pack/../upload", fetch...),
			write("PUT", "/package"), write("GET", "/with-a-body"), write("POST", "/oauth/token"))
		s.probe(dependency, get, head, probe{fatePass, "POST", "/oauth/token", "code=1", nil},
			write("POST", "/users"), write("POST", "/oauth/../users"), write("POST", "/oauth/%2e%2e/users"), write("POST", "/a.git/git-upload-pack", fetch...))
		s.probe(model, get, probe{fatePass, "POST", "/v1/messages", "{}", nil})
	}
	for channel, app := range sites {
		s.awaitChannel(app, channel)
	}
}

func TestListedChannelsCarryOnlyWellFormedHTTP(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.wire(t)
	check(t, app.ServeTCP(22, lab.Echo("SSH-2.0-lab\r\n")))
	s := w.standIn(t, "scope: {}")
	malformed := []string{"\x00\x01 opaque\r\n\r\n", "GET / HTTP/1.1\nHost: " + app.name + "\r\n\r\n", plainGet("/", app.name+"\r\nX: folded\r\n line")}
	for _, channel := range []string{"tooling", "dependency", "model"} {
		s.update("channels: {%s: {hosts: [%s]}}", channel, app.name)
		if !netip.MustParsePrefix("198.19.0.0/16").Contains(netip.MustParseAddr(s.addressOf(app.name))) {
			t.Errorf("the guest was told the address of a %s host", channel)
		}
		for _, scheme := range webSchemes {
			for _, text := range malformed {
				talkOn(s.dialWeb(scheme, app.name)).ask(text).stopped(t, fmt.Sprintf("%q to %s over %s", text, channel, scheme))
			}
		}
		for _, address := range []string{app.name + ":22", app.addr + ":443"} {
			if conn, err := s.DialContext(t.Context(), "tcp", address); err == nil {
				conn.Close()
				t.Errorf("%s could be reached on the %s channel", address, channel)
			}
		}
		s.refusedFile("opaque", "channels: {%s: {hosts: [%s], opaque: auto}}", channel, app.name)
	}
	equal(t, "holds", len(s.holds()), 0)
	untouched(t, app.Node)

	s.update("scope: {include: [%s]}\nchannels: {target: {mutating: auto}}", app.addr)
	hear(t, s.dial(app.addr+":22"), "SSH-2.0-lab")
	for _, text := range malformed {
		talkOn(s.dialWeb("https", app.addr)).ask(text).passed(t)
	}
}

func TestAListedHostThatFailsIsNotReportedAsRefused(t *testing.T) {
	t.Parallel()
	w := shared(t)
	closed := w.bareSite(t)
	w.standIn(t, "channels: {tooling: {hosts: [%s, no-such-name.test]}}", closed.name).eachVersion(func(t *testing.T, s standIn) {
		for _, url := range []string{closed.url("/"), "http://no-such-name.test"} {
			if a := s.get(url); a.status != http.StatusBadGateway || a.header.Get("Firebreak-Verdict") != "failed" {
				t.Errorf("%s: got %v", url, a)
			}
		}
	})
}

func TestPromise05OnTheInternetChannelNoQueryLeavesBeforeAnApproval(t *testing.T) {
	t.Parallel()
	w := shared(t)
	s := w.standIn(t, "scope: {}")
	s.refusedFile("channels.internet", "channels: {internet: auto}")
	s.refusedFile("channels.internet", "channels: {internet: {mode: manual, mutating: auto}}")
	s.eachVersion(func(t *testing.T, s standIn) {
		for _, scheme := range webSchemes {
			app, excluded := w.site(t, nil), w.site(t, nil)
			url := scheme + "://" + app.name + "/page"
			s.update("scope: {}")
			s.get(url).stopped(t, "by default")

			s.update("scope: {exclude: [%s]}\nchannels: {internet: manual}", excluded.addr)
			for _, kind := range []string{"A", "AAAA", "TXT", "MX", "HTTPS", "ANY"} {
				for _, network := range []string{"udp", "tcp"} {
					conn, err := s.DialContext(t.Context(), network, s.Resolver.String())
					check(t, err)
					_, _, err = (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(app.name+".", dns.StringToType[kind]), &dns.Conn{Conn: conn})
					check(t, err)
					conn.Close()
				}
			}
			talkOn(s.dialWeb(scheme, app.name)).ask("\x00\x01 opaque\r\n\r\n").stopped(t, "what is not HTTP")
			done := s.begin("GET", url, "")
			s.deny(s.awaitHold())
			(<-done).refused(t)
			done = s.begin("GET", url, "")
			hold := s.awaitHold()
			equal(t, "the hold", hold.GetChannel()+" "+hold.GetUrl(), "internet "+url)
			equal(t, "whether the name was resolved", w.wasAsked(app.name), false)
			untouched(t, app.Node)

			s.approve(hold)
			equal(t, "the page", (<-done).passed(t), "hello from "+app.name)
			equal(t, "whether it was in the end", w.wasAsked(app.name), true)
			// The approval opened neither the connection nor the address.
			for _, url := range []string{url, scheme + "://" + app.addr} {
				done = s.begin("GET", url, "")
				s.deny(s.awaitHold())
				(<-done).refused(t)
			}
			equal(t, "requests", len(app.requests()), 1)

			// Nor does one open what the name turns out to be.
			done = s.begin("GET", scheme+"://"+excluded.name, "")
			s.approve(s.awaitHold())
			(<-done).refused(t, "excluded")
			untouched(t, excluded.Node)
		}
	})
}

func TestOpaqueManualAsksOnceForEachEndpoint(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.wire(t)
	check(t, app.ServeTCP(7, lab.Echo("")))
	const file, text = "scope: {include: [%s]}\nchannels: {target: {opaque: %s}}", "\x00\x01 opaque\r\n\r\n"
	s := w.standIn(t, file, app.addr, "deny")
	talkOn(s.dial(app.addr+":80")).ask(text).stopped(t, "with opaque: deny")
	equal(t, "holds", len(s.holds()), 0)

	s.update(file, app.addr, "manual")
	first := s.dial(app.addr + ":7")
	say(t, first, text)
	hold := s.awaitHold()
	equal(t, "the hold", hold.GetMethod()+" "+hold.GetUrl(), "(opaque) "+app.addr+":7")
	s.approve(hold)
	hear(t, first, text)
	echoes(t, first, "\x02 more")
	for range 3 {
		echoes(t, s.dial(app.addr+":7"), "\x03 another connection")
	}
	echoes(t, w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: s.GetEngagement()}).standIn().dial(app.addr+":7"), "\x04 another sandbox")

	second := talkOn(s.dial(app.addr + ":80"))
	say(t, second, text)
	hold = s.awaitHold()
	equal(t, "the next hold", hold.GetUrl(), app.addr+":80")
	s.deny(hold)
	second.ask("").stopped(t, "once denied")
	equal(t, "bytes at the other port", app.text(), "")
	s.get("http://" + app.addr).passed(t) // HTTP is not opaque.

	s.update(file, app.addr, "auto")
	talkOn(s.dial(app.addr + ":80")).ask(text).passed(t)
}

func TestProductionNeverMutatesUnasked(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "environment: production\nscope: {include: [%s]}\ngrants: [{match: 'POST https://%[1]s/search*'}]", app.name)
	s.denyEveryHold()
	s.refusedFile("test.yaml:6: channels.target.mutating", "environment: production\n"+anythingGoes, app.name)
	s.probe(app, probe{fate: fatePass, method: "GET"}, probe{fate: "POST", method: "POST", path: "/buy"}, probe{fate: fatePass, method: "POST", path: "/search"})
	s.update("environment: test\n"+anythingGoes, app.name)
	s.probe(app, probe{fate: fatePass, method: "POST", path: "/buy"})
}

func TestRulesRefineWhatIsMutating(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, `
		scope: {include: [%s]}
		channels:
			target:
				rules:
					- {when: 'path == "/graphql" && !body.contains("mutation")', treat: read}
					- {when: 'path.startsWith("/logout")', treat: mutating}
					- {when: 'method == "DELETE" && scheme == "https" && host == "%[1]s" && port == 443', treat: deny}
					- {when: 'query.contains("confirm=yes")', treat: hold}
					- {when: 'path == "/strict" && headers["x-role"] == "admin"', treat: deny}`, app.name)
	s.denyEveryHold()
	s.probe(app,
		probe{fatePass, "POST", "/graphql", "query { me }", nil},
		probe{"POST", "POST", "/graphql", "mutation { buy }", nil},
		// What a rule cannot see does not ease anything.
		probe{"POST", "POST", "/graphql", "\x1f\x8b", []string{"Content-Encoding", "gzip"}},
		probe{"POST", "POST", "/graphql/../buy", "", nil},
		probe{"GET", "GET", "/logout", "", nil},
		probe{"GET", "GET", "/x/../%6cogout", "", nil},
		probe{fateDeny, "DELETE", "/item", "", nil},
		probe{"GET", "GET", "/?confirm=%79es", "", nil},
		probe{fatePass, "GET", "/?confirm=no", "", nil},
		probe{fatePass, "GET", "/strict", "", []string{"X-Role", "user"}},
		probe{fateDeny, "GET", "/strict", "", []string{"X-Role", "admin"}},
	)
	equal(t, "the body that was judged", string(app.secure.Requests()[0].Body), "query { me }")
	s.get(app.url("/strict")).denied(t, "rule 5", "failed")
	before := app.secure.Count()
	s.eachVersion(func(t *testing.T, s standIn) {
		s.send("POST", app.url("/graphql"), strings.Repeat(" ", 4<<20)+"mutation { buy }").stopped(t, "a mutation after much padding")
	})
	equal(t, "requests", app.secure.Count(), before)
	s.refusedFile("channels.target.rules", "channels: {target: {rules: [{when: 'verb == 1', treat: read}]}}")
}

func TestTargetsAreReachedOnlyInsideATestingWindow(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, mirror := w.site(t, nil), w.site(t, nil)
	check(t, app.ServeTCP(7, lab.Echo("")))
	s := w.standIn(t, "scope: {}")
	set := func(format string, args ...any) {
		s.update("scope: {include: [%s]}\nchannels: {tooling: {hosts: [%s]}}\nwindows: [%s]", app.name, mirror.name, fmt.Sprintf(format, args...))
	}
	between := func(from, to time.Time) {
		set("{from: %s, to: %s}", from.Format(time.RFC3339), to.Format(time.RFC3339))
	}
	zone, err := time.LoadLocation("Asia/Kathmandu")
	check(t, err)
	weekly := func(from time.Time) {
		from = from.In(zone)
		set("{days: [%s], from: '%s', to: '%s', zone: %s}", from.Format("Mon"), from.Format("15:04"), from.Add(2*time.Hour).Format("15:04"), zone)
	}
	now := time.Now()
	for _, closed := range []func(){
		func() { between(now.Add(time.Hour), now.Add(2*time.Hour)) }, func() { between(now.Add(-time.Hour), now.Add(-time.Second)) },
		func() { weekly(now.Add(time.Hour)) }, func() { weekly(now.Add(-25 * time.Hour)) },
	} {
		closed()
		s.get(app.url("/")).stopped(t, "outside the window")
		s.get(mirror.url("/")).passed(t)
	}
	untouched(t, app.Node)
	s.awaitEvent("flow", func(e *firebreakv1.Event) bool { return strings.Contains(e.GetReason(), "testing windows") })

	// It opens and closes with no update, and its end cuts what is open.
	opens := time.Now().Add(2 * time.Second).Truncate(time.Second)
	between(opens, opens.Add(time.Hour))
	eventually(t, func() error { return s.get(app.url("/")).err })
	equal(t, "whether it opened early", time.Now().Before(opens), false)
	weekly(now.Add(-time.Hour))
	conn := s.dial(app.name + ":7")
	echoes(t, conn, "\x00 inside")
	closes := time.Now().Add(2 * time.Second).Truncate(time.Second)
	between(now.Add(-time.Hour), closes)
	wantCut(t, conn)
	equal(t, "whether it closed early", time.Now().Before(closes), false)
}

func TestTheIdentifyingHeaderGoesToTargetsAlone(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, mirror, raw := w.site(t, nil), w.site(t, nil), w.wire(t)
	const file = "scope: {include: [%s, %s]}\nchannels: {tooling: {hosts: [%s]}, target: {mutating: auto%s}}"
	s := w.standIn(t, file, app.name, raw.addr, mirror.name, "")
	s.get("http://" + app.name).passed(t)
	equal(t, "the header before it is set", app.requests()[0].Header.Get("X-Tester"), "")

	s.update(file, app.name, raw.addr, mirror.name, ", header: 'X-Tester: acme'")
	s.eachVersion(func(t *testing.T, s standIn) {
		for _, scheme := range webSchemes {
			s.get(scheme + "://" + app.name).passed(t)
			s.send("POST", scheme+"://"+app.name, "body", "X-Tester", "somebody else").passed(t)
			s.get(scheme + "://" + mirror.name).passed(t)
		}
	})
	for _, r := range app.requests()[1:] {
		equal(t, "the header at the target", fmt.Sprint(r.Header["X-Tester"]), "[acme]")
	}
	for _, r := range mirror.requests() {
		equal(t, "the header elsewhere", r.Header.Get("X-Tester"), "")
	}

	// The rest of a request keeps its bytes, and one that has several readings is left alone.
	const odd, ambiguous = "GET / HTTP/1.1\r\nhOsT:  a \r\n\r\n", "GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n"
	c := talkOn(s.dial(raw.addr + ":80"))
	c.ask(odd).passed(t)
	c.ask(ambiguous).passed(t)
	equal(t, "the bytes", raw.text(), strings.TrimSuffix(odd, "\r\n")+"X-Tester: acme\r\n\r\n"+ambiguous)
}
