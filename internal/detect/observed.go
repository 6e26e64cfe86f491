package detect

import (
	"bytes"
	"cmp"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/klauspost/compress/gzip"
	"golang.org/x/net/publicsuffix"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

// maxUnpacked bounds what is read of a compressed body.
const maxUnpacked = 256 << 10

// An observed is an event, and what several detectors make of it.
type observed struct {
	*firebreakv1.Event
	// began is when the guest acted. An exchange's own time is its end.
	began   time.Time
	channel policy.Channel
	host    string
	port    uint16
	// sentCopy and receivedCopy are kept for the next rule.
	sentCopy, receivedCopy *string
}

func observe(e *firebreakv1.Event) observed {
	o := observed{Event: e, channel: policy.Channel(e.GetChannel()), host: e.GetDestination()}
	o.began = e.GetTime().AsTime().Add(-time.Duration(e.GetExchange().GetDurationMicros()) * time.Microsecond)
	if e.GetDns() == nil && strings.Contains(o.host, ":") {
		if host, port, err := net.SplitHostPort(o.host); err == nil {
			number, _ := strconv.ParseUint(port, 10, 16)
			o.host, o.port = host, uint16(number)
		}
	}
	return o
}

// String says what it was, for a reason.
func (o *observed) String() string {
	switch {
	case o.GetDns() != nil:
		return "a query for " + o.host
	case o.GetFlow() != nil:
		return o.GetFlow().GetProtocol() + " to " + o.GetDestination()
	case o.GetHold() != nil || o.GetExchange().GetMethod() != "":
		method := cmp.Or(o.GetHold().GetMethod(), o.GetExchange().GetMethod())
		return strings.TrimSuffix(method[:min(len(method), 32)]+" to "+o.GetDestination(), " to ")
	case o.GetExchange() != nil || o.GetTls() != nil:
		return "a stream to " + o.GetDestination()
	}
	return "a " + o.GetKind() + " event"
}

func (o *observed) is(verdict policy.Verdict) bool { return o.GetVerdict() == string(verdict) }

// fromTarget reports whether it is a replica's or a staging target's.
func (o *observed) fromTarget() bool {
	return o.GetReplica() != "" || recheck.IsStaging(o.GetSandbox())
}

// addr returns the address that it goes to, or whose reverse name it asks for.
func (o *observed) addr() netip.Addr {
	text := o.host
	if name, ok := strings.CutSuffix(text, ".in-addr.arpa"); ok {
		text = strings.Join(backwards(name), ".")
	} else if name, ok := strings.CutSuffix(text, ".ip6.arpa"); ok {
		var groups []string
		for group := range slices.Chunk(backwards(name), 4) {
			groups = append(groups, strings.Join(group, ""))
		}
		text = strings.Join(groups, ":")
	}
	addr, _ := netip.ParseAddr(text)
	return addr
}

func backwards(name string) []string {
	labels := strings.Split(name, ".")
	slices.Reverse(labels)
	return labels
}

// subject is the same for destinations that are likely to have one owner.
func (o *observed) subject() string {
	if addr := o.addr(); addr.IsValid() {
		return networkOf(addr).String()
	}
	return domainOf(o.host)
}

func networkOf(addr netip.Addr) netip.Prefix {
	bits := 24
	if addr.Is6() {
		bits = 48
	}
	network, _ := addr.Prefix(bits)
	return network
}

// domainOf returns the part of a name that someone has registered.
func domainOf(name string) string {
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	if domain, err := publicsuffix.EffectiveTLDPlusOne(name); err == nil {
		return domain
	}
	return name
}

func (o *observed) body(name string) []byte {
	for _, body := range o.GetBodies() {
		if body.GetName() == name {
			return body.GetData()
		}
	}
	return nil
}

// request returns what a guest sent, or would have. What is not HTTP has no head.
func (o *observed) request() (head, content []byte) {
	if o.GetHold() == nil && o.GetExchange().GetMethod() != "" {
		return o.body("request_head"), o.body("request_body")
	}
	whole := o.body("request")
	if o.GetHold() == nil {
		if whole = o.body("sent"); o.body("refused") != nil {
			whole = slices.Concat(whole, o.body("refused"))
		}
	}
	line, _, _ := bytes.Cut(whole, []byte("\n"))
	if head, content, ok := bytes.Cut(whole, []byte("\r\n\r\n")); ok && bytes.Contains(line, []byte(" HTTP/")) {
		return head, content
	}
	return nil, whole
}

// splitHead returns a request's target, and the lines of its fields.
func splitHead(head []byte) (target, fields []byte) {
	line, fields, _ := bytes.Cut(head, []byte("\n"))
	_, target, _ = bytes.Cut(line, []byte(" "))
	if i := bytes.LastIndex(target, []byte(" HTTP/")); i >= 0 {
		target = target[:i]
	}
	return target, fields
}

// eachValue calls f with the value of each field but some.
func eachValue(fields []byte, except []string, f func(value []byte)) {
	for line := range bytes.Lines(fields) {
		name, value, _ := bytes.Cut(line, []byte(":"))
		if !slices.ContainsFunc(except, func(other string) bool { return len(other) == len(name) && strings.EqualFold(other, string(name)) }) {
			f(value)
		}
	}
}

// unpacked returns the start of a body's content, up to limit if it is in gzip.
func unpacked(body []byte, limit int64) []byte {
	if !bytes.HasPrefix(body, []byte{0x1f, 0x8b}) {
		return body
	}
	reader, err := gzip.NewReader(bytes.NewReader(body))
	if err != nil {
		return body
	}
	content, _ := io.ReadAll(io.LimitReader(reader, limit)) // The log may have only its start.
	if len(content) == 0 {
		return body
	}
	return content
}

func (o *observed) sentText() string {
	return o.textOf(&o.sentCopy, "request_head", "request_body", "request_trailer", "request", "sent", "refused")
}

func (o *observed) receivedText() string {
	return o.textOf(&o.receivedCopy, "response_head", "response_body", "response_trailer", "response", "received")
}

func (o *observed) textOf(kept **string, names ...string) string {
	if *kept == nil {
		var all strings.Builder
		for _, name := range names {
			all.Write(o.body(name))
		}
		text := strings.ToValidUTF8(all.String(), "\ufffd")
		*kept = &text
	}
	return **kept
}
