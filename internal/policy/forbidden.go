package policy

import (
	"net/netip"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// byPlatform does not name the rule, which the tenant is not to know.
const byPlatform = "forbidden: the platform closes it to every tenant"

// forbids reports whether a set of the platform's has a flow's address, a name that led to it, or one that the
// guest asks its server for. Where an exclusion would only hold, this denies, since no approval may open it.
func forbids(set scope.Set, f Flow) bool {
	if len(set.Rules()) == 0 {
		return false
	}
	has := func(addr netip.Addr, names ...scope.Name) bool {
		for range rulesAbout(set, addr, names) {
			return true
		}
		return false
	}
	if has(f.Addr, slices.Concat(f.Names, f.Aliases, []scope.Name{f.Via})...) {
		return true
	}
	for _, c := range f.claims() {
		if _, ok := mentioned(set, c.spellings(), f.Port); ok || has(c.addr, c.name) {
			return true
		}
	}
	if f.Content != Raw {
		return false
	}
	_, ok := mentioned(set, f.Bytes, f.Port)
	return ok
}
