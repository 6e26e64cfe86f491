// Package guestnet is the address plan inside every VM. It is the same in all of them, so that a
// restored guest has nothing to reconfigure.
package guestnet

import (
	"net"
	"net/netip"
)

// The interfaces have these names on both sides of the VMM.
const (
	// DataLink carries the workload's traffic, and ends in the proxy.
	DataLink = "eth0"
	// ControlLink carries the nodeagent's calls to the guest agent.
	ControlLink = "ctl0"
)

const (
	// MTU is that of DataLink.
	MTU = 1500
	// AgentPort is where the guest agent listens on ControlLink.
	AgentPort = 7000
)

// Reserved are the ranges that these addresses come from. Scope may not name them.
var Reserved = []netip.Prefix{
	netip.MustParsePrefix("198.18.0.0/15"),
	netip.MustParsePrefix("fd46:6972:6562::/48"),
}

// Synthetic has the addresses that stand for names which the proxy has not resolved yet.
var Synthetic = netip.MustParsePrefix("198.19.0.0/16")

// Virtual has the addresses of what Firebreak itself runs for an engagement. They are the same in every branch.
var (
	Virtual  = netip.MustParsePrefix("198.18.128.0/17")
	Board    = netip.MustParseAddr("198.18.128.1")
	Listener = netip.MustParseAddr("198.18.128.2")
	// Tester is where a replica sees every sandbox's traffic come from.
	Tester = netip.MustParseAddr("198.18.128.3")
	// Collector takes spans by OTLP.
	Collector = netip.MustParseAddr("198.18.128.4")
	Replicas  = netip.MustParsePrefix("198.18.129.0/24")
	Services  = netip.MustParsePrefix("198.18.130.0/24")
)

// Domain has the names of the board, the listener and the collector. Callbacks go to names under ListenerName.
const (
	Domain        = "firebreak.internal"
	BoardName     = "board." + Domain
	ListenerName  = "listener." + Domain
	CollectorName = "otlp." + Domain
)

// On DataLink. The gateway is the proxy, and is also the guest's resolver.
var (
	Guest4     = netip.MustParsePrefix("198.18.0.2/30")
	Gateway4   = netip.MustParseAddr("198.18.0.1")
	Guest6     = netip.MustParsePrefix("fd46:6972:6562::2/126")
	Gateway6   = netip.MustParseAddr("fd46:6972:6562::1")
	GuestMAC   = net.HardwareAddr{0x02, 0xfb, 0, 0, 0, 2}
	GatewayMAC = net.HardwareAddr{0x02, 0xfb, 0, 0, 0, 1}
)

// On ControlLink.
var (
	ControlHost     = netip.MustParsePrefix("198.18.0.5/30")
	ControlGuest    = netip.MustParsePrefix("198.18.0.6/30")
	ControlHostMAC  = net.HardwareAddr{0x02, 0xfb, 0, 0, 0, 5}
	ControlGuestMAC = net.HardwareAddr{0x02, 0xfb, 0, 0, 0, 6}
)

// IPNet converts a prefix for netlink, keeping its host bits.
func IPNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}
