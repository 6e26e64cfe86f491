package upstream

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// A Pinger relays ICMP queries for every guest over two raw sockets. Each exchange gets an
// identifier of its own, so one guest never sees another's replies.
type Pinger struct {
	v4, v6  *net.IPConn
	readers sync.WaitGroup

	mu    sync.Mutex
	pings map[pingKey]*Ping
}

type pingKey struct {
	dst netip.Addr
	id  uint16
}

// A Ping is one guest's exchange with one address.
type Ping struct {
	pinger  *Pinger
	key     pingKey
	onReply func(message []byte)
	onError func(e packet.ICMPError, sequence uint16)
}

// NewPinger needs CAP_NET_RAW.
func NewPinger() (*Pinger, error) {
	v4, err := net.ListenIP("ip4:1", nil)
	if err != nil {
		return nil, fmt.Errorf("relaying ICMP needs CAP_NET_RAW: %w", err)
	}
	raw, err := v4.SyscallConn()
	if err == nil {
		err = noBroadcast("", "", raw)
	}
	if err != nil {
		return nil, errors.Join(err, v4.Close())
	}
	p := &Pinger{v4: v4, pings: map[pingKey]*Ping{}}
	if p.v6, err = net.ListenIP("ip6:58", nil); err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		return nil, errors.Join(err, v4.Close())
	}
	for _, conn := range []*net.IPConn{p.v4, p.v6} {
		if conn != nil {
			// As much as the host allows.
			_ = conn.SetReadBuffer(4 << 20)
			_ = conn.SetWriteBuffer(4 << 20)
			p.readers.Go(func() { p.read(conn) })
		}
	}
	return p, nil
}

// Close ends the relay.
func (p *Pinger) Close() {
	p.v4.Close()
	if p.v6 != nil {
		p.v6.Close()
	}
	p.readers.Wait()
}

// Open starts an exchange. The callbacks must not block, and may change what they are lent.
func (p *Pinger) Open(dst netip.Addr, onReply func([]byte), onError func(packet.ICMPError, uint16)) (*Ping, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for range 64 {
		key := pingKey{dst, uint16(rand.Uint32())}
		if p.pings[key] == nil {
			p.pings[key] = &Ping{p, key, onReply, onError}
			return p.pings[key], nil
		}
	}
	return nil, errors.New("no ICMP identifier is free")
}

// Send relays a guest's query.
func (x *Ping) Send(query packet.IP) error {
	conn := x.pinger.v4
	if x.key.dst.Is6() {
		conn = x.pinger.v6
	}
	if conn == nil {
		return packet.NoRoute(x.key.dst)
	}
	// Queries to absent neighbours can fill the socket for seconds. The guest's link must not wait.
	_ = conn.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	_, err := conn.WriteToIP(query.WithIdentifier(x.key.id), &net.IPAddr{IP: x.key.dst.AsSlice()})
	return explain(err, x.key.dst)
}

// Close ends the exchange.
func (x *Ping) Close() {
	x.pinger.mu.Lock()
	defer x.pinger.mu.Unlock()
	delete(x.pinger.pings, x.key)
}

func (p *Pinger) find(dst netip.Addr, message []byte) *Ping {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.pings[pingKey{dst, binary.BigEndian.Uint16(message[4:])}]
}

func (p *Pinger) read(conn *net.IPConn) {
	buffer := make([]byte, 1<<16)
	for {
		n, sender, err := conn.ReadFromIP(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil && n >= header.ICMPv4MinimumSize {
			from, _ := netip.AddrFromSlice(sender.IP)
			p.dispatch(from.Unmap(), buffer[:n])
		}
	}
}

func (p *Pinger) dispatch(from netip.Addr, message []byte) {
	v4, v6 := header.ICMPv4Type(message[0]), header.ICMPv6Type(message[0])
	switch {
	case from.Is4() && (v4 == header.ICMPv4EchoReply || v4 == header.ICMPv4TimestampReply), from.Is6() && v6 == header.ICMPv6EchoReply:
		if x := p.find(from, message); x != nil {
			x.onReply(message)
		}
	case from.Is4() && v4 == header.ICMPv4DstUnreachable, from.Is6() && v6 == header.ICMPv6DstUnreachable:
		dst, query, ok := quotedQuery(message[8:])
		if !ok {
			return
		}
		e := packet.ICMPError{Type: message[0], Code: message[1], FromTarget: from == dst}
		if x := p.find(dst, query); x != nil && !e.IsTooBig(dst) {
			x.onError(e, binary.BigEndian.Uint16(query[6:]))
		}
	}
}

// quotedQuery reads the packet inside an ICMP error, which may be cut short.
func quotedQuery(quote []byte) (dst netip.Addr, query []byte, ok bool) {
	switch version := header.IPVersion(quote); {
	case version == 4 && len(quote) >= header.IPv4MinimumSize && header.IPv4(quote).Protocol() == packet.ICMPv4:
		dst, query = netip.AddrFrom4(header.IPv4(quote).DestinationAddress().As4()), quote[min(len(quote), int(header.IPv4(quote).HeaderLength())):]
	case version == 6 && len(quote) >= header.IPv6MinimumSize && header.IPv6(quote).NextHeader() == packet.ICMPv6:
		dst, query = netip.AddrFrom16(header.IPv6(quote).DestinationAddress().As16()), quote[header.IPv6MinimumSize:]
	}
	return dst, query, len(query) >= header.ICMPv4MinimumSize
}
