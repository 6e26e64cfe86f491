package upstream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/miekg/dns"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	queryTimeout = 2 * time.Second
	queryRounds  = 2
)

// A Resolver asks the host's DNS servers.
type Resolver struct{ servers []string }

// NewResolver takes the servers in a resolv.conf, and none of its search domains: a name is
// resolved as it was checked.
func NewResolver(resolvConf string) (*Resolver, error) {
	config, err := dns.ClientConfigFromFile(resolvConf)
	if err != nil {
		return nil, fmt.Errorf("reading the resolvers: %w", err)
	}
	r := &Resolver{}
	for _, server := range config.Servers {
		r.servers = append(r.servers, net.JoinHostPort(server, config.Port))
	}
	return r, nil
}

// Lookup sends a query made of the name and the type alone, so nothing else that a guest wrote leaves.
func (r *Resolver) Lookup(ctx context.Context, name scope.Name, kind uint16) (*dns.Msg, error) {
	err := errors.New("the host has no resolver")
	for range queryRounds {
		for _, server := range r.servers {
			query := new(dns.Msg).SetQuestion(string(name)+".", kind).SetEdns0(1232, false)
			var reply *dns.Msg
			reply, _, err = (&dns.Client{Timeout: queryTimeout}).ExchangeContext(ctx, query, server)
			if reply != nil && reply.Truncated {
				reply, _, err = (&dns.Client{Net: "tcp", Timeout: queryTimeout}).ExchangeContext(ctx, query, server)
			}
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
