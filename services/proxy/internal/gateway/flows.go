package gateway

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/packet"
)

// Limits for one VM.
const (
	// MaxProbes bounds the dials that have had no answer, with the UDP and ICMP exchanges.
	MaxProbes = 4096
	// MaxConnections bounds the TCP connections that were answered.
	MaxConnections = 4096
	// probeGrace is how long a probe keeps its place when places are short. Scanners have given up
	// on it by then, so ending it changes no result.
	probeGrace = 2 * time.Second
)

var (
	errProbes      = fmt.Errorf("the sandbox has %d unanswered probes already", MaxProbes)
	errConnections = fmt.Errorf("the sandbox has %d connections already", MaxConnections)
	errCut         = mediate.ErrCut
	errReplaced    = errors.New("the guest has used its port again")
	errSilent      = errors.New("nothing answered")
)

type flowKey struct {
	protocol uint8
	source   uint16
	dst      netip.AddrPort
}

func keyOf(p packet.IP) flowKey {
	source, port := p.Ports()
	return flowKey{p.Protocol, source, netip.AddrPortFrom(p.Dst, port)}
}

// A flow is an exchange that policy allowed. Cancelling it closes its sockets.
type flow struct {
	attempt
	key     flowKey
	kind    policy.Protocol
	place   policy.Place
	way     policy.Way
	first   packet.IP
	channel policy.Channel
	version uint32
	ctx     context.Context //nolint:containedctx // A flow is a lifetime.
	cancel  context.CancelCauseFunc

	sent, received atomic.Uint64
	// bounced means that an ICMP error came back.
	bounced atomic.Bool
	// quic means that it has carried the opening of a QUIC connection.
	quic atomic.Bool
	// repeated means that the guest has sent its SYN again.
	repeated atomic.Bool
	// forward relays a later UDP or ICMP packet. It is set once the flow's socket is open.
	forward atomic.Pointer[func(packet.IP)]
	// handshake brings a TCP flow the stack's side of its connection.
	handshake chan *tcp.ForwarderRequest
	// session reads a TCP flow's content, once the guest has been answered.
	session atomic.Pointer[mediate.Session]

	// Guarded by the table's lock.
	probe     *list.Element
	active    time.Time
	connected bool
}

func (f *flow) judgeAgain(current *policy.Engagement) policy.Decision {
	asked := f.asked(f.kind)
	if f.quic.Load() {
		asked.Content, asked.Why = policy.QUIC, "it is QUIC"
	}
	return policy.Decide(current, asked)
}

// wayBy returns the Way by which a policy reaches the flow's address. It names no network for a flow to a
// place, or to a synthetic address, whose session knows the ways of its own connections.
func (f *flow) wayBy(current *policy.Engagement) policy.Way {
	if f.via != "" || f.place.Kind != policy.Outside {
		return policy.Way{Seal: current.Site.Seal}
	}
	return current.Site.WayTo(f.addr)
}

// A flowTable is a VM's open flows.
type flowTable struct {
	mu          sync.Mutex
	byKey       map[flowKey]*flow
	probes      list.List // Of *flow, the least recently active first.
	connections int
	// displaced are connections that have given up their keys, or never had one, and have not ended yet.
	displaced []*flow
}

// add needs the lock.
func (t *flowTable) add(ctx context.Context, p packet.IP, a attempt) (*flow, error) {
	now := time.Now()
	if p.Protocol == packet.TCP && t.connections >= MaxConnections {
		return nil, errConnections
	}
	if t.probes.Len() >= MaxProbes {
		oldest, _ := t.probes.Front().Value.(*flow)
		if now.Sub(oldest.active) < probeGrace {
			return nil, errProbes
		}
		oldest.cancel(errSilent)
		t.unlist(oldest)
	}
	f := &flow{attempt: a, key: keyOf(p), kind: protocolOf(p), first: p.Header(), active: now}
	if p.Protocol == packet.TCP {
		f.handshake = make(chan *tcp.ForwarderRequest)
	}
	f.ctx, f.cancel = context.WithCancelCause(ctx)
	f.probe = t.probes.PushBack(f)
	if t.byKey == nil {
		t.byKey = map[flowKey]*flow{}
	}
	t.byKey[f.key] = f
	return f, nil
}

// unlist needs the lock.
func (t *flowTable) unlist(f *flow) {
	if t.byKey[f.key] == f {
		delete(t.byKey, f.key)
	} else {
		t.displaced = slices.DeleteFunc(t.displaced, func(other *flow) bool { return other == f })
	}
	if f.probe != nil {
		t.probes.Remove(f.probe)
	}
	if f.connected {
		t.connections--
	}
	f.probe, f.connected = nil, false
}

func (t *flowTable) remove(f *flow) {
	f.cancel(nil)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.unlist(f)
}

// giveWay frees the place of a connection that the guest has forgotten. A held request still waits.
func (t *flowTable) giveWay(f *flow) {
	if !f.session.Load().Holding() {
		f.cancel(errReplaced)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byKey[f.key] == f {
		delete(t.byKey, f.key)
		t.displaced = append(t.displaced, f)
	}
}

// connect counts a TCP flow that was answered as a connection, if there is room, and returns how many
// there are.
func (t *flowTable) connect(f *flow) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.probe == nil {
		return 0, errProbes // It had just lost its place.
	}
	if t.connections >= MaxConnections {
		return 0, errConnections
	}
	t.probes.Remove(f.probe)
	f.probe, f.connected = nil, true
	t.connections++
	return t.connections, nil
}

func (t *flowTable) find(key flowKey) (f *flow, connected bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f = t.byKey[key]
	return f, f != nil && f.connected
}

// touch notes activity on a UDP or ICMP flow.
func (t *flowTable) touch(f *flow) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if f.probe != nil {
		f.active = time.Now()
		t.probes.MoveToBack(f.probe)
	}
}

// endWhenIdle cancels a flow once it has had no activity for a while.
func (t *flowTable) endWhenIdle(f *flow, limit time.Duration) {
	for left := limit; left > 0 && wait.Sleep(f.ctx, left); {
		t.mu.Lock()
		left = limit - time.Since(f.active)
		t.mu.Unlock()
	}
	f.cancel(errSilent)
}

func (t *flowTable) all() []*flow {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.AppendSeq(slices.Clone(t.displaced), maps.Values(t.byKey))
}
