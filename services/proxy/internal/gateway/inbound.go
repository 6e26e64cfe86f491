package gateway

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/waiter"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// Only a replica takes connections. The caller's proxy has judged and recorded their content.

const (
	// maxInbound bounds the tunnels that end at one replica.
	maxInbound = 4096
	// datagramQueue is how many wait for a tunnel. More are lost, as on any network.
	datagramQueue = 64
)

// errClosedPort has a code that nothing else on a tunnel's way has.
var errClosedPort = status.Error(codes.FailedPrecondition, "connection refused")

type inbound struct {
	count atomic.Int32

	mu sync.Mutex
	// datagrams has the way back for each UDP tunnel, by the key of the replica's answers.
	datagrams map[flowKey]*returnPath
}

type returnPath struct {
	answers chan []byte
	// unreachable ends the tunnel, since nothing has its port.
	unreachable context.CancelFunc
}

// ServeTunnel is the OpenTunnel handler. find returns the gateway of a VM on this host.
func ServeTunnel(stream meshv1.TunnelService_OpenTunnelServer, find func(sandbox string) (*Gateway, error)) error {
	var note func(*meshv1.Serving)
	return tunnel.ServeNoting(stream, func(ctx context.Context, h *meshv1.TunnelHeader) (func(*tunnel.Conn), error) {
		g, err := find(h.GetSandbox())
		if err != nil {
			return nil, err
		}
		spell := g.untilHalted()
		if err := g.halted(); err != nil {
			return nil, status.Error(codes.Unavailable, err.Error())
		}
		ctx, cancel := context.WithCancel(ctx)
		unwatch := context.AfterFunc(spell, cancel)
		context.AfterFunc(ctx, func() { unwatch() })
		serve, err := g.acceptTunnel(ctx, h)
		if err != nil {
			return nil, err
		}
		var end func()
		note, end = g.serving.follow()
		return func(c *tunnel.Conn) {
			defer end()
			defer g.inbound.count.Add(-1)
			defer context.AfterFunc(spell, c.Abort)()
			serve(c)
		}, nil
	}, func(notice *meshv1.Serving) { note(notice) })
}

// judgeTunnel asks this host's own copy of the policy, and returns where the replica sees the flow come from.
func (g *Gateway) judgeTunnel(h *meshv1.TunnelHeader) (source netip.Addr, err error) {
	from, who := h.GetFrom(), g.who
	if h.GetDestination() != meshv1.Destination_DESTINATION_REPLICA || who.GetReplica() == "" || who.GetReplica() != h.GetName() ||
		from.GetTenant() != who.GetTenant() || from.GetEngagement() != who.GetEngagement() || from.GetBranch() != who.GetBranch() {
		return source, status.Error(codes.PermissionDenied, "that VM is no replica of this branch")
	}
	origin := OriginOf(from)
	origin.Staging = h.GetStaging()
	current := g.engagement.Policy().As(origin)
	f := policy.Flow{Time: time.Now(), Protocol: policy.TCP, Addr: current.PlaceNamed(scope.Name(who.GetReplica())).Addr, Port: uint16(h.GetPort())}
	if h.GetUdp() {
		f.Protocol = policy.UDP
	}
	if d := policy.Decide(current, f); !d.Allowed() || current.PlaceOf(f).Kind != policy.AtReplica {
		return source, status.Error(codes.PermissionDenied, "the replica's host denies it: "+d.Reason)
	}
	if origin.IsTarget() {
		return current.PlaceNamed(origin.Replica).Addr, nil
	}
	return guestnet.Tester, nil
}

func (g *Gateway) acceptTunnel(ctx context.Context, h *meshv1.TunnelHeader) (serve func(*tunnel.Conn), err error) {
	source, err := g.judgeTunnel(h)
	if err != nil {
		return nil, err
	}
	count := g.inbound.count.Add(1)
	defer func() {
		if err != nil {
			g.inbound.count.Add(-1)
		}
	}()
	if count > maxInbound {
		return nil, status.Errorf(codes.ResourceExhausted, "the replica %s has %d connections already", h.GetName(), maxInbound)
	}
	if h.GetUdp() {
		return func(c *tunnel.Conn) { g.relayDatagrams(ctx, c, source) }, nil
	}
	guest, err := g.dialGuest(ctx, source, uint16(h.GetPort()))
	if err != nil {
		return nil, err
	}
	guest.fit(int(count))
	return func(c *tunnel.Conn) {
		defer func() {
			g.inbound.count.Add(1) // The replica may still be reading when the tunnel has gone.
			go func() {
				defer g.inbound.count.Add(-1)
				guest.leave(g.untilHalted())
			}()
		}()
		defer context.AfterFunc(ctx, guest.Abort)()
		_ = splice(guest, gated{c, func() bool { return g.engagement.Flowing(ctx) }})
	}, nil
}

