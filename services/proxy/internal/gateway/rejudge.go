package gateway

import (
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

// rejudge cuts the open flows that a new policy, or the passing of time, no longer allows.
func (g *Gateway) rejudge() {
	for {
		changed := g.engagement.Changed()
		current := g.engagement.Policy()
		now := time.Now()
		g.cutDisallowed(current)
		// Timers do not count time asleep or steps of the clock, so look again often.
		var expiry <-chan time.Time
		if now.Before(current.Expires) {
			expiry = time.After(min(current.NextChange(now).Sub(now), 5*time.Second))
		}
		select {
		case <-g.ctx.Done():
			return
		case <-changed:
		case <-expiry:
		}
	}
}

func (g *Gateway) cutDisallowed(current *policy.Engagement) {
	if last := g.judged.Load(); last != nil && !slices.EqualFunc(last.Site.Given, current.Site.Given, resolvesAlike) {
		g.bindings.expire()
	}
	for _, f := range g.flows.all() {
		if isResolver(f.addr, f.port) {
			continue // Each query is judged by itself.
		}
		d := f.judgeAgain(current)
		if !d.Allowed() && f.ctx.Err() == nil {
			f.cancel(errCut)
			g.recordFlow(f.attempt, d, current.Version)
		} else if f.wayBy(current) != f.way {
			f.cancel(errCut)
		} else if session := f.session.Load(); session != nil {
			session.Rejudge(current)
		}
	}
	g.judged.Store(current)
}

func resolvesAlike(a, b policy.Network) bool {
	return a.Name == b.Name && slices.Equal(a.Domains, b.Domains) && slices.Equal(a.Resolvers, b.Resolvers)
}
