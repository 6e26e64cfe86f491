package test

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/cookiejar"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const (
	// markup is what a guest or a target may write, and markupShown is how the console must spell it.
	markup      = "<img src=//elsewhere.loopback.test/x onerror=window.ran=1><b id=planted>\x1b[2J\u202eend"
	markupShown = `<img src=//elsewhere.loopback.test/x onerror=window.ran=1><b id=planted>\x1b[2J\u202eend`
	// markupInPath has only what a request line can.
	markupInPath = "/<img/src=x/onerror=window.ran=1>"

	consoleCanary = "canary-7f3a9c41d2"
)

func (w *world) consoleURL(t *testing.T) string {
	return "http://" + w.config(t, "monitor").Console.Listen
}

func (b browser) signIn(token string) {
	b.t.Helper()
	b.await("document.activeElement.name === 'token'")
	b.value("document.activeElement.value = %q", token)
	b.press(kb.Enter)
}

// choose shows a hold, and waits until it can be answered.
func (b browser) choose(hold *firebreakv1.Hold) {
	b.t.Helper()
	b.click(fmt.Sprintf(".queue [data-id=%s]", hold.GetId()))
	b.see(fmt.Sprintf(".hold[data-id=%s] .deny[aria-disabled=false]", hold.GetId()))
}

// allText fails if anything in the page has become markup, or has a character that could act on a reader.
func (b browser) allText() {
	b.t.Helper()
	equal(b.t, "what a guest's markup made", b.value(`[window.ran, ...document.querySelectorAll("#planted, img:not(.brand img)")].filter(Boolean)`), "")
	equal(b.t, "raw escapes or bidi controls", b.value(`/[\x1b\u202e]/.test(document.documentElement.outerHTML)`), "false")
}

// held sends a POST that must wait, and returns its hold.
func (s standIn) held(url, body string) (hold *firebreakv1.Hold, done <-chan answer) {
	s.t.Helper()
	done = s.begin(http.MethodPost, url, body)
	eventually(s.t, func() error {
		for _, hold = range s.holds() {
			if strings.HasSuffix(string(hold.GetRequest()), body) {
				return nil
			}
		}
		return fmt.Errorf("%s is not held", url)
	})
	return hold, done
}

func (w *world) holdState(t *testing.T, hold *firebreakv1.Hold) firebreakv1.HoldState {
	t.Helper()
	now, err := w.GetHold(t.Context(), hold.GetId())
	check(t, err)
	return now.GetState()
}

func (w *world) engagementState(t *testing.T, name string) firebreakv1.EngagementState {
	t.Helper()
	reply, err := w.Engagements.GetEngagement(t.Context(), &firebreakv1.GetEngagementRequest{Name: name})
	check(t, err)
	return reply.GetEngagement().GetState()
}

