// Package estate finds the addresses of our own machines, which nothing that a tenant names may reach.
package estate

import (
	"context"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/state"
)

// Members returns those that the cluster's services have announced, in order.
func Members(ctx context.Context, store *state.Store) ([]netip.Prefix, error) {
	records, err := store.Members.All(ctx, nil)
	if err != nil {
		return nil, err
	}
	var members []netip.Prefix
	for _, record := range records {
		for _, text := range record.GetAddresses() {
			addr, err := netip.ParseAddr(text)
			if err != nil {
				return nil, err
			}
			members = append(members, netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()))
		}
	}
	slices.SortFunc(members, netip.Prefix.Compare)
	return slices.Compact(members), nil
}

// Local returns all that the kernel would deliver to this host itself. The local routing
// table has every interface's addresses, whole ranges that no interface shows, and the broadcast
// and anycast addresses of its links. A broadcast would also reach hosts that are not in scope.
func Local() ([]netip.Prefix, error) {
	routes, err := netlink.RouteListFiltered(netlink.FAMILY_ALL, &netlink.Route{Table: unix.RT_TABLE_LOCAL}, netlink.RT_FILTER_TABLE)
	if err != nil {
		return nil, err
	}
	var own []netip.Prefix
	for _, route := range routes {
		if route.Type != unix.RTN_MULTICAST && route.Dst != nil {
			addr, _ := netip.AddrFromSlice(route.Dst.IP)
			bits, _ := route.Dst.Mask.Size()
			own = append(own, netip.PrefixFrom(addr.Unmap(), bits))
		}
	}
	return own, nil
}
