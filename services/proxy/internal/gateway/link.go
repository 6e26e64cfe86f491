package gateway

import (
	"encoding/binary"
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/buffer"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/link/channel"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// Each frame follows a struct virtio_net_hdr.
const (
	offloadFlags, offloadKind                     = 0, 1
	offloadHeaders, offloadSegment                = 2, 4
	offloadChecksumStart, offloadChecksumPosition = 6, 8
	offloadSize                                   = 10

	prefixSize = offloadSize + header.EthernetMinimumSize
	maxFrame   = prefixSize + header.IPv6MinimumSize + 1<<16
)

// A link is the guest's Ethernet. To the TCP stack it is a plain IP link with one peer.
type link struct {
	// The channel endpoint gives the stack's interface its defaults. Its queue is not used.
	*channel.Endpoint
	socket *os.File
	raw    syscall.RawConn
	// peer is the last link address that the guest used. It is only where replies go.
	peer atomic.Pointer[[6]byte]
	// capture is nil unless the sandbox's packets go into the evidence.
	capture *capture
}

type frame struct {
	kind    tcpip.NetworkProtocolNumber
	payload []byte
	// checksummed means that the guest left the checksum for its network card to fill in.
	checksummed bool
	// segment is the size of each datagram, if the guest left several for its card to divide.
	segment int
}

func newLink(socket *os.File) (*link, error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	l := &link{Endpoint: channel.New(0, guestnet.MTU, ""), socket: socket, raw: raw}
	l.LinkEPCapabilities = stack.CapabilityRXChecksumOffload // receive has verified them.
	l.SupportedGSOKind = stack.HostGSOSupported
	l.peer.Store((*[6]byte)(guestnet.GuestMAC))
	return l, nil
}

// read lends each frame to receive, until the socket is closed or its link is gone.
func (l *link) read(receive func(frame)) {
	data := make([]byte, maxFrame)
	for {
		n, err := l.socket.Read(data)
		if errors.Is(err, unix.EINVAL) {
			continue // A frame whose offload has no header.
		} else if err != nil {
			return
		}
		if n < prefixSize {
			continue
		}
		l.capture.add(data[:n])
		ethernet := header.Ethernet(data[offloadSize:n])
		if source := [6]byte(ethernet[6:]); source != *l.peer.Load() {
			l.peer.Store(new(source))
		}
		f := frame{
			kind: ethernet.Type(), payload: data[prefixSize:n],
			checksummed: data[offloadFlags]&(unix.VIRTIO_NET_HDR_F_NEEDS_CSUM|unix.VIRTIO_NET_HDR_F_DATA_VALID) != 0,
		}
		if data[offloadKind] == unix.VIRTIO_NET_HDR_GSO_UDP_L4 {
			f.segment = int(binary.NativeEndian.Uint16(data[offloadSegment:]))
		}
		receive(f)
	}
}

// overruns returns how many frames the kernel has dropped, since the last call, because the guest
// sent faster than they were read.
func (l *link) overruns() (frames uint64) {
	_ = l.raw.Control(func(fd uintptr) {
		if stats, err := unix.GetsockoptTpacketStats(int(fd), unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
			frames = uint64(stats.Drops)
		}
	})
	return frames
}

func (l *link) prefix(kind tcpip.NetworkProtocolNumber) []byte {
	prefix := append(make([]byte, offloadSize, prefixSize), l.peer.Load()[:]...)
	return binary.BigEndian.AppendUint16(append(prefix, guestnet.GatewayMAC...), uint16(kind))
}

// writev never blocks. A guest that does not read loses frames, as on any network.
func (l *link) writev(parts [][]byte) {
	l.capture.add(parts...)
	_ = l.raw.Control(func(fd uintptr) { _, _ = unix.Writev(int(fd), parts) })
}

func (l *link) write(kind tcpip.NetworkProtocolNumber, payload []byte) {
	l.writev([][]byte{l.prefix(kind), payload})
}

func versionOf(p packet.IP) tcpip.NetworkProtocolNumber {
	if p.Dst.Is4() {
		return header.IPv4ProtocolNumber
	}
	return header.IPv6ProtocolNumber
}

// send gives the guest a packet of the proxy's own making.
func (l *link) send(p packet.IP) {
	for _, piece := range p.Fragments() {
		l.write(versionOf(p), piece.Encode())
	}
}

// inject gives the stack a TCP segment. It gets a header of ours, so the stack never sees a guest's
// options or fragments.
func (l *link) inject(p packet.IP) {
	// The stack copies the whole of whichever view it reads a header from, so the data has its own.
	split := min(len(p.Payload), header.TCPHeaderMaximumSize)
	content := buffer.MakeWithData(append(p.EncodeHeader(), p.Payload[:split]...))
	if data := p.Payload[split:]; len(data) > 0 {
		rest := buffer.MakeWithData(data)
		content.Merge(&rest)
	}
	segment := stack.NewPacketBuffer(stack.PacketBufferOptions{Payload: content})
	defer segment.DecRef()
	l.InjectInbound(versionOf(p), segment)
}

// GSOMaxSize implements stack.GSOEndpoint.
func (l *link) GSOMaxSize() uint32 { return 1 << 16 }

// WritePackets implements stack.LinkWriter.
func (l *link) WritePackets(packets stack.PacketBufferList) (int, tcpip.Error) {
	for _, p := range packets.AsSlice() {
		prefix := l.prefix(p.NetworkProtocolNumber)
		if gso := p.GSOOptions; gso.Type != stack.GSONone && gso.NeedsCsum {
			prefix[offloadFlags] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM
			binary.NativeEndian.PutUint16(prefix[offloadHeaders:], uint16(header.EthernetMinimumSize+p.HeaderSize()))
			binary.NativeEndian.PutUint16(prefix[offloadChecksumStart:], header.EthernetMinimumSize+gso.L3HdrLen)
			binary.NativeEndian.PutUint16(prefix[offloadChecksumPosition:], gso.CsumOffset)
			if p.Data().Size() > int(gso.MSS) {
				prefix[offloadKind] = unix.VIRTIO_NET_HDR_GSO_TCPV4
				if gso.Type == stack.GSOTCPv6 {
					prefix[offloadKind] = unix.VIRTIO_NET_HDR_GSO_TCPV6
				}
				binary.NativeEndian.PutUint16(prefix[offloadSegment:], gso.MSS)
			}
		}
		l.writev(append([][]byte{prefix}, p.AsSlices()...))
	}
	return packets.Len(), nil
}
