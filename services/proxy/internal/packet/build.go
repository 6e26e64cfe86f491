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
