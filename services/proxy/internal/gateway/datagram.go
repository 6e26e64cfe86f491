package gateway

import (
	"context"
	"encoding/binary"
	"errors"
	"sync"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/header"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

const (
	udpIdleTimeout  = time.Minute
	icmpIdleTimeout = 10 * time.Second
)

// forward relays a packet on its flow, and reports whether it has one.
func (g *Gateway) forward(p packet.IP) bool {
	f, _ := g.flows.find(keyOf(p))
	if f == nil {
		return false
	}
	if f.ctx.Err() != nil {
		g.flows.remove(f) // It has ended, so this packet starts another.
		return false
	}
	if send := f.forward.Load(); send != nil {
		g.flows.touch(f)
		(*send)(p)
	}
	return true
}

// deliver gives the guest a reply of size bytes, unless the flow has been cut or is stalled.
func (g *Gateway) deliver(f *flow, reply packet.IP, size int) {
	if f.ctx.Err() == nil && g.engagement.Stalled() == nil {
		g.flows.touch(f)
		f.received.Add(uint64(size))
		g.link.send(reply)
	}
}

func (g *Gateway) routeUDP(p packet.IP) {
	if g.forward(p) {
		return
	}
	g.admit(p, func(f *flow) {
		if f.place.Kind != policy.Outside {
			g.openUDPTunnel(f, p)
			return
		}
		remote, err := upstream.DialUDP(f.way, f.key.dst)
		if err != nil {
			g.finish(f, g.failed(f, p, err))
			return
		}
		g.startUDP(f, p, remote.Send)
		g.workers.Go(func() {
			defer remote.Close()
			defer context.AfterFunc(f.ctx, remote.Close)()
			g.finish(f, g.relayUDPReplies(f, remote))
		})
	})
}

// startUDP has a flow's datagrams sent, from its first on.
func (g *Gateway) startUDP(f *flow, first packet.IP, send func([]byte) error) {
	out := &outlet{
		gateway: g, flow: f,
		vet:  func(p packet.IP) bool { return g.vetUDP(f, p) },
		send: func(p packet.IP) error { return send(p.Payload[header.UDPMinimumSize:]) },
	}
	offer := func(p packet.IP) { out.offer(p, len(p.Payload)-header.UDPMinimumSize) }
	f.forward.Store(&offer)
	offer(first)
	g.workers.Go(func() { g.flows.endWhenIdle(f, udpIdleTimeout) })
}

// vetUDP reports whether a datagram's content may go. If not, the guest is told.
func (g *Gateway) vetUDP(f *flow, p packet.IP) bool {
	data := p.Payload[header.UDPMinimumSize:]
	var refusal []byte
	allowed := !g.refusesQUIC(f, data)
	if allowed && f.mayResolve() {
		refusal, allowed = g.judgeDirectQuery(f, data)
	}
	switch {
	case allowed:
	case refusal != nil:
		g.link.send(p.ReplyUDP(refusal))
	default:
		g.link.send(p.ReplyError(packet.Prohibited(p.Dst)))
	}
	return allowed
}

func (g *Gateway) relayUDPReplies(f *flow, remote *upstream.UDP) outcome {
	result := silent
	for {
		err := remote.Receive(func(data []byte) {
			result = closed
			g.deliver(f, f.first.ReplyUDP(data), len(data))
		})
		if icmp, ok := errors.AsType[packet.ICMPError](err); ok {
			// The flow ends here, so that a scan of closed ports holds no sockets.
			g.flows.remove(f)
			g.link.send(f.first.ReplyError(icmp))
			return unreachable
		} else if err != nil {
			return result
		}
	}
}

func (g *Gateway) routeICMP(p packet.IP) {
	if g.forward(p) {
		return
	}
	g.admit(p, func(f *flow) {
		if f.place.Kind != policy.Outside {
			g.openEcho(f, p)
			return
		}
		// An error must quote the query that it is about. The last few are enough.
		var mu sync.Mutex
		recent := map[uint16]packet.IP{}
		const remembered = 16

		ping, err := g.upstream.Pinger.Open(f.way, f.addr,
			func(message []byte) { g.deliverSoon(f, f.first.ReplyICMP(message), len(message)) },
			func(e packet.ICMPError, sequence uint16) {
				mu.Lock()
				defer mu.Unlock()
				if query, ok := recent[sequence%remembered]; ok {
					f.bounced.Store(true)
					g.deliverSoon(f, query.ReplyError(e), 0)
				}
			})
		if err != nil {
			g.finish(f, g.failed(f, p, err))
			return
		}
		out := &outlet{gateway: g, flow: f, send: func(p packet.IP) error {
			mu.Lock()
			recent[binary.BigEndian.Uint16(p.Payload[6:])%remembered] = p.Header()
			mu.Unlock()
			return ping.Send(p)
		}}
		send := func(p packet.IP) { out.offer(p, len(p.Payload)) }
		f.forward.Store(&send)
		send(p)
		g.workers.Go(func() {
			g.flows.endWhenIdle(f, icmpIdleTimeout)
			ping.Close()
			if f.received.Load() > 0 {
				g.finish(f, closed)
			} else {
				g.finish(f, silent)
			}
		})
	})
}
