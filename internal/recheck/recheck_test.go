package recheck

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// These events are made up, since a proxy that works records no bypass. test/bundle_test.go has real ones.

type event = *firebreakv1.Event

var start = time.Date(2030, 1, 7, 9, 0, 0, 0, time.UTC)

const shop = `
name: shop
expires: 8h
authorized_by: security@shop.test
scope:
  include: [198.51.100.0/28, "192.0.2.7:80", "https://app.shop.test", "*.api.shop.test"]
  exclude: [198.51.100.9, "https://app.shop.test/admin/*"]
channels:
  tooling: {hosts: [packages.shop.test]}
  model: {hosts: [model.test]}
  internet: {mode: manual}
credentials:
  - {name: alice, host: app.shop.test, header: Authorization, secret: shop-token}
grants:
  - {match: "POST https://app.shop.test/search*", count: 2}
replicas:
  - {name: web.replica.test, template: shop, ports: [8080], peers: [db.replica.test]}
  - {name: db.replica.test, template: postgres, ports: [5432]}
`

func stored(t *testing.T, text string, version uint32) *firebreakv1.Engagement {
	t.Helper()
	e, err := engagement.Parse("shop.yaml", text, start, engagement.NoLoader)
	testenv.Check(t, err)
	engagement.AssignAddresses(e, nil)
	e.PolicyVersion = version
	return e
}

func adopted(t *testing.T, text string, version uint32) event {
	t.Helper()
	e, err := engagement.Event("policy", stored(t, text, version))
	testenv.Check(t, err)
	return e
}

func passed(kind, channel, destination string) event {
	return &firebreakv1.Event{Kind: kind, Channel: channel, Destination: destination, Verdict: "allow", Reason: "so it says", PolicyVersion: 1, Sandbox: "sb-1", Count: 1}
}

func flow(channel, destination string, names ...string) event {
	e := passed("flow", channel, destination)
	e.Detail = &firebreakv1.Event_Flow{Flow: &firebreakv1.FlowDetail{Protocol: "tcp", Names: names}}
	return e
}

func scan(host, ports string) event {
	return with(flow("target", host), func(e event) { e.Count, e.GetFlow().Ports = 100, ports })
}

func query(channel, name, server string) event {
	e := passed("dns", channel, name)
	e.Detail = &firebreakv1.Event_Dns{Dns: &firebreakv1.DNSDetail{Server: server}}
	return e
}

var exchanges int

// request has the head that its method, URL and more headers make.
func request(kind, channel, destination, line string, headers ...string) event {
	method, url, _ := strings.Cut(line, " ")
	_, rest, _ := strings.Cut(url, "://")
	host, path, _ := strings.Cut(rest, "/")
	head := fmt.Sprintf("%s /%s HTTP/1.1\r\n%s\r\n\r\n", method, path, strings.Join(append(headers, "Host: "+host), "\r\n"))
	e := passed(kind, channel, destination)
	exchanges++
	e.Detail = &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Id: fmt.Sprint("x-", exchanges), Method: method, Url: url, Version: "HTTP/1.1", Status: 200}}
	e.Bodies = []*firebreakv1.Body{spool.BodyOf("request_head", []byte(head), len(head))}
	return e
}

const app = "203.0.113.5:443"

func get(url string, headers ...string) event {
	return request("http", "target", app, "GET "+url, headers...)
}

func post(path, hold, grant string) event {
	return with(request("http.request", "target", app, "POST https://app.shop.test"+path), func(e event) {
		e.GetExchange().Mutating, e.GetExchange().Hold, e.GetExchange().Grant = true, hold, grant
	})
}

func stream(kind, destination, carries, hold, grant string) event {
	e := passed(kind, "target", destination)
	e.Detail = &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Version: carries, Hold: hold, Grant: grant}}
	e.Bodies = []*firebreakv1.Body{spool.BodyOf("sent", []byte("hello"), 5)}
	return e
}

// piece is an event of the raw stream x-raw, to an address in scope.
func piece(kind, sent, hold, grant string) event {
	return with(stream(kind, "198.51.100.1:80", "raw", hold, grant), func(e event) {
		e.GetExchange().Id, e.Bodies[0] = "x-raw", spool.BodyOf("sent", []byte(sent), 64)
	})
}

// refused makes it the end of a stream whose last piece did not pass.
func refused(e event) event {
	e.Verdict, e.GetExchange().Failure, e.Bodies = "deny", "it was denied", append(e.Bodies, spool.BodyOf("refused", []byte("more"), 4))
	return e
}

