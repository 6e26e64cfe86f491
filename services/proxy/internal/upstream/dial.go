// Package upstream is every way in which the proxy sends on a guest's behalf: TCP and UDP sockets,
// ICMP queries, and the platform's HTTP proxy. It decides nothing; its callers have. Its types are safe
// for concurrent use.
package upstream

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// keepErrors makes a socket keep the ICMP errors that it gets. errno alone cannot tell a reset from
// a firewall's port-unreachable, which a scanner reports as closed and as filtered.
func keepErrors(fd int, dst netip.Addr, on int) error {
	if dst.Is4() {
		return unix.SetsockoptInt(fd, unix.SOL_IP, unix.IP_RECVERR, on)
	}
	return unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_RECVERR, on)
}

// takeError returns the oldest ICMP error that a socket has kept.
func takeError(fd int, dst netip.Addr) (packet.ICMPError, bool) {
	control := make([]byte, 256)
	_, n, _, _, err := unix.Recvmsg(fd, make([]byte, 1), control, unix.MSG_ERRQUEUE|unix.MSG_DONTWAIT)
	if err != nil {
		return packet.ICMPError{}, false
	}
	messages, _ := unix.ParseSocketControlMessage(control[:n])
	for _, message := range messages {
		// struct sock_extended_err, then the sender's sockaddr.
		const origin, kind, code, sender4, sender6 = 4, 5, 6, 16 + 4, 16 + 8
		var from netip.Addr
		switch data := message.Data; {
		case len(data) >= sender4+4 && data[origin] == unix.SO_EE_ORIGIN_ICMP:
			from = netip.AddrFrom4([4]byte(data[sender4:]))
		case len(data) >= sender6+16 && data[origin] == unix.SO_EE_ORIGIN_ICMP6:
			from = netip.AddrFrom16([16]byte(data[sender6:]))
		default:
			continue
		}
		return packet.ICMPError{Type: message.Data[kind], Code: message.Data[code], FromTarget: from == dst}, true
	}
	return packet.ICMPError{}, false
}

// explain turns the host's own refusal to send into the error that a router would give.
func explain(err error, dst netip.Addr) error {
	switch {
	case errors.Is(err, unix.ENETUNREACH), errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.EAFNOSUPPORT):
		return packet.NoRoute(dst)
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.EPERM):
		return packet.Prohibited(dst)
	}
	return err
}

// A Conn is a TCP connection to a server, or a tunnel to one through the Proxy.
type Conn struct {
	net.Conn
	socket *net.TCPConn
	// Addr is the server's, unless the Proxy has resolved its name. Way is how it was reached.
	Addr netip.Addr
	Way  policy.Way
}

// CloseWrite ends what is sent.
func (c *Conn) CloseWrite() error {
	if secured, ok := c.Conn.(*tls.Conn); ok {
		return errors.Join(secured.CloseWrite(), c.socket.CloseWrite())
	}
	return c.socket.CloseWrite()
}

// Abort resets it.
func (c *Conn) Abort() {
	_ = c.socket.SetLinger(0)
	c.socket.Close()
}

// DialTCP connects to exactly dst. If the network answers with an ICMP error, that is the error.
func DialTCP(ctx context.Context, way policy.Way, dst netip.AddrPort) (*Conn, error) {
	socket, err := dialTCP(ctx, way, dst)
	if err != nil {
		return nil, err
	}
	return &Conn{Conn: socket, socket: socket, Addr: dst.Addr(), Way: way}, nil
}

func dialTCP(ctx context.Context, way policy.Way, dst netip.AddrPort) (*net.TCPConn, error) {
	source := netip.AddrPortFrom(way.Source, 0)
	// The dialer closes its socket on failure, and the error queue with it.
	spare := -1
	dialer := net.Dialer{KeepAlive: -1, Control: func(network, address string, raw syscall.RawConn) (err error) {
		if err := way.Prepare(network, address, raw); err != nil {
			return err
		}
		_ = raw.Control(func(fd uintptr) {
			if spare >= 0 {
				unix.Close(spare)
			}
			if spare, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
				err = keepErrors(spare, dst.Addr(), 1)
			}
			if err == nil && source.IsValid() {
				// Otherwise each connection takes a port from all destinations, and a scan uses them up.
				err = unix.SetsockoptInt(spare, unix.SOL_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
			}
		})
		return err
	}}
	conn, err := dialer.DialTCP(ctx, "tcp", source, dst)
	if spare < 0 {
		return conn, explain(err, dst.Addr())
	}
	defer unix.Close(spare)
	if err == nil {
		// Left on, it would end the connection at any passing ICMP error.
		_ = keepErrors(spare, dst.Addr(), 0)
		return conn, nil
	}
	if icmp, ok := takeError(spare, dst.Addr()); ok {
		return nil, icmp
	}
	return nil, explain(err, dst.Addr())
}

// noBroadcast prepares a datagram socket, and takes back what Go grants every one. Policy denies the broadcast
// addresses that it knows of; this covers one that the host has only just gained.
func noBroadcast(way policy.Way) func(string, string, syscall.RawConn) error {
	return func(network, address string, raw syscall.RawConn) (err error) {
		if err = way.Prepare(network, address, raw); err == nil {
			_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_BROADCAST, 0) })
		}
		return err
	}
}

// A UDP is a socket that exchanges datagrams with one address and port.
type UDP struct {
	conn *net.UDPConn
	raw  syscall.RawConn
	dst  netip.Addr
}

// DialUDP opens a socket to exactly dst.
func DialUDP(way policy.Way, dst netip.AddrPort) (*UDP, error) {
	conn, err := (&net.Dialer{Control: noBroadcast(way)}).DialUDP(context.Background(), "udp", netip.AddrPortFrom(way.Source, 0), dst)
	if err != nil {
		return nil, explain(err, dst.Addr())
	}
	u := &UDP{conn: conn, dst: dst.Addr()}
	if u.raw, err = conn.SyscallConn(); err == nil {
		_ = u.raw.Control(func(fd uintptr) { err = keepErrors(int(fd), u.dst, 1) })
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return u, nil
}

// Send never blocks: with no room, the datagram is not sent.
func (u *UDP) Send(data []byte) (err error) {
	if closed := u.raw.Control(func(fd uintptr) {
		// The first call may only report an earlier datagram's ICMP error, which Receive also gets.
		if _, err = unix.Write(int(fd), data); err != nil {
			_, err = unix.Write(int(fd), data)
		}
	}); closed != nil {
		return closed
	}
	return explain(err, u.dst)
}

var buffers = sync.Pool{New: func() any { return new([1 << 16]byte) }}

// Receive waits for one datagram and lends it to deliver, or returns an ICMP error. It holds no
// buffer while it waits, since a scan leaves thousands of sockets waiting.
func (u *UDP) Receive(deliver func([]byte)) (err error) {
	closed := u.raw.Read(func(fd uintptr) bool {
		buffer, _ := buffers.Get().(*[1 << 16]byte)
		defer buffers.Put(buffer)
		n, readErr := unix.Read(int(fd), buffer[:])
		if readErr == nil {
			deliver(buffer[:n])
			return true
		}
		// The host's kernel deals with path MTU. The guest's link has its own.
		icmp, ok := takeError(int(fd), u.dst)
		if ok && !icmp.IsTooBig(u.dst) {
			err = icmp
		}
		return ok || !errors.Is(readErr, unix.EAGAIN)
	})
	return errors.Join(closed, err)
}

// Close ends Receive.
func (u *UDP) Close() { u.conn.Close() }
