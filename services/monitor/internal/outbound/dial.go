package outbound

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"time"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/estate"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	// dialTimeout is shared among the addresses that are tried, which are at most maxAddresses.
	dialTimeout  = 10 * time.Second
	maxAddresses = 4
)

// dial connects to the very address that it has judged, so no second look-up can differ from it.
func (c *Client) dial(ctx context.Context, req Request) (conn net.Conn, way policy.Way, err error) {
	site, err := c.site(req)
	if err != nil {
		return nil, way, &Failure{Reason: "the monitor cannot tell which addresses are closed: " + err.Error()}
	}
	addrs, err := c.admit(ctx, site, req.Endpoint)
	for _, addr := range addrs {
		way = site.WayTo(addr)
		dialer := net.Dialer{Timeout: dialTimeout / time.Duration(len(addrs))}
		if conn, err = dialer.DialTCP(ctx, "tcp", netip.AddrPortFrom(way.Source, 0), netip.AddrPortFrom(addr, req.Endpoint.To.Port)); err == nil {
			return conn, way, nil
		}
	}
	return nil, way, err
}

func (c *Client) site(req Request) (policy.Site, error) {
	if req.Bounds == nil {
		return policy.Site{}, errors.New("the scheduler has not said what the platform forbids; upgrade it")
	}
	local, noLocal := estate.Local()
	forbidden, noRules := engagement.ParseSet("forbidden", req.Bounds.GetForbidden(), scope.ParseHosts)
	networks, noNetworks := engagement.Networks(req.Bounds.GetNetworks())
	site, err := policy.Site{Own: local, Networks: c.Networks, Forbidden: forbidden}, errors.Join(noLocal, noNetworks)
	if noRules != nil { // Its text has a rule, which the tenant is not to know.
		err = errors.New("a forbidden rule cannot be read")
	}
	for _, n := range networks {
		site.Given = append(site.Given, n.On(c.Labels, local))
	}
	for _, member := range req.Members {
		addr, unreadable := netip.ParseAddr(member)
		site.Own, err = append(site.Own, netip.PrefixFrom(addr, addr.BitLen())), errors.Join(err, unreadable)
	}
	return site, err
}

// admit returns those of an endpoint's addresses that may be dialled, or else why there are none.
func (c *Client) admit(ctx context.Context, site policy.Site, endpoint engagement.Endpoint) (allowed []netip.Addr, err error) {
	addrs, names := []netip.Addr{endpoint.To.Addr}, []scope.Name(nil)
	if name := endpoint.To.Name; name != "" {
		if d := policy.DecideCallLookup(site, name); !d.Allowed() {
			return nil, &Failure{Reason: "its name is refused: " + d.Reason}
		}
		if addrs, names, err = c.Resolver.Addresses(ctx, &site, name); errors.Is(err, resolve.ErrNoAddress) {
			return nil, &Failure{Reason: "its name has no address"}
		} else if err != nil {
			return nil, &Failure{Reason: "the monitor's resolver did not answer for its name"}
		}
	}
	for _, addr := range addrs {
		if d := policy.DecideCall(site, endpoint.Listed, addr, names...); !d.Allowed() {
			err = &Failure{Reason: "its address is refused: " + d.Reason}
		} else if len(allowed) < maxAddresses {
			allowed = append(allowed, addr)
		}
	}
	if len(allowed) == 0 {
		return nil, err
	}
	return allowed, nil
}
