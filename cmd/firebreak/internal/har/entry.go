package har

import (
	"cmp"
	"net/netip"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// The format allows members of our own, if their names start with an underscore.
type entry struct {
	Started  string   `json:"startedDateTime"`
	Time     float64  `json:"time"`
	Request  request  `json:"request"`
	Response response `json:"response"`
	Cache    struct{} `json:"cache"`
	Timings  timings  `json:"timings"`
	Server   string   `json:"serverIPAddress,omitempty"`
	Comment  string   `json:"comment,omitempty"`
	Origin   origin   `json:"_firebreak"`
}

type message struct {
	Version     string `json:"httpVersion"`
	Cookies     []pair `json:"cookies"`
	Headers     []pair `json:"headers"`
	HeadersSize int64  `json:"headersSize"`
	BodySize    int64  `json:"bodySize"`
	Trailers    []pair `json:"_trailers,omitempty"`
	Comment     string `json:"comment,omitempty"`
}

type request struct {
	Method string `json:"method"`
	URL    string `json:"url"`
	message
	Query    []pair    `json:"queryString"`
	PostData *postData `json:"postData,omitempty"`
}

type response struct {
	Status     uint32 `json:"status"`
	StatusText string `json:"statusText"`
	message
	Content  content `json:"content"`
	Redirect string  `json:"redirectURL"`
}

// The evidence has only the whole duration, which goes under wait.
type timings struct {
	Send    float64 `json:"send"`
	Wait    float64 `json:"wait"`
	Receive float64 `json:"receive"`
}

// An origin ties an entry to the log.
type origin struct {
	Event       uint64   `json:"event"`
	Sandbox     string   `json:"sandbox"`
	Channel     string   `json:"channel"`
	Verdict     string   `json:"verdict"`
	Reason      string   `json:"reason,omitempty"`
	Hold        string   `json:"hold,omitempty"`
	Grant       string   `json:"grant,omitempty"`
	Credentials []string `json:"credentials,omitempty"`
	Failure     string   `json:"failure,omitempty"`
}

func entryOf(e *firebreakv1.Event) entry {
	x, bodies := e.GetExchange(), map[string]*firebreakv1.Body{}
	for _, body := range e.GetBodies() {
		bodies[body.GetName()] = body
	}
	took := time.Duration(x.GetDurationMicros()) * time.Microsecond
	milliseconds := float64(x.GetDurationMicros()) / 1000
	out := entry{
		Started: e.GetTime().AsTime().Add(-took).Format("2006-01-02T15:04:05.000Z"), Time: milliseconds, Timings: timings{Wait: milliseconds},
		Request:  requestOf(x, readHead(bodies["request_head"]), bodies["request_body"]),
		Response: responseOf(x, readHead(bodies["response_head"]), bodies["response_body"]),
		Origin: origin{
			Event: e.GetId(), Sandbox: e.GetSandbox(), Channel: e.GetChannel(), Verdict: e.GetVerdict(), Reason: e.GetReason(),
			Hold: x.GetHold(), Grant: x.GetGrant(), Credentials: x.GetCredentials(), Failure: x.GetFailure(),
		},
	}
	out.Request.Trailers = readFields(string(bodies["request_trailer"].GetData()))
	out.Response.Trailers = readFields(string(bodies["response_trailer"].GetData()))
	if server, err := netip.ParseAddrPort(e.GetDestination()); err == nil && e.GetVerdict() == "allow" {
		out.Server = server.Addr().String()
	}
	switch {
	case e.GetKind() == requestKind:
		out.Comment = "the log has no end for this request, which may have been sent; its body is as far as it had been read"
	case e.GetVerdict() == "hold":
		out.Comment = "this request was held, and ended unsent: " + x.GetFailure()
	case e.GetVerdict() != "allow":
		out.Comment = "Firebreak refused this request, so no response is the target's: " + e.GetReason()
	case x.GetFailure() != "":
		out.Comment = "the exchange failed: " + x.GetFailure()
	}
	return out
}

func messageOf(version string, h head, body *firebreakv1.Body) message {
	m := message{Version: version, Cookies: []pair{}, Headers: h.fields, HeadersSize: h.size, BodySize: int64(body.GetSize())}
	if !strings.HasPrefix(version, "HTTP/1") {
		m.HeadersSize = -1 // The head in the evidence is not what was on the wire.
	}
	if h.removed {
		m.Comment = "the headers have been redacted, or have expired"
	}
	return m
}

func requestOf(x *firebreakv1.ExchangeDetail, h head, body *firebreakv1.Body) request {
	r := request{Method: x.GetMethod(), URL: escapeURL(x.GetUrl()), message: messageOf(x.GetVersion(), h, body)}
	_, query, _ := strings.Cut(x.GetUrl(), "?")
	r.Query = readQuery(query)
	for _, value := range h.all("Cookie") {
		for cookie := range strings.SplitSeq(value, ";") {
			r.Cookies = appendCookie(r.Cookies, cookie)
		}
	}
	if body.GetSize() > 0 {
		r.PostData = postDataOf(h, body)
	}
	return r
}

func responseOf(x *firebreakv1.ExchangeDetail, h head, body *firebreakv1.Body) response {
	version, rest, _ := strings.Cut(h.line, " ")
	_, phrase, _ := strings.Cut(strings.TrimSpace(rest), " ")
	r := response{
		Status: x.GetStatus(), StatusText: phrase, message: messageOf(cmp.Or(version, x.GetVersion()), h, body),
		Content: contentOf(h, body), Redirect: h.get("Location"),
	}
	for _, value := range h.all("Set-Cookie") {
		cookie, _, _ := strings.Cut(value, ";")
		r.Cookies = appendCookie(r.Cookies, cookie)
	}
	return r
}
