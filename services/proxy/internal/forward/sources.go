package forward

import (
	"maps"
	"net/netip"
	"sync"

	"golang.org/x/time/rate"
)

// Limits on clients. A source is an IPv4 address or an IPv6 /64.
const (
	maxConnections       = 4096
	maxSourceConnections = 512
	maxSources           = 2 * maxConnections
	// A source may fail to sign in this many times at once, and then once a second.
	maxFailures = 20
)

// sources are those that have connections, or have failed lately.
type sources struct {
	mu          sync.Mutex
	byPrefix    map[netip.Prefix]*source
	connections int
}

type source struct {
	connections int // Guarded by the table's lock.
	// signing has its sign-ins take turns, so that each failure counts before the next try.
	signing  sync.Mutex
	failures *rate.Limiter
}

// enter counts a connection until leave is called. It returns nil if there is no room.
func (t *sources) enter(addr netip.Addr) (s *source, leave func()) {
	prefix, _ := addr.Prefix(min(addr.BitLen(), 64))
	t.mu.Lock()
	defer t.mu.Unlock()
	if s = t.byPrefix[prefix]; s == nil {
		if len(t.byPrefix) >= maxSources { // This frees at least half. Only one with that many addresses gains tries by it.
			maps.DeleteFunc(t.byPrefix, func(_ netip.Prefix, s *source) bool { return s.connections == 0 })
		}
		if s = (&source{failures: rate.NewLimiter(1, maxFailures)}); t.byPrefix == nil {
			t.byPrefix = map[netip.Prefix]*source{}
		}
		t.byPrefix[prefix] = s
	}
	if t.connections >= maxConnections || s.connections >= maxSourceConnections {
		return nil, nil
	}
	count := func(n int) { t.connections, s.connections = t.connections+n, s.connections+n }
	count(1)
	return s, sync.OnceFunc(func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		count(-1)
	})
}
