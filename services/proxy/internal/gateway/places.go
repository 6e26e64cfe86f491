package gateway

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/miekg/dns"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"gvisor.dev/gvisor/pkg/tcpip/header"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// What goes to a virtual address never touches a socket of the host's. It goes through a tunnel.

const callbackTimeout = 5 * time.Second

var errTunnelBacklog = errors.New("the guest sent datagrams faster than they could be carried to the replica")

// OriginOf says whose traffic a VM's is.
func OriginOf(who *meshv1.Attachment) policy.Origin {
	return policy.Origin{Replica: scope.Name(who.GetReplica()), Build: who.GetBuild()}
}

// placeFor returns the place that a query is about, by its name or its address.
func placeFor(current *policy.Engagement, name scope.Name) policy.Place {
	if addr, ok := resolve.Reversed(name); ok {
		return current.PlaceAt(addr)
	}
	return current.PlaceNamed(name)
}

// answerPlace answers a query that was allowed. No resolver hears of it.
func (g *Gateway) answerPlace(ctx context.Context, current *policy.Engagement, query *dns.Msg, name scope.Name, place policy.Place) *dns.Msg {
	// A query cannot wait for a person, so unless the channel is automatic it is only evidence.
	if !place.Addr.IsValid() && current.From.IsTarget() && current.TermsFor(policy.ChannelListener, policy.Flow{}).Mode == policy.Allow {
		return g.askListener(ctx, query, place)
	} else if !place.Addr.IsValid() {
		return g.answerSynthetic(query, name)
	}
	reply, question := new(dns.Msg).SetReply(query), query.Question[0]
	reply.RecursionAvailable = true
	record := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET, Ttl: syntheticTTL}
	switch named := slices.Contains(place.Names, name); {
	case named && question.Qtype == dns.TypeA && place.Names[0] == current.From.Replica:
		reply.Answer = []dns.RR{&dns.A{Hdr: record, A: guestnet.Guest4.Addr().AsSlice()}} // So that it can listen at its own name.
	case named && question.Qtype == dns.TypeA:
		reply.Answer = []dns.RR{&dns.A{Hdr: record, A: place.Addr.AsSlice()}}
	case !named && question.Qtype == dns.TypePTR:
		reply.Answer = []dns.RR{&dns.PTR{Hdr: record, Ptr: string(place.Names[0]) + "."}}
	}
	return reply
}

// askListener makes a callback of a target's query.
func (g *Gateway) askListener(ctx context.Context, query *dns.Msg, place policy.Place) *dns.Msg {
	ctx, cancel := context.WithTimeout(ctx, callbackTimeout)
	defer cancel()
	reply, failure := new(dns.Msg), new(dns.Msg).SetRcode(query, dns.RcodeServerFailure)
	conn, err := g.mediator.Reach(ctx, place, policy.Flow{Protocol: policy.UDP, Port: dnsPort}, g.serving.now())
	if code := status.Code(err); code == codes.ResourceExhausted || code == codes.PermissionDenied {
		return refusal(query, status.Convert(err).Message())
	} else if err != nil {
		return failure
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, conn.Abort)()
	data, _ := query.Pack()
	_, _ = conn.Write(data) // If it fails, so does the read.
	data = make([]byte, dns.DefaultMsgSize)
	if n, err := conn.Read(data); err != nil || reply.Unpack(data[:n]) != nil {
		return failure
	}
	for _, record := range reply.Answer {
		if addr, _ := resolve.AddressIn(record); addr == guestnet.Listener {
			if a, ok := record.(*dns.A); ok {
				a.A = g.bindings.synthesise(place.Names[0]).AsSlice()
			}
		}
	}
	reply.RecursionAvailable = true
	return reply
}

// dialReplica is dial for a replica.
func (g *Gateway) dialReplica(ctx context.Context, f *flow, protocol policy.Protocol) (mediate.Conn, error) {
	conn, err := g.mediator.Reach(ctx, f.place, f.asked(protocol), f.serving)
	switch failure := status.Convert(err); {
	case err == nil:
		return conn, nil
	case ctx.Err() != nil:
		return nil, context.Cause(ctx)
	case failure.Code() == status.Code(errClosedPort):
		return nil, errRefused
	case failure.Code() == codes.NotFound || failure.Code() == codes.Unavailable:
		return nil, packet.HostDown()
	case failure.Code() == codes.PermissionDenied:
		return nil, packet.Prohibited(f.addr)
	default:
		return nil, errors.New(failure.Message())
	}
}

// openUDPTunnel starts a UDP flow to a replica, with its first packet.
func (g *Gateway) openUDPTunnel(f *flow, first packet.IP) {
	queue := make(chan []byte, datagramQueue)
	g.startUDP(f, first, func(data []byte) error {
		select {
		case queue <- slices.Clone(data):
			return nil
		default:
			return errTunnelBacklog
		}
	})
	g.workers.Go(func() {
		dialling, cancel := context.WithTimeout(f.ctx, dialTimeout)
		defer cancel()
		conn, err := g.dialReplica(dialling, f, policy.UDP)
		if err != nil {
			g.finish(f, g.failed(f, f.first, err))
			return
		}
		g.workers.Go(func() {
			for f.ctx.Err() == nil {
				select {
				case data := <-queue:
					_, _ = conn.Write(data)
				case <-f.ctx.Done():
				}
			}
		})
		context.AfterFunc(f.ctx, conn.Abort)
		result := silent
		err = readDatagrams(conn, func(data []byte) {
			result = closed
			g.deliver(f, f.first.ReplyUDP(data), len(data))
		})
		if errors.Is(err, io.EOF) { // The replica's proxy ends it in good order only for this.
			g.flows.remove(f)
			g.link.send(f.first.ReplyError(packet.PortClosed()))
			result = unreachable
		}
		g.finish(f, result)
	})
}

// openEcho answers for a replica that is running. Its own kernel is not asked.
func (g *Gateway) openEcho(f *flow, first packet.IP) {
	queue := make(chan packet.IP, datagramQueue)
	send := func(p packet.IP) {
		select {
		case queue <- p.Clone():
		default:
		}
	}
	f.forward.Store(&send)
	send(first)
	g.workers.Go(func() { g.flows.endWhenIdle(f, icmpIdleTimeout) })
	g.workers.Go(func() {
		result := silent
		for {
			select {
			case <-f.ctx.Done():
				g.finish(f, result)
				return
			case p := <-queue:
				f.sent.Add(uint64(len(p.Payload)))
				if header.ICMPv4Type(p.Payload[0]) == header.ICMPv4Echo && g.mediator.Line.Running(f.ctx, string(f.place.Names[0])) {
					result, p.Payload[0] = closed, byte(header.ICMPv4EchoReply)
					g.deliver(f, p.ReplyICMP(p.Payload), len(p.Payload))
				}
			}
		}
	})
}

// isResolver reports whether an endpoint is the guest's resolver. Tools ask the listener itself, too.
func isResolver(addr netip.Addr, port uint16) bool {
	return port == dnsPort && (isGateway(addr) || addr == guestnet.Listener)
}