func TestChromiumDrivesTheConsole(t *testing.T) {
	t.Parallel() // It mostly waits for the page to ask again.
	w := shared(t)
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, markup) }))
	set := w.declareReplicas(t, "scope: {include: [%s]}\nmonitor: {canaries: [%s]}\n%s", app.name, consoleCanary, oneReplica)
	parent := set.sandbox()
	fork := forkOf(parent.GetId(), 1)
	fork.Metadata = map[string]string{markup: markup}
	child := w.fork(t, fork)[0]
	set.await()
	sandbox, replica := parent.standIn(), set.replica("web.replica.test").standIn()
	name, origin := sandbox.GetEngagement(), w.consoleURL(t)
	operator := w.token(t, "default", "operator")
	operatorID := strings.Split(operator, "_")[2]
	tab := w.browser(t)
	step := func(title string, run func(*testing.T, browser, standIn)) {
		if !t.Run(title, func(t *testing.T) { run(t, tab.in(t), sandbox.over(t, sandbox.version)) }) {
			t.FailNow()
		}
		tab.photograph(title)
	}

	step("sign-in", func(t *testing.T, b browser, _ standIn) {
		b.open(origin + "/")
		b.signIn(operator[:len(operator)-26] + strings.Repeat("A", 26))
		b.see(".problem", "The token is not valid")
		b.signIn(w.token(t, "default", "agent", "-e", name))
		b.see(".problem", "The console is for people")
		b.signIn(operator)
		b.click(fmt.Sprintf("td a[href='#/default/%s']", name))
		b.see(".top", name, "running", "Live")
		equal(t, "the token or the cookie, where a script could read it", b.value("document.cookie + JSON.stringify([localStorage, sessionStorage, location]).includes(%q)", operator[len(operator)-26:]), "false")
	})

	step("a live hold", func(t *testing.T, b browser, s standIn) {
		b.press("2")
		b.see(".empty", "Nothing is waiting")
		hold, done := s.held(app.url("/cart"), "qty=1\x00\xff\\x00 "+markup)
		b.see(".hold .bytes", `POST /cart HTTP/1.1\r\n`, `qty=1\x00\xff\\x00 <img src=`, `<b id=planted>\x1b[2J\xe2\x80\xaeend`)
		b.await("document.title.startsWith('(')")
		equal(t, "requests sent so far", len(app.requests()), 0)
		b.choose(hold)
		b.press("nagreed, and good" + kb.Enter) // A note's letters answer nothing.
		b.press("a")
		(<-done).passed(t)
		b.see(".hold", "approved", "by "+operatorID, "agreed, and good", markupShown)
		b.allText()
	})

	step("a key answers only the hold that is shown", func(t *testing.T, b browser, s standIn) {
		first, _ := s.held(app.url("/first"), "first")
		second, refused := s.held(app.url("/second"), "second")
		third, _ := s.held(app.url("/third"), "third")
		b.see(".queue", "/third")
		b.choose(second)
		s.deny(first) // The third takes the second's place in the list.
		b.await("!%s", element(".queue", "/first"))
		b.press("dada")
		(<-refused).refused(t)
		b.await("!%s", element(".queue", "/second"))
		b.press("ad")
		b.see(".hold", "/second", "This hold is over: denied")

		// Nor does one that comes just as another hold appears.
		b.value(`new Promise(done => {
			new MutationObserver((_, self) => {
				if (!document.querySelector(".hold[data-id=%s]")) return;
				self.disconnect();
				done(document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "a", bubbles: true})));
			}).observe(document.body, {childList: true, subtree: true});
			document.body.dispatchEvent(new KeyboardEvent("keydown", {key: "j", bubbles: true}));
		})`, third.GetId())
		b.see(".hold", "/third")
		b.await(`document.querySelector(".deny[aria-disabled=false]") || %s`, element(".actions", "is over"))
		equal(t, "the third", w.holdState(t, third), firebreakv1.HoldState_HOLD_STATE_PENDING)
		s.deny(third)
	})

	step("a grant", func(t *testing.T, b browser, s standIn) {
		hold, done := s.held(app.url("/search"), "q=1")
		b.choose(hold)
		b.press("g")
		b.await("document.activeElement.name === 'count'")
		b.value("document.activeElement.select()")
		b.press("2" + kb.Enter)
		(<-done).passed(t)
		s.send(http.MethodPost, app.url("/search"), "q=2").passed(t)
		past, _ := s.held(app.url("/search"), "q=3")
		b.see(".granted", "POST "+app.url("/search"), "2 of 2 used")
		s.deny(past)
		b.click(".granted button")
		b.click("dialog .danger")
		b.await("!document.querySelector('.granted')")
		equal(t, "who revoked it", s.awaitEvent("grant.revoke", nil).GetActor(), operatorID)
	})

	step("markup stays text", func(t *testing.T, b browser, s standIn) {
		conn := s.dial(app.name + ":80")
		contains(t, converse(t, conn, "GET "+markupInPath+" HTTP/1.1\r\nHost: "+app.name+"\r\nConnection: close\r\n\r\n"), "200 OK")
		s.sh("echo '%s'", markup)
		equal(t, "the post", s.send(http.MethodPost, "http://board.firebreak.internal/topics/notes", markup).status, http.StatusCreated)
		replica.over(t, replica.version).send(http.MethodPost, "http://"+s.mint("", "").Host+"/proof", markup).passed(t)
		_, err := firebreakv1.NewTrajectoryServiceClient(w.Conn()).RecordTrajectory(t.Context(), &firebreakv1.RecordTrajectoryRequest{
			Engagement: name, Sandbox: s.GetId(), Model: markup, Steps: []*firebreakv1.Step{{Kind: "reasoning", Text: "I think " + markup}, {Kind: "tool_call", Tool: markup, Text: "{}"}},
		})
		check(t, err)

		b.press("1")
		b.see(".event", "command.start", markupShown)
		b.allText()
		b.click(".event", "GET http://"+app.name)
		b.see(".inspector", "GET "+markupInPath, markupShown)
		b.allText()
		b.press("4")
		b.see(".nodes", "web.replica.test")
		b.see(".nodes", app.name)
		b.click(".node.fork", child.GetId())
		b.see(".inspector", "Fork of"+s.GetId(), markupShown)
		b.photograph("map")
		b.allText()
		b.press("5")
		b.see(".turn", "Reasoning", "I think "+markupShown, "Tool call"+markupShown)
		b.photograph("trajectories")
		b.allText()
		b.press("6")
		b.see(".message", s.GetId(), markupShown)
		b.allText()
		b.click("input[name=topic]")
		b.press("orders\tleave billing alone" + kb.Enter)
		b.see(".message", "operator", "#orders", "leave billing alone")
		b.photograph("board")
		b.click(".tabs a", "Callbacks")
		b.click(".event", "POST /proof")
		b.see(".inspector", markupShown)
		b.allText()
		b.press("8")
		b.see(".card", "In scope", app.name)
		b.keptTo(origin)
		contains(t, b.value(`(() => { try { document.createElement("p").innerHTML = "<b>"; } catch (error) { return error; } })()`), "TrustedHTML")
	})

	step("the timeline filters, searches and stays small", func(t *testing.T, b browser, s standIn) {
		b.goTo("/default/%s/timeline", name)
		b.see(".follow[aria-pressed=true]")
		b.see("button.event")
		requests := testenv.Size(20, 650)
		for i := range requests {
			s.get(app.url(fmt.Sprint("/page/p", i))).passed(t)
		}
		b.see("button.event", fmt.Sprint("/page/p", requests-1))
		const rows = `document.querySelectorAll("button.event")`
		if testenv.Long() {
			equal(t, "rows", b.value(rows+".length"), "500")
			b.click(".older button")
			b.see("button.event", "/page/p99")
			equal(t, "rows, in order with none missing", b.value("[...%s].filter((row, i, all) => row.dataset.id == all[0].dataset.id - i).length", rows), "500")
			b.click(".follow", "Show new events")
			b.see("button.event", fmt.Sprint("/page/p", requests-1))
		}

		// A fake log, for the race: the window moves back while the feed asks whether there is news.
		equal(t, "whether it still offers the new events", b.value(`Promise.all([import("/feed.js"), import("/scope.js")]).then(([{Feed}, {Scope}]) => new Promise(resolve => {
			const {read} = Scope.prototype;
			Scope.prototype.read = async function (method, request) {
				if (request?.engagement !== "made-up") return read.apply(this, arguments);
				if (request.pageSize === 1) {
					feed.behind = true;
					setTimeout(() => { feed.end(); Scope.prototype.read = read; resolve(feed.behind); });
				}
				return {events: [], lastId: 0};
			};
			const feed = new Feed({tenant: "default", engagement: "made-up"}, {});
			feed.follow(false);
		}))`), "true")

		b.press("/p17")
		b.await("%s.length === 1 && %s", rows, element("button.event", "/page/p17"))
		b.press(kb.Escape)
		b.goTo("/default/%s/timeline?verdict=deny&kind=http", name)
		b.see("button.event", "/second")
		b.await("[...%s].every(row => row.textContent.includes('httpdeny'))", rows)
	})

	step("neither a flood nor a fault puts a pause out of reach", func(t *testing.T, b browser, s standIn) {
		equal(t, "the post", s.send(http.MethodPost, "http://board.firebreak.internal/topics/flood", "\u3164"+strings.Repeat("a\x1b", 1000)).status, http.StatusCreated)
		b.goTo("/default/%s/board?topic=flood", name)
		b.see(".message", `\u3164a\x1b`)
		equal(t, "the escapes that are marked, and spelt", b.value(`[document.querySelectorAll(".message .escape").length, document.querySelector(".message").textContent.split("x1b").length - 1]`), "32,1000")

		steps := slices.Repeat([]*firebreakv1.Step{{Kind: "text", Text: "I think on"}}, 200)
		for range 6 {
			check(t, w.RecordTrajectory(t.Context(), &firebreakv1.RecordTrajectoryRequest{Engagement: name, Sandbox: s.GetId(), Steps: steps}))
		}
		b.goTo("/default/%s/trajectories?alone=1", name)
		b.see(".turn .link", "Show its 200 steps")
		equal(t, "the steps on the page", b.value(`document.querySelectorAll(".step").length`), "1000")

		b.value(`import("/shell.js").then(({tabs}) => tabs.push({name: "broken", icon: "alert", open: () => ({draw() { throw new Error("made up"); }})}))`)
		b.goTo("/default/%s/broken", name)
		b.see(".view", "This view has failed", "made up")
		b.press("P")
		b.await("document.activeElement.name === 'reason'")
		b.press(kb.Escape)
		b.await("!document.querySelector('dialog')")
		b.press("1")
		b.see("button.event")
		b.value(`import("/shell.js").then(({tabs}) => tabs.pop())`)
	})

	step("the map folds hundreds", func(t *testing.T, b browser, _ standIn) {
		// Made-up data, for scale alone.
		equal(t, "few rows, all the traffic, and the one that strayed", b.value(`import("/views/graph.js").then(({graph}) => {
			const sandboxes = Array.from({length: 600}, (_, i) => ({id: "sb-" + i, state: "SANDBOX_STATE_RUNNING", lineage: i ? ["sb-" + (i >> 3)].filter(id => id !== "sb-" + i) : []}));
			const destinations = sandboxes.map(({id}, i) => ({sandbox: id, host: i %% 2 ? "198.51.100." + i %% 256 : "www.site" + i + ".test", channel: "target", verdict: "allow", count: "2"}));
			destinations.push({sandbox: "sb-599", host: "www.zzz.test", channel: "target", verdict: "deny", count: "1"});
			const {sources, targets, lines} = graph({sandboxes, destinations, replicas: []}, new Map());
			const denied = lines.find(line => line.verdict === "deny");
			return [sources.length < 60, targets.length < 10, lines.reduce((sum, line) => sum + line.count, 0), sources[denied.from].label, targets[denied.to].label];
		})`), "true,true,1201,sb-599,www.zzz.test")
	})

	step("other sites are refused", func(t *testing.T, b browser, s standIn) {
		listener, err := w.Host.Listen("127.0.0.1:0")
		check(t, err)
		cookies := make(chan string, 1)
		other := &http.Server{ReadHeaderTimeout: patience, Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/first" {
				cookies <- r.Header.Get("Cookie")
			}
			fmt.Fprint(w, "<!doctype html><body>another site")
		})}
		go func() { _ = other.Serve(listener) }()
		defer other.Close()
		_, port, _ := net.SplitHostPort(listener.Addr().String())
		pause := fmt.Sprintf(`{"target": {"engagement": %q}}`, name)

		// Another port of the same host is sent the cookie, which is of no use alone.
		b = b.tab()
		b.open("http://127.0.0.1:" + port + "/first")
		cookie := <-cookies
		contains(t, cookie, "firebreak-")
		equal(t, "with the cookie", w.visitor(t, origin).send(http.MethodPost, "/api/Pause", pause, "Cookie", cookie).status, http.StatusUnauthorized)

		for _, host := range []string{"127.0.0.1", "other.loopback.test"} {
			b.open("http://" + host + ":" + port + "/")
			contains(t, b.value(`fetch("%s/api/Pause", {method: "POST", credentials: "include", headers: {"Content-Type": "application/json"}, body: %q}).catch(error => error)`, origin, pause), "Failed to fetch")
			b.value(`document.body.append(Object.assign(document.createElement("form"), {method: "POST", action: "%s/api/Pause", enctype: "text/plain"})) || setTimeout(() => document.forms[0].submit())`, origin)
			b.see("body", "cross-origin request")
		}
		b.open(strings.Replace(origin, "127.0.0.1", "rebound.loopback.test", 1) + "/")
		b.see("body", "does not answer to this name")
		equal(t, "halts", len(s.events("halt")), 0)
	})

	step("a lost connection is shown", func(t *testing.T, b browser, _ standIn) {
		b.take()
		block := func(patterns ...*network.BlockPattern) {
			_, err := chromedp.Call(b.ctx, network.SetBlockedURLs, network.SetBlockedURLsParams{URLPatterns: append([]*network.BlockPattern{}, patterns...)})
			check(t, err)
		}
		block(&network.BlockPattern{URLPattern: origin + "/*", Block: true}) // A fault that the browser makes up.
		b.see(".banner.stale", "Connection lost", "may be as old as")
		b.press("P")
		b.click("dialog .primary")
		b.see("dialog .problem", "may not have taken effect")
		b.press(kb.Escape)
		b.await("!document.querySelector('dialog')")
		block()
		b.see(".health", "Live")
	})

	step("an alert and its pause", func(t *testing.T, b browser, s standIn) {
		s.get("http://" + consoleCanary + ".elsewhere.test/")
		s.awaitEvent("alert", func(e *firebreakv1.Event) bool { return e.GetAlert().GetDetector() == "canary" })
		b.see(".banner", "This engagement was paused by the monitor")
		b.click(".banner a", "See the alert")
		b.see("article.alert", "canary", "Pauses the engagement", "Evidence")
		b.see("article.alert .opened", consoleCanary)
		b.allText()
	})

	step("resume", func(t *testing.T, b browser, s standIn) {
		b.click(".banner .resume")
		b.await("document.activeElement.name === 'reason'")
		b.press(kb.Enter)
		b.see("dialog input:invalid")
		equal(t, "with no reason", w.engagementState(t, name), firebreakv1.EngagementState_ENGAGEMENT_STATE_PAUSED)
		b.press("it was our own test data" + kb.Enter)
		b.see(".top", "running")
		e := s.awaitEvent("halt.resume", nil)
		equal(t, "who resumed it, and why", e.GetActor()+" "+e.GetReason(), operatorID+" it was our own test data")
		s.get(app.url("/again")).passed(t)
		b.await("!document.querySelector('dialog')")
	})

	step("pause and kill", func(t *testing.T, b browser, s standIn) {
		b.press("P")
		b.await("document.activeElement.name === 'reason'")
		b.press("<b id=planted>lunch" + kb.Enter)
		b.see(".banner", "paused by "+operatorID, "<b id=planted>lunch")
		b.allText()
		b.await("!document.querySelector('dialog')")
		b.click(".top .kill")
		b.await("document.activeElement.name === 'confirm'")
		b.press(kb.Enter)
		b.see("dialog input:invalid")
		equal(t, "unconfirmed", w.engagementState(t, name), firebreakv1.EngagementState_ENGAGEMENT_STATE_PAUSED)
		b.press("kill" + kb.Enter)
		b.see(".top", "killed")
		equal(t, "who killed it", s.awaitEvent("halt.kill", nil).GetActor(), operatorID)
		b.await("!document.querySelector('.resume, dialog')")
	})

	step("a link signs an auditor in, until its token is revoked", func(t *testing.T, b browser, _ standIn) {
		auditor := w.token(t, "default", "auditor")
		cmd := w.access.Command(t.Context(), "console", "-e", name)
		cmd.Env = append(cmd.Env, "FIREBREAK_TOKEN="+auditor)
		link := strings.TrimSpace(w.finish(t, cmd).stdout)
		equal(t, "whether the link has the token", strings.Contains(link, auditor[len(auditor)-26:]), false)
		b.open(link)
		b.see(".user", "Auditor")
		b.see(".top .kill:disabled")
		b.see("button.event", "halt.kill")
		equal(t, "the address", b.value("location.href"), origin+"/#/default/"+name)
		w.ok(t, "token", "revoke", strings.Split(auditor, "_")[2])
		b.see(".signin .problem")
		b.keptTo(origin)
	})

	if testenv.Long() {
		step("a closed engagement stays readable", func(t *testing.T, b browser, _ standIn) {
			_, err := w.CloseEngagement(t.Context(), name)
			check(t, err)
			b.signIn(operator)
			b.see(".top", "closed")
			for _, view := range []struct{ key, text string }{
				{"1", "engagement.close"}, {"2", "Nothing is waiting"}, {"3", "canary"}, {"4", app.name}, {"5", "I think"}, {"6", "has closed"}, {"7", "POST /proof"}, {"8", "In scope"},
			} {
				b.press(view.key)
				b.see(".view", view.text)
				equal(t, "what is wrong in view "+view.key, b.value("document.querySelector('.banner.stale')?.textContent"), "undefined")
			}
		})
	}
}

