package gateway

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

const (
	// singles is how many like attempts in a burst get an event each. The rest are summarised.
	singles = 16
	// summaryDelay is how long a summary gathers. With the spool's own delay it stays under 100 ms.
	summaryDelay = 50 * time.Millisecond
	burstLife    = time.Second
	maxBursts    = 16384

	verdictShed = "shed"
)

// A Recorder writes one VM's traffic to the evidence. It counts repeats into summaries with exact
// totals, one for each address, and keeps tallies for the commands that are running.
type Recorder struct {
	who *meshv1.Attachment
	log mediate.Standing
	// overruns counts frames that were lost before they could be read.
	overruns func() uint64
	serving  serving

	mu       sync.Mutex
	bursts   map[burstKey]*burst
	flushing bool // A flush is scheduled.
	tallies  map[string]*tally
	stall    *firebreakv1.Event
}

type burstKey struct {
	kind, host, detail, verdict, reason string
	version                             uint32
}

type burst struct {
	seen    int
	last    time.Time
	summary *firebreakv1.Event
	ports   []uint16
}

func newRecorder(who *meshv1.Attachment, log mediate.Standing, overruns func() uint64) *Recorder {
	return &Recorder{who: who, log: log, overruns: overruns, bursts: map[burstKey]*burst{}, tallies: map[string]*tally{}}
}

func judged(e *firebreakv1.Event, d policy.Decision, version uint32) *firebreakv1.Event {
	e.Verdict, e.Channel, e.Reason, e.PolicyVersion = string(d.Verdict), string(d.Channel), strings.ToValidUTF8(d.Reason, "?"), version
	e.Ground = string(d.Ground)
	return e
}

func (r *Recorder) recordFlow(a attempt, d policy.Decision, version uint32) {
	r.record(judged(a.event("flow"), d, version), a.host(), a.protocol, a.port)
}

func (r *Recorder) recordShed(a attempt, why error) {
	if errno, ok := errors.AsType[syscall.Errno](why); ok {
		why = fmt.Errorf("the host could not send it: %w", errno) // Without the port, so that repeats are alike.
	}
	e := a.event("flow")
	e.Verdict, e.Channel, e.Reason = verdictShed, string(policy.ChannelTarget), why.Error()
	r.record(e, a.host(), a.protocol, a.port)
}

func (r *Recorder) recordQuery(kind string, name scope.Name, detail *firebreakv1.DNSDetail, d policy.Decision, version uint32) {
	e := &firebreakv1.Event{Kind: kind, Destination: string(name), Serving: r.serving.now(), Detail: &firebreakv1.Event_Dns{Dns: detail}}
	r.record(judged(e, d, version), string(name), fmt.Sprint(detail.GetType(), detail.GetServer(), detail.GetRcode(), detail.GetAnswers()), 0)
}

func (r *Recorder) recordEnd(f *flow, result outcome) {
	e := judged(f.event("flow.end"), policy.Decision{Channel: f.channel, Verdict: policy.Allow}, f.version)
	detail := e.GetFlow()
	detail.Outcome, detail.BytesSent, detail.BytesReceived = string(result), f.sent.Load(), f.received.Load()
	if result == refused || result == unreachable || result == silent {
		r.record(e, f.host(), f.protocol+" "+string(result), f.port)
		return
	}
	// A flow that reached something always has an event of its own.
	e.Count = 1
	r.emit(e)
}

// recordStall counts a probe dropped during a stall. It is written once traffic flows again, since
// there may be no room before.
func (r *Recorder) recordStall(why error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.stall == nil {
		r.stall = &firebreakv1.Event{Kind: "stall", Verdict: verdictShed, Reason: status.Convert(why).Message(), Time: timestamppb.Now()}
	}
	r.stall.Count++
	for _, t := range r.tallies {
		t.shed++
	}
}

func (r *Recorder) emit(e *firebreakv1.Event) {
	e.Sandbox, e.Branch, e.Replica = r.who.GetSandbox(), r.who.GetBranch(), r.who.GetReplica()
	r.log.Append(e)
}

func (r *Recorder) record(e *firebreakv1.Event, host, detail string, port uint16) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.emitStall()
	for _, t := range r.tallies {
		t.count(host, e)
	}
	e.Count, e.Time = 1, timestamppb.Now()

	key := burstKey{e.GetKind(), host, detail, e.GetVerdict(), e.GetReason(), e.GetPolicyVersion()}
	b := r.bursts[key]
	if b == nil {
		if b = new(burst); len(r.bursts) < maxBursts {
			r.bursts[key] = b
		}
	}
	b.seen++
	b.last = time.Now()
	switch {
	case b.seen <= singles:
		r.emit(e)
	case b.summary == nil:
		b.summary, b.ports = e, append(b.ports[:0], port)
	default:
		b.summary.Count++
		b.summary.Destination, b.ports = host, append(b.ports, port)
		for _, id := range e.GetServing() {
			if ids := b.summary.GetServing(); len(ids) < maxServing && !slices.Contains(ids, id) {
				b.summary.Serving = append(slices.Clip(ids), id)
			}
		}
		if flow := b.summary.GetFlow(); flow != nil {
			flow.BytesSent += e.GetFlow().GetBytesSent()
			flow.BytesReceived += e.GetFlow().GetBytesReceived()
		}
	}
	r.scheduleFlush()
}

// scheduleFlush, emitStall and emitSummaries need the lock. An idle VM has no timer.
func (r *Recorder) scheduleFlush() {
	if !r.flushing && len(r.bursts) > 0 {
		r.flushing = true
		time.AfterFunc(summaryDelay, func() {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.flushing = false
			r.emitSummaries()
			r.scheduleFlush()
		})
	}
}

func (r *Recorder) emitStall() {
	if r.stall != nil {
		r.emit(r.stall)
		r.stall = nil
	}
}

func (r *Recorder) emitSummaries() {
	if lost := r.overruns(); lost > 0 {
		r.emit(&firebreakv1.Event{Kind: "stall", Verdict: verdictShed, Count: lost, Reason: "the sandbox sent frames faster than the proxy could read them"})
		for _, t := range r.tallies {
			t.shed += lost
		}
	}
	for key, b := range r.bursts {
		if e := b.summary; e != nil {
			if flow := e.GetFlow(); flow != nil && e.GetCount() > 1 && slices.Max(b.ports) > 0 {
				flow.Ports = scope.PortsOf(b.ports...).String()
			}
			r.emit(e)
			b.summary = nil
		}
		if time.Since(b.last) > burstLife {
			delete(r.bursts, key)
		}
	}
}

// Flush writes what is being gathered.
func (r *Recorder) Flush() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.emitStall()
	r.emitSummaries()
}
