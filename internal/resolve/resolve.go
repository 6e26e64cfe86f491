// Package resolve asks for the names that tenants give: of the resolver of the network that has a name, or
// else of the host's. It decides nothing and keeps no answer, so no two tenants share one. A Resolver is safe
// for concurrent use.
package resolve

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	queryTimeout = 2 * time.Second
	queryRounds  = 2
	maxAliases   = 16
)

// A Resolver knows the host's DNS servers.
type Resolver struct{ servers []server }

// SealedServer is the address of the resolver in every sealed network.
const SealedServer = "192.0.2.53"

type server struct {
	address string
	way     policy.Way
}

// New takes the servers in a resolv.conf, and none of its search domains: a name is resolved as it was checked.
func New(resolvConf string) (*Resolver, error) {
	config, err := dns.ClientConfigFromFile(resolvConf)
	if err != nil {
		return nil, fmt.Errorf("reading the resolvers: %w", err)
	}
	r := &Resolver{}
	for _, host := range config.Servers {
		r.servers = append(r.servers, server{address: net.JoinHostPort(host, config.Port)})
	}
	return r, nil
}

// serversFor never falls back from a network's to the host's, where the name may mean somebody else.
func (r *Resolver) serversFor(site *policy.Site, name scope.Name) (servers []server, err error) {
	network := site.NetworkNamed(name)
	if addr, ok := Reversed(name); ok && network == nil {
		network = site.NetworkAt(addr)
	}
	switch {
	case site.Seal != nil:
		return []server{{net.JoinHostPort(SealedServer, "53"), policy.Way{Seal: site.Seal}}}, nil
	case network != nil && network.Unserved != "":
		return nil, errors.New("this host does not serve its network")
	case network == nil || len(network.Resolvers) == 0:
		return r.servers, nil
	}
	for _, address := range network.Resolvers {
		servers = append(servers, server{address.String(), policy.Way{Source: network.SourceFor(address.Addr())}})
	}
	return servers, nil
}

// Lookup sends a query made of the name and the type alone, so nothing else that a guest wrote leaves.
func (r *Resolver) Lookup(ctx context.Context, site *policy.Site, name scope.Name, kind uint16) (*dns.Msg, error) {
	servers, err := r.serversFor(site, name)
	if err != nil {
		return nil, err
	}
	err = errors.New("the host has no resolver")
	for range queryRounds {
		for _, s := range servers {
			var reply *dns.Msg
			reply, err = s.ask(ctx, new(dns.Msg).SetQuestion(string(name)+".", kind).SetEdns0(1232, false))
			if err == nil && (reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError) {
				return reply, nil
			}
			if err == nil {
				err = fmt.Errorf("the resolver answered %s", dns.RcodeToString[reply.Rcode])
			}
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
		}
	}
	return nil, err
}

func (s server) ask(ctx context.Context, query *dns.Msg) (*dns.Msg, error) {
	udp, tcp := &dns.Client{Timeout: queryTimeout}, &dns.Client{Net: "tcp", Timeout: queryTimeout}
	udp.Dialer, tcp.Dialer = &net.Dialer{Timeout: queryTimeout, Control: s.way.Prepare}, &net.Dialer{Timeout: queryTimeout, Control: s.way.Prepare}
	if source := s.way.Source; source.IsValid() {
		udp.Dialer.LocalAddr, tcp.Dialer.LocalAddr = &net.UDPAddr{IP: source.AsSlice()}, &net.TCPAddr{IP: source.AsSlice()}
	}
	reply, _, err := udp.ExchangeContext(ctx, query, s.address)
	if reply != nil && reply.Truncated {
		reply, _, err = tcp.ExchangeContext(ctx, query, s.address)
	}
	return reply, err
}

// ErrNoAddress means that a resolver answered, and gave none.
var ErrNoAddress = errors.New("it has no address")

// Addresses returns those of a name, IPv4 first, and the names that its CNAME records led through.
func (r *Resolver) Addresses(ctx context.Context, site *policy.Site, name scope.Name) (addrs []netip.Addr, aliases []scope.Name, err error) {
	err = ErrNoAddress
	for _, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		reply, failed := r.Lookup(ctx, site, name, kind)
		if failed != nil {
			err = failed
			continue
		}
		chain := Chain(name, reply.Answer)
		for _, record := range reply.Answer {
			if addr, ok := AddressIn(record); ok && slices.Contains(chain, OwnerOf(record)) {
				addrs = append(addrs, addr)
			}
		}
		aliases = append(aliases, chain[1:]...)
	}
	if len(addrs) == 0 {
		return nil, nil, err
	}
	return addrs, aliases, nil
}

// AddressIn returns that of an A or AAAA record.
func AddressIn(record dns.RR) (addr netip.Addr, isAddress bool) {
	switch r := record.(type) {
	case *dns.A:
		addr, _ = netip.AddrFromSlice(r.A.To4())
	case *dns.AAAA:
		addr, _ = netip.AddrFromSlice(r.AAAA)
	default:
		return addr, false
	}
	return addr, true
}

// OwnerOf returns the name that a record is about.
func OwnerOf(record dns.RR) scope.Name { return plainName(record.Header().Name) }

func plainName(presented string) scope.Name {
	return scope.Name(strings.TrimSuffix(strings.ToLower(presented), "."))
}

// Chain returns a name and those that its CNAME records lead to.
func Chain(name scope.Name, records []dns.RR) []scope.Name {
	chain := []scope.Name{name}
	for range maxAliases {
		i := slices.IndexFunc(records, func(record dns.RR) bool {
			return record.Header().Rrtype == dns.TypeCNAME && OwnerOf(record) == chain[len(chain)-1]
		})
		if i < 0 {
			break
		}
		if alias, ok := records[i].(*dns.CNAME); ok {
			chain = append(chain, plainName(alias.Target))
		}
	}
	return chain
}

// Reversed returns the address that a name is the reverse name of, exactly.
func Reversed(name scope.Name) (netip.Addr, bool) {
	labels := strings.Split(string(name), ".")
	if len(labels) != 4+2 && len(labels) != 32+2 {
		return netip.Addr{}, false
	}
	labels = labels[:len(labels)-2]
	slices.Reverse(labels)
	text := strings.Join(labels, ".")
	if len(labels) == 32 {
		var groups []string
		for group := range slices.Chunk(labels, 4) {
			groups = append(groups, strings.Join(group, ""))
		}
		text = strings.Join(groups, ":")
	}
	addr, err := netip.ParseAddr(text)
	back, _ := dns.ReverseAddr(text)
	return addr, err == nil && back == string(name)+"."
}
