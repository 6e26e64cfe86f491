package packet

import (
	"slices"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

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
