package packet

import (
	"encoding/binary"
	"math/rand/v2"
	"net/netip"
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/checksum"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

// hopLimit is what neighbour discovery requires, and serves for the rest.
const hopLimit = 255

// Address converts for gVisor.
func Address(addr netip.Addr) tcpip.Address { return tcpip.AddrFromSlice(addr.AsSlice()) }

func sum(src, dst netip.Addr, protocol uint8, payload []byte) uint16 {
	var pseudo uint16
	if protocol != ICMPv4 {
		pseudo = header.PseudoHeaderChecksum(tcpip.TransportProtocolNumber(protocol), Address(src), Address(dst), uint16(len(payload)))
	}
	return checksum.Checksum(payload, pseudo)
}

// build fills in the payload's checksum.
func build(src, dst netip.Addr, protocol uint8, payload []byte) IP {
	at := 2
	switch protocol {
	case TCP:
		at = header.TCPChecksumOffset
	case UDP:
		at = 6
	}
	binary.BigEndian.PutUint16(payload[at:], 0)
	value := ^sum(src, dst, protocol, payload)
	if value == 0 && protocol == UDP {
		value = 0xffff
	}
	binary.BigEndian.PutUint16(payload[at:], value)
	return IP{Src: src, Dst: dst, Protocol: protocol, Payload: payload}
}

// Encode returns p with a plain IP header, whatever its size.
func (p IP) Encode() []byte { return append(p.EncodeHeader(), p.Payload...) }

// EncodeHeader returns what Encode puts before the payload.
func (p IP) EncodeHeader() []byte {
	if p.Dst.Is4() {
		raw := make(header.IPv4, header.IPv4MinimumSize)
		fields := &header.IPv4Fields{
			TotalLength: uint16(len(raw) + len(p.Payload)), TTL: hopLimit, Protocol: p.Protocol, SrcAddr: Address(p.Src), DstAddr: Address(p.Dst),
			ID: uint16(p.fragment.id), FragmentOffset: uint16(p.fragment.offset),
		}
		if p.fragment.more {
			fields.Flags = header.IPv4FlagMoreFragments
		}
		raw.Encode(fields)
		raw.SetChecksum(^raw.CalculateChecksum())
		return raw
	}
	fields := &header.IPv6Fields{
		TransportProtocol: tcpip.TransportProtocolNumber(p.Protocol), HopLimit: hopLimit, SrcAddr: Address(p.Src), DstAddr: Address(p.Dst),
	}
	if p.IsFragment() {
		fields.ExtensionHeaders = header.IPv6ExtHdrSerializer{&header.IPv6SerializableFragmentExtHdr{
			FragmentOffset: uint16(p.fragment.offset / 8), M: p.fragment.more, Identification: p.fragment.id,
		}}
	}
	size := header.IPv6MinimumSize + fields.ExtensionHeaders.Length()
	raw := make(header.IPv6, size)
	fields.PayloadLength = uint16(size + len(p.Payload) - header.IPv6MinimumSize)
	raw.Encode(fields)
	return raw
}

// Fragments splits p into packets that fit the guest's link.
func (p IP) Fragments() []IP {
	const room = (guestnet.MTU - header.IPv6MinimumSize - header.IPv6FragmentHeaderSize) &^ 7
	headerSize := header.IPv6MinimumSize
	if p.Dst.Is4() {
		headerSize = header.IPv4MinimumSize
	}
	if headerSize+len(p.Payload) <= guestnet.MTU {
		return []IP{p}
	}
	var pieces []IP
	id, offset := rand.Uint32(), 0
	for part := range slices.Chunk(p.Payload, room) {
		piece := p
		piece.Payload, piece.fragment = part, fragment{id: id, offset: offset, more: offset+len(part) < len(p.Payload)}
		pieces, offset = append(pieces, piece), offset+len(part)
	}
	return pieces
}

// ReplyUDP answers a UDP datagram.
func (p IP) ReplyUDP(data []byte) IP {
	srcPort, dstPort := p.Ports()
	return Datagram(netip.AddrPortFrom(p.Dst, dstPort), netip.AddrPortFrom(p.Src, srcPort), data)
}

// Datagram returns a UDP packet.
func Datagram(src, dst netip.AddrPort, data []byte) IP {
	datagram := append(make(header.UDP, header.UDPMinimumSize, header.UDPMinimumSize+len(data)), data...)
	datagram.Encode(&header.UDPFields{SrcPort: src.Port(), DstPort: dst.Port(), Length: uint16(len(datagram))})
	return build(src.Addr(), dst.Addr(), UDP, datagram)
}

// ReplyICMP answers an ICMP query with a message, which it changes to carry the query's identifier.
func (p IP) ReplyICMP(message []byte) IP {
	copy(message[4:6], p.Payload[4:6])
	return build(p.Dst, p.Src, p.Protocol, message)
}

// WithIdentifier returns a copy of an ICMP query's message under another identifier.
func (p IP) WithIdentifier(id uint16) []byte {
	message := slices.Clone(p.Payload)
	binary.BigEndian.PutUint16(message[4:], id)
	return build(p.Src, p.Dst, p.Protocol, message).Payload
}

// Reset answers a SYN as a closed port does.
func (p IP) Reset() IP {
	syn, reply := header.TCP(p.Payload), make(header.TCP, header.TCPMinimumSize)
	reply.Encode(&header.TCPFields{
		SrcPort: syn.DestinationPort(), DstPort: syn.SourcePort(), AckNum: syn.SequenceNumber() + 1,
		DataOffset: header.TCPMinimumSize, Flags: header.TCPFlagRst | header.TCPFlagAck,
	})
	return build(p.Dst, p.Src, TCP, reply)
}

// An ICMPError says why a packet was not delivered.
type ICMPError struct {
	Type, Code uint8
	// FromTarget means that the destination itself sent it. Scanners take that as a live host, so
	// any other error comes from the gateway.
	FromTarget bool
}

func (e ICMPError) Error() string { return "an ICMP error came back" }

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

// IsLinkChatter reports whether p is neighbour, router or multicast discovery, which a kernel sends
// by itself and which never leaves a link.
func (p IP) IsLinkChatter() bool {
	const firstDiscovery, lastDiscovery, listenerReport, igmp = 130, 136, 143, 2
	if p.Protocol == igmp {
		return p.Dst.IsMulticast()
	}
	onLink := p.Dst.IsLinkLocalMulticast() || p.Dst.IsLinkLocalUnicast() || p.Dst == guestnet.Gateway6
	return p.Protocol == ICMPv6 && p.IsICMP() && onLink &&
		((firstDiscovery <= p.Payload[0] && p.Payload[0] <= lastDiscovery) || p.Payload[0] == listenerReport)
}

// AdvertiseGateway answers p if it asks for the gateway's link address.
func (p IP) AdvertiseGateway() (IP, bool) {
	const size = header.ICMPv6NeighborSolicitMinimumSize
	gateway := guestnet.Gateway6.AsSlice()
	if len(p.Payload) < size || header.ICMPv6Type(p.Payload[0]) != header.ICMPv6NeighborSolicit ||
		!slices.Equal(p.Payload[8:size], gateway) || !p.Src.Is6() || p.Src.IsUnspecified() {
		return IP{}, false
	}
	const routerSolicitedOverride, targetLinkAddress = 0xe0, 2
	message := slices.Concat([]byte{byte(header.ICMPv6NeighborAdvert), 0, 0, 0, routerSolicitedOverride, 0, 0, 0},
		gateway, []byte{targetLinkAddress, 1}, guestnet.GatewayMAC)
	return build(guestnet.Gateway6, p.Src, ICMPv6, message), true
}

// AnswerARP answers an ARP request for the gateway. Nothing else is on the guest's link.
func AnswerARP(request header.ARP) ([]byte, bool) {
	if !request.IsValid() || request.Op() != header.ARPRequest || !slices.Equal(request.ProtocolAddressTarget(), guestnet.Gateway4.AsSlice()) {
		return nil, false
	}
	reply := make(header.ARP, header.ARPSize)
	reply.SetIPv4OverEthernet()
	reply.SetOp(header.ARPReply)
	copy(reply.HardwareAddressSender(), guestnet.GatewayMAC)
	copy(reply.ProtocolAddressSender(), request.ProtocolAddressTarget())
	copy(reply.HardwareAddressTarget(), request.HardwareAddressSender())
	copy(reply.ProtocolAddressTarget(), request.ProtocolAddressSender())
	return reply, true
}

// IsTooBig reports whether e asks for smaller packets to dst, rather than saying that it is unreachable.
func (e ICMPError) IsTooBig(dst netip.Addr) bool {
	if dst.Is4() {
		return e.Type == uint8(header.ICMPv4DstUnreachable) && e.Code == uint8(header.ICMPv4FragmentationNeeded)
	}
	return e.Type == uint8(header.ICMPv6PacketTooBig)
}

// Segments splits a UDP packet that the guest left for its network card to divide.
func (p IP) Segments(size int) []IP {
	var datagrams []IP
	for data := range slices.Chunk(p.Payload[header.UDPMinimumSize:], size) {
		datagram := p
		datagram.Payload = slices.Concat(p.Payload[:header.UDPMinimumSize], data)
		datagrams = append(datagrams, datagram)
	}
	return datagrams
}

// BareSYN returns a SYN's header with no data and no other flag. A guest sends any data again.
func (p IP) BareSYN() IP {
	syn := header.TCP(slices.Clone(p.Payload[:header.TCP(p.Payload).DataOffset()]))
	syn.SetFlags(uint8(header.TCPFlagSyn))
	return build(p.Src, p.Dst, TCP, syn)
}