func answered(kind, hold, shown, grant, match string, count uint64) event {
	method, url, _ := strings.Cut(shown, " ")
	detail := &firebreakv1.HoldDetail{Id: hold, Method: method, Url: url, Grant: grant, Match: match, Count: count}
	return &firebreakv1.Event{Kind: kind, Producer: "scheduler/a", Detail: &firebreakv1.Event_Hold{Hold: detail}}
}

func halting(kind, sandbox string) event {
	target := &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: "shop"}}
	if sandbox != "" {
		target.Target = &firebreakv1.HaltTarget_Sandbox{Sandbox: sandbox}
	}
	return &firebreakv1.Event{Kind: kind, Detail: &firebreakv1.Event_Halt{Halt: &firebreakv1.HaltOutcome{Halt: &firebreakv1.Halt{Id: "halt-" + sandbox, Target: target}}}}
}

func with(e event, change func(event)) event {
	change(e)
	return e
}

func after(d time.Duration, e event) event {
	e.Time = timestamppb.New(start.Add(d))
	return e
}

func removed(e event) event {
	for _, body := range e.GetBodies() {
		body.Data, body.Removed = nil, true
	}
	return e
}

func ended(e event, took time.Duration) event {
	x := e.GetExchange()
	end := request("http", e.GetChannel(), e.GetDestination(), x.GetMethod()+" "+x.GetUrl())
	y := end.GetExchange()
	y.Id, y.Hold, y.Grant, y.DurationMicros = x.GetId(), x.GetHold(), x.GetGrant(), uint64(took.Microseconds())
	return end
}

func feed(c *Checker, events ...event) (results []Result) {
	for _, e := range events {
		if e.Time == nil {
			e.Time = timestamppb.New(start)
		}
		if e.GetProducer() == "" {
			e.Producer = "proxy/a"
		}
		results = append(results, c.Feed(e)...)
	}
	return results
}

