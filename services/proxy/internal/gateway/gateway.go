// Package gateway is one VM's whole network. It reads every frame that the guest sends, and
// forwards none: a flow that policy allows is made afresh from the host's own sockets. So what can
// leave is a TCP connection, a UDP datagram or an ICMP query to an address that was judged, and a
// DNS query for a name that was. What is for a virtual address goes through a tunnel instead.
//
// Start reading at Gateway.receive, then Gateway.admit. A Gateway is safe for concurrent use.
package gateway

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/stack"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

// Upstream is what all the gateways on a host share.
type Upstream struct {
	Resolver    *resolve.Resolver
	Pinger      *upstream.Pinger
	Switchboard *switchboard.Switchboard
}

// A Gateway serves one VM.
type Gateway struct {
	*Recorder
	upstream   Upstream
	engagement mediate.Engagement
	mediator   *mediate.Sandbox

	link      *link
	stack     *stack.Stack // For TCP alone.
	fragments packet.Reassembler
	bindings  bindings
	flows     flowTable
	quic      quicEndpoints
	backlog   backlog
	inbound   inbound
	spell     spell
	lookups   chan struct{} // A semaphore.
	rebinding singleflight.Group
	// lateReplies is nil unless the link is captured.
	lateReplies chan func()

	resolverConnections atomic.Int32
	// judged is the last policy that open flows were held to.
	judged atomic.Pointer[policy.Engagement]

	ctx  context.Context //nolint:containedctx // The gateway's lifetime, for the flows that packets start.
	stop context.CancelFunc
	// reader starts workers, and so must end before they are waited for.
	reader, workers sync.WaitGroup
}

// Start serves the guest behind a packet socket, and takes over its files. The socket is the guest's
// identity: nothing that the guest says changes whose traffic it is.
func Start(files handoff.Files, who *meshv1.Attachment, e mediate.Engagement, up Upstream) (*Gateway, error) {
	g := &Gateway{upstream: up, engagement: withHalts(e, who).As(OriginOf(who)), lookups: make(chan struct{}, maxLookups)}
	err := g.bindings.load(files.Bindings)
	if err == nil {
		g.link, err = newLink(files.Socket)
	}
	if err == nil {
		g.stack, err = g.newStack()
	}
	if err != nil {
		files.Close()
		return nil, err
	}
	g.begin(who, g.link.overruns)
	if who.GetCapture() {
		g.link.capture = newCapture(g.ctx, g.Recorder)
		g.mediator.KeyLog = g.link.capture
		g.lateReplies = make(chan func(), maxLateReplies)
		g.workers.Go(g.deliverLate)
	}
	g.reader.Go(func() { g.link.read(g.receive) })
	return g, nil
}

// begin sets up all that does not deal in frames.
func (g *Gateway) begin(who *meshv1.Attachment, overruns func() uint64) {
	g.Recorder = newRecorder(who, g.engagement, overruns)
	g.ctx, g.stop = context.WithCancel(context.Background())
	g.mediator = mediate.NewSandbox(g.engagement, who)
	g.mediator.Resolve, g.mediator.Stopped, g.mediator.Serving = g.resolveListed, g.recordStopped, g.serving.now
	g.mediator.Line = g.upstream.Switchboard.Line(who)
	g.mediator.Shed = func(f policy.Flow, why error) {
		g.recordShed(attempt{protocol: "tcp", addr: f.Addr, port: f.Port, via: f.Via}, why)
	}
	g.workers.Go(g.rejudge)
	g.workers.Go(g.followHalts)
}

// Close cuts every flow, and records what is left to record.
func (g *Gateway) Close() {
	g.stop()
	g.link.socket.Close()
	g.reader.Wait()
	g.stack.Close()
	g.workers.Wait()
	g.mediator.Line.Close()
	g.stack.Destroy()
	g.bindings.journal.Close()
	g.Flush()
}

// Flush returns once the present policy holds for open flows, and what is being gathered is written.
func (g *Gateway) Flush() {
	if current := g.engagement.Policy(); g.judged.Load() != current {
		g.cutDisallowed(current)
	}
	g.mediator.Line.Forget()
	if g.link != nil {
		g.link.capture.flush()
	}
	g.Recorder.Flush()
}

// receive takes one frame, which is only valid until it returns.
func (g *Gateway) receive(f frame) {
	switch f.kind {
	case header.IPv4ProtocolNumber, header.IPv6ProtocolNumber:
	case header.ARPProtocolNumber:
		if reply, ok := packet.AnswerARP(f.payload); ok {
			g.link.write(header.ARPProtocolNumber, reply)
		}
		return
	default:
		g.refuse(attempt{protocol: fmt.Sprintf("ether/%#04x", uint16(f.kind))}, "only IPv4 and IPv6 are relayed")
		return
	}

	p, err := packet.Parse(f.payload)
	if err == nil && p.IsFragment() {
		piece, whole := p, false
		if p, whole, err = g.fragments.Add(piece, time.Now()); err != nil {
			p = piece
		} else if !whole {
			return
		}
	}
	if err == nil {
		err = p.CheckTransport()
	}
	switch {
	case err != nil:
		g.refuse(attempt{protocol: protocolName(p), addr: p.Dst}, err.Error())
	case p.IsLinkChatter():
		if reply, ok := p.AdvertiseGateway(); ok {
			g.link.send(reply)
		}
	case p.Src != guestnet.Guest4.Addr() && p.Src != guestnet.Guest6.Addr():
		g.refuse(attemptOf(p), "the source is not the sandbox's address")
	case p.Routed:
		g.refuse(attemptOf(p), "source routes are not relayed")
	case protocolOf(p) != policy.Other && !f.checksummed && !p.ChecksumOK():
		g.discard(attemptOf(p), protocolOf(p)) // As the destination would.
	case p.Protocol == packet.UDP && f.segment > 0:
		for _, datagram := range p.Segments(f.segment) {
			g.route(datagram)
		}
	default:
		g.route(p)
	}
}

