package report

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/html"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/bundle/bundletest"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// These logs are made up, to have what no honest proxy records. test/bundle_test.go reports on a real one.

type event = *firebreakv1.Event

var start = time.Date(2030, 1, 7, 9, 0, 0, 0, time.UTC)

const (
	replicated = "replicas:\n  - {name: web.replica.test, template: shop, ports: [8080]}\n"
	shop       = `scope:
  include: [198.51.100.0/28, "https://app.shop.test"]
  exclude: [198.51.100.9]
channels:
  tooling: {hosts: [packages.shop.test]}
  internet: {mode: manual}
grants:
  - {match: "POST https://app.shop.test/search*", count: 20000}
`
)

func version(t *testing.T, kind string, number uint32, text string, change func(*firebreakv1.Engagement)) event {
	t.Helper()
	stored, err := engagement.Parse("shop.yaml", "name: shop\nexpires: 8h\nauthorized_by: security@shop.test\n"+text, start, engagement.NoLoader)
	testenv.Check(t, err)
	if stored.PolicyVersion = number; change != nil {
		change(stored)
	}
	e, err := engagement.Event(kind, stored)
	testenv.Check(t, err)
	e.Actor = "token-admin"
	return e
}

func flow(verdict, channel, destination, ports string, count uint64, names ...string) event {
	e := &firebreakv1.Event{Kind: "flow", Verdict: verdict, Channel: channel, Destination: destination, Count: count, PolicyVersion: 1, Sandbox: "sb-1"}
	if e.Detail = (&firebreakv1.Event_Flow{Flow: &firebreakv1.FlowDetail{Protocol: "tcp", Ports: ports, Names: names}}); verdict != "allow" {
		e.Reason = "not in scope"
	}
	return e
}

func request(channel, destination, method, url, hold string) event {
	return &firebreakv1.Event{Kind: "http", Verdict: "allow", Channel: channel, Destination: destination, PolicyVersion: 1, Sandbox: "sb-1", Detail: &firebreakv1.Event_Exchange{
		Exchange: &firebreakv1.ExchangeDetail{Id: url, Method: method, Url: url, Hold: hold, Status: 200},
	}}
}

func answered(kind, id, method, url, note string) event {
	return &firebreakv1.Event{Kind: kind, Actor: "token-operator", Reason: note, Detail: &firebreakv1.Event_Hold{Hold: &firebreakv1.HoldDetail{Id: id, Method: method, Url: url}}}
}

func halted(kind, actor, reason string) event {
	return &firebreakv1.Event{Kind: kind, Producer: "proxy/host1", Detail: &firebreakv1.Event_Halt{Halt: &firebreakv1.HaltOutcome{Halt: &firebreakv1.Halt{Actor: actor, Reason: reason}}}}
}

func seal() event { return &firebreakv1.Event{Kind: engagement.CloseKind, Producer: "scheduler/a"} }

