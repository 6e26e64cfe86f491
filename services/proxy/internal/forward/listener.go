package forward

import (
	"crypto/tls"
	"net"
	"net/netip"

	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

// A listener resets the connections that are over a limit.
type listener struct {
	net.Listener
	sources *sources
	tls     *tls.Config
}

func (l *listener) Accept() (net.Conn, error) {
	for {
		conn, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		socket := mediate.Socket{TCPConn: conn.(*net.TCPConn)} //nolint:forcetypeassert // It listens on TCP.
		remote, _ := netip.ParseAddrPort(conn.RemoteAddr().String())
		c := &client{Conn: conn, socket: socket, addr: remote.Addr()}
		if c.source, c.leave = l.sources.enter(c.addr); c.source == nil {
			socket.Abort()
			continue
		}
		if l.tls != nil {
			c.Conn = tls.Server(conn, l.tls)
		}
		return c, nil
	}
}

// A client is one connection to the proxy.
type client struct {
	net.Conn
	socket mediate.Socket
	addr   netip.Addr
	source *source
	leave  func()
	// early is what it sent after CONNECT, without waiting for the answer.
	early []byte
}

func (c *client) Read(p []byte) (int, error) {
	if len(c.early) == 0 {
		return c.Conn.Read(p)
	}
	n := copy(p, c.early)
	c.early = c.early[n:]
	return n, nil
}

func (c *client) CloseWrite() error {
	if secured, ok := c.Conn.(*tls.Conn); ok {
		_ = secured.CloseWrite()
	}
	return c.socket.CloseWrite()
}

func (c *client) Abort() { c.socket.Abort() }

func (c *client) Close() error {
	defer c.leave()
	return c.Conn.Close()
}
