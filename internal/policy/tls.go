package policy

import (
	"net/netip"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// PassesThrough reports whether a ClientHello is for an endpoint whose TLS is not terminated.
func (e *Engagement) PassesThrough(f Flow) bool {
	if e.From.IsTarget() { // Peers may pin each other's certificates, or show their own.
		return e.PlaceOf(f).Kind == AtReplica
	}
	if name := f.agreed(f.claims()).name; name != "" {
		f.Names = []scope.Name{name}
	}
	return f.Via == "" && listed(e.Passthrough, f)
}

// A Pin is a certificate that is trusted for some hosts, whatever is wrong with it.
type Pin struct {
	Hosts  scope.Rule
	SHA256 string
}

// Pinned reports whether a certificate is pinned for a host, which is a name or an address.
func (e *Engagement) Pinned(host string, port uint16, sha256 string) bool {
	addr, _ := netip.ParseAddr(host)
	return slices.ContainsFunc(e.Pins, func(p Pin) bool {
		return p.SHA256 == sha256 && p.Hosts.CoversTCP(port) && (p.Hosts.Addresses().Contains(addr) || p.Hosts.MatchesName(scope.Name(host)))
	})
}
