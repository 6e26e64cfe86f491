package upstream

import (
	"cmp"
	"context"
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

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// A Pinger relays ICMP queries for every guest over raw sockets: one for each family, and one for each of
// the host's addresses that a network leaves from. Each exchange gets an identifier of its own, so one guest
// never sees another's replies.
type Pinger struct {
	readers sync.WaitGroup
	// seal is set if it is for one exchange in a sealed network, and ends with that.
	seal policy.Seal

	mu    sync.Mutex
	pings map[pingKey]*Ping
	// sockets are by source address, which is the unspecified one where the host chooses. It is nil once closed.
	sockets map[netip.Addr]*net.IPConn
}

type pingKey struct {
	dst netip.Addr
	id  uint16
}

// A Ping is one guest's exchange with one address.
type Ping struct {
	pinger  *Pinger
	conn    *net.IPConn
	source  netip.Addr
	key     pingKey
	onReply func(message []byte)
	onError func(e packet.ICMPError, sequence uint16)
}

// NewPinger needs CAP_NET_RAW.
func NewPinger() (*Pinger, error) {
	p := &Pinger{pings: map[pingKey]*Ping{}, sockets: map[netip.Addr]*net.IPConn{}}
	if _, err := p.socket(netip.IPv4Unspecified()); err != nil {
		return nil, fmt.Errorf("relaying ICMP needs CAP_NET_RAW: %w", err)
	}
	if _, err := p.socket(netip.IPv6Unspecified()); err != nil && !errors.Is(err, unix.EAFNOSUPPORT) {
		p.Close()
		return nil, err
	}
	return p, nil
}

// socket returns the one for a source address, which hears only what is sent to that.
func (p *Pinger) socket(source netip.Addr) (*net.IPConn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.sockets == nil {
		return nil, net.ErrClosed
	}
	if conn := p.sockets[source]; conn != nil {
		return conn, nil
	}
	network := "ip4:1"
	if source.Is6() {
		network = "ip6:58"
	}
	opened, err := (&net.ListenConfig{Control: noBroadcast(policy.Way{Seal: p.seal})}).ListenPacket(context.Background(), network, source.String())
	if err != nil {
		return nil, err
	}
	conn, _ := opened.(*net.IPConn)
	// As much as the host allows.
	_ = conn.SetReadBuffer(4 << 20)
	_ = conn.SetWriteBuffer(4 << 20)
	p.sockets[source] = conn
	p.readers.Go(func() { p.read(source, conn) })
	return conn, nil
}

// Close ends the relay.
func (p *Pinger) Close() {
	p.mu.Lock()
	sockets := p.sockets
	p.sockets = nil
	p.mu.Unlock()
	for _, conn := range sockets {
		conn.Close()
	}
	p.readers.Wait()
}

// Open starts an exchange. The callbacks must not block, and may change what they are lent.
func (p *Pinger) Open(way policy.Way, dst netip.Addr, onReply func([]byte), onError func(packet.ICMPError, uint16)) (*Ping, error) {
	if way.Seal != p.seal {
		p = &Pinger{seal: way.Seal, pings: map[pingKey]*Ping{}, sockets: map[netip.Addr]*net.IPConn{}}
	}
	source := cmp.Or(way.Source, netip.IPv4Unspecified())
	if dst.Is6() {
		source = cmp.Or(way.Source, netip.IPv6Unspecified())
	}
	conn, err := p.socket(source)
	if err != nil {
		return nil, explain(err, dst)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for range 64 {
		key := pingKey{dst, uint16(rand.Uint32())}
		if p.pings[key] == nil {
			p.pings[key] = &Ping{p, conn, source, key, onReply, onError}
			return p.pings[key], nil
		}
	}
	return nil, errors.New("no ICMP identifier is free")
}

// Send relays a guest's query.
func (x *Ping) Send(query packet.IP) error {
	// Queries to absent neighbours can fill the socket for seconds. The guest's link must not wait.
	_ = x.conn.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
	_, err := x.conn.WriteToIP(query.WithIdentifier(x.key.id), &net.IPAddr{IP: x.key.dst.AsSlice()})
	return explain(err, x.key.dst)
}

// Close ends the exchange.
func (x *Ping) Close() {
	x.pinger.mu.Lock()
	defer x.pinger.mu.Unlock()
	if delete(x.pinger.pings, x.key); x.pinger.seal != nil {
		x.conn.Close()
	}
}

// find takes a message only from its exchange's own socket. In another network, that address is somebody else.
func (p *Pinger) find(source, dst netip.Addr, message []byte) *Ping {
	p.mu.Lock()
	defer p.mu.Unlock()
	if x := p.pings[pingKey{dst, binary.BigEndian.Uint16(message[4:])}]; x != nil && x.source == source {
		return x
	}
	return nil
}

func (p *Pinger) read(source netip.Addr, conn *net.IPConn) {
	buffer := make([]byte, 1<<16)
	for {
		n, sender, err := conn.ReadFromIP(buffer)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err == nil && n >= header.ICMPv4MinimumSize {
			from, _ := netip.AddrFromSlice(sender.IP)
			p.dispatch(source, from.Unmap(), buffer[:n])
		}
	}
}

func (p *Pinger) dispatch(source, from netip.Addr, message []byte) {
	v4, v6 := header.ICMPv4Type(message[0]), header.ICMPv6Type(message[0])
	switch {
	case from.Is4() && (v4 == header.ICMPv4EchoReply || v4 == header.ICMPv4TimestampReply), from.Is6() && v6 == header.ICMPv6EchoReply:
		if x := p.find(source, from, message); x != nil {
			x.onReply(message)
		}
	case from.Is4() && v4 == header.ICMPv4DstUnreachable, from.Is6() && v6 == header.ICMPv6DstUnreachable:
		dst, query, ok := quotedQuery(message[8:])
		if !ok {
			return
		}
		e := packet.ICMPError{Type: message[0], Code: message[1], FromTarget: from == dst}
		if x := p.find(source, dst, query); x != nil && !e.IsTooBig(dst) {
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
