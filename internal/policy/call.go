package policy

import (
	"net/netip"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// DecideCall judges an address that the control plane is about to dial for a tenant, as for a webhook.
// listed are the private addresses that the engagement gives for that call. Scope has no part in it.
func DecideCall(site Site, listed scope.Set, addr netip.Addr) Decision {
	if kind := Forbidden(addr); kind != "" {
		return deny(ChannelForbidden, "forbidden: "+kind)
	}
	if _, own := containing(site.Own, addr); own {
		return deny(ChannelForbidden, "forbidden: an address of a Firebreak host, or a broadcast on its link")
	}
	if why := (&Engagement{Site: site}).checkPrivate(addr, listed.ForAddr(addr)); why != "" {
		return deny(ChannelInternet, why)
	}
	return Decision{Channel: ChannelInternet, Verdict: Allow}
}
