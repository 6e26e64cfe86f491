package standing

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// siteRefresh is how often the members are read though no change was signalled.
const siteRefresh = 30 * time.Second

// A Site knows the addresses of every machine in the cluster, and the listener's domain.
type Site struct {
	store              *state.Store
	changes, listeners <-chan struct{}

	mu      sync.Mutex
	members []netip.Prefix
	// callbacks is kept while the listener is down.
	callbacks scope.Name
	read      time.Time
}

// WatchSite follows the cluster's members until ctx ends.
func WatchSite(ctx context.Context, store *state.Store) *Site {
	return &Site{store: store, changes: store.Members.Changes(ctx, nil), listeners: store.Listeners.Changes(ctx, nil)}
}

// current leaves out the tenant's networks.
func (s *Site) current(ctx context.Context) (policy.Site, error) {
	own, err := ownAddresses()
	if err != nil {
		return policy.Site{}, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.changes:
		s.read = time.Time{}
	case <-s.listeners:
		s.read = time.Time{}
	default:
	}
	if time.Since(s.read) > siteRefresh {
		if err := s.reread(ctx); err != nil {
			return policy.Site{}, err
		}
	}
	return policy.Site{Own: append(own, s.members...), Callbacks: s.callbacks}, nil
}

// reread needs the lock.
func (s *Site) reread(ctx context.Context) error {
	listeners, err := s.store.Listeners.All(ctx, nil)
	if err != nil {
		return err
	}
	for _, listener := range listeners {
		s.callbacks = scope.Name(listener.GetDomain())
	}
	records, err := s.store.Members.All(ctx, nil)
	if err != nil {
		return err
	}
	var members []netip.Prefix
	for _, record := range records {
		for _, text := range record.GetAddresses() {
			addr, err := netip.ParseAddr(text)
			if err != nil {
				return err
			}
			members = append(members, netip.PrefixFrom(addr.Unmap(), addr.Unmap().BitLen()))
		}
	}
	slices.SortFunc(members, netip.Prefix.Compare)
	s.members, s.read = slices.Compact(members), time.Now()
	return nil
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