// refuse records something that is stopped for its form, before policy is asked.
func (g *Gateway) refuse(a attempt, reason string) {
	if g.engagement.Stalled() == nil {
		g.recordFlow(a, policy.Decision{Channel: policy.ChannelInternet, Verdict: policy.Deny, Reason: reason, Ground: policy.GroundForm}, g.engagement.Policy().Version)
	}
}

// discard drops a packet that would not be relayed even in scope, and reports whether it was. If not,
// it is still a denial.
func (g *Gateway) discard(a attempt, protocol policy.Protocol) (inScope bool) {
	if g.who.GetReplica() != "" && guestnet.Virtual.Contains(a.addr) {
		return true // The late end of something that it was serving.
	}
	a, _ = g.named(a)
	current := g.engagement.Policy()
	d := a.judge(current, protocol)
	if !d.Allowed() && g.engagement.Stalled() == nil {
		g.recordFlow(a, d, current.Version)
	}
	return d.Allowed()
}

// route takes one whole, well-formed packet.
func (g *Gateway) route(p packet.IP) {
	if err := g.engagement.Stalled(); err != nil {
		// Dropped as a congested network would, so that open connections live through a short stall.
		if p.Protocol != packet.TCP || isSYN(p) {
			g.recordStall(err)
		}
		return
	}
	_, port := p.Ports()
	toResolver := isResolver(p.Dst, port)
	switch protocol := protocolOf(p); {
	case protocol == policy.TCP:
		g.routeTCP(p, toResolver)
	case g.inbound.take(p):
	case protocol == policy.UDP && toResolver:
		g.resolveUDP(p)
	case protocol == policy.UDP:
		g.routeUDP(p)
	case protocol == policy.ICMP:
		g.routeICMP(p)
	case !isICMPError(p): // Those are only the guest's kernel answering a late reply.
		g.admit(p, nil)
	}
}

// admit judges the first packet of a flow, and records the verdict. If it is allowed, admit lists
// the flow and calls open; otherwise the guest is told.
func (g *Gateway) admit(p packet.IP, open func(*flow)) {
	a, stale := g.named(attemptOf(p))
	if len(stale) > 0 {
		g.rebindThenRoute(p.Clone(), stale)
		return
	}

	// Under the table's lock, so that a new policy or a halt either judges this flow here or finds it listed.
	g.flows.mu.Lock()
	if open != nil && g.flows.byKey[keyOf(p)] != nil {
		g.flows.mu.Unlock()
		return // A copy that waited for a look-up got here first.
	}
	if err := g.halted(); err != nil {
		g.flows.mu.Unlock()
		g.recordStall(err)
		return
	}
	current := g.engagement.Policy()
	decision := a.judge(current, protocolOf(p))
	var f *flow
	var full error
	if decision.Allowed() {
		f, full = g.flows.add(g.ctx, p, a)
	}
	if f != nil {
		f.place = current.PlaceOf(a.asked(f.kind))
		f.way = f.wayBy(current)
	}
	g.flows.mu.Unlock()

	if full != nil {
		g.recordShed(a, full)
		return
	}
	g.recordFlow(a, decision, current.Version)
	if f != nil {
		f.channel, f.version = decision.Channel, current.Version
		open(f)
	} else if !p.Dst.IsMulticast() {
		g.link.send(p.ReplyError(packet.Prohibited(p.Dst)))
	}
}

// flowing waits out a stall, and reports whether the flow is still live.
func (g *Gateway) flowing(f *flow) bool { return g.engagement.Flowing(f.ctx) }

func isGateway(addr netip.Addr) bool { return addr == guestnet.Gateway4 || addr == guestnet.Gateway6 }

func protocolOf(p packet.IP) policy.Protocol {
	switch {
	case p.Protocol == packet.TCP:
		return policy.TCP
	case p.Protocol == packet.UDP:
		return policy.UDP
	case p.IsQuery():
		return policy.ICMP
	}
	return policy.Other
}

func isICMPError(p packet.IP) bool {
	if p.Dst.Is4() {
		return p.IsICMP() && header.ICMPv4Type(p.Payload[0]) == header.ICMPv4DstUnreachable
	}
	return p.IsICMP() && header.ICMPv6Type(p.Payload[0]) == header.ICMPv6DstUnreachable
}
