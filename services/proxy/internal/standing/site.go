package standing

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/state"
)

// siteRefresh is how often the members are read though no change was signalled.
const siteRefresh = 30 * time.Second

// A Site knows the addresses of every machine in the cluster.
type Site struct {
	store   *state.Store
	changes <-chan struct{}

	mu      sync.Mutex
	members []netip.Prefix
	read    time.Time
}

// WatchSite follows the cluster's members until ctx ends.
func WatchSite(ctx context.Context, store *state.Store) *Site {
	return &Site{store: store, changes: store.Members.Changes(ctx, nil)}
}

func (s *Site) addresses(ctx context.Context) ([]netip.Prefix, error) {
	own, err := ownAddresses()
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.changes:
		s.read = time.Time{}
	default:
	}
	if time.Since(s.read) > siteRefresh {
		records, err := s.store.Members.All(ctx, nil)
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
		s.members, s.read = slices.Compact(members), time.Now()
	}
	return append(own, s.members...), nil
}

// ownAddresses returns all that the kernel would deliver to this host itself. The local routing
// table has every interface's addresses, whole ranges that no interface shows, and the broadcast
// and anycast addresses of its links. A broadcast would also reach hosts that are not in scope.
func ownAddresses() ([]netip.Prefix, error) {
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
