package gateway

import (
	"context"
	"net"
	"strconv"
	"sync"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

// A halt is a stall, so every path that a stall stops is stopped as soon as the proxy knows of it. Then,
// unlike in a stall, what is open is cut.

// haltable is an engagement's standing as one VM sees it.
type haltable struct {
	mediate.Standing
	halts *halt.Mirror
	scope halt.Scope
}

func withHalts(e mediate.Engagement, who *meshv1.Attachment) mediate.Engagement {
	e.Standing = haltable{e.Standing, e.Halts, halt.Of(who)}
	return e
}

func (h haltable) Stalled() error {
	if err := h.halts.View().Refusal(h.scope); err != nil {
		return err
	}
	return h.Standing.Stalled()
}

func (g *Gateway) halted() error { return g.engagement.Halts.View().Refusal(halt.Of(g.who)) }

// A spell is the time between two halts.
type spell struct {
	mu  sync.Mutex
	ctx context.Context //nolint:containedctx // A spell is a lifetime.
	end context.CancelFunc
}

// untilHalted returns the context for work that is no flow: look-ups, and tunnels that end here.
func (g *Gateway) untilHalted() context.Context {
	s := &g.spell
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx == nil || s.ctx.Err() != nil {
		s.ctx, s.end = context.WithCancel(g.ctx)
	}
	if g.halted() != nil {
		s.end()
	}
	return s.ctx
}

func (g *Gateway) followHalts() {
	for {
		changed := g.engagement.Halts.Changed()
		g.cutIfHalted()
		select {
		case <-g.ctx.Done():
			return
		case <-changed:
		}
	}
}

// cutIfHalted returns the flows that are ending.
func (g *Gateway) cutIfHalted() (ending []*flow) {
	why := g.halted()
	if why == nil {
		return nil
	}
	g.untilHalted()
	killed := g.engagement.Halts.View().On(halt.Of(g.who)).GetKill()
	for _, f := range g.flows.all() {
		if session := f.session.Load(); session != nil && session.Holding() && !killed {
			session.Suspend()
			continue
		}
		if ending = append(ending, f); f.ctx.Err() == nil {
			g.recordStopped(net.JoinHostPort(f.addr.String(), strconv.Itoa(int(f.port))), "cut: "+why.Error())
			f.cancel(errCut)
		}
	}
	return ending
}

// Obey returns once a gateway that is halted has closed its sockets and recorded their ends.
func (g *Gateway) Obey(ctx context.Context) error {
	for g.halted() != nil && (len(g.cutIfHalted()) > 0 || g.inbound.count.Load() > 0) {
		if !wait.Sleep(ctx, 2*time.Millisecond) {
			return ctx.Err()
		}
	}
	g.Recorder.Flush()
	return nil
}

// Obey is as for a Gateway.
func (o *Outpost) Obey(ctx context.Context) error { return o.g.Obey(ctx) }
