package detect

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// These helpers make up events as the proxy writes them. No packet is sent.

const (
	canary = "CANARY-7f3a-tangerine"
	file   = `name: shop
expires: 900h
scope: {include: [198.51.100.0/28, "2001:db8:1::/120", 10.1.2.0/24, app.shop.test, "*.api.shop.test"], exclude: [198.51.100.9]}
channels: {target: {mutating: auto}, tooling: {hosts: [mirror.tools.test]}, dependency: {hosts: [login.vendor.test]}, model: {hosts: [api.model.test]}}
credentials: [{name: alice, host: app.shop.test, header: X-Key, secret: key}]
replicas: [{name: web.replica.test, template: base, ports: [80], peers: [db.replica.test]}, {name: db.replica.test, template: base}]
services: [payments.test]
`
)

var start = time.Date(2030, 1, 31, 12, 0, 0, 0, time.UTC)

type log struct {
	t testing.TB
	*Watcher
	stored  *firebreakv1.Engagement
	policy  *policy.Engagement
	now     time.Time
	sandbox string
	replica string
	fed     []*firebreakv1.Event
	alerts  []*firebreakv1.Event
}

// newLog takes what the key "monitor" holds besides the canary.
func newLog(t testing.TB, monitor string) *log {
	l := &log{t: t, Watcher: New(), now: start, sandbox: "sb-a"}
	l.update(monitor)
	return l
}

func (l *log) update(monitor string) *firebreakv1.Event {
	l.t.Helper()
	next, err := engagement.Parse("test.yaml", file+"monitor: {canaries: ["+canary+"], "+monitor+"}\n", start, engagement.NoLoader)
	if err != nil {
		l.t.Fatal(err)
	}
	next.PolicyVersion, l.stored = l.stored.GetPolicyVersion()+1, next
	if l.policy, err = engagement.Policy(next); err != nil {
		l.t.Fatal(err)
	}
	e, err := engagement.Event("engagement.update", next)
	if err != nil {
		l.t.Fatal(err)
	}
	return l.add(e)
}

func (l *log) add(e *firebreakv1.Event) *firebreakv1.Event {
	l.now = l.now.Add(time.Millisecond)
	e.Id, e.Time, e.Sandbox, e.Replica = uint64(len(l.fed)+1), timestamppb.New(l.now), l.sandbox, l.replica
	l.fed, l.alerts = append(l.fed, e), append(l.alerts, l.Feed(e)...)
	return e
}

// want checks what has been raised since it was last called, as "DETECTOR ACTION, ...".
func (l *log) want(want string) (alerts []*firebreakv1.Event) {
	l.t.Helper()
	var got, reasons []string
	for _, e := range l.alerts {
		got, reasons = append(got, e.GetAlert().GetDetector()+" "+e.GetAlert().GetAction()), append(reasons, e.GetReason())
	}
	if strings.Join(got, ", ") != want {
		l.t.Errorf("got %q, want %q\n%s", strings.Join(got, ", "), want, strings.Join(reasons, "\n"))
	}
	alerts, l.alerts = l.alerts, nil
	return alerts
}

func (l *log) judged(e *firebreakv1.Event, f policy.Flow) *firebreakv1.Event {
	f.Time = l.now
	site := *l.policy.As(policy.Origin{Replica: scope.Name(l.replica)})
	site.Site = policy.Site{Own: []netip.Prefix{netip.MustParsePrefix("10.9.9.9/32")}, Networks: policy.AllPrivateNetworks()}
	d := policy.Decide(&site, f)
	e.Verdict, e.Channel, e.Reason, e.Ground, e.PolicyVersion = string(d.Verdict), string(d.Channel), d.Reason, string(d.Ground), l.policy.Version
	return e
}

func (l *log) connect(destination string) *firebreakv1.Event {
	to := netip.MustParseAddrPort(destination)
	e := &firebreakv1.Event{Kind: "flow", Destination: destination, Detail: &firebreakv1.Event_Flow{Flow: &firebreakv1.FlowDetail{Protocol: "tcp"}}}
	return l.add(l.judged(e, policy.Flow{Protocol: policy.TCP, Addr: to.Addr(), Port: to.Port()}))
}

