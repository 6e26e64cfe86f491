// Package packet reads the IP packets that a guest sends, and builds the few that the proxy answers
// with itself. Everything that it reads is hostile.
package packet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip/header"
)

// IP protocol numbers.
const (
	ICMPv4 = 1
	TCP    = 6
	UDP    = 17
	ICMPv6 = 58
)

// ErrMalformed means that a packet is shorter than it says, or breaks its protocol's rules.
var ErrMalformed = errors.New("a malformed packet")

// An IP is one packet of either version. Its slices point into the frame that it was read from.
type IP struct {
	Src, Dst netip.Addr
	Protocol uint8
	// Payload follows the IP header and any extension headers.
	Payload []byte
	// Raw starts at the IP header, for quoting in ICMP errors.
	Raw []byte
	// Routed means that it has a source route or a routing header, and so a second destination.
	Routed bool

	fragment fragment
}

type fragment struct {
	id     uint32
	offset int
	more   bool
}

// IsFragment reports whether p is only a part of a packet.
func (p IP) IsFragment() bool { return p.fragment.more || p.fragment.offset > 0 }

// Clone returns a copy that does not point into the frame.
func (p IP) Clone() IP {
	p.Payload, p.Raw = bytes.Clone(p.Payload), p.quote()
	return p
}

// Header returns a copy of just enough of p to answer it later.
func (p IP) Header() IP {
	p.Payload = p.Payload[:min(len(p.Payload), header.TCPHeaderMaximumSize)]
	return p.Clone()
}

func (p IP) quote() []byte { return bytes.Clone(p.Raw[:min(len(p.Raw), 128)]) }

// IsICMP reports whether p is ICMP of its own IP version.
func (p IP) IsICMP() bool { return p.Protocol == icmpFor(p.Dst) }

func icmpFor(addr netip.Addr) uint8 {
	if addr.Is4() {
		return ICMPv4
	}
	return ICMPv6
}

// Parse reads an IP packet, and ignores any padding after it.
func Parse(raw []byte) (IP, error) {
	switch header.IPVersion(raw) {
	case header.IPv4Version:
		return parse4(raw)
	case header.IPv6Version:
		return parse6(raw)
	}
	return IP{}, ErrMalformed
}

func parse4(raw []byte) (IP, error) {
	h := header.IPv4(raw)
	if !h.IsValid(len(raw)) {
		return IP{}, ErrMalformed
	}
	p := IP{
		Src: netip.AddrFrom4(h.SourceAddress().As4()), Dst: netip.AddrFrom4(h.DestinationAddress().As4()),
		Protocol: h.Protocol(), Payload: h.Payload(), Raw: raw[:h.TotalLength()],
		fragment: fragment{id: uint32(h.ID()), offset: int(h.FragmentOffset()), more: h.More()},
	}
	const looseRoute, strictRoute = 131, 137
	for options := h.Options().MakeIterator(); ; {
		option, done, problem := options.Next()
		if problem != nil {
			return p, ErrMalformed
		}
		if done {
			return p, nil
		}
		p.Routed = p.Routed || option.Type() == looseRoute || option.Type() == strictRoute
	}
}

func parse6(raw []byte) (IP, error) {
	h := header.IPv6(raw)
	if !h.IsValid(len(raw)) {
		return IP{}, ErrMalformed
	}
	p := IP{
		Src: netip.AddrFrom16(h.SourceAddress().As16()), Dst: netip.AddrFrom16(h.DestinationAddress().As16()),
		Protocol: h.NextHeader(), Payload: h.Payload(), Raw: raw[:header.IPv6MinimumSize+int(h.PayloadLength())],
	}
	const hopByHop, routing, fragmentHeader, destination = 0, 43, 44, 60
	for p.Protocol == hopByHop || p.Protocol == routing || p.Protocol == destination {
		if len(p.Payload) < 8 || len(p.Payload) < (int(p.Payload[1])+1)*8 {
			return p, ErrMalformed
		}
		p.Routed = p.Routed || p.Protocol == routing
		p.Protocol, p.Payload = p.Payload[0], p.Payload[(int(p.Payload[1])+1)*8:]
	}
	// Any header after this one leaves the protocol as one that is never relayed.
	if p.Protocol == fragmentHeader {
		f := header.IPv6Fragment(p.Payload)
		if !f.IsValid() {
			return p, ErrMalformed
		}
		p.fragment = fragment{id: f.ID(), offset: int(f.FragmentOffset()) * 8, more: f.More()}
		p.Protocol, p.Payload = f.NextHeader(), f.Payload()
	}
	return p, nil
}

// CheckTransport verifies that a whole TCP, UDP or ICMP packet holds its header, which the methods
// below rely on, and cuts a UDP datagram to its stated length.
func (p *IP) CheckTransport() error {
	switch {
	case p.Protocol == TCP:
		if len(p.Payload) < header.TCPMinimumSize {
			return ErrMalformed
		}
		if offset := int(header.TCP(p.Payload).DataOffset()); offset < header.TCPMinimumSize || offset > len(p.Payload) {
			return ErrMalformed
		}
	case p.Protocol == UDP:
		if len(p.Payload) < header.UDPMinimumSize {
			return ErrMalformed
		}
		length := int(header.UDP(p.Payload).Length())
		if length < header.UDPMinimumSize || length > len(p.Payload) {
			return ErrMalformed
		}
		p.Payload = p.Payload[:length]
	case p.IsICMP() && len(p.Payload) < header.ICMPv4MinimumSize:
		return ErrMalformed
	}
	return nil
}

// ChecksumOK verifies a TCP, UDP or ICMP checksum. A target would ignore a packet with a bad one,
// and scanners use that to find firewalls.
func (p IP) ChecksumOK() bool {
	if p.Protocol == UDP && p.Dst.Is4() && header.UDP(p.Payload).Checksum() == 0 {
		return true // It has none.
	}
	return sum(p.Src, p.Dst, p.Protocol, p.Payload) == 0xffff
}

// Ports returns the ports of TCP or UDP, or the identifier of an ICMP query and 0.
func (p IP) Ports() (src, dst uint16) {
	switch {
	case p.Protocol == TCP || p.Protocol == UDP:
		return binary.BigEndian.Uint16(p.Payload), binary.BigEndian.Uint16(p.Payload[2:])
	case p.IsICMP():
		return binary.BigEndian.Uint16(p.Payload[4:]), 0
	}
	return 0, 0
}

// IsQuery reports whether p is an ICMP echo or timestamp request.
func (p IP) IsQuery() bool {
	if !p.IsICMP() {
		return false
	}
	if p.Dst.Is6() {
		return header.ICMPv6Type(p.Payload[0]) == header.ICMPv6EchoRequest
	}
	kind := header.ICMPv4Type(p.Payload[0])
	return kind == header.ICMPv4Echo || kind == header.ICMPv4Timestamp
}
