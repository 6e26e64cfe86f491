package outbound

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/miekg/dns"

	"github.com/firebreak-dev/firebreak/internal/estate"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const dialTimeout = 10 * time.Second

// NewResolver returns one that asks the servers in a resolv.conf in turn.
func NewResolver(resolvConf string) (*net.Resolver, error) {
	config, err := dns.ClientConfigFromFile(resolvConf)
	if err != nil {
		return nil, fmt.Errorf("reading the resolvers: %w", err)
	}
	var turn atomic.Uint32
	return &net.Resolver{PreferGo: true, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
		if len(config.Servers) == 0 {
			return nil, errors.New("the host has no resolver")
		}
		// A confined service reads this same file as the system's, and then Go takes the turns itself.
		if host, _, _ := net.SplitHostPort(address); !slices.Contains(config.Servers, host) {
			address = net.JoinHostPort(config.Servers[turn.Add(1)%uint32(len(config.Servers))], config.Port)
		}
		return new(net.Dialer).DialContext(ctx, network, address)
	}}, nil
}

func (c *Client) dial(ctx context.Context, req Request) (net.Conn, error) {
	site, err := c.site(req.Members)
	if err != nil {
		return nil, &Failure{Reason: "the monitor cannot tell which addresses are Firebreak's own: " + err.Error()}
	}
	to := req.Endpoint.To
	host := string(to.Name) + "." // So that no search domain is added.
	if to.Addr.IsValid() {
		host = to.Addr.String()
	}
	dialer := net.Dialer{Timeout: dialTimeout, Resolver: c.Resolver, Control: guard(site, req.Endpoint.Listed)}
	return dialer.DialContext(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(to.Port))))
}

func (c *Client) site(members []string) (policy.Site, error) {
	own, err := estate.Local()
	for _, member := range members {
		addr, unreadable := netip.ParseAddr(member)
		own, err = append(own, netip.PrefixFrom(addr, addr.BitLen())), errors.Join(err, unreadable)
	}
	return policy.Site{Own: own, Networks: c.Networks}, err
}

// guard judges the very address that a socket is about to be connected to, so no second look-up can differ from it.
func guard(site policy.Site, listed scope.Set) func(network, address string, _ syscall.RawConn) error {
	return func(_, address string, _ syscall.RawConn) error {
		to, _ := netip.ParseAddrPort(address) // One that cannot be read is forbidden.
		if d := policy.DecideCall(site, listed, to.Addr()); !d.Allowed() {
			return &Failure{Reason: "its address is refused: " + d.Reason}
		}
		return nil
	}
}
