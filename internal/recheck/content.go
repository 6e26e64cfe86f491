package recheck

import (
	"bytes"
	"cmp"
	"iter"
	"net"
	"net/http"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An exchange's event has neither its SNI nor the names by which the guest came to its address. So it is
// judged in each way that fits the log, and is a bypass only if every one is.

// A content is what the log has of a request or a stream.
type content struct {
	// forms are what it may have been, with no destination.
	forms []policy.Flow
	// claim is the name that a request asked for.
	claim scope.Name
	// altered says why the log may not have what was judged, and unread why that may even have been refused.
	altered, unread string
}

const lostName = "the log may lack a name that was resolved to its address"

func (t *trial) checkContent() {
	x, endpoint := t.e.GetExchange(), t.endpoint(policy.TCP)
	var what content
	if strings.HasPrefix(t.e.GetKind(), "http") {
		what = t.request(endpoint)
	} else {
		what = t.stream()
	}
	known, all := t.namesOf(t.addr)
	r := &release{result: t.result, exchange: x.GetId(), began: t.began(), version: t.version, names: known, altered: what.altered}
	if !all && t.addr.IsValid() && t.always.Include.HasNames() {
		r.altered = cmp.Or(r.altered, lostName)
	}
	// The event of one that failed while it waited has its last verdict, whether or not it got further.
	if x.GetFailure() != "" && x.GetStatus() == 0 && bodyNamed(t.e, "sent") == nil {
		r.unsure = "it failed, perhaps before anything was sent"
	}
	named := t.result.named()

	var passed *policy.Flow
	var refusal policy.Decision
	for f := range readings(endpoint, what, known) {
		d := policy.Decide(t.always, f)
		if d.Allowed() || (d.Verdict == policy.Hold && named) {
			passed = &f
			r.consider(f, d)
			if !named || len(r.subjects) >= maxSubjects {
				break
			}
		} else if refusal.Verdict == "" || (d.Verdict == policy.Hold && (refusal.Verdict == policy.Deny || d.Doubt == "")) {
			refusal = d
		}
	}
	if t.pieces == beforeRefusal {
		r.unsure = t.unsureBeforeRefusal(passed == nil && refusal.Verdict == policy.Hold)
	}
	if passed == nil {
		standing, why := t.explain(endpoint, what, refusal, known, all)
		t.conclude(r, standing, why)
		return
	}
	switch standing, why := t.untimely(*passed); {
	case standing != "":
		t.conclude(r, standing, why)
	case named:
		t.await(r)
	case what.unread != "":
		t.conclude(r, Unknown, what.unread)
	default:
		t.conclude(r, r.otherwise, "")
	}
}

// explain says what to make of content that passes in no reading.
func (t *trial) explain(endpoint policy.Flow, what content, refusal policy.Decision, known []scope.Name, all bool) (Standing, string) {
	if refusal.Verdict == policy.Hold {
		refusal.Reason = "it needed an approval, and names none: " + refusal.Reason
	}
	if !all && (refusal.Verdict == policy.Deny || refusal.Doubt != "") && t.anotherNameMayPass(endpoint, what) {
		return Unknown, lostName
	}
	for f := range readings(endpoint, content{forms: []policy.Flow{{}}}, known) {
		if why := cmp.Or(what.altered, what.unread); why != "" && policy.Decide(t.always, f).Allowed() {
			return Unknown, why
		}
	}
	return Bypass, refusal.Reason
}

// anotherNameMayPass reports whether content could pass by a name of its address that the log has lost.
func (t *trial) anotherNameMayPass(endpoint policy.Flow, what content) bool {
	if !t.addr.IsValid() || t.always.From.IsTarget() || !t.always.Include.HasNames() {
		return false
	}
	// Any name will do for these. Other requests need the one that they ask for.
	if what.forms[0].Request == nil || t.result.named() || t.always.Dedicated.HasNames() || what.altered != "" {
		return true
	}
	for f := range readings(endpoint, what, []scope.Name{what.claim}) {
		if policy.Decide(t.always, f).Allowed() {
			return true
		}
	}
	return false
}

// readings yields each flow that may have been judged, the likeliest first.
func readings(endpoint policy.Flow, what content, known []scope.Name) iter.Seq[policy.Flow] {
	return func(yield func(policy.Flow) bool) {
		with := func(names ...scope.Name) bool {
			for _, f := range what.forms {
				f.Time, f.Protocol, f.Addr, f.Port, f.Via, f.Names = endpoint.Time, endpoint.Protocol, endpoint.Addr, endpoint.Port, endpoint.Via, names
				if f.TLS && f.Request != nil {
					f.SNI = string(what.claim)
				} else if f.TLS {
					f.SNI = string(cmp.Or(slices.Concat(names, []scope.Name{f.Via})...))
				}
				if !yield(f) {
					return false
				}
			}
			return true
		}
		claimed := slices.Contains(known, what.claim)
		if (claimed && !with(what.claim)) || !with(endpoint.Names...) {
			return
		}
		for _, name := range slices.Backward(known) {
			if name != what.claim && ((claimed && !with(what.claim, name)) || (!claimed && !with(name))) {
				return
			}
		}
	}
}

// isWhole reports whether the log has all of a body.
func isWhole(body *firebreakv1.Body) bool { return uint64(len(body.GetData())) == body.GetSize() }

// scrubbed is what the shortest secret becomes.
const scrubbed = "****"

func (t *trial) request(endpoint policy.Flow) (what content) {
	x, head, body := t.e.GetExchange(), bodyNamed(t.e, "request_head"), bodyNamed(t.e, "request_body")
	f := policy.Flow{Content: policy.HTTP, TLS: strings.HasPrefix(x.GetUrl(), "https://"), Bytes: body.GetData(), Whole: true}
	text, http2 := string(head.GetData()), x.GetVersion() == "HTTP/2.0"
	if http2 {
		text = strings.Replace(text, " HTTP/2.0\r\n", " HTTP/1.1\r\n", 1)
	}
	var err error
	if f.Request, err = http1.ParseRequest(text); err != nil {
		if f.Request = requestFrom(x); head != nil {
			what.altered = "the log does not have the head of its request"
		}
		if http2 && head != nil && isWhole(head) {
			what.forms = []policy.Flow{{Content: policy.Raw, TLS: f.TLS, Bytes: head.GetData(), Why: "it cannot be read in one way"}}
		}
	}
	if f.Request.Length == 0 && body.GetSize() > 0 {
		f.Request.Length = http1.Chunked
	}
	if t.scrubs && (strings.Contains(text, scrubbed) || bytes.Contains(f.Bytes, []byte(scrubbed))) {
		what.altered = "a secret may have been scrubbed from its request"
	}
	if t.e.GetChannel() == string(policy.ChannelModel) && x.GetMutating() && policy.EndpointOf(f.Request) == (policy.Endpoint{}) {
		what.altered = "a proxy of an earlier release let any of a model's endpoints pass"
	}
	if hosts := f.Request.Hosts(); len(hosts) > 0 {
		host, _, err := net.SplitHostPort(hosts[0])
		if err != nil {
			host = hosts[0]
		}
		what.claim, _ = scope.ParseName(host)
	}
	if what.forms = append(what.forms, f); f.Request.Length == 0 {
		return what
	}
	// The proxy may have judged it by less of its body than the log has, or by more.
	terms := t.always.TermsFor(policy.Channel(t.e.GetChannel()), endpoint)
	if matters := terms.NeedsBody() || (policy.IsForm(f.Request) && terms.Mutating != policy.Allow); matters && (!isWhole(body) || body.GetSize() < uint64(max(f.Request.Length, 0))) {
		what.unread = "its verdict could depend on its body, which the log does not have whole"
	}
	f.Bytes, f.Whole = nil, false
	what.forms = append(what.forms, f)
	return what
}

// requestFrom returns what an event says of a request without its head.
func requestFrom(x *firebreakv1.ExchangeDetail) *http1.Request {
	_, rest, _ := strings.Cut(x.GetUrl(), "://")
	host, path, _ := strings.Cut(rest, "/")
	req := &http1.Request{Method: x.GetMethod(), Target: "/" + path, Version: "HTTP/1.1", Fields: http1.Fields{{Name: "Host", Value: host}}}
	if req.Method == http.MethodPost && !x.GetMutating() && strings.HasSuffix(path, "/git-upload-pack") {
		req.Fields = req.Fields.With("Content-Type", "application/x-git-upload-pack-request")
	}
	return req
}
