package vault

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/scrub"
)

const (
	// MaxBody is the largest body into which a secret is put.
	MaxBody = 1 << 20
	// maxSwaps bounds the placeholders that are swapped in one request.
	maxSwaps = 16
)

// Injected is what to send.
type Injected struct {
	// Request's Head is still the guest's, with no secret. Encode gives the one to send.
	Request *http1.Request
	// Body, unless it is nil, goes in place of the guest's.
	Body []byte
	// Names are those of the credentials that were put in.
	Names []string
}

// usable returns the credentials that a request may be given.
func (k *Keys) usable(peer Peer, req *http1.Request) []*credential {
	found := k.boundTo(peer)
	if len(found) == 0 || isTrace(req) {
		return nil
	}
	// A front may choose its back end by the port or the scheme that is claimed.
	for _, host := range req.Hosts() {
		if _, port, err := net.SplitHostPort(host); err == nil && port != strconv.Itoa(int(peer.Port)) {
			return nil
		}
	}
	if scheme, _, _ := strings.Cut(strings.ToLower(req.Target), "://"); scheme == "http" && peer.TLS || scheme == "https" && !peer.TLS {
		return nil
	}
	return found
}

// isTrace reports whether a request asks to be echoed, by its method or by an override.
func isTrace(req *http1.Request) bool {
	echoes := func(method string) bool {
		return strings.EqualFold(method, "TRACE") || strings.EqualFold(method, "TRACK")
	}
	return echoes(req.Method) || slices.ContainsFunc(req.Fields, func(f http1.Field) bool {
		return echoes(f.Value) && policy.NamesMethod(f)
	})
}

// NeedsBody reports whether Inject could put a secret in a request's body.
func (k *Keys) NeedsBody(peer Peer, req *http1.Request) bool {
	return req.Length != 0 && req.Length <= MaxBody && slices.ContainsFunc(k.usable(peer, req), func(c *credential) bool {
		return bodyFinder(c, req.Fields) != nil
	})
}

// Inject swaps placeholders for secrets, and changes none of its arguments. body is the content, if
// whole. With nothing to swap, the result has req itself. An error is fit for the guest, and means
// that nothing may be sent.
func (k *Keys) Inject(ctx context.Context, peer Peer, req *http1.Request, body []byte, whole bool) (Injected, error) {
	credentials := k.usable(peer, req)
	if len(credentials) == 0 {
		if slices.ContainsFunc(k.boundTo(peer), (*credential).GetAlways) && k.isModel(peer) {
			return Injected{}, errors.New("a model's key goes in every request, and cannot in a TRACE or one that names another port or scheme")
		}
		return Injected{Request: req}, nil
	}
	d := &draft{peer: peer, req: *req}
	d.req.Fields = slices.Clone(req.Fields)
	if whole {
		d.body = body
	}
	// All are found before any is filled, so that no secret is ever taken for the guest's own text.
	for _, c := range credentials {
		d.find(c)
	}
	for _, c := range credentials {
		if c.GetAlways() && c.GetHeader() != "" {
			d.addHeader(c, k.isModel(peer))
		}
	}
	if len(d.slots) == 0 {
		return Injected{Request: req}, nil
	}
	if len(d.slots) > maxSwaps {
		return Injected{}, fmt.Errorf("a request may have at most %d placeholders swapped", maxSwaps)
	}
	return d.fill(ctx)
}

func (k *Keys) isModel(peer Peer) bool {
	current := k.vault.config.Policy()
	return current != nil && current.Route(scope.Name(peer.Host)) == policy.ChannelModel
}

// A draft is a copy of a request, and the slots that have been found in it.
type draft struct {
	peer  Peer
	req   http1.Request
	body  []byte
	slots []slot
}

// A slot is a stretch of a request where a secret goes.
type slot struct {
	span
	// in is the index of a header, or inTarget or inBody.
	in         int
	credential *credential
}

const inTarget, inBody = -1, -2

// A span is a stretch of some text, and how to write a secret there.
type span struct {
	start, end int
	write      func(secret string) (string, error)
}