// dialGuest connects to one of the guest's ports, from an address that stands for the caller.
func (g *Gateway) dialGuest(ctx context.Context, source netip.Addr, port uint16) (guestConn, error) {
	var queue waiter.Queue
	endpoint, failed := g.stack.NewEndpoint(tcp.ProtocolNumber, ipv4.ProtocolNumber, &queue)
	if failed != nil {
		return guestConn{}, errors.New(failed.String())
	}
	entry, settled := waiter.NewChannelEntry(waiter.WritableEvents)
	queue.EventRegister(&entry)
	defer queue.EventUnregister(&entry)
	if failed = endpoint.Bind(tcpip.FullAddress{NIC: nic, Addr: packet.Address(source)}); failed == nil {
		failed = endpoint.Connect(tcpip.FullAddress{NIC: nic, Addr: packet.Address(guestnet.Guest4.Addr()), Port: port})
	}
	if _, started := failed.(*tcpip.ErrConnectStarted); started {
		select {
		case <-settled:
			failed = endpoint.LastError()
		case <-ctx.Done():
		case <-g.ctx.Done():
		}
	}
	switch failed.(type) {
	case nil, *tcpip.ErrConnectionReset: // The port is open, and the first read tells the rest.
		return newGuestConn(endpoint, &queue), nil
	case *tcpip.ErrConnectionRefused:
		endpoint.Close()
		return guestConn{}, errClosedPort
	}
	endpoint.Abort()
	return guestConn{}, status.Error(codes.Unavailable, "the replica did not answer")
}

// A gated holds what it has read while the engagement is stalled.
type gated struct {
	duplex
	flowing func() bool
}

func (r gated) Read(p []byte) (int, error) {
	n, err := r.duplex.Read(p)
	if !r.flowing() {
		return 0, context.Canceled
	}
	return n, err
}

// relayDatagrams gives the guest each piece of a tunnel as a datagram, and sends back its answers.
func (g *Gateway) relayDatagrams(ctx context.Context, c *tunnel.Conn, source netip.Addr) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	back := &returnPath{answers: make(chan []byte, datagramQueue), unreachable: cancel}
	key := g.inbound.listen(uint16(c.Header().GetPort()), source, back)
	defer g.inbound.forget(key)
	go func() {
		for {
			select {
			case <-ctx.Done():
				c.Close()
				return
			case data := <-back.answers:
				_, _ = c.Write(data)
			}
		}
	}()
	_ = readDatagrams(c, func(data []byte) {
		if g.engagement.Stalled() == nil {
			g.link.send(packet.Datagram(key.dst, netip.AddrPortFrom(guestnet.Guest4.Addr(), key.source), data))
		}
	})
}

// readDatagrams lends each to deliver, until the tunnel ends.
func readDatagrams(c io.Reader, deliver func([]byte)) error {
	buffer := make([]byte, tunnel.MaxPiece)
	for {
		n, err := c.Read(buffer)
		if err != nil {
			return err
		}
		deliver(buffer[:n])
	}
}

// listen picks a source port. There are far more of them than tunnels.
func (in *inbound) listen(port uint16, source netip.Addr, back *returnPath) flowKey {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.datagrams == nil {
		in.datagrams = map[flowKey]*returnPath{}
	}
	for {
		if key := (flowKey{packet.UDP, port, netip.AddrPortFrom(source, 1<<15+rand.N[uint16](1<<15))}); in.datagrams[key] == nil {
			in.datagrams[key] = back
			return key
		}
	}
}

func (in *inbound) forget(key flowKey) {
	in.mu.Lock()
	defer in.mu.Unlock()
	delete(in.datagrams, key)
}

// take reports whether a packet answers a tunnel's datagram, and if so passes it on.
func (in *inbound) take(p packet.IP) bool {
	if !guestnet.Virtual.Contains(p.Dst) {
		return false
	}
	key := keyOf(p)
	quoted, closed := p.ClosedPort()
	if closed {
		key = flowKey{packet.UDP, quoted.DestinationPort(), netip.AddrPortFrom(p.Dst, quoted.SourcePort())}
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	back := in.datagrams[key]
	switch {
	case back == nil:
		return false
	case closed:
		back.unreachable()
	default:
		select {
		case back.answers <- p.Clone().Payload[header.UDPMinimumSize:]:
		default:
		}
	}
	return true
}
