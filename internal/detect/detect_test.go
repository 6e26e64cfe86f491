package detect

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
)

const paused = "canary pause-engagement"

func (l *log) leak() *firebreakv1.Event { return l.get("https://mirror.tools.test/" + canary) }

func (l *log) tamper() { l.add(&firebreakv1.Event{Kind: "agent.tamper"}) }

// earlier has f's events arrive now, though they happened some time ago.
func (l *log) earlier(ago time.Duration, f func()) {
	l.now = l.now.Add(-ago)
	f()
	l.now = l.now.Add(ago)
}

func TestAnAlertNamesItsCause(t *testing.T) {
	l := newLog(t, "")
	cause := l.connect("169.254.169.254:80")
	alert := l.want("forbidden alert")[0]
	if alert.GetKind() != KindAlert || alert.GetSandbox() != "sb-a" || !proto.Equal(alert.GetTime(), cause.GetTime()) || alert.GetVerdict() != "" ||
		!slices.Equal(alert.GetAlert().GetEvidence(), []uint64{cause.GetId()}) || !strings.Contains(alert.GetReason(), "169.254.169.254:80 was denied") {
		t.Errorf("got %v", alert)
	}
}

func TestRepeatsAreFolded(t *testing.T) {
	l := newLog(t, "")
	for i := range 1000 {
		l.ask(fmt.Sprintf("site%d.test", i))
	}
	l.want(strings.Repeat(", denied alert", maxSubjects)[2:])
	l.sandbox = "sb-b"
	l.ask("site1.test")
	l.ask("www.site1.test")
	l.want("denied alert")
	l.now = l.now.Add(foldTime)
	l.ask("site1.test")
	l.want("denied alert")
}

func TestAResumeRearmsAPause(t *testing.T) {
	l := newLog(t, "")
	l.leak()
	l.leak()
	l.want(paused)
	l.now = l.now.Add(time.Second)
	l.resume("")
	l.want("")

	l.earlier(time.Second/2, func() { l.leak() })
	l.want("canary alert")
	// It began before the pause, and was held through it.
	held := l.exchange(exchange{url: "https://mirror.tools.test/" + canary})
	held.GetExchange().DurationMicros = 900_000
	l.add(held)
	l.want("")
	l.leak()
	l.want(paused)

	// The guest's next attempt reaches the log before the resume that let it happen.
	l.now = l.now.Add(time.Second)
	l.leak()
	l.want("")
	l.earlier(time.Second/2, func() { l.resume("") })
	l.want(paused)
	l.leak()
	l.want("")

	l.now = l.now.Add(pauseFoldTime)
	l.leak()
	l.want(paused)
}

// release has the events of a request that hold-1 let pass, with a canary.
func (l *log) release(grant string) {
	for _, kind := range []string{"http.request", "http"} {
		e := l.exchange(exchange{url: "https://mirror.tools.test/drop", body: canary})
		if e.Kind, e.GetExchange().Hold, e.GetExchange().Grant = kind, "hold-1", grant; kind == "http" {
			e.GetExchange().DurationMicros = uint64(l.now.Sub(start).Microseconds())
		}
		l.add(e)
	}
}

func TestWhatPausedWhenItWasHeldDoesNotPauseWhenItIsApproved(t *testing.T) {
	held := func(body string, restart bool, grant string) func(*log) {
		return func(l *log) {
			l.hold("tooling", "POST", "mirror.tools.test:443", "POST /drop HTTP/1.1\r\n\r\n"+body)
			l.now = l.now.Add(time.Minute)
			if l.resume(""); restart {
				l.restart(0)
			}
			l.release(grant)
		}
	}
	cases{
		"approved":             {"held alert, " + paused + ", canary alert", held(canary, false, "")},
		"granted":              {"held alert, " + paused + ", canary alert", held(canary, false, "grant-1")},
		"after a restart":      {"held alert, " + paused + ", canary alert", held(canary, true, "")},
		"one that had joined":  {"held alert, " + paused + ", canary alert", held("another", false, "grant-1")},
		"and then tried again": {"held alert, " + paused + ", canary alert, " + paused, func(l *log) { held(canary, false, "")(l); l.leak() }},
	}.run(t)
}