func (d *draft) add(c *credential, in int, spans ...span) {
	for _, s := range spans {
		overlaps := func(other slot) bool { return other.in == in && other.start < s.end && s.start < other.end }
		if len(d.slots) <= maxSwaps && !slices.ContainsFunc(d.slots, overlaps) {
			d.slots = append(d.slots, slot{s, in, c})
		}
	}
}

func (d *draft) find(c *credential) {
	for i, f := range d.req.Fields {
		if f.Is(c.GetHeader()) {
			d.add(c, i, findInHeader(c, f.Value)...)
		}
		if c.GetCookie() != "" && f.Is("Cookie") {
			d.add(c, i, findInCookies(c, f.Value)...)
		}
	}
	if path, _, ok := strings.Cut(d.req.Target, "?"); ok && c.GetQuery() != "" {
		d.add(c, inTarget, findInPairs(d.req.Target, len(path)+1, c.GetQuery(), c.GetPlaceholder())...)
	}
	if find := bodyFinder(c, d.req.Fields); find != nil && len(d.body) > 0 {
		d.add(c, inBody, find(string(d.body))...)
	}
}

// addHeader leaves a header that the guest wrote, which may be the very thing under test. But a key of
// its own for a model API would send the engagement's data to another account.
func (d *draft) addHeader(c *credential, replace bool) {
	present := false
	for i, f := range d.req.Fields {
		if !f.Is(c.GetHeader()) {
			continue
		}
		if present = true; replace && !slices.ContainsFunc(d.slots, func(s slot) bool { return s.in == i }) {
			d.add(c, i, span{0, len(f.Value), c.asHeader})
		}
	}
	if !present {
		d.req.Fields = append(d.req.Fields, http1.Field{Name: c.GetHeader()})
		d.add(c, len(d.req.Fields)-1, span{write: c.asHeader})
	}
}

func (d *draft) fill(ctx context.Context) (Injected, error) {
	result := Injected{Request: &d.req}
	// From the end, so that the places of the others hold.
	slices.SortStableFunc(d.slots, func(a, b slot) int { return b.start - a.start })
	for _, s := range d.slots {
		text, err := s.credential.value(ctx, d.peer)
		if err == nil {
			text, err = s.write(text)
		}
		if err != nil {
			return Injected{}, fmt.Errorf("the credential %s was not sent: %w", s.credential.GetName(), err)
		}
		switch s.in {
		case inTarget:
			d.req.Target = d.req.Target[:s.start] + text + d.req.Target[s.end:]
		case inBody:
			d.body = slices.Concat(d.body[:s.start], []byte(text), d.body[s.end:])
			result.Body = d.body
		default:
			f := d.req.Fields[s.in]
			d.req.Fields[s.in] = http1.Field{Name: f.Name, Value: f.Value[:s.start] + text + f.Value[s.end:]}
		}
		result.Names = append(result.Names, s.credential.GetName())
	}
	slices.Sort(result.Names)
	result.Names = slices.Compact(result.Names)
	if result.Body != nil {
		d.req.Length = int64(len(result.Body))
		d.req.Fields = d.req.Fields.Without("Transfer-Encoding").With("Content-Length", strconv.Itoa(len(result.Body)))
	}
	d.req.Fields = readable(d.req.Fields)
	return result, nil
}

// readable takes out what asks for an answer in which a secret could not be found: a part of it, or
// an unknown encoding.
func readable(fields http1.Fields) http1.Fields {
	fields = fields.Without("Sec-WebSocket-Extensions", "Range", "If-Range", "Request-Range")
	for i, f := range fields {
		if !f.Is("Accept-Encoding") && !f.Is("Grpc-Accept-Encoding") && !f.Is("Connect-Accept-Encoding") {
			continue
		}
		offered := strings.Split(f.Value, ",")
		kept := slices.DeleteFunc(slices.Clone(offered), func(offer string) bool {
			coding, _, _ := strings.Cut(offer, ";")
			return !scrub.Decodes(strings.ToLower(strings.TrimSpace(coding)))
		})
		if len(kept) == 0 {
			fields[i] = http1.Field{Name: f.Name, Value: "identity"}
		} else if len(kept) < len(offered) {
			fields[i] = http1.Field{Name: f.Name, Value: strings.TrimSpace(strings.Join(kept, ","))}
		}
	}
	return fields
}

var errUnfit = errors.New("its secret has a character that cannot go in that place")
