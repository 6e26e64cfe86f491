package gateway

import (
	"net/netip"
	"sync"

	"github.com/firebreak-dev/firebreak/services/proxy/internal/hello"
)

const maxQUICEndpoints = 65536

// quicEndpoints are those to which a QUIC connection has been opened. Its later packets look like any
// others, and it can move to a new flow if its own is cut.
type quicEndpoints struct {
	mu  sync.Mutex
	set map[netip.AddrPort]bool
}

func (q *quicEndpoints) has(endpoint netip.AddrPort) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.set[endpoint]
}

func (q *quicEndpoints) add(endpoint netip.AddrPort) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.set == nil || len(q.set) == maxQUICEndpoints {
		q.set = map[netip.AddrPort]bool{}
	}
	q.set[endpoint] = true
}

// refusesQUIC reports whether a datagram is QUIC where requests must be read, and records that.
func (g *Gateway) refusesQUIC(f *flow, datagram []byte) bool {
	if f.quic.Load() || (!hello.IsQUIC(datagram) && !g.quic.has(f.key.dst)) {
		return false
	}
	f.quic.Store(true) // First, so that a new policy either judges it here or finds it so.
	current := g.engagement.Policy()
	d := f.judgeAgain(current)
	if d.Allowed() {
		g.quic.add(f.key.dst)
	} else {
		f.quic.Store(false)
		g.recordFlow(f.attempt, d, current.Version)
	}
	return !d.Allowed()
}
