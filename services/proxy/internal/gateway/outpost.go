package gateway

import (
	"context"
	"errors"
	"net/netip"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

// An Outpost is a gateway for a staging target, which brings connections where a guest sends frames.
// They are judged, recorded and cut as a replica's are. It is safe for concurrent use.
type Outpost struct {
	g *Gateway
	// closing keeps Close from waiting for workers while Admit adds one.
	closing sync.RWMutex
}

// NewOutpost returns one that must be closed.
func NewOutpost(who *meshv1.Attachment, e mediate.Engagement, up Upstream) *Outpost {
	g := &Gateway{upstream: up, engagement: withHalts(e, who).As(policy.Origin{Staging: true})}
	g.begin(who, func() uint64 { return 0 })
	return &Outpost{g: g}
}

// Admit judges and records a TCP flow to a name, or if that is empty, to an address. If it is allowed,
// serve must be called once. That relays the client's connection, and leaves it to be closed.
func (o *Outpost) Admit(name scope.Name, addr netip.Addr, port uint16) (serve func(mediate.Conn), err error) {
	o.closing.RLock()
	defer o.closing.RUnlock()
	g, a := o.g, attempt{protocol: "tcp", addr: addr, port: port, via: name}
	g.flows.mu.Lock()
	if err := errors.Join(g.ctx.Err(), g.engagement.Stalled()); err != nil {
		g.flows.mu.Unlock()
		g.recordStall(err)
		return nil, err
	}
	current := g.engagement.Policy()
	a, _ = g.named(a)
	d := a.judge(current, policy.TCP)
	f := &flow{attempt: a, kind: policy.TCP, place: current.PlaceOf(a.asked(policy.TCP)), channel: d.Channel, version: current.Version, connected: true}
	f.way = f.wayBy(current)
	full := g.flows.connections >= MaxConnections
	if d.Allowed() && !full {
		f.ctx, f.cancel = context.WithCancelCause(g.ctx)
		g.flows.displaced, g.flows.connections = append(g.flows.displaced, f), g.flows.connections+1
	}
	g.flows.mu.Unlock()
	if d.Allowed() && full {
		g.recordShed(a, errConnections)
		return nil, errConnections
	}
	if g.recordFlow(a, d, current.Version); !d.Allowed() {
		return nil, Denial(d.Reason)
	}
	g.workers.Add(1)
	return func(client mediate.Conn) {
		defer g.workers.Done()
		session := g.open(f)
		f.session.Store(session)
		g.finish(f, outcomeOf(session.Serve(client, nil)))
	}, nil
}

// A Denial is policy's reason.
type Denial string

func (d Denial) Error() string { return string(d) }

// Flush is as for a Gateway.
func (o *Outpost) Flush() { o.g.Flush() }

// Close cuts every flow, and records what is left to record.
func (o *Outpost) Close() {
	o.closing.Lock()
	o.g.stop()
	o.closing.Unlock()
	o.g.workers.Wait()
	o.g.mediator.Line.Close()
	o.g.Flush()
}
