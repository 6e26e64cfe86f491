package gateway

import (
	"context"
	"net"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/adapters/gonet"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
)

const (
	// tcpBuffer is each direction's buffer in the stack. The guest is microseconds away.
	tcpBuffer = 256 << 10
	// A VM's first fewConnections get largeBuffer, for bulk. Those beyond roomyConnections get smallBuffer, to bound what one guest makes us hold.
	fewConnections, roomyConnections = 4, 128
	largeBuffer, smallBuffer         = 1 << 20, 16 << 10
)

// A guestConn is the stack's end of a connection.
type guestConn struct {
	*gonet.TCPConn
	endpoint tcpip.Endpoint
	events   *waiter.Queue
}

func newGuestConn(endpoint tcpip.Endpoint, events *waiter.Queue) guestConn {
	return guestConn{gonet.NewTCPConn(events, endpoint), endpoint, events}
}

// RemoteAddr is never nil, as the stack's is after a reset. net/http relies on that.
func (c guestConn) RemoteAddr() net.Addr { return &net.TCPAddr{IP: guestnet.Guest4.Addr().AsSlice()} }

// Abort resets it.
func (c guestConn) Abort() { c.endpoint.Abort() }

// fit sizes its buffers by how many connections there are with it.
func (c guestConn) fit(connections int) {
	size := int64(smallBuffer)
	if connections <= fewConnections {
		size = largeBuffer
	} else if connections <= roomyConnections {
		return
	}
	c.endpoint.SocketOptions().SetSendBufferSize(size, true)
	c.endpoint.SocketOptions().SetReceiveBufferSize(size, true)
}

// leave closes it, and returns once the guest has taken all that it was sent, or ctx has ended. The stack keeps
// those bytes for as long as the guest likes, so until then the connection must count as open, and be cut as one.
func (c guestConn) leave(ctx context.Context) {
	if c.Close(); c.delivered() {
		return
	}
	entry, ended := waiter.NewChannelEntry(waiter.EventHUp | waiter.EventErr)
	c.events.EventRegister(&entry)
	defer c.events.EventUnregister(&entry)
	for !c.delivered() {
		select {
		case <-ended:
		case <-time.After(time.Second): // No event tells that the guest has it all, and keeps its own side open.
		case <-ctx.Done():
			c.Abort()
			return
		}
	}
}

func (c guestConn) delivered() bool {
	state := tcp.EndpointState(c.endpoint.State())
	return state == tcp.StateFinWait2 || state == tcp.StateTimeWait || state == tcp.StateClose || state == tcp.StateError
}
