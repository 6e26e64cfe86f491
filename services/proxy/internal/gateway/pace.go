package gateway

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// Nothing slows a sender of datagrams, so those over a rate wait in one VM's backlog.
const (
	maxBacklog      = 4096
	maxBacklogBytes = 4 << 20
	// A rate holds up no more than it allows in backlogTime, or minBacklog if that is more. A scanner
	// would give up on the rest, and its user must hear of that while it runs.
	backlogTime = 5 * time.Second
	minBacklog  = 16
)

var errBacklog = errors.New("the sandbox sent datagrams faster than the engagement's limits allow")

// probePatience is how long a SYN waits for its turn unless it is sent again, as a client's would have
// been by then. It is a scanner's, whose user must hear that it may have given up on it.
const probePatience = 3 * time.Second

var errStaleProbe = errors.New("the sandbox sent probes faster than the engagement's limits allow")

// awaitDial waits until the limits allow a TCP flow to be dialled.
func awaitDial(f *flow, session *mediate.Session) error {
	defer time.AfterFunc(probePatience, func() {
		if !f.repeated.Load() {
			f.cancel(errStaleProbe)
		}
	}).Stop()
	err := session.AwaitShare(f.ctx, 1)
	if err == nil {
		err = session.AwaitDial(f.ctx)
	}
	switch cause := context.Cause(f.ctx); {
	case errors.Is(cause, errSilent):
		return errProbes
	case errors.Is(cause, errStaleProbe):
		return cause
	}
	return err
}

// A backlog counts what waits in all of a VM's outlets. Its lock guards their queues too.
type backlog struct {
	mu             sync.Mutex
	count, bytes   int
	bySlowestOwner map[string]int
}

// A datagram is a UDP or ICMP packet on its way out.
type datagram struct {
	packet.IP
	// size is the bytes that count against a cap.
	size int
	// slowest is the budget with the lowest rate, if any has one.
	slowest policy.Budget
	// vetted is the policy under which its content was allowed.
	vetted *policy.Engagement
}

func (b *backlog) add(d datagram) bool {
	room := maxBacklog
	if rate := d.slowest.Packets; rate > 0 {
		room = max(minBacklog, int(rate*backlogTime.Seconds()))
	}
	if b.count >= maxBacklog || b.bytes+d.size > maxBacklogBytes || b.bySlowestOwner[d.slowest.Owner] >= room {
		return false
	}
	if b.bySlowestOwner == nil {
		b.bySlowestOwner = map[string]int{}
	}
	b.count, b.bytes = b.count+1, b.bytes+d.size
	b.bySlowestOwner[d.slowest.Owner]++
	return true
}

func (b *backlog) remove(d datagram) {
	b.count, b.bytes = b.count-1, b.bytes-d.size
	if b.bySlowestOwner[d.slowest.Owner]--; b.bySlowestOwner[d.slowest.Owner] == 0 {
		delete(b.bySlowestOwner, d.slowest.Owner)
	}
}

// An outlet sends one UDP or ICMP flow's packets, in order and within the engagement's limits.
type outlet struct {
	gateway *Gateway
	flow    *flow
	// vet reports whether a packet's content is allowed, and tells the guest if not. It may be nil.
	vet  func(packet.IP) bool
	send func(packet.IP) error

	// queue has a worker for as long as it is not empty.
	queue []datagram
}

func (o *outlet) budgets() []policy.Budget {
	return o.gateway.engagement.Policy().Budgets(o.flow.channel, o.flow.asked(o.flow.kind))
}

// offer takes a packet with size bytes of data, and never waits.
func (o *outlet) offer(p packet.IP, size int) {
	g, d := o.gateway, datagram{IP: p, size: size, vetted: o.gateway.engagement.Policy()}
	if o.vet != nil && !o.vet(p) {
		return
	}
	limited := false
	for _, b := range o.budgets() {
		if b.Packets > 0 && (d.slowest.Packets == 0 || b.Packets < d.slowest.Packets) {
			d.slowest = b
		}
		limited = limited || b.Packets > 0 || b.Egress > 0
	}
	g.backlog.mu.Lock()
	waits := limited || len(o.queue) > 0
	queued := waits && g.backlog.add(d)
	if queued {
		d.IP = p.Clone()
		if o.queue = append(o.queue, d); len(o.queue) == 1 {
			g.workers.Go(func() { o.drain(d) })
		}
	}
	g.backlog.mu.Unlock()
	if !waits {
		o.transmit(d)
	} else if !queued {
		g.recordShed(o.flow.attempt, errBacklog)
	}
}

// drain starts with the head of the queue, and ends when that is empty.
func (o *outlet) drain(d datagram) {
	for b, more := &o.gateway.backlog, true; more; {
		o.pace(d)
		b.mu.Lock()
		b.remove(d)
		o.queue[0] = datagram{}
		if o.queue = o.queue[1:]; len(o.queue) > 0 {
			d = o.queue[0]
		} else {
			more = false
		}
		b.mu.Unlock()
	}
}

func (o *outlet) pace(d datagram) {
	g, f := o.gateway, o.flow
	err := f.ctx.Err()
	if err == nil {
		err = g.engagement.Meter.Follow(f.ctx, g.who.GetSandbox(), meter.Packets, meter.PacketsIn(d.size), g.engagement.Changed, o.budgets)
	}
	if err == nil {
		err = g.engagement.Meter.Spend(f.ctx, o.budgets(), d.size)
	}
	exhausted, capped := errors.AsType[*meter.Exhausted](err)
	switch {
	case capped:
		g.recordFlow(f.attempt, policy.Decision{Channel: f.channel, Verdict: policy.Deny, Reason: exhausted.Error()}, g.engagement.Policy().Version)
		g.link.send(d.ReplyError(packet.Prohibited(d.Dst)))
	case err != nil || !g.flowing(f):
		// A flow that was cut or answered has been recorded as that.
		if errors.Is(context.Cause(f.ctx), errSilent) {
			g.recordShed(f.attempt, errBacklog)
		}
	case o.vet == nil || d.vetted == g.engagement.Policy() || o.vet(d.IP):
		g.flows.touch(f)
		o.transmit(d)
	}
}

func (o *outlet) transmit(d datagram) {
	if err := o.send(d.IP); err == nil {
		o.flow.sent.Add(uint64(d.size))
	} else if o.flow.ctx.Err() == nil { // Otherwise its socket had just been closed.
		o.gateway.failed(o.flow, d.IP, err)
	}
}