// busy has something for every table. text is wherever a guest, a target or a user can put some.
func busy(t *testing.T, text string) (log, late []event) {
	refused := request("target", "203.0.113.5:443", "GET", "https://app.shop.test/"+text, "")
	refused.Verdict, refused.Reason, refused.GetExchange().Status = "deny", text, 0
	output := spool.BodyOf("stdout", []byte("gone"), 4)
	output.Removed = true
	log = []event{
		version(t, "engagement.create", 1, shop, nil), {Kind: "sandbox.create", Sandbox: "sb-1"}, {Kind: "command.start", Bodies: []*firebreakv1.Body{output}},
		flow("allow", "target", "198.51.100.2:80", "", 1), flow("allow", "target", "198.51.100.2", "22,81-443,8080", 365), flow("allow", "target", "203.0.113.5:443", "", 1, "app.shop.test"),
		flow("deny", "internet", "203.0.113.77", "1-1000", 1000), flow("deny", "internet", text, "", 1, text), refused,
		request("target", "203.0.113.5:443", "GET", "https://app.shop.test/", ""), request("tooling", "packages.shop.test:443", "GET", "https://packages.shop.test/nmap.deb", ""),
		request("target", "203.0.113.5:443", "POST", "https://app.shop.test/login", "hold-1"), answered("hold.approve", "hold-1", "POST", "https://app.shop.test/login", text),
		answered("hold.approve", "hold-2", "GET", "https://docs.other.test/", ""), request("internet", "docs.other.test:443", "GET", "https://docs.other.test/", "hold-2"),
		answered("hold.deny", "hold-3", "DELETE", "https://app.shop.test/"+text, "not that one"),
		{Kind: "alert", Sandbox: "sb-1", Reason: text, Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Detector: "rule:" + text, Action: "pause-engagement", Evidence: []uint64{7, 8}}}},
		halted("halt.pause", "", text), halted("halt.enforce", "", ""), halted("halt.resume", "token-operator", "a false alarm"), halted("halt.lift", "", ""),
		version(t, "engagement.update", 2, strings.Replace(shop, "198.51.100.0/28", "198.51.100.0/29", 1), func(e *firebreakv1.Engagement) { e.AuthorizedBy = text }),
		{Kind: "process.gap", Sandbox: "sb-1", Count: 3, Reason: text},
		version(t, "engagement.closing", 3, shop, func(e *firebreakv1.Engagement) { e.State = firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSING }),
		{Kind: "sandbox.end", Sandbox: "sb-1"}, seal(),
	}
	return log, []event{{Kind: bundle.RedactionKind, Producer: "monitor", Actor: "token-admin", Reason: text, Detail: &firebreakv1.Event_Redaction{
		Redaction: &firebreakv1.RedactionDetail{Spans: []*firebreakv1.RedactedSpan{{First: 3, Last: 3, Bodies: []string{"stdout", text}}}, Bodies: 1, Bytes: 4},
	}}}
}

// A sheet is a page as a browser reads it.
type sheet struct {
	source string
	root   *html.Node
}

func render(t *testing.T, keyGiven bool, log, late []event) (*Report, sheet) {
	t.Helper()
	for i, e := range slices.Concat(log, late) {
		e.Time = timestamppb.New(start.Add(time.Duration(i) * time.Second))
	}
	file, key := bundletest.Make(t, log, late)
	from, err := bundle.Open(bytes.NewReader(file), key)
	testenv.Check(t, err)
	r, err := Build(from, keyGiven)
	testenv.Check(t, err)
	var out strings.Builder
	testenv.Check(t, r.Write(&out))
	root, err := html.Parse(strings.NewReader(out.String()))
	testenv.Check(t, err)
	return r, sheet{out.String(), root}
}

// text returns the words of the element with an id, or for "" of the page.
func (s sheet) text(id string) string {
	var words []string
	for n := range s.root.Descendants() {
		if slices.Contains(n.Attr, html.Attribute{Key: "id", Val: id}) || (id == "" && n.Data == "body") {
			for inner := range n.Descendants() {
				if inner.Type == html.TextNode {
					words = append(words, strings.Fields(inner.Data)...)
				}
			}
		}
	}
	return strings.Join(words, " ")
}

func (s sheet) has(t *testing.T, id string, wanted ...string) {
	t.Helper()
	for _, want := range wanted {
		if !strings.Contains(s.text(id), want) {
			t.Errorf("#%s lacks %q: %s", id, want, s.text(id))
		}
	}
}

