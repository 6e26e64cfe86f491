package policy

import (
	"net/netip"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

func block(prefix, kind string) scope.Block {
	return scope.Block{Prefix: netip.MustParsePrefix(prefix), Kind: kind}
}

// forbiddenBlocks are closed to every engagement.
var forbiddenBlocks = []scope.Block{
	block("0.0.0.0/8", "the local host"),
	block("127.0.0.0/8", "loopback"),
	block("169.254.0.0/16", "link-local or cloud metadata"),
	block("100.100.100.200/32", "cloud metadata"), // Alibaba
	block("168.63.129.16/32", "cloud metadata"),   // Azure's WireServer
	block("192.0.0.0/24", "protocol-reserved or cloud metadata"),
	block("192.88.99.0/24", "a 6to4 relay"),
	block("224.0.0.0/4", "multicast"),
	block("240.0.0.0/4", "reserved or broadcast"),
	block("::1/128", "loopback"),
	block("::ffff:0:0/96", "IPv4 inside IPv6 (mapped)"),
	block("fe80::/10", "link-local"),
	block("ff00::/8", "multicast"),
	block("fd00:ec2::/32", "cloud metadata"),          // AWS
	block("fd20:ce::254/128", "cloud metadata"),       // Google
	block("fd00:c1::a9fe:a9fe/128", "cloud metadata"), // Oracle
	block("fd00:a9fe:a9fe::1/128", "cloud metadata"),  // Akamai
	block("fd00:42::42/128", "cloud metadata"),        // Scaleway
}

var (
	globalUnicast = netip.MustParsePrefix("2000::/3")
	uniqueLocal   = netip.MustParsePrefix("fc00::/7")

	privateBlocks = []netip.Prefix{
		netip.MustParsePrefix("10.0.0.0/8"),
		netip.MustParsePrefix("172.16.0.0/12"),
		netip.MustParsePrefix("192.168.0.0/16"),
		netip.MustParsePrefix("100.64.0.0/10"),
		uniqueLocal,
	}
)

// Forbidden says what addr is, if it is one that no scope can open on any site; else it returns "".
func Forbidden(addr netip.Addr) string {
	if !addr.IsValid() || addr.Zone() != "" {
		return "not a routable address"
	}
	for _, b := range forbiddenBlocks {
		if b.Prefix.Contains(addr) {
			return b.Kind
		}
	}
	for _, b := range scope.Tunnels {
		if b.Prefix.Contains(addr) {
			return "IPv4 inside IPv6 (" + b.Kind + ")"
		}
	}
	if _, ok := containing(guestnet.Reserved, addr); ok {
		return "a sandbox or gateway address"
	}
	if addr.Is6() && !globalUnicast.Contains(addr) && !uniqueLocal.Contains(addr) {
		return "reserved IPv6"
	}
	return ""
}

// closed returns why an address is Forbidden or is one of the site's own, or else "".
func (s *Site) closed(addr netip.Addr) string {
	if kind := Forbidden(addr); kind != "" {
		return "forbidden: " + kind
	}
	if _, own := containing(s.Own, addr); own {
		return "forbidden: an address of a Firebreak host, or a broadcast on its link"
	}
	return ""
}

func containing(prefixes []netip.Prefix, addr netip.Addr) (netip.Prefix, bool) {
	for _, p := range prefixes {
		if p.Contains(addr) {
			return p, true
		}
	}
	return netip.Prefix{}, false
}
