package standing

import (
	"context"
	"net/netip"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/estate"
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
	own, err := estate.Local()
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
	members, err := estate.Members(ctx, s.store)
	if err != nil {
		return err
	}
	s.members, s.read = members, time.Now()
	return nil
}
