package gateway

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv6"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

const (
	// dialTimeout ends a dial in silence. A guest that still wants it sends its SYN again.
	dialTimeout = 10 * time.Second
	nic         = 1
)

func (g *Gateway) newStack() (*stack.Stack, error) {
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol, ipv6.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol},
	})
	forwarder := tcp.NewForwarder(s, tcpBuffer, MaxConnections, g.passHandshake)
	s.SetTransportProtocolHandler(tcp.ProtocolNumber, func(id stack.TransportEndpointID, segment *stack.PacketBuffer) bool {
		return forwarder.HandlePacket(id, segment) || g.ignoreStray(id, segment)
	})
	for _, err := range []tcpip.Error{
		s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPSACKEnabled(true))),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPSendBufferSizeRangeOption{Min: 4096, Default: tcpBuffer, Max: tcpBuffer}),
		s.SetTransportProtocolOption(tcp.ProtocolNumber, &tcpip.TCPReceiveBufferSizeRangeOption{Min: 4096, Default: tcpBuffer, Max: tcpBuffer}),
		// No old segment can linger on this link, and waiting would only slow a busy scanner.
		s.SetTransportProtocolOption(tcp.ProtocolNumber, new(tcpip.TCPTimeWaitTimeoutOption(0))),
		s.CreateNIC(nic, g.link),
		// The stack answers as whatever address a connection was made to.
		s.SetPromiscuousMode(nic, true),
		s.SetSpoofing(nic, true),
	} {
		if err != nil {
			s.Destroy()
			return nil, fmt.Errorf("setting up the TCP stack: %s", err)
		}
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: nic}, {Destination: header.IPv6EmptySubnet, NIC: nic}})
	return s, nil
}

func isSYN(p packet.IP) bool {
	return header.TCP(p.Payload).Flags()&(header.TCPFlagSyn|header.TCPFlagAck|header.TCPFlagRst) == header.TCPFlagSyn
}

// routeTCP keeps a new SYN from the stack until the destination has answered our own.
func (g *Gateway) routeTCP(p packet.IP, toResolver bool) {
	if !isSYN(p) {
		g.link.inject(p)
		return
	}
	switch f, connected := g.flows.find(keyOf(p)); {
	case connected:
		g.link.inject(p)
	case f != nil: // Sent again while we dial.
		f.repeated.Store(true)
	case toResolver:
		g.resolveTCP(p)
	default:
		g.admit(p, func(f *flow) { g.workers.Go(func() { g.finish(f, g.serveTCP(f)) }) })
	}
}

func streamKey(id stack.TransportEndpointID) flowKey {
	addr, _ := netip.AddrFromSlice(id.LocalAddress.AsSlice())
	return flowKey{packet.TCP, id.RemotePort, netip.AddrPortFrom(addr, id.LocalPort)}
}

// ignoreStray handles a segment of no connection, and reports whether the stack must stay silent.
// Its reset would make every address look alive to an ACK scan. Data is another matter: it belongs
// to a connection that has gone, whose owner should learn so.
func (g *Gateway) ignoreStray(id stack.TransportEndpointID, segment *stack.PacketBuffer) bool {
	dst := streamKey(id).dst
	if isResolver(dst.Addr(), dst.Port()) {
		return true
	}
	return !g.discard(attempt{protocol: "tcp", addr: dst.Addr(), port: dst.Port()}, policy.TCP) || segment.Data().Size() == 0
}

// serveTCP dials a target or a replica first, and then tells the guest what happened: accept, reset, an ICMP error or
// silence. On any other channel it takes a request to decide, so nothing is dialled yet.
func (g *Gateway) serveTCP(f *flow) outcome {
	thread.GrowStack()
	session := g.open(f)
	var remote mediate.Conn
	if session.Direct() {
		if err := awaitDial(f, session); errors.Is(err, errProbes) || errors.Is(err, errStaleProbe) {
			return g.failed(f, f.first, err)
		} else if err != nil {
			return silent
		}
		var result outcome
		if remote, result = g.dial(f); remote == nil {
			return result
		}
		defer remote.Close()
	}
	guest, err := g.accept(f)
	if err != nil {
		if remote != nil {
			remote.Abort()
		}
		if errors.Is(err, errHalfOpen) {
			return halfOpen
		}
		return g.failed(f, f.first, err)
	}
	defer guest.leave(f.ctx)
	f.session.Store(session)
	if f.mayResolve() && remote != nil {
		err = g.relayQueries(f, guest, session.Wire(remote))
	} else {
		err = session.Serve(guest, remote)
	}
	return outcomeOf(err)
}