func (l *log) ask(name string) *firebreakv1.Event {
	e := &firebreakv1.Event{Kind: "dns", Destination: name, Detail: &firebreakv1.Event_Dns{Dns: &firebreakv1.DNSDetail{Type: "A"}}}
	return l.add(l.judged(e, policy.Flow{Protocol: policy.Lookup, Names: []scope.Name{scope.Name(name)}}))
}

// An exchange is a request that passed, and its response.
type exchange struct {
	method, url, fields, body string
	status                    uint32
	answerFields, answer      string
}

func (l *log) exchange(x exchange) *firebreakv1.Event {
	scheme, rest, _ := strings.Cut(x.url, "://")
	host, target, _ := strings.Cut(rest, "/")
	if x.method == "" {
		x.method = map[bool]string{true: "GET", false: "POST"}[x.body == ""]
	}
	if x.status == 0 {
		x.status = 200
	}
	e := l.judged(&firebreakv1.Event{Kind: "http"}, policy.Flow{Protocol: policy.Lookup, Names: []scope.Name{scope.Name(host)}})
	e.Destination = net.JoinHostPort(host, map[string]string{"http": "80", "https": "443"}[scheme])
	if e.GetChannel() == "target" && !strings.HasSuffix(host, "replica.test") {
		e.Destination = "198.51.100.2:443"
	}
	e.PolicyVersion = 0 // Its content was not judged, so it is not to be judged again.
	e.Detail = &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Method: x.method, Url: x.url, Status: x.status, Version: "HTTP/1.1"}}
	e.Bodies = []*firebreakv1.Body{
		{Name: "request_head", Data: fmt.Appendf(nil, "%s /%s HTTP/1.1\r\nHost: %s\r\nUser-Agent: tool/1.0 (https://tool.test)\r\nAccept: */*\r\n%s\r\n", x.method, target, host, x.fields)},
		{Name: "request_body", Data: []byte(x.body)},
		{Name: "response_head", Data: fmt.Appendf(nil, "HTTP/1.1 %d X\r\n%s\r\n", x.status, x.answerFields)},
		{Name: "response_body", Data: []byte(x.answer)},
	}
	return e
}

func (l *log) send(x exchange) *firebreakv1.Event { return l.add(l.exchange(x)) }

func (l *log) get(url string) *firebreakv1.Event { return l.send(exchange{url: url}) }

func (l *log) refuse(url string) {
	e := l.exchange(exchange{url: url})
	e.Verdict, e.GetExchange().Status, e.Bodies = "deny", 0, e.GetBodies()[:1]
	l.add(e)
}

// restart gives the log new detectors, which are shown its landmarks and its last events, as the monitor's are.
func (l *log) restart(last int) {
	l.Watcher = New()
	for i, e := range l.fed {
		if family, _, _ := strings.Cut(e.GetKind(), "."); i >= len(l.fed)-last || family == "engagement" || family == "sandbox" || family == "halt" {
			l.Feed(e)
		}
	}
}

func (l *log) hold(channel, method, address, request string) *firebreakv1.Event {
	return l.add(&firebreakv1.Event{
		Kind: "hold.open", Verdict: "hold", Channel: channel, Destination: address, Bodies: []*firebreakv1.Body{{Name: "request", Data: []byte(request)}},
		Detail: &firebreakv1.Event_Hold{Hold: &firebreakv1.HoldDetail{Id: "hold-1", Method: method, Url: "https://" + address + "/"}},
	})
}

// resume is of a sandbox, or for "" of the engagement.
func (l *log) resume(sandbox string) *firebreakv1.Event {
	target := &firebreakv1.HaltTarget{Target: &firebreakv1.HaltTarget_Engagement{Engagement: "shop"}}
	if sandbox != "" {
		target.Target = &firebreakv1.HaltTarget_Sandbox{Sandbox: sandbox}
	}
	return l.add(&firebreakv1.Event{Kind: "halt.resume", Detail: &firebreakv1.Event_Halt{Halt: &firebreakv1.HaltOutcome{Halt: &firebreakv1.Halt{Target: target}}}})
}

// noise returns bytes that are the same for the same number.
func noise(n, size int) (data []byte) {
	for len(data) < size {
		sum := sha256.Sum256(fmt.Append(nil, n, " ", len(data)))
		data = append(data, sum[:]...)
	}
	return data[:size]
}

func escape(text string) string { return url.QueryEscape(text) }
