package gateway

import (
	"context"
	"encoding/binary"
	"io"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/miekg/dns"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

// Port 53 of an in-scope address is a target like any other, but it may also be a resolver that
// would carry any name out. So queries sent there are judged too, and passed on unchanged.

// mayResolve reports whether a flow's queries must be judged. A replica can carry no name out, since its own traffic is judged.
func (f *flow) mayResolve() bool { return f.port == dnsPort && f.place.Kind == policy.Outside }

// serverNames are what scanners ask a server about itself, in class CHAOS.
var serverNames = []string{"version.bind.", "hostname.bind.", "authors.bind.", "id.server.", "version.server."}

const dnsHeaderSize = 12

// judgeDirectQuery reports whether a message may go to an in-scope server, or else returns the reply.
// There is none for what no DNS client would send: a scanner would take any reply for an open port.
func (g *Gateway) judgeDirectQuery(f *flow, data []byte) (reply []byte, allowed bool) {
	if len(data) <= dnsHeaderSize {
		return nil, true // It has no room for a name. Scanners send these.
	}
	query := new(dns.Msg)
	// The library forgives a count that is too high, where a server might read on.
	if query.Unpack(data) != nil || len(query.Question) == 0 || len(query.Question) != int(binary.BigEndian.Uint16(data[4:])) {
		g.refuse(f.attempt, "port 53 takes only DNS messages whose names can be checked")
		return nil, false
	}
	current := g.engagement.Policy()
	for _, question := range query.Question {
		name, d := judgeName(current, question.Name)
		if d.Allowed() && d.Channel != policy.ChannelTarget {
			d.Verdict, d.Reason = policy.Deny, "not in scope"
		}
		if question.Qclass == dns.ClassCHAOS && slices.Contains(serverNames, strings.ToLower(question.Name)) {
			d = policy.Decision{Channel: policy.ChannelTarget, Verdict: policy.Allow, Reason: "a question about the server itself"}
		}
		g.recordQuery("dns", name, &firebreakv1.DNSDetail{Type: dns.Type(question.Qtype).String(), Server: f.addr.String()}, d, current.Version)
		if !d.Allowed() {
			if dns.CountLabel(question.Name) != 1 { // NetBIOS probes look like a query for one label.
				reply, _ = refusal(query, d.Reason).Pack()
			}
			return reply, false
		}
	}
	return nil, true
}

// relayQueries relays a TCP connection to port 53.
func (g *Gateway) relayQueries(f *flow, guest guestConn, remote mediate.Conn) error {
	defer context.AfterFunc(f.ctx, guest.Abort)()
	return splice(remote, &queryFilter{gateway: g, flow: f, guest: guest})
}

// A queryFilter stands for the guest's end of a TCP connection to port 53. A refused query ends the
// guest's side of it, and the refusal follows the server's last reply.
type queryFilter struct {
	gateway *Gateway
	flow    *flow
	guest   guestConn
	passed  []byte
	refusal atomic.Pointer[[]byte]
}

func (q *queryFilter) Read(p []byte) (int, error) {
	if len(q.passed) == 0 {
		message, err := readMessage(q.guest)
		if err != nil {
			return 0, err
		}
		if reply, allowed := q.gateway.judgeDirectQuery(q.flow, message); !allowed {
			q.refusal.Store(&reply)
			return 0, io.EOF
		}
		q.passed = framed(message)
	}
	n := copy(p, q.passed)
	q.passed = q.passed[n:]
	return n, nil
}

func (q *queryFilter) Write(p []byte) (int, error) { return q.guest.Write(p) }

func (q *queryFilter) Abort() { q.guest.Abort() }

func (q *queryFilter) CloseWrite() error {
	if reply := q.refusal.Load(); reply != nil && *reply != nil {
		if _, err := q.guest.Write(framed(*reply)); err != nil {
			return err
		}
	}
	return q.guest.CloseWrite()
}