func (g *Gateway) open(f *flow) *mediate.Session {
	return g.mediator.Open(f.ctx, f.asked(policy.TCP), f.channel, f.place, &f.sent, &f.received)
}

// outcomeOf takes what ended a connection.
func outcomeOf(err error) outcome {
	switch {
	case errors.Is(err, errCut):
		return cut
	case err != nil:
		return reset
	}
	return closed
}

// dial returns a connection to a target, or else how the flow has ended.
func (g *Gateway) dial(f *flow) (mediate.Conn, outcome) {
	dialling, cancel := context.WithTimeout(f.ctx, dialTimeout)
	defer cancel()
	var remote mediate.Conn
	var err error
	if f.place.Kind == policy.Outside {
		remote, err = upstream.DialTCP(dialling, f.way, f.key.dst)
	} else {
		remote, err = g.dialReplica(dialling, f, policy.TCP)
	}
	switch {
	case err == nil:
		return remote, closed
	case errors.Is(err, errRefused):
		g.flows.remove(f) // Before the guest can try again.
		g.link.send(f.first.Reset())
		return nil, refused
	case errors.Is(err, unix.ECONNRESET), errors.Is(err, unix.EPIPE):
		// It accepted and then reset, before we could look. The port is open.
		if guest, err := g.accept(f); err == nil {
			guest.Abort()
		}
		return nil, reset
	case dialling.Err() != nil || errors.Is(err, unix.ETIMEDOUT) || errors.Is(err, os.ErrDeadlineExceeded):
		return nil, silent
	}
	return nil, g.failed(f, f.first, err)
}

const errRefused = unix.ECONNREFUSED

var errHalfOpen = errors.New("the guest did not finish its handshake")

// accept lets the stack answer the flow's SYN.
func (g *Gateway) accept(f *flow) (guestConn, error) {
	connections, err := g.flows.connect(f)
	if err != nil {
		return guestConn{}, err
	}
	g.link.inject(f.first.BareSYN())
	var request *tcp.ForwarderRequest
	select {
	case request = <-f.handshake:
	case <-f.ctx.Done():
		return guestConn{}, errHalfOpen
	case <-time.After(dialTimeout):
		return guestConn{}, errHalfOpen
	}
	// The stack waits a minute or more for a guest that is frozen, and a flow that is cut must not.
	shaken := make(chan guestConn)
	g.workers.Go(func() {
		defer close(shaken)
		thread.GrowStack()
		var queue waiter.Queue
		endpoint, failed := request.CreateEndpoint(&queue)
		if request.Complete(false); failed != nil {
			return
		}
		select {
		case shaken <- newGuestConn(endpoint, &queue):
		case <-f.ctx.Done():
			endpoint.Abort()
		}
	})
	var guest guestConn
	select {
	case guest = <-shaken:
	case <-f.ctx.Done():
	}
	if guest.endpoint == nil {
		return guest, errHalfOpen
	}
	guest.fit(connections)
	return guest, nil
}

// passHandshake runs on a goroutine of the stack's.
func (g *Gateway) passHandshake(request *tcp.ForwarderRequest) {
	if f, connected := g.flows.find(streamKey(request.ID())); connected && f.session.Load() != nil {
		g.flows.giveWay(f) // The guest's next SYN starts a flow of its own.
	} else if connected {
		select {
		case f.handshake <- request:
			return
		case <-f.ctx.Done():
		}
	}
	request.Complete(false)
}
