package gateway

import (
	"context"
	"errors"
	"hash/fnv"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A name outside scope could carry data to whoever serves it. So the guest gets an address that stands
// for the name, and the name is resolved only once a request to it has been allowed.

const (
	// syntheticTTL is short, since the name may be put in scope.
	syntheticTTL = 5
	// syntheticTries is how many addresses are tried for a name, before it takes that of another.
	syntheticTries = 64
	// maxListedAddresses is how many of a name's real addresses are dialled, of each family.
	maxListedAddresses = 2
)

func (g *Gateway) answerSynthetic(query *dns.Msg, name scope.Name) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable = true
	if question := query.Question[0]; question.Qtype == dns.TypeA {
		header := dns.RR_Header{Name: question.Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: syntheticTTL}
		reply.Answer = []dns.RR{&dns.A{Hdr: header, A: g.bindings.synthesise(name).AsSlice()}}
	}
	return reply
}

// synthesise returns the address that stands for a name.
func (b *bindings) synthesise(name scope.Name) (addr netip.Addr) {
	b.mu.Lock()
	defer b.mu.Unlock()
	hash := fnv.New32a()
	for range syntheticTries {
		_, _ = hash.Write([]byte(name))
		// Some clients take an address that ends in 0 or 255 for a network.
		bytes, sum := guestnet.Synthetic.Addr().As4(), hash.Sum32()
		bytes[2], bytes[3] = byte(sum>>16), byte(1+sum%254)
		addr = netip.AddrFrom4(bytes)
		if bound := b.byAddr[addr]; len(bound) == 0 {
			break
		} else if bound[len(bound)-1].name == name {
			return addr
		}
	}
	b.add(addr, binding{name: name})
	b.note(addr, binding{name: name})
	return addr
}

// named adds the names by which the guest came to an attempt's address. stale are those that need asking again.
func (g *Gateway) named(a attempt) (_ attempt, stale []scope.Name) {
	a.serving = g.serving.now()
	if place := g.engagement.Policy().PlaceAt(a.addr); place.Kind != policy.Outside {
		a.names = place.Names[:1] // So that its flows end if the address passes to another.
		return a, nil
	}
	a.names, a.aliases, stale = g.bindings.lookup(a.addr, time.Now())
	if guestnet.Synthetic.Contains(a.addr) && len(a.names) > 0 {
		a.via, a.names, stale = a.names[len(a.names)-1], nil, nil
	}
	return a, stale
}

// resolveListed returns the addresses of a name, not yet judged, for a request that has been allowed.
func (g *Gateway) resolveListed(ctx context.Context, name scope.Name) (addrs []netip.Addr, others []scope.Name, err error) {
	for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		found, failed := g.upstream.Resolver.Lookup(ctx, &g.engagement.Policy().Site, name, kind)
		if failed != nil {
			return addrs, others, ifNone(addrs, errors.New("the host's resolver did not answer"))
		}
		detail := &firebreakv1.DNSDetail{Type: dns.Type(kind).String(), Rcode: dns.RcodeToString[found.Rcode]}
		chain := resolve.Chain(name, found.Answer)
		for _, record := range found.Answer {
			if addr, ok := resolve.AddressIn(record); ok && slices.Contains(chain, resolve.OwnerOf(record)) && len(detail.Answers) < maxListedAddresses {
				addrs, detail.Answers = append(addrs, addr), append(detail.Answers, addr.String())
			}
		}
		others = append(others, chain[1:]...)
		current := g.engagement.Policy()
		g.recordQuery("dns.answer", name, detail, policy.Decision{Channel: current.Route(name), Verdict: policy.Allow}, current.Version)
	}
	return addrs, others, ifNone(addrs, errors.New("it has no address"))
}

func ifNone(addrs []netip.Addr, err error) error {
	if len(addrs) > 0 {
		return nil
	}
	return err
}
