package agent

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

// callers are the nodeagent's connections. A restored guest still has those of the guest that it is
// a copy of, and nothing else would ever end them.
type callers struct {
	net.Listener

	mu    sync.Mutex
	conns []net.Conn
}

func (c *callers) Accept() (net.Conn, error) {
	conn, err := c.Listener.Accept()
	if err == nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.conns = append(c.conns, conn)
	}
	return conn, err
}

func (c *callers) keepOnly(remote net.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conns = slices.DeleteFunc(c.conns, func(conn net.Conn) bool {
		stale := conn.RemoteAddr().String() != remote.String()
		if stale {
			conn.Close()
		}
		return stale
	})
}

// resetConnections aborts the workload's TCP connections through the proxy. One that only waits to
// read would otherwise never learn that it is gone.
func resetConnections() error {
	const (
		connected = 1<<netlink.TCP_ESTABLISHED | 1<<netlink.TCP_FIN_WAIT1 | 1<<netlink.TCP_FIN_WAIT2 | 1<<netlink.TCP_CLOSE_WAIT
		// A struct inet_diag_msg has its inet_diag_sockid here: two ports, and then two addresses.
		idOffset, idBytes = 4, 48
	)
	ask := func(kind, flags int, family byte, id []byte) ([][]byte, error) {
		req := nl.NewNetlinkRequest(kind, flags)
		req.AddRawData(append(binary.NativeEndian.AppendUint32([]byte{family, unix.IPPROTO_TCP, 0, 0}, connected), id...))
		return req.Execute(unix.NETLINK_INET_DIAG, 0)
	}
	var errs []error
	for family, size := range map[byte]int{unix.AF_INET: net.IPv4len, unix.AF_INET6: net.IPv6len} {
		sockets, err := ask(nl.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, family, make([]byte, idBytes))
		errs = append(errs, err)
		for _, socket := range sockets {
			id := socket[idOffset:][:idBytes]
			if local, remote := id[4:][:size], id[4+net.IPv6len:][:size]; isDataLink(local) && !bytes.Equal(local, remote) {
				_, err := ask(nl.SOCK_DESTROY, unix.NLM_F_ACK, family, id)
				errs = append(errs, err)
			}
		}
	}
	return errors.Join(errs...)
}

func isDataLink(ip []byte) bool {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap() == guestnet.Guest4.Addr() || addr == guestnet.Guest6.Addr()
}
