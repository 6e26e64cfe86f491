package gateway

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

const (
	dnsPort = 53
	// maxLookups bounds one VM's queries that wait for the host's resolver.
	maxLookups             = 512
	maxResolverConnections = 64
	dnsIdleTimeout         = 30 * time.Second
)

var (
	errLookups             = fmt.Errorf("the sandbox has %d DNS queries waiting already", maxLookups)
	errResolverConnections = fmt.Errorf("the sandbox has %d connections to its resolver already", maxResolverConnections)
)

// judgeName decides whether a name, as the DNS library presents it, may be asked about.
func judgeName(current *policy.Engagement, presented string) (scope.Name, policy.Decision) {
	// Any byte that is not plain ASCII is presented with a backslash, which ParseName refuses.
	name, err := scope.ParseName(presented)
	if err != nil || !strings.EqualFold(string(name)+".", presented) {
		return scope.Name(presented), policy.Decision{Channel: policy.ChannelInternet, Verdict: policy.Deny, Reason: "not a plain host name"}
	}
	flow := policy.Flow{Time: time.Now(), Protocol: policy.Lookup, Names: []scope.Name{name}}
	if addr, ok := resolve.Reversed(name); ok {
		flow.Addr, flow.Names = addr, nil
	}
	return name, policy.Decide(current, flow)
}

// refusal answers a query with REFUSED, and with the reason if the client can take one.
func refusal(query *dns.Msg, reason string) *dns.Msg {
	reply := new(dns.Msg).SetRcode(query, dns.RcodeRefused)
	reply.RecursionAvailable = true
	if query.IsEdns0() != nil {
		options := reply.SetEdns0(dns.DefaultMsgSize, false).IsEdns0()
		options.Option = append(options.Option, &dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeProhibited, ExtraText: fmt.Sprintf("firebreak: %.200s", reason)})
	}
	return reply
}

// answer is the guest's resolver. It returns nil for what is no query.
func (g *Gateway) answer(ctx context.Context, data []byte, overUDP bool) []byte {
	query := new(dns.Msg)
	if err := query.Unpack(data); err != nil || query.Response || len(query.Question) != 1 {
		g.refuse(attempt{protocol: "dns", addr: guestnet.Gateway4, port: dnsPort}, "not a DNS query with one question")
		return nil
	}
	reply, question := new(dns.Msg), query.Question[0]
	current := g.engagement.Policy()
	name, decision := judgeName(current, question.Name)
	if decision.Allowed() && (query.Opcode != dns.OpcodeQuery || question.Qclass != dns.ClassINET ||
		question.Qtype == dns.TypeAXFR || question.Qtype == dns.TypeIXFR) {
		decision.Verdict, decision.Reason = policy.Deny, "this resolver takes plain queries only; ask an in-scope server"
	}
	g.recordQuery("dns", name, &firebreakv1.DNSDetail{Type: dns.Type(question.Qtype).String()}, decision, current.Version)

	if !decision.Allowed() {
		reply = refusal(query, decision.Reason)
	} else if place := placeFor(current, name); place.Kind != policy.Outside {
		reply = g.answerPlace(ctx, current, query, name, place)
	} else if decision.Channel != policy.ChannelTarget {
		reply = g.answerSynthetic(query, name)
	} else if found, denied := g.lookUp(ctx, name, question.Qtype); denied != "" {
		reply = refusal(query, denied)
	} else {
		reply.SetRcode(query, found.Rcode)
		reply.RecursionAvailable, reply.Answer, reply.Ns = true, found.Answer, found.Ns
		if query.IsEdns0() != nil {
			reply.SetEdns0(dns.DefaultMsgSize, false)
		}
	}
	size := dns.MaxMsgSize
	if options := query.IsEdns0(); overUDP && options != nil {
		size = min(int(options.UDPSize()), dns.DefaultMsgSize)
	} else if overUDP {
		size = dns.MinMsgSize
	}
	reply.Truncate(size)
	packed, _ := reply.Pack()
	return packed
}