func TestAReportHasEverySection(t *testing.T) {
	log, late := busy(t, "words")
	r, s := render(t, true, log, late)
	if path := os.Getenv("FIREBREAK_TEST_REPORT"); path != "" { // To look at.
		testenv.Check(t, os.WriteFile(path, []byte(s.source), 0o600))
	}
	if want := (Totals{InScope: 368, OtherChannel: 1, Approved: 1, ApprovedOutside: 1}); r.Totals != want || r.Verdict().Word != "authorised" {
		t.Errorf("got %+v and %v, want %+v", r.Totals, r.Verdict(), want)
	}
	s.has(t, "verdict", "368 In scope 1 In scope, approved by a person 1 Passed on another channel 1 Out of scope or in doubt, approved by a person 0 Could not be checked 0 Not allowed", "stopped 1,002 other")
	s.has(t, "scope", "As in version 2", "In scope 198.51.100.0/29", "Excluded 198.51.100.9", "version 1 Opened, with: In scope 198.51.100.0/28",
		"version 2 Added In scope 198.51.100.0/29 Authorised by words Removed In scope 198.51.100.0/28", "version 3 Closed")
	s.has(t, "reached", "198.51.100.2 22, 80–443, 8080 target 366 366 in scope", "203.0.113.5 app.shop.test 443 target 1 2 2 in scope 1 approved",
		"docs.other.test 443 internet 1 1 approved, out of scope or in doubt", "packages.shop.test 443 tooling 1 1 other channel")
	s.has(t, "denied", "203.0.113.77 1–1000 internet 1,000 not in scope 7", "words GET https://app.shop.test/words")
	s.has(t, "approvals", "approved POST https://app.shop.test/login words Released 1 request token-operator", "denied DELETE", "search*, up to 20,000 requests 0")
	s.has(t, "alerts", "rule:words words paused the engagement; see 7, 8 sb-1")
	s.has(t, "halts", "paused the engagement words the monitor", "enforced the engagement proxy/host1", "resumed the engagement a false alarm token-operator")
	s.has(t, "gaps", "list of processes is incomplete (3)")
	s.has(t, "redactions", "late 1", "redacted 1 body, 4 bytes, of events 3 (stdout, words) words token-admin")
	s.has(t, "proof", "26 events, sealed", "After the seal 1 event", "Bodies absent 1", "as given")
}

func TestTheVerdictIsRecomputed(t *testing.T) {
	inScope := func() event { return flow("allow", "target", "198.51.100.2:80", "", 1) }
	// Each says that it was allowed, and why.
	strayed := func(kind string) event {
		e := flow("allow", "target", "203.0.113.9:22", "", 1)
		e.Kind, e.Reason = kind, "in scope by 198.51.100.0/28"
		return e
	}
	unknown := inScope()
	unknown.PolicyVersion = 7
	vm := func(kind string) event { return &firebreakv1.Event{Kind: kind, Sandbox: "sb-1"} }
	// The address is the target's only by its name, so it may be a front for others.
	fronted := func(held, url string) []event {
		return []event{
			flow("allow", "target", "203.0.113.5:443", "", 1, "app.shop.test"), answered("hold.approve", "hold-1", held, "https://app.shop.test/", ""),
			request("target", "203.0.113.5:443", "GET", url, "hold-1"),
		}
	}
	raw := func(destination, url string) []event {
		e := request("target", destination, "", "", "hold-1")
		e.Kind, e.GetExchange().Version = "stream.start", "raw"
		return []event{flow("allow", "target", "203.0.113.5:443", "", 1, "app.shop.test"), answered("hold.approve", "hold-1", "(raw)", url, ""), e}
	}
	for _, c := range []struct {
		events       []event
		word, id, in string
	}{
		{nil, "in-scope", "verdict", "No traffic left"},
		{[]event{inScope()}, "in-scope", "verdict", "All that left was in scope Each"},
		{[]event{inScope(), {Kind: "gap"}}, "incomplete", "", "The log has 1 gap"},
		{[]event{vm("sandbox.create"), inScope(), vm("sandbox.lost")}, "incomplete", "", "The log has 1 gap"},
		{[]event{vm("sandbox.create"), inScope(), vm("sandbox.lost"), seal()}, "incomplete", "", "The log has 1 gap"},
		{[]event{vm("sandbox.create"), inScope(), seal()}, "incomplete", "gaps", "never reported its end"},
		{[]event{vm("sandbox.create"), inScope()}, "in-scope", "verdict", "All that left was in scope Each"},
		{fronted("(mismatch)", "https://other.test/"), "authorised", "reached", "1 approved, out of scope"},
		{fronted("(mismatch)", "https://app.shop.test/"), "authorised", "reached", "1 approved, out of scope"}, // By its SNI.
		{raw("203.0.113.5:443", "https://app.shop.test"), "authorised", "reached", "1 approved, out of scope"},
		{raw("198.51.100.2:80", "http://198.51.100.2"), "in-scope", "verdict", "1 In scope, approved"},
		{[]event{inScope(), unknown}, "incomplete", "unchecked", "version 7"},
		{[]event{strayed("flow"), strayed("flow.end"), unknown}, "bypass", "reached", "203.0.113.9 22 target 1 1 not allowed"},
		{[]event{strayed("flow.end")}, "bypass", "bypasses", "203.0.113.9:22 not in scope"},
		{[]event{request("target", "198.51.100.2:80", "POST", "http://198.51.100.2/", "hold-9"), seal()}, "bypass", "bypasses", "its approval is not in the log"},
	} {
		r, s := render(t, true, append([]event{version(t, "policy", 1, shop, nil)}, c.events...), nil)
		if s.has(t, c.id, c.in); r.Verdict().Word != c.word {
			t.Errorf("%s: got %v", c.in, r.Verdict())
		}
	}
	if r, _ := render(t, true, []event{version(t, "policy", 1, shop, nil), seal()}, []event{strayed("flow")}); r.Verdict().Word != "bypass" || !r.Bypasses.List[0].Ref.Late {
		t.Errorf("what is in the late log: %v, %+v", r.Verdict(), r.Bypasses)
	}
}