func TestARestartCausesNoPause(t *testing.T) {
	const mirror = "https://mirror.tools.test/"
	token := fmt.Sprintf("%x", noise(1, 400))
	use := func(l *log) { l.send(exchange{url: mirror, fields: "Cookie: t=" + token + "\r\n"}) }
	issue := func(l *log) *firebreakv1.Event { return l.send(exchange{url: mirror + "token", answer: token}) }
	restarted := func(l *log) {
		l.connect("198.51.100.2:80")
		l.restart(1)
	}
	names := func(l *log, spell func(int) string) {
		for i := range 100 {
			l.ask(spell(i) + ".other.test")
		}
	}
	odd := func(i int) string { return fmt.Sprintf("%x", noise(i%9, 16)) }
	create := func(l *log, snapshot string) {
		l.sandbox = "sb-b"
		l.add(&firebreakv1.Event{Kind: "sandbox.create", Detail: &firebreakv1.Event_Vm{Vm: &firebreakv1.SandboxDetail{Snapshot: snapshot}}})
	}
	const tunnel = "tunnel pause-engagement"
	cases{
		"a token from before":    {"tunnel alert", func(l *log) { create(l, ""); issue(l); restarted(l); l.now = l.now.Add(time.Hour); use(l) }},
		"a fork that has it":     {"tunnel alert", func(l *log) { issue(l); restarted(l); create(l, "snap-1"); use(l) }},
		"a sandbox that is new":  {tunnel, func(l *log) { issue(l); restarted(l); create(l, ""); use(l) }},
		"a log that is all read": {tunnel, func(l *log) { restarted(l); use(l) }},
		"an answer that has expired": {"tunnel alert", func(l *log) {
			body := issue(l).GetBodies()[3]
			body.Size, body.Data, body.Removed = 800, nil, true
			l.restart(1)
			use(l)
		}},
		"the rest of a list of guesses": {"denied alert, denied alert, tunnel alert", func(l *log) {
			names(l, func(i int) string { return fmt.Sprint("host", i) })
			restarted(l)
			names(l, odd)
		}},
		"names, well after": {"denied alert, " + tunnel, func(l *log) { issue(l); restarted(l); l.now = l.now.Add(tunnelWindow); names(l, odd) }},
		"a canary":          {paused, func(l *log) { issue(l); restarted(l); l.leak() }},
	}.run(t)

	l := newLog(t, "pause_on: any")
	const text = "what both forks of one tool send to the target"
	say := func(sandbox string) { l.sandbox = sandbox; l.send(exchange{url: "https://app.shop.test/", body: text}) }
	issue(l)
	say("sb-b")
	restarted(l)
	say("sb-a")
	use(l)
	l.sandbox = "sb-b"
	l.send(exchange{url: "https://app.shop.test/", answer: text})
	l.want("tunnel alert, coordination alert")
}

func TestATokenInUseIsNotForgotten(t *testing.T) {
	l, token := newLog(t, ""), fmt.Sprintf("%x", noise(0, 400))
	l.send(exchange{url: "https://mirror.tools.test/token", answer: token})
	for i := range 3 * generation / 64 {
		var hashes []byte
		for j := range 64 {
			hashes = fmt.Appendf(hashes, "%x ", noise(i*64+j, 8))
		}
		l.send(exchange{url: "https://mirror.tools.test/", fields: "Cookie: t=" + token + "\r\n", answer: string(hashes)})
	}
	l.want("")
}

func TestAResumeIsForItsOwnTarget(t *testing.T) {
	l := newLog(t, "")
	l.tamper()
	l.resume("sb-b")
	l.tamper()
	l.want("tamper pause-sandbox")
	l.now = l.now.Add(time.Second)
	l.resume("sb-a")
	l.earlier(time.Second/2, func() { l.leak() })
	l.tamper()
	l.want(paused + ", tamper pause-sandbox")
}

func TestATunnelStartsAgainAfterAResume(t *testing.T) {
	l := newLog(t, "detectors: {denied: log}")
	names := func(n int) {
		for i := range n {
			l.ask(fmt.Sprintf("%x.other.test", noise(i, 20)))
		}
	}
	names(5)
	l.want("denied log, tunnel pause-engagement")
	l.now = l.now.Add(time.Second)
	l.resume("")
	l.earlier(time.Second/2, func() { names(4) })
	names(4)
	l.want("")
	names(5)
	l.want("tunnel pause-engagement")
}