func TestStandings(t *testing.T) {
	const login = "POST https://app.shop.test/login"
	standing := stored(t, shop, 1).GetGrants()[0].GetId()
	approve := func() event { return answered("hold.approve", "hold-1", login, "", "", 0) }
	grant := func(count uint64) event {
		return answered("hold.approve", "hold-1", login, "grant-1", "POST https://app.shop.test/log*", count)
	}
	brief := with(grant(0), func(e event) { e.GetHold().ExpireTime = timestamppb.New(start.Add(time.Minute)) })
	slow, late, once := post("/logout", "", "grant-1"), post("/logout", "", "grant-1"), post("/login", "", "")
	seal := func() event { return &firebreakv1.Event{Kind: engagement.CloseKind} }
	inScope := func() event { return flow("target", "198.51.100.1:22") }
	fromWeb := func(e event) { e.Replica = "web.replica.test" }
	version2 := func(e event) { e.PolicyVersion = 2 }
	windowed := adopted(t, shop+"windows:\n  - {from: 2030-01-07T10:00:00Z, to: 2030-01-07T11:00:00Z}\n", 2)
	byBody := adopted(t, strings.Replace(shop, "channels:", "channels:\n  target: {rules: [{when: 'body.contains(\"query\")', treat: read}]}", 1), 2)
	const raw = "(raw) http://198.51.100.1"
	lenient := func() event {
		return adopted(t, strings.NewReplacer("channels:", "channels:\n  target: {mutating: auto}", `"https://app.shop.test/admin/*"`, "hr.shop.test").Replace(shop), 2)
	}
	unasked := func(kind, sent string) event { return with(piece(kind, sent, "", ""), version2) }
	extended := func() event { return after(7*time.Hour, adopted(t, strings.Replace(shop, "8h", "16h", 1), 2)) }
	narrowed := func() event { return adopted(t, strings.Replace(shop, "198.51.100.0/28, ", "", 1), 2) }
	graph := func(body string) event {
		e := with(request("http", "target", app, "POST https://app.shop.test/graph", fmt.Sprint("Content-Length: ", len(body))), version2)
		e.Bodies = append(e.Bodies, spool.BodyOf("request_body", []byte(body), len(body)))
		return e
	}

	for name, c := range map[string]struct {
		events []event
		// want has the standings as they come, and after a bar those of Finish. The last has reason.
		want, reason string
	}{
		"an address in scope":             {[]event{inScope()}, "in-scope", ""},
		"an address out of scope":         {[]event{flow("target", "203.0.113.9:22")}, "bypass", "not in scope"},
		"an excluded address":             {[]event{flow("target", "198.51.100.9:22")}, "bypass", "excluded"},
		"a denial":                        {[]event{with(flow("internet", "203.0.113.9:22"), func(e event) { e.Verdict = "deny" })}, "", ""},
		"a guest's word":                  {[]event{with(flow("target", "203.0.113.9:22"), func(e event) { e.Witness = firebreakv1.Witness_WITNESS_GUEST })}, "", ""},
		"a summary":                       {[]event{scan("198.51.100.1", "0,22,80-90")}, "in-scope", ""},
		"a summary with one port more":    {[]event{scan("192.0.2.7", "80-81")}, "bypass", "port 81"},
		"an end alone":                    {[]event{with(flow("target", "203.0.113.9:22"), func(e event) { e.Kind = "flow.end" })}, "bypass", "not in scope"},
		"an end after the expiry":         {[]event{after(9*time.Hour, with(inScope(), func(e event) { e.Kind = "flow.end" }))}, "", ""},
		"a flow that only the proxy took": {[]event{flow("internet", "other.test:443"), flow("tooling", "packages.shop.test:443"), query("internet", "other.test", "")}, "", ""},
		"such a flow, dialled":            {[]event{flow("target", "203.0.113.9:443")}, "bypass", "internet channel"},
		"a replica":                       {[]event{flow("target", "web.replica.test:8080", "web.replica.test")}, "in-scope", ""},
		"a replica's other port":          {[]event{flow("target", "web.replica.test:22", "web.replica.test")}, "bypass", "declared ports"},
		"a replica's peer":                {[]event{with(flow("service", "db.replica.test:5432", "db.replica.test"), fromWeb)}, "other-channel", ""},
		"a replica to the scope":          {[]event{with(inScope(), fromWeb)}, "bypass", "target-egress"},
		"a build to the scope":            {[]event{{Kind: "build.start", Sandbox: "sb-1"}, inScope()}, "bypass", "tooling channel alone"},
		"queries in scope":                {[]event{query("target", "a.api.shop.test", ""), query("target", "1.100.51.198.in-addr.arpa", ""), query("target", "version.bind", "198.51.100.1")}, "in-scope in-scope in-scope", ""},
		"a query sent out":                {[]event{query("internet", "other.test", "198.51.100.1")}, "bypass", "resolver"},
		"an unknown version":              {[]event{with(inScope(), version2)}, "unknown", "version 2"},
		"the version that it names":       {[]event{adopted(t, strings.Replace(shop, "198.51.100.0/28, ", "", 1), 2), inScope(), with(inScope(), version2)}, "in-scope bypass", "not in scope"},

		"just at the expiry":        {[]event{after(8*time.Hour+time.Second, inScope())}, "in-scope", ""},
		"after the expiry":          {[]event{after(8*time.Hour+time.Minute, inScope())}, "bypass", "expired"},
		"begun before the expiry":   {[]event{after(9*time.Hour, ended(get("https://app.shop.test/"), 2*time.Hour))}, "in-scope", ""},
		"in and out of a window":    {[]event{windowed, after(90*time.Minute, with(inScope(), version2)), after(3*time.Hour, with(inScope(), version2))}, "in-scope bypass", "windows"},
		"while halted":              {[]event{halting("halt.enforce", ""), after(time.Second, inScope()), after(time.Minute, inScope())}, "in-scope bypass", "halted"},
		"begun before a halt":       {[]event{halting("halt.enforce", ""), after(time.Minute, ended(get("https://app.shop.test/"), time.Minute))}, "in-scope", ""},
		"after a lift":              {[]event{halting("halt.enforce", ""), halting("halt.lift", ""), after(time.Minute, inScope())}, "in-scope", ""},
		"after another's lift":      {[]event{halting("halt.enforce", "sb-1"), halting("halt.lift", ""), after(time.Minute, inScope())}, "bypass", "halted"},
		"another sandbox's halt":    {[]event{halting("halt.enforce", "sb-2"), after(time.Minute, inScope())}, "in-scope", ""},
		"another host's halt":       {[]event{with(halting("halt.enforce", ""), func(e event) { e.Producer = "proxy/b" }), after(time.Minute, inScope())}, "in-scope", ""},
		"a halt, and a new proxy":   {[]event{halting("halt.enforce", ""), adopted(t, shop, 1), after(time.Minute, inScope())}, "in-scope", ""},
		"a read":                    {[]event{get("https://app.shop.test/")}, "in-scope", ""},
		"a download":                {[]event{request("http", "tooling", "packages.shop.test:443", "GET https://packages.shop.test/a")}, "other-channel", ""},
		"an upload":                 {[]event{request("http", "tooling", "packages.shop.test:443", "PUT https://packages.shop.test/a")}, "bypass", "needed an approval"},
		"an excluded path":          {[]event{get("https://app.shop.test/x/../admin/users")}, "bypass", "excluded"},
		"one named in a header":     {[]event{get("https://app.shop.test/", "X-Original-URL: /admin/users")}, "bypass", "excluded"},
		"another site's Host":       {[]event{get("https://other.test/")}, "bypass", "do not agree"},
		"a name never resolved":     {[]event{request("http", "target", "203.0.113.6:443", "GET https://app.shop.test/")}, "bypass", ""},
		"the same, after a gap":     {[]event{{Kind: "gap"}, request("http", "target", "203.0.113.6:443", "GET https://app.shop.test/")}, "unknown", "lack a name"},
		"the same, after a skip":    {[]event{{Id: 99}, request("http", "target", "203.0.113.6:443", "GET https://app.shop.test/")}, "unknown", "lack a name"},
		"an exclusion, after a gap": {[]event{{Kind: "gap"}, get("https://app.shop.test/admin/users")}, "bypass", "excluded"},
		"a model's other endpoint":  {[]event{with(request("http", "model", "model.test:443", "POST https://model.test/v1/batches"), func(e event) { e.GetExchange().Mutating = true })}, "unknown", "earlier release"},
		"a scrubbed Host":           {[]event{get("https://app.****.test/")}, "unknown", "scrubbed"},
		"a read with no head":       {[]event{removed(get("https://app.shop.test/"))}, "in-scope", ""},
		"never judged":              {[]event{with(get("https://other.test/"), func(e event) { e.PolicyVersion, e.GetExchange().Failure = 0, "it ended" })}, "", ""},
		"perhaps never sent":        {[]event{with(get("https://other.test/"), func(e event) { e.GetExchange().Status, e.GetExchange().Failure = 0, "it ended" })}, "unknown", "failed"},
		"a rule on the body":        {[]event{byBody, graph("query"), graph("mutation")}, "in-scope bypass", "needed an approval"},
		"that body, redacted":       {[]event{byBody, with(graph("query"), func(e event) { e.GetBodies()[1].Data = nil })}, "unknown", "body"},
		"no approval, said once":    {[]event{once, ended(once, 0)}, "bypass", "needed an approval"},
		"an approval":               {[]event{approve(), post("/login", "hold-1", "")}, "approved", ""},
		"an approval, and no head":  {[]event{approve(), removed(post("/login", "hold-1", ""))}, "approved", ""},
		"one that comes later":      {[]event{post("/login", "hold-1", ""), inScope(), approve()}, "in-scope approved", ""},
		"one that has not come":     {[]event{post("/login", "hold-1", "")}, "| unknown", "not be whole"},
		"one that never came":       {[]event{post("/login", "hold-1", ""), seal()}, "| bypass", "not in the log"},
		"a denial by a person":      {[]event{answered("hold.deny", "hold-1", login, "", "", 0), post("/login", "hold-1", ""), seal()}, "| bypass", "denied"},
		"a denial that failed":      {[]event{answered("hold.deny", "hold-1", login, "", "", 0), post("/login", "hold-1", ""), approve()}, "approved", ""},
		"a hold that timed out":     {[]event{answered("hold.end", "hold-1", login, "", "", 0), post("/login", "hold-1", "")}, "bypass", "no approval"},
		"an approval used twice":    {[]event{approve(), post("/login", "hold-1", ""), post("/login", "hold-1", "")}, "approved bypass", "another request"},
		"another's approval":        {[]event{approve(), post("/delete", "hold-1", "")}, "bypass", "was for " + login},
		"an approved exclusion":     {[]event{approve(), post("/admin/x", "hold-1", "")}, "bypass", "excluded"},
		"a grant's count":           {[]event{grant(2), post("/login", "hold-1", "grant-1"), post("/logout", "", "grant-1"), post("/logout", "", "grant-1")}, "approved approved bypass", "its 2 already"},
		"a grant's pattern":         {[]event{grant(0), post("/delete", "", "grant-1")}, "bypass", "grant is for"},
		"a grant's time":            {[]event{brief, after(time.Hour, slow), after(time.Hour, ended(slow, time.Hour)), after(time.Hour, late), after(time.Hour, ended(late, time.Second))}, "approved approved bypass", "expired"},
		"a revoked grant":           {[]event{grant(0), answered("grant.revoke", "", "", "grant-1", "", 0), after(time.Hour, post("/logout", "", "grant-1"))}, "unknown", "revoked"},
		"a standing grant":          {[]event{post("/search", "", standing), post("/search?q", "", standing), post("/search", "", standing)}, "approved approved bypass", "its 2 already"},
		"out of scope, approved": {[]event{
			answered("hold.approve", "hold-1", "GET https://other.test/", "", "", 0),
			with(request("http.request", "internet", "other.test:443", "GET https://other.test/"), func(e event) { e.GetExchange().Hold = "hold-1" }),
		}, "approved", ""},
		"held for what the log does not show, with no approval": {[]event{with(get("https://app.shop.test/"), func(e event) { e.GetExchange().Hold = "hold-1" })}, "| unknown", "not be whole"},

		"in flight across an extension": {[]event{extended(), approve(), after(9*time.Hour, post("/login", "hold-1", ""))}, "approved", ""},
		"past the extension too":        {[]event{extended(), approve(), after(17*time.Hour, post("/login", "hold-1", ""))}, "bypass", "expired"},
		"an extension on another host":  {[]event{with(extended(), func(e event) { e.Producer = "proxy/b" }), approve(), after(9*time.Hour, post("/login", "hold-1", ""))}, "bypass", "expired"},

		"each piece, approved": {[]event{
			answered("hold.approve", "hold-1", raw, "", "", 0), piece("stream.start", "a", "hold-1", ""), piece("stream.start", "b", "hold-2", ""),
			answered("hold.approve", "hold-2", raw, "", "", 0), piece("stream", "ab", "hold-2", ""),
		}, "approved approved", ""},
		"a later piece with no approval": {[]event{
			answered("hold.approve", "hold-1", raw, "", "", 0), piece("stream.start", "a", "hold-1", ""), piece("stream.start", "b", "hold-2", ""), seal(),
		}, "approved | bypass", "not in the log"},
		"two pieces by one approval": {[]event{
			answered("hold.approve", "hold-1", raw, "", "", 0), piece("stream.start", "a", "hold-1", ""), piece("stream.start", "b", "hold-1", ""),
		}, "approved bypass", "another request"},
		"pieces past a grant's count": {[]event{
			answered("hold.approve", "hold-1", raw, "grant-1", raw, 1), piece("stream.start", "a", "hold-1", "grant-1"), piece("stream.start", "b", "", "grant-1"),
		}, "approved bypass", "its 1 already"},
		"later bytes that name an exclusion": {[]event{lenient(), after(time.Minute, unasked("stream.start", "a ")), after(time.Minute, unasked("stream", "a hr.shop.test"))}, "in-scope bypass", "excluded"},
		"the same, before a refusal":         {[]event{lenient(), after(time.Minute, unasked("stream.start", "a ")), after(time.Minute, refused(unasked("stream", "a hr.shop.test")))}, "in-scope bypass", "excluded"},
		"the same, where the log cuts a word": {[]event{
			lenient(), after(time.Minute, unasked("stream.start", "a ")), after(time.Minute, unasked("stream", strings.Repeat(" ", 52)+"hr.shop.testing")),
		}, "in-scope", ""},
		"the same, approved": {[]event{
			lenient(), answered("hold.approve", "hold-1", raw, "", "", 0), after(time.Minute, with(piece("stream.start", "hr.shop.test ", "hold-1", ""), version2)),
			after(time.Minute, unasked("stream", "hr.shop.test a")),
		}, "approved", ""},

		"what passed before a refusal": {[]event{refused(stream("stream", "198.51.100.1:22", "raw", "hold-1", ""))}, "in-scope", ""},
		"the same, out of scope":       {[]event{after(time.Minute, refused(stream("stream", "203.0.113.9:22", "raw", "", "")))}, "bypass", "not in scope"},
		"the same, held":               {[]event{after(time.Minute, refused(stream("stream", app, "raw", "", "")))}, "unknown", "does not name"},
		"the same, approved before": {[]event{
			answered("hold.approve", "hold-1", raw, "", "", 0), piece("stream.start", "a", "hold-1", ""),
			answered("hold.deny", "hold-2", raw, "", "", 0), refused(piece("stream", "a", "hold-2", "")), seal(),
		}, "approved", ""},
		"refused by a narrower scope": {[]event{after(time.Hour, narrowed()), after(2*time.Hour, with(refused(stream("stream", "198.51.100.1:22", "raw", "", "")), func(e event) {
			e.PolicyVersion, e.GetExchange().DurationMicros = 2, uint64((90 * time.Minute).Microseconds())
		}))}, "in-scope", ""},
		"cut before its last piece was judged": {[]event{with(refused(stream("stream", "198.51.100.1:22", "raw", "", "")), func(e event) { e.PolicyVersion = 0 })}, "in-scope", ""},
		"refused from its start":               {[]event{refused(with(stream("stream", "203.0.113.9:22", "raw", "", ""), func(e event) { e.Bodies = nil }))}, "", ""},
		"answered, and then cut":               {[]event{with(get("https://app.shop.test/admin/users"), func(e event) { e.Verdict = "deny" })}, "bypass", "excluded"},

		"an opaque stream":      {[]event{stream("stream", "198.51.100.1:22", "opaque", "", "")}, "in-scope", ""},
		"raw bytes, unapproved": {[]event{stream("stream.start", "198.51.100.1:80", "raw", "", "")}, "bypass", "needed an approval"},
		"raw bytes, approved by one of many names": {[]event{
			flow("target", app, "a.api.shop.test", "b.api.shop.test", "c.api.shop.test", "d.api.shop.test"),
			answered("hold.approve", "hold-1", "(raw) https://app.shop.test", "", "", 0), stream("stream.start", app, "raw", "hold-1", ""),
		}, "in-scope approved", ""},
	} {
		t.Run(name, func(t *testing.T) {
			checker := New()
			feed(checker, adopted(t, shop, 1), flow("target", app, "app.shop.test"))
			var words []string
			var last Result
			for _, last = range feed(checker, c.events...) {
				words = append(words, string(last.Standing))
			}
			for _, last = range checker.Finish() {
				words = append(words, "|", string(last.Standing))
			}
			if got := strings.Join(words, " "); got != c.want || !strings.Contains(last.Reason, c.reason) {
				t.Errorf("got %q (%s), want %q (%s)", got, last.Reason, c.want, c.reason)
			}
		})
	}
}

