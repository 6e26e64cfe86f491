package policy

import (
	"net/netip"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// DecideCall judges an address that the control plane is about to dial for a tenant, as for a webhook, and the
// names that led to it. listed are the private addresses that the engagement gives for that call. Scope has no
// part in it.
func DecideCall(site Site, listed scope.Set, addr netip.Addr, names ...scope.Name) Decision {
	if why := site.closed(addr); why != "" {
		return deny(ChannelForbidden, why)
	}
	if d := site.decideCall(addr, names); !d.Allowed() {
		return d
	}
	if why := (&Engagement{Site: site}).checkPrivate(addr, listed.ForAddr(addr)); why != "" {
		return deny(ChannelInternet, why)
	}
	return Decision{Channel: ChannelInternet, Verdict: Allow}
}

// DecideCallLookup judges the name of such a call, before any resolver hears of it.
func DecideCallLookup(site Site, name scope.Name) Decision {
	return site.decideCall(netip.Addr{}, []scope.Name{name})
}

func (s *Site) decideCall(addr netip.Addr, names []scope.Name) Decision {
	if forbids(s.Forbidden, Flow{Addr: addr, Names: names}) {
		return deny(ChannelForbidden, byPlatform)
	}
	if why := s.unserved(addr, names); why != "" {
		return deny(ChannelForbidden, why)
	}
	return Decision{Channel: ChannelInternet, Verdict: Allow}
}