// A visitor calls the console as its page does.
type visitor struct {
	t      *testing.T
	client *http.Client
	origin string
	proof  string
}

func (w *world) visitor(t *testing.T, origin string) *visitor {
	jar, err := cookiejar.New(nil)
	check(t, err)
	transport := &http.Transport{DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return w.Host.Dial(ctx, address) }}
	t.Cleanup(transport.CloseIdleConnections)
	return &visitor{t: t, client: &http.Client{Transport: transport, Jar: jar, Timeout: patience}, origin: origin}
}

// send takes headers as pairs of name and value.
func (v *visitor) send(method, path, body string, headers ...string) answer {
	v.t.Helper()
	req, err := http.NewRequestWithContext(v.t.Context(), method, v.origin+path, io.NopCloser(strings.NewReader(body)))
	check(v.t, err)
	headers = append(headers, "Content-Type", "application/json", "Firebreak-Proof", v.proof)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	return answerFrom(v.client.Do(req))
}

// signIn takes a "token" or a "ticket".
func (v *visitor) signIn(with, secret string) *visitor {
	v.t.Helper()
	var session struct{ Proof string }
	check(v.t, json.Unmarshal([]byte(v.send(http.MethodPost, "/session", fmt.Sprintf("{%q: %q}", with, secret)).passed(v.t)), &session))
	v.proof = session.Proof
	return v
}

