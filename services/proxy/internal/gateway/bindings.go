package gateway

import (
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

const (
	maxBoundAddresses = 65536
	// maxNamesPerAddress keeps the most recent, since a wildcard record gives one address any number.
	maxNamesPerAddress = 32
	// An answer is trusted for its TTL within these bounds, and is then asked for again. Tools keep
	// addresses for hours, and meanwhile an address can pass to another owner.
	minBindingLife, maxBindingLife = 5 * time.Minute, time.Hour
)

// bindings are the in-scope names that the proxy resolved for one VM, by address. A name puts an
// address in scope only through one.
type bindings struct {
	mu     sync.Mutex
	byAddr map[netip.Addr][]binding
	// journal has a line for each, so that they outlive the proxy and pass to the VM's forks.
	journal      *os.File
	journalBytes int
}

type binding struct {
	name    scope.Name
	aliases []scope.Name
	until   time.Time
}

func (b *bindings) bind(name scope.Name, aliases []scope.Name, addr netip.Addr, ttl time.Duration, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	x := binding{name, aliases, now.Add(min(max(ttl, minBindingLife), maxBindingLife))}
	b.add(addr, x)
	b.note(addr, x)
}

// add needs the lock.
func (b *bindings) add(addr netip.Addr, added binding) {
	if b.byAddr == nil {
		b.byAddr = map[netip.Addr][]binding{}
	}
	if b.byAddr[addr] == nil && len(b.byAddr) >= maxBoundAddresses {
		for other := range b.byAddr {
			delete(b.byAddr, other)
			break
		}
	}
	list := slices.DeleteFunc(b.byAddr[addr], func(x binding) bool { return x.name == added.name })
	if len(list) == maxNamesPerAddress {
		list = slices.Delete(list, 0, 1)
	}
	b.byAddr[addr] = append(list, added)
}

// lookup returns the names bound to an address and their aliases. stale are those that need asking again.
func (b *bindings) lookup(addr netip.Addr, now time.Time) (names, aliases, stale []scope.Name) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, x := range b.byAddr[addr] {
		names, aliases = append(names, x.name), append(aliases, x.aliases...)
		if !now.Before(x.until) {
			stale = append(stale, x.name)
		}
	}
	return names, aliases, stale
}

// expire has every name asked for again, as when another resolver now answers for it.
func (b *bindings) expire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, list := range b.byAddr {
		for i := range list {
			list[i].until = time.Time{}
		}
	}
}

// dropIfStale forgets a binding that asking again did not renew.
func (b *bindings) dropIfStale(name scope.Name, addr netip.Addr, now time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	list := slices.DeleteFunc(b.byAddr[addr], func(x binding) bool { return x.name == name && !now.Before(x.until) })
	if len(list) == 0 {
		delete(b.byAddr, addr)
	} else {
		b.byAddr[addr] = list
	}
}
