package gateway

import (
	"context"
	"errors"

	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// An outcome is how an allowed flow ended.
type outcome string

const (
	closed      outcome = "closed"
	reset       outcome = "reset"
	refused     outcome = "refused"
	unreachable outcome = "unreachable"
	silent      outcome = "silent"
	halfOpen    outcome = "half-open"
	cut         outcome = "cut"
	notSent     outcome = "" // Recorded as shed.
)

// failed tells the guest of an ICMP error. Any other error is the host's own, and means that the
// probe was never sent.
func (g *Gateway) failed(f *flow, p packet.IP, err error) outcome {
	if icmp, ok := errors.AsType[packet.ICMPError](err); ok {
		if f.key.protocol == packet.TCP {
			g.flows.remove(f) // Before the guest can try again.
		}
		f.bounced.Store(true)
		g.link.send(p.ReplyError(icmp))
		return unreachable
	}
	g.recordShed(f.attempt, err)
	return notSent
}

// finish ends a flow and records how it went.
func (g *Gateway) finish(f *flow, result outcome) {
	if errors.Is(context.Cause(f.ctx), errCut) {
		result = cut
	} else if result == silent && f.bounced.Load() {
		result = unreachable
	}
	g.flows.remove(f)
	if result != notSent {
		g.recordEnd(f, result)
	}
}