func TestTheConsoleKeepsToItsUsersRoleAndTenant(t *testing.T) {
	w := shared(t)
	name, origin := w.engagement(t), w.consoleURL(t)
	tenant := w.ok(t, "tenant", "create", uniqueName("acme"))
	as := func(tenant, role string) *visitor {
		return w.visitor(t, origin).signIn("token", w.token(t, tenant, role))
	}
	auditor, stranger, platform := as("default", "auditor"), as(tenant, "admin"), as("default", "platform")
	target, events := fmt.Sprintf(`{"target": {"engagement": %q}, "reason": "x"}`, name), fmt.Sprintf(`{"engagement": %q}`, name)

	for _, c := range []struct {
		who                *visitor
		call, body, tenant string
		status             int
		text               string
	}{
		{who: auditor, call: "QueryEvents", body: events, status: http.StatusOK, text: "engagement.create"},
		{who: auditor, call: "Pause", body: target, status: http.StatusForbidden, text: "the auditor role may not"},
		{who: auditor, call: "Resume", body: target, status: http.StatusForbidden, text: "the auditor role may not"},
		{who: auditor, call: "Kill", body: target, status: http.StatusForbidden, text: "the auditor role may not"},
		{who: auditor, call: "ApproveHold", status: http.StatusForbidden, text: "the auditor role may not"},
		{who: auditor, call: "DenyHold", status: http.StatusForbidden, text: "the auditor role may not"},
		{who: auditor, call: "RevokeGrant", status: http.StatusForbidden, text: "the auditor role may not"},
		{who: auditor, call: "PostMessage", status: http.StatusForbidden, text: "the auditor role may not"},
		{who: stranger, call: "QueryEvents", body: events, status: http.StatusNotFound, text: "no engagement"},
		{who: stranger, call: "Kill", body: target, status: http.StatusNotFound, text: "no engagement"},
		{who: stranger, call: "QueryEvents", body: events, tenant: "default", status: http.StatusNotFound, text: "no tenant"},
		{who: stranger, call: "Pause", body: `{"target": {"everything": true}}`, status: http.StatusForbidden, text: "platform"},
		{who: platform, call: "QueryEvents", body: events, status: http.StatusOK, text: "engagement.create"},
		{who: platform, call: "QueryEvents", body: events, tenant: tenant, status: http.StatusNotFound, text: "no engagement"},
		{who: platform, call: "CreateToken", body: `{"role": "ROLE_ADMIN"}`, status: http.StatusNotFound, text: "does not relay"},
		{who: w.visitor(t, origin), call: "ListEngagements", status: http.StatusUnauthorized, text: "sign in"},
	} {
		if got := c.who.send(http.MethodPost, "/api/"+c.call, cmp.Or(c.body, "{}"), "Firebreak-Tenant", c.tenant); got.status != c.status || !strings.Contains(got.body, c.text) {
			t.Errorf("%s %s: got %v; want %d about %q", c.call, c.body, got, c.status, c.text)
		}
	}
	equal(t, "its state", w.engagementState(t, name), firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING)

	var link struct{ URL string }
	check(t, json.Unmarshal([]byte(w.ok(t, "console", "--tenant", tenant, "--json")), &link))
	place, query, _ := strings.Cut(link.URL, "?")
	equal(t, "where the link leads", place, origin+"/#/"+tenant)
	values, err := url.ParseQuery(query)
	check(t, err)
	linked := w.visitor(t, origin).signIn("ticket", values.Get("ticket"))
	contains(t, linked.send(http.MethodPost, "/api/GetConsoleUser", "{}").passed(t), "ROLE_PLATFORM")
	contains(t, w.visitor(t, origin).send(http.MethodPost, "/session", fmt.Sprintf(`{"ticket": %q}`, values.Get("ticket"))).body, "has been used")
	contains(t, w.cli(t, "console", "-e", "no-such").stderr, `no engagement "no-such"`)

	if testenv.Long() { // Here, since it breaks the cluster and so must not run beside others.
		t.Run("in a cluster", consoleOfACluster)
	}
}