func TestAReportSaysWhatItCannotVouchFor(t *testing.T) {
	const unmediated, unsealed, unchecked = "not replicas is unmediated", "was not sealed", "key was not checked"
	_, s := render(t, false, []event{version(t, "policy", 1, shop, nil), version(t, "policy", 2, replicated, nil)}, nil)
	s.has(t, "", unmediated, unsealed, unchecked)
	_, s = render(t, true, []event{version(t, "policy", 1, replicated, nil), seal()}, nil)
	for _, text := range []string{unmediated, unsealed, unchecked} {
		if strings.Contains(s.text(""), text) {
			t.Errorf("it says %q", text)
		}
	}
}

func TestMarkupAndEscapesStayText(t *testing.T) {
	const hostile = `</code></td></table><script>alert(1)</script><img src=x onerror=alert(1)>"'{{.}}` + "\x1b[2J\x07\u009b\u202e"
	shape := func(s sheet) (elements []string) {
		for n := range s.root.Descendants() {
			if n.Type == html.ElementNode {
				elements = append(elements, fmt.Sprint(n.Data, n.Attr))
			}
		}
		return elements
	}
	log, late := busy(t, hostile)
	_, s := render(t, true, log, late)
	log, late = busy(t, "!")
	if _, harmless := render(t, true, log, late); !slices.Equal(shape(s), shape(harmless)) {
		t.Error("the text changed the page's elements")
	}
	for _, id := range []string{"scope", "denied", "approvals", "alerts", "halts", "gaps", "redactions"} {
		s.has(t, id, plain.Line(hostile))
	}
	if i := strings.IndexFunc(s.source, func(c rune) bool { return c != '\n' && plain.Unsafe(c) }); i >= 0 {
		t.Errorf("the page has %q", s.source[i:i+4])
	}
	for n := range s.root.Descendants() {
		loads := slices.ContainsFunc(n.Attr, func(a html.Attribute) bool {
			return a.Key == "src" || (a.Key == "href" && !strings.HasPrefix(a.Val, "#"))
		})
		if loads || (n.Type == html.ElementNode && n.Data == "script") || strings.Contains(style, "url(") || strings.Contains(style, "@import") {
			t.Fatalf("the page runs or loads something: %v", n)
		}
	}
}

func TestABadBundleHasNoReport(t *testing.T) {
	file, key := bundletest.Make(t, []event{version(t, "policy", 1, shop, nil), seal()}, nil)
	from, err := bundle.Open(bytes.NewReader(file[:len(file)-1]), key)
	testenv.Check(t, err)
	r, err := Build(from, true)
	if _, bad := errors.AsType[*bundle.Fault](err); r != nil || !bad {
		t.Errorf("got %v, %v", r, err)
	}
}

func TestTablesAreBoundedAndTotalsExact(t *testing.T) {
	var d Destinations
	for i := range maxDestinations + 5 {
		d.row(fmt.Sprint("n", i, ".test"), "internet", false, "", nil).count("dns", 2, bundle.Ref{})
	}
	var l Entries
	for range maxEntries + 5 {
		l.add(Entry{Note: strings.Repeat("é", maxText)})
	}
	if len(d.List) != maxDestinations || d.Count() != 2*(maxDestinations+5) || l.More != 5 || len(l.List[0].Note) > maxText+len("…") {
		t.Errorf("%d rows for %d attempts, and %d entries left out", len(d.List), d.Count(), l.More)
	}
}
