package packet

import (
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

// An ICMPError says why a packet was not delivered.
type ICMPError struct {
	Type, Code uint8
	// FromTarget means that the destination itself sent it. Scanners take that as a live host, so
	// any other error comes from the gateway.
	FromTarget bool
}

func (e ICMPError) Error() string { return "an ICMP error came back" }

// IsTooBig reports whether e asks for smaller packets to dst, rather than saying that it is unreachable.
func (e ICMPError) IsTooBig(dst netip.Addr) bool {
	if dst.Is4() {
		return e.Type == uint8(header.ICMPv4DstUnreachable) && e.Code == uint8(header.ICMPv4FragmentationNeeded)
	}
	return e.Type == uint8(header.ICMPv6PacketTooBig)
}

// Prohibited is the error for a denial. It reads as a filter, never as a closed port.
func Prohibited(dst netip.Addr) ICMPError {
	if dst.Is4() {
		return ICMPError{Type: uint8(header.ICMPv4DstUnreachable), Code: uint8(header.ICMPv4AdminProhibited)}
	}
	return ICMPError{Type: uint8(header.ICMPv6DstUnreachable), Code: uint8(header.ICMPv6Prohibited)}
}

// NoRoute is the error for a destination that the host has no way to.
func NoRoute(dst netip.Addr) ICMPError {
	if dst.Is4() {
		return ICMPError{Type: uint8(header.ICMPv4DstUnreachable), Code: uint8(header.ICMPv4NetUnreachable)}
	}
	return ICMPError{Type: uint8(header.ICMPv6DstUnreachable), Code: uint8(header.ICMPv6NetworkUnreachable)}
}

// HostDown is the error for a replica that is not running.
func HostDown() ICMPError {
	return ICMPError{Type: uint8(header.ICMPv4DstUnreachable), Code: uint8(header.ICMPv4HostUnreachable)}
}

// PortClosed is a replica's own error for a UDP port.
func PortClosed() ICMPError {
	return ICMPError{Type: uint8(header.ICMPv4DstUnreachable), Code: uint8(header.ICMPv4PortUnreachable), FromTarget: true}
}

// ClosedPort returns the header that p quotes, if p is that error and is about a packet of Datagram's.
func (p IP) ClosedPort() (header.UDP, bool) {
	const quoted = header.ICMPv4MinimumSize + header.IPv4MinimumSize
	if e := PortClosed(); p.Protocol != ICMPv4 || len(p.Payload) < quoted+header.UDPMinimumSize || p.Payload[0] != e.Type || p.Payload[1] != e.Code {
		return nil, false
	}
	return p.Payload[quoted:], true
}

// ReplyError returns an ICMP error that quotes p.
func (p IP) ReplyError(e ICMPError) IP {
	from := guestnet.Gateway6
	if e.FromTarget {
		from = p.Dst
	} else if p.Dst.Is4() {
		from = guestnet.Gateway4
	}
	return build(from, p.Src, icmpFor(p.Dst), append([]byte{e.Type, e.Code, 0, 0, 0, 0, 0, 0}, p.quote()...))
}