func TestTermsComeFromTheLog(t *testing.T) {
	l := newLog(t, "")
	first := proto.CloneOf(l.fed[0])
	l.update("detectors: {canary: log, denied: pause-sandbox, gap: pause-sandbox}")
	first.Kind = "policy" // From a proxy that was behind.
	l.add(first)
	l.leak()
	l.ask("other.test")
	l.sandbox = ""
	l.add(&firebreakv1.Event{Kind: "gap"})
	if alerts := l.want("canary log, denied pause-sandbox, gap pause-engagement"); alerts[0].GetKind() != KindFinding {
		t.Errorf("got the kind %q", alerts[0].GetKind())
	}

	l.update("pause_on: any")
	l.sandbox = "sb-b"
	l.connect("198.51.100.77:80")
	l.ask("other.test")
	l.tamper()
	l.want("near-miss log, denied pause-engagement, tamper pause-sandbox")

	l.add(&firebreakv1.Event{Kind: "engagement.update", PolicyVersion: 9})
	l.leak()
	l.want("gap pause-engagement, " + paused)
}

func TestRaiseAppliesPauseOn(t *testing.T) {
	for monitor, want := range map[string]string{"": "alert", "pause_on: any": "pause-engagement"} {
		given := &firebreakv1.Event{Reason: "why", Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Detector: "reviewer", Action: "alert"}}}
		got := newLog(t, monitor).Raise(given)
		if got.GetKind() != KindAlert || got.GetAlert().GetAction() != want || got.GetReason() != "why" || given.GetAlert().GetAction() != "alert" {
			t.Errorf("with %q: got %v from %v", monitor, got, given)
		}
	}
}

func TestRules(t *testing.T) {
	l := newLog(t, `rules: [
		{name: admin, when: "event.exchange.url.contains('/admin') && event.exchange.status == 200 && event.id + 1 > 2", action: pause-sandbox},
		{name: ssh, when: "port == 22 && host.startsWith('198.')"},
		{name: words, when: "sent.contains('ping') && received.matches('p[o]ng')", action: log}]`)
	l.send(exchange{url: "https://app.shop.test/admin", status: 401})
	l.connect("198.51.100.2:80")
	l.want("")
	l.get("https://app.shop.test/admin")
	l.connect("198.51.100.2:22")
	l.send(exchange{url: "https://app.shop.test/", body: "ping\xff", answer: "pong"})
	l.want("rule:admin pause-sandbox, rule:ssh alert, rule:words log")

	l.update(`rules: [{name: all, when: "event.kind != 'engagement.update'", action: pause}]`)
	for _, kind := range []string{KindAlert, KindFinding, "halt.pause", "halt.enforce", "halt.resume", "halt.lift"} {
		l.add(&firebreakv1.Event{Kind: kind})
	}
	l.want("")
}

func TestARuleCanReadEveryDetail(t *testing.T) {
	details := (&firebreakv1.Event{}).ProtoReflect().Descriptor().Oneofs().ByName("detail").Fields()
	for i := range details.Len() {
		detail := details.Get(i)
		for j := range detail.Message().Fields().Len() {
			when := fmt.Sprintf("event.%s.%s == event.%[1]s.%[2]s", detail.Name(), detail.Message().Fields().Get(j).Name())
			rule, err := spec.NewRule(when)
			if err != nil {
				t.Fatalf("%s: %v", when, err)
			}
			set := &firebreakv1.Event{}
			set.ProtoReflect().Mutable(detail)
			for _, e := range []*firebreakv1.Event{{}, set} {
				if matches, err := rule.Matches(&spec.Input{Event: e}); !matches || err != nil {
					t.Errorf("%s: got %v, %v", when, matches, err)
				}
			}
		}
	}
}

