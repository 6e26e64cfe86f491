package standing

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/estate"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// siteRefresh is how often the members are read though no change was signalled.
const siteRefresh = 30 * time.Second

// A Site knows the addresses of every machine in the cluster, the listener's domain, what the platform
// forbids, and which networks this host serves.
type Site struct {
	store              *state.Store
	changes, listeners <-chan struct{}
	host               string
	// closed are forbidden here, besides what the platform lists.
	closed []scope.Rule

	mu      sync.Mutex
	members []netip.Prefix
	// callbacks is kept while the listener is down.
	callbacks scope.Name
	read      time.Time
	rules     rules
}

// rules are one version of what the platform forbids.
type rules struct {
	revision  int64
	version   uint32
	forbidden scope.Set
}

// WatchSite follows the cluster's members until ctx ends.
func WatchSite(ctx context.Context, store *state.Store, host string, closed ...scope.Rule) *Site {
	return &Site{
		store: store, changes: store.Members.Changes(ctx, nil), listeners: store.Listeners.Changes(ctx, nil),
		host: host, closed: closed, rules: rules{forbidden: scope.NewSet(closed...)},
	}
}

// current returns the site without any tenant's networks. It confirms the platform's rules with etcd, and
// returns their version too.
func (s *Site) current(ctx context.Context) (policy.Site, uint32, error) {
	own, err := estate.Local()
	if err != nil {
		return policy.Site{}, 0, err
	}
	revision, err := s.store.Platform.Revision(ctx, state.RulesKey)
	if err != nil {
		return policy.Site{}, 0, err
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
			return policy.Site{}, 0, err
		}
	}
	if revision != s.rules.revision {
		if err := s.rereadRules(ctx, revision); err != nil {
			return policy.Site{}, 0, err
		}
	}
	return policy.Site{Own: append(own, s.members...), Callbacks: s.callbacks, Forbidden: s.rules.forbidden}, s.rules.version, nil
}

// rereadRules needs the lock.
func (s *Site) rereadRules(ctx context.Context, revision int64) error {
	stored, err := s.store.Platform.Get(ctx, state.RulesKey)
	if state.IgnoreNotFound(err) != nil {
		return err
	}
	forbidden, err := engagement.ParseSet("forbidden", stored.GetForbidden(), scope.ParseHosts)
	if err == nil {
		s.rules = rules{revision, stored.GetVersion(), scope.NewSet(slices.Concat(forbidden.Rules(), s.closed)...)}
	}
	return err
}

// served returns networks as they are for this host. Its labels are those that its nodeagent has registered.
func (s *Site) served(ctx context.Context, networks []policy.Network) (here []policy.Network, err error) {
	if len(networks) == 0 {
		return nil, nil
	}
	host, err := s.store.Hosts.Get(ctx, state.Key{s.host})
	if state.IgnoreNotFound(err) != nil {
		return nil, err
	}
	local, err := estate.Local()
	for _, n := range networks {
		here = append(here, n.On(host.GetNode().GetLabels(), local))
	}
	return here, err
}

func servedAlike(a, b policy.Network) bool {
	return a.Unserved == b.Unserved && slices.Equal(a.Sources, b.Sources)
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
