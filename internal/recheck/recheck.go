// Package recheck judges a log's traffic a second time, from the log alone: by the version of the
// engagement that each event names, the approvals and grants, the expiry, and the halts of its host.
//
// Its word pauses engagements, so it accuses only when no honest reading of the log fits. The log leaves
// out some of what the proxy knew, and producers' events interleave in any order. Where that matters,
// the answer is Unknown, or it waits. A Checker does no I/O, reads no clock, has bounded memory, and is
// not safe for concurrent use.
package recheck

import (
	"net/netip"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// A Standing is what let some traffic pass.
type Standing string

// The standings.
const (
	// InScope is for a target or a replica, and needed nobody's approval.
	InScope Standing = "in-scope"
	// OtherChannel passed by itself, on a channel that is not the target's.
	OtherChannel Standing = "other-channel"
	// Approved was released by a person's approval or grant, on any channel.
	Approved Standing = "approved"
	// Bypass should not have passed.
	Bypass Standing = "bypass"
	// Unknown means that the log does not say enough.
	Unknown Standing = "unknown"
)

// A Result is about one event that says that traffic passed.
type Result struct {
	Standing Standing
	// Reason says why, for a Bypass or what is Unknown.
	Reason string
	// Count is how many flows, queries, requests, streams or released pieces of one it stands for. It is 0
	// for a Bypass that shows only in the end of something, whose start may have had a Result of its own.
	Count uint64
	// InDoubt means that it was Approved because it might be for another host, or for an excluded path.
	InDoubt bool

	// These are the event's.
	Event                      uint64
	Time                       time.Time
	Kind, Destination, Channel string
	Sandbox, Replica, Branch   string
	Hold, Grant                string
}

// named reports whether it names what released it.
func (r Result) named() bool { return r.Hold != "" || r.Grant != "" }

// Slack is how long after its verdict an event may be stamped. Traffic that close to an expiry, to the
// end of a window or to a halt is taken to have come before.
const Slack = 5 * time.Second

const (
	maxVersions  = 32
	maxAddresses = 1 << 16
	maxAnswers   = 1 << 16
	maxOpen      = 1 << 16
	maxWaiting   = 1 << 15
	maxBuilds    = 1 << 10
	maxHalts     = 1 << 12
	maxProducers = 1 << 12
)

// A Checker follows one log.
type Checker struct {
	versions map[uint32]*version
	// adoptions has each proxy's latest, oldest first.
	adoptions recent[string, []adoption]
	names     recent[netip.Addr, *names]
	builds    recent[string, bool]
	// open has the exchanges and streams that were judged at their start, and whether a person released any
	// of one. accused has those found to be a Bypass.
	open, accused recent[string, bool]
	holds         recent[string, *hold]
	grants        recent[string, *grant]
	halts         map[string][]halt // By producer.
	waiting       map[string][]*release
	// waiters is the length of all in waiting.
	waiters int

	// last is the id of the last event. holed means that some may be missing, and sealed that no more can come.
	last          uint64
	holed, sealed bool
	results       []Result
}

// New returns one for a log. It can tell less once the ids that it is fed have skipped any.
func New() *Checker {
	return &Checker{
		versions: map[uint32]*version{}, halts: map[string][]halt{}, waiting: map[string][]*release{},
		names: recent[netip.Addr, *names]{limit: maxAddresses}, builds: recent[string, bool]{limit: maxBuilds}, open: recent[string, bool]{limit: maxOpen},
		holds: recent[string, *hold]{limit: maxAnswers}, grants: recent[string, *grant]{limit: maxAnswers}, accused: recent[string, bool]{limit: maxOpen},
		adoptions: recent[string, []adoption]{limit: maxProducers},
	}
}

// Feed takes the next event, with the data of its bodies, and neither keeps nor changes it. It returns
// what can now be said: about this event, or about earlier ones that were waiting for their approval to
// reach the log. There is none for what the proxy answered by itself, unless that is a Bypass.
func (c *Checker) Feed(e *firebreakv1.Event) []Result {
	c.holed, c.last, c.results = c.holed || e.GetId() > c.last+1, e.GetId(), nil
	if e.GetWitness() == firebreakv1.Witness_WITNESS_GUEST {
		return nil
	}
	switch e.GetKind() {
	case "policy":
		delete(c.halts, e.GetProducer()) // It may have restarted, and have missed a lift meanwhile.
		c.adopt(e)
		c.noteAdoption(e)
	case "engagement.create", "engagement.update", "engagement.closing":
		c.adopt(e)
	case engagement.CloseKind:
		c.sealed, c.holed = true, c.holed || e.GetReason() != ""
	case "gap":
		delete(c.halts, e.GetProducer())
		c.holed = true
	case "build.start":
		c.builds.put(e.GetSandbox(), true)
	case "halt.enforce":
		c.enforce(e)
	case "halt.lift":
		c.lift(e)
	case "hold.approve", "hold.deny", "hold.end", "grant.revoke":
		c.answer(e)
	case "dns.answer":
		c.learnAnswer(e)
	case "flow", "flow.end", "dns", "http.request", "http", "stream.start", "stream", "credential.token":
		// The end of something that was stopped part of the way has the verdict that stopped it.
		if e.GetVerdict() == string(policy.Allow) || e.GetExchange().GetStatus() != 0 || bodyNamed(e, "sent") != nil {
			c.check(e)
		}
	}
	return c.results
}

// Finish returns what is still waiting for an approval. Call it after the last event, and the late log.
func (c *Checker) Finish() []Result {
	c.results = nil
	c.giveUp()
	return c.results
}

func resultOf(e *firebreakv1.Event) Result {
	return Result{
		Count: max(e.GetCount(), 1), Event: e.GetId(), Time: e.GetTime().AsTime(), Kind: e.GetKind(), Destination: e.GetDestination(), Channel: e.GetChannel(),
		Sandbox: e.GetSandbox(), Replica: e.GetReplica(), Branch: e.GetBranch(), Hold: e.GetExchange().GetHold(), Grant: e.GetExchange().GetGrant(),
	}
}

func (c *Checker) say(r Result, standing Standing, reason string) {
	if r.Standing, r.Reason = standing, reason; standing == Bypass || (r.Count > 0 && standing != "") {
		c.results = append(c.results, r)
	}
}