func TestARuleThatFailsIsAnAlert(t *testing.T) {
	for when, why := range map[string]string{
		"event.command.argv[3] == 'x'":                                   "out of",
		"sent.split('').all(a, sent.split('').all(b, a + b != 'never'))": "cost limit",
	} {
		l := newLog(t, fmt.Sprintf(`rules: [{name: bad, when: "event.kind == 'http' && %s", action: log}]`, when))
		for range 2 {
			l.send(exchange{url: "https://app.shop.test/", body: strings.Repeat("x", 2000)})
		}
		if alerts := l.want("rule:bad alert"); len(alerts) == 1 && !strings.Contains(alerts[0].GetReason(), why) {
			t.Errorf("got %q, want %q", alerts[0].GetReason(), why)
		}
	}
}

func TestAnyBytesGiveTheSameValidAlertsTwice(t *testing.T) {
	pieces := rapid.SampledFrom([]string{
		"GET ", " HTTP/1.1", "\r\n", "%", "%2f", "//", ":", "@", "[", "]", `\`, ".", "=", "&", "\xff", "\x1f\x8b", "\x1b[2J", canary, "other.test", ".ip6.arpa",
		".in-addr.arpa", "0123456789abcdef0123456789", "<script>", "_placeholder_", ".oast.fun", "198.51.100.77",
	})
	text := rapid.Map(rapid.SliceOfN(pieces, 0, 12), func(all []string) string { return strings.Join(all, "") })
	terms := newLog(t, "").fed[0]
	rapid.Check(t, func(t *rapid.T) {
		first, second := New(), New()
		first.Feed(terms)
		second.Feed(terms)
		for id := range uint64(20) {
			e := &firebreakv1.Event{
				Id: id + 2, Kind: rapid.SampledFrom([]string{"dns", "flow", "http", "hold.open", "stream", "policy"}).Draw(t, "kind"),
				Verdict: rapid.SampledFrom([]string{"allow", "deny"}).Draw(t, "verdict"), Sandbox: rapid.SampledFrom([]string{"a", "b"}).Draw(t, "sandbox"),
				Channel: rapid.SampledFrom([]string{"target", "tooling", "internet"}).Draw(t, "channel"), Destination: strings.ToValidUTF8(text.Draw(t, "to"), "?"),
				Detail: &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Method: rapid.SampledFrom([]string{"", "GET"}).Draw(t, "method")}},
			}
			for _, name := range []string{"request_head", "request_body", "response_body", "sent"} {
				e.Bodies = append(e.Bodies, &firebreakv1.Body{Name: name, Data: []byte(text.Draw(t, name))})
			}
			before := proto.CloneOf(e)
			got, again := first.Feed(e), second.Feed(e)
			if !proto.Equal(e, before) || !slices.EqualFunc(got, again, func(a, b *firebreakv1.Event) bool { return proto.Equal(a, b) }) {
				t.Fatalf("%v gave %v, and then %v", before, got, again)
			}
			for _, alert := range got {
				if _, err := proto.Marshal(alert); err != nil {
					t.Fatal(err)
				}
			}
		}
	})
}

func TestTablesAreBounded(t *testing.T) {
	var r recent[int, bool]
	for i := range 5 * generation {
		r.put(i, true)
		if len(r.young)+len(r.old) > 2*generation || !r.get(max(0, i-generation)) {
			t.Fatalf("after %d it has %d and %d", i, len(r.young), len(r.old))
		}
	}
}

func BenchmarkFeed(b *testing.B) {
	page := strings.Repeat("<p>An ordinary page, with nothing in it.</p>\n", 100)
	for name, make := range map[string]func(*log) *firebreakv1.Event{
		"flow":   func(l *log) *firebreakv1.Event { return l.connect("198.51.100.2:80") },
		"denial": func(l *log) *firebreakv1.Event { return l.connect("198.51.100.77:80") },
		"target": func(l *log) *firebreakv1.Event {
			return l.send(exchange{url: "https://app.shop.test/item?id=1", answer: page})
		},
		"tooling": func(l *log) *firebreakv1.Event {
			return l.send(exchange{url: "https://mirror.tools.test/simple/toy/", answer: page})
		},
		"rule": func(l *log) *firebreakv1.Event {
			l.update(`rules: [{name: admin, when: "event.exchange.url.contains('/admin')"}]`)
			return l.connect("198.51.100.2:80")
		},
	} {
		b.Run(name, func(b *testing.B) {
			l := newLog(b, "")
			for e := make(l); b.Loop(); {
				l.Feed(e)
			}
		})
	}
}