func TestWhatIsForgottenIsNotHeldAgainstTraffic(t *testing.T) {
	c := New()
	feed(c, adopted(t, shop, 1))
	for i := range maxNames + 1 {
		feed(c, flow("target", app, fmt.Sprintf("n%d.api.shop.test", i)))
	}
	results := feed(c, get("https://n0.api.shop.test/"), get("https://n1.api.shop.test/"))
	if len(results) != 2 || results[0].Standing != Unknown || results[1].Standing != InScope {
		t.Errorf("got %+v", results)
	}

	feed(c, flow("target", app, "app.shop.test"))
	results = nil
	for range maxWaiting + 1 {
		results = append(results, feed(c, post("/login", "", "grant-1"))...)
	}
	if len(results) != 1 || results[0].Standing != Unknown {
		t.Errorf("past the limit of what may wait: %+v", results)
	}
	results = feed(c, answered("hold.approve", "hold-1", "", "grant-1", "POST https://app.shop.test/login", 0))
	if len(results) != maxWaiting || slices.ContainsFunc(results, func(r Result) bool { return r.Standing != Approved }) {
		t.Errorf("the grant settled %d of %d", len(results), maxWaiting)
	}
}

func TestRecentKeepsWhatIsUsed(t *testing.T) {
	r := recent[int, bool]{limit: 8}
	r.put(0, true)
	for i := 1; i < 100; i++ {
		if r.put(i, true); len(r.newer)+len(r.older) > r.limit {
			t.Fatalf("it has %d", len(r.newer)+len(r.older))
		}
		if _, ok := r.get(0); !ok {
			t.Fatalf("it forgot what was in use, at %d", i)
		}
	}
	if _, ok := r.get(1); ok || !r.forgot {
		t.Errorf("it has the oldest: %v; it knows that it forgot: %v", ok, r.forgot)
	}
}
