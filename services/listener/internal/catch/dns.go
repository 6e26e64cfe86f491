package catch

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"
	"strings"
	"time"

	"github.com/miekg/dns"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
)

const (
	dnsPort     = 53
	dnsPatience = 10 * time.Second
	udpSize     = 1232
)

// A Zone is what the listener answers for. Each of its names has the same addresses.
type Zone struct {
	Domains   []string
	Addresses []netip.Addr
}

// ServeDNS answers the queries on a connection: one in each read, or else framed as in TCP.
func (c *Catcher) ServeDNS(ctx context.Context, call Call, zone Zone, datagrams bool) {
	buffer := make([]byte, 4<<10)
	for {
		_ = call.SetDeadline(time.Now().Add(dnsPatience))
		var n int
		var err error
		if datagrams {
			n, err = call.Read(buffer)
		} else if _, err = io.ReadFull(call, buffer[:2]); err == nil {
			n, err = io.ReadFull(call, buffer[:min(len(buffer), int(binary.BigEndian.Uint16(buffer)))])
		}
		query := &dns.Msg{}
		if err != nil || query.Unpack(buffer[:n]) != nil || query.Response {
			return
		}
		wire, err := c.Resolve(ctx, call, zone, query).Pack()
		if !datagrams {
			wire = append(binary.BigEndian.AppendUint16(nil, uint16(len(wire))), wire...)
		}
		if err != nil || send(call, wire) != nil {
			return
		}
	}
}

// Resolve answers from the zone alone, and records the query if it is for a name. Nothing may be
// cached, so that each look-up arrives.
func (c *Catcher) Resolve(ctx context.Context, call Call, zone Zone, query *dns.Msg) *dns.Msg {
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 {
		return refuseQuery(query, "the listener answers one question at a time")
	}
	q := query.Question[0]
	host := strings.ToLower(strings.TrimSuffix(q.Name, "."))
	domain := domainOf(host, zone.Domains)
	if domain == "" || !dns.IsSubDomain(domain+".", q.Name) || q.Qclass != dns.ClassINET || q.Qtype == dns.TypeAXFR || q.Qtype == dns.TypeIXFR {
		return refuseQuery(query, "the listener answers only for its own names")
	}
	if host == domain {
		return zone.answer(query, domain, true, "")
	}
	var reply *dns.Msg
	err := call.Door(ctx, Claim{Texts: []string{host}}, func(ctx context.Context, v Visit) error {
		reply = zone.answer(query, domain, true, v.Name.Response.GetTxt())
		kind := dns.Type(q.Qtype).String()
		// In the summary it keeps its case, which may be data.
		callback := &firebreakv1.Callback{Protocol: "dns", Host: host, Port: uint32(call.Port), QueryType: kind, Summary: kind + " " + q.Name}
		return c.record(ctx, v, callback, spool.BodyOf("request", []byte(query.String()), inbox.Kept), []byte(reply.String()))
	})
	switch {
	case errors.Is(err, ErrUnknown):
		return zone.answer(query, domain, false, "")
	case err != nil:
		return refuseQuery(query, reason(err))
	}
	return reply
}

func replyTo(query *dns.Msg, code int) *dns.Msg {
	reply := new(dns.Msg).SetRcode(query, code)
	if reply.Compress = true; query.IsEdns0() != nil {
		reply.SetEdns0(udpSize, false)
	}
	return reply
}

func refuseQuery(query *dns.Msg, why string) *dns.Msg {
	reply := replyTo(query, dns.RcodeRefused)
	if opt := reply.IsEdns0(); opt != nil {
		opt.Option = append(opt.Option, &dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeProhibited, ExtraText: why})
	}
	return reply
}

func (z Zone) answer(query *dns.Msg, domain string, exists bool, txt string) *dns.Msg {
	reply, q, apex := replyTo(query, dns.RcodeSuccess), query.Question[0], domain+"."
	head := dns.RR_Header{Name: q.Name, Rrtype: q.Qtype, Class: dns.ClassINET}
	soa := &dns.SOA{Hdr: dns.RR_Header{Name: apex, Rrtype: dns.TypeSOA, Class: dns.ClassINET}, Ns: apex, Mbox: "hostmaster." + apex, Serial: 1, Refresh: 3600, Retry: 600, Expire: 86400}
	add := func(record dns.RR) { reply.Answer = append(reply.Answer, record) }
	switch isApex := strings.EqualFold(q.Name, apex); {
	case !exists:
		reply.Rcode = dns.RcodeNameError
	case q.Qtype == dns.TypeA || q.Qtype == dns.TypeAAAA:
		for _, addr := range z.Addresses {
			if addr.Is4() && q.Qtype == dns.TypeA {
				add(&dns.A{Hdr: head, A: addr.AsSlice()})
			} else if addr.Is6() && q.Qtype == dns.TypeAAAA {
				add(&dns.AAAA{Hdr: head, AAAA: addr.AsSlice()})
			}
		}
	case q.Qtype == dns.TypeMX:
		add(&dns.MX{Hdr: head, Preference: 1, Mx: q.Name})
	case q.Qtype == dns.TypeTXT && txt != "":
		add(&dns.TXT{Hdr: head, Txt: []string{strings.ReplaceAll(txt, `\`, `\\`)}}) // The library reads escapes.
	case q.Qtype == dns.TypeNS && isApex:
		add(&dns.NS{Hdr: head, Ns: apex})
	case q.Qtype == dns.TypeSOA && isApex:
		add(soa)
	}
	if reply.Authoritative = true; len(reply.Answer) == 0 {
		reply.Ns = []dns.RR{soa}
	}
	return reply
}