// lookUp resolves a name that was allowed, drops the addresses that are not, and binds the rest.
// If that leaves none, it returns why.
func (g *Gateway) lookUp(ctx context.Context, name scope.Name, kind uint16) (found *dns.Msg, denied string) {
	found, err := g.upstream.Resolver.Lookup(ctx, &g.engagement.Policy().Site, name, kind)
	current := g.engagement.Policy()
	detail := &firebreakv1.DNSDetail{Type: dns.Type(kind).String()}
	outcome := policy.Decision{Channel: policy.ChannelTarget, Verdict: policy.Allow}
	if err != nil {
		found, outcome.Reason = &dns.Msg{MsgHdr: dns.MsgHdr{Rcode: dns.RcodeServerFailure}}, err.Error()
	}

	chain := resolve.Chain(name, found.Answer)
	bound := false
	found.Answer = slices.DeleteFunc(found.Answer, func(record dns.RR) bool {
		addr, isAddress := resolve.AddressIn(record)
		if !slices.Contains(chain, resolve.OwnerOf(record)) {
			return true
		}
		if isAddress {
			d := policy.Decide(current, policy.Flow{Time: time.Now(), Protocol: policy.Lookup, Addr: addr, Names: chain[:1], Aliases: chain[1:]})
			if !d.Allowed() {
				denied = "it resolves to an address that is denied: " + d.Reason
				d.Reason = denied
				g.recordQuery("dns.answer", name, &firebreakv1.DNSDetail{Type: detail.GetType(), Answers: []string{addr.String()}}, d, current.Version)
				return true
			}
			g.bindings.bind(name, chain[1:], addr, time.Duration(record.Header().Ttl)*time.Second, time.Now())
			bound = true
		}
		if len(detail.Answers) < 32 {
			detail.Answers = append(detail.Answers, fmt.Sprintf("%.300s", strings.TrimPrefix(record.String(), record.Header().String())))
		}
		return false
	})
	if denied != "" && !bound {
		return nil, denied
	}
	detail.Rcode = dns.RcodeToString[found.Rcode]
	g.recordQuery("dns.answer", name, detail, outcome, current.Version)
	return found, ""
}

// withLookup runs work that waits for the resolver, if the VM has room for more of it.
func (g *Gateway) withLookup(a attempt, work func()) {
	select {
	case g.lookups <- struct{}{}:
		g.workers.Go(func() {
			defer func() { <-g.lookups }()
			work()
		})
	default:
		g.recordShed(a, errLookups)
	}
}

func (g *Gateway) resolveUDP(p packet.IP) {
	p = p.Clone()
	g.withLookup(attemptOf(p), func() {
		if reply := g.answer(g.untilHalted(), p.Payload[header.UDPMinimumSize:], true); reply != nil {
			g.link.send(p.ReplyUDP(reply))
		}
	})
}

func (g *Gateway) resolveTCP(p packet.IP) {
	if g.resolverConnections.Load() >= maxResolverConnections {
		g.recordShed(attemptOf(p), errResolverConnections)
		return
	}
	g.flows.mu.Lock()
	f, err := g.flows.add(g.ctx, p, attemptOf(p))
	g.flows.mu.Unlock()
	if err != nil {
		g.recordShed(attemptOf(p), err)
		return
	}
	g.resolverConnections.Add(1)
	g.workers.Go(func() {
		defer g.resolverConnections.Add(-1)
		defer g.flows.remove(f)
		guest, err := g.accept(f)
		if err != nil {
			return
		}
		defer guest.leave(f.ctx)
		defer context.AfterFunc(f.ctx, guest.Abort)()
		for guest.SetDeadline(time.Now().Add(dnsIdleTimeout)) == nil {
			query, err := readMessage(guest)
			if err != nil || !g.flowing(f) {
				return
			}
			reply := g.answer(f.ctx, query, false)
			if reply == nil {
				return
			}
			if _, err := guest.Write(framed(reply)); err != nil {
				return
			}
		}
	})
}

func readMessage(r io.Reader) ([]byte, error) {
	var length uint16
	if err := binary.Read(r, binary.BigEndian, &length); err != nil {
		return nil, err
	}
	message := make([]byte, length)
	_, err := io.ReadFull(r, message)
	return message, err
}

func framed(message []byte) []byte {
	return append(binary.BigEndian.AppendUint16(nil, uint16(len(message))), message...)
}

// rebindThenRoute asks again for the names that once led to a packet's destination, and then judges
// the packet by what they lead to now.
func (g *Gateway) rebindThenRoute(p packet.IP, stale []scope.Name) {
	kind := dns.TypeAAAA
	if p.Dst.Is4() {
		kind = dns.TypeA
	}
	g.withLookup(attemptOf(p), func() {
		for _, name := range stale {
			_, _, _ = g.rebinding.Do(p.Dst.String()+" "+string(name), func() (any, error) {
				current := g.engagement.Policy()
				if _, d := judgeName(current, string(name)+"."); d.Allowed() && d.Channel == policy.ChannelTarget && current.PlaceNamed(name).Kind == policy.Outside {
					g.recordQuery("dns", name, &firebreakv1.DNSDetail{Type: dns.Type(kind).String()}, d, current.Version)
					g.lookUp(g.untilHalted(), name, kind)
				}
				g.bindings.dropIfStale(name, p.Dst, time.Now())
				return nil, nil //nolint:nilnil // Only the waiting is shared.
			})
		}
		g.route(p)
	})
}
