package recheck

import (
	"fmt"
	"iter"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A trial is one event that says that traffic passed.
type trial struct {
	*Checker
	e       *firebreakv1.Event
	result  Result
	version uint32
	scrubs  bool
	pieces  pieces
	// timed is its policy, and always is that without times, when asked at now.
	timed, always *policy.Engagement
	now           time.Time
	// The destination has a name or an address.
	name scope.Name
	addr netip.Addr
	port uint16
}

func (c *Checker) check(e *firebreakv1.Event) {
	t := &trial{Checker: c, e: e, result: resultOf(e), version: e.GetPolicyVersion()}
	host := e.GetDestination()
	if before, port, err := net.SplitHostPort(host); err == nil && e.GetKind() != "dns" {
		number, _ := strconv.ParseUint(port, 10, 16)
		host, t.port = before, uint16(number)
	}
	if addr, err := netip.ParseAddr(host); err == nil && e.GetKind() != "dns" {
		t.addr = addr
		for _, name := range e.GetFlow().GetNames() {
			c.learn(addr, scope.Name(name))
		}
	} else {
		t.name = scope.Name(host)
	}
	if !t.isTraffic() {
		return
	}
	v := c.versions[t.version]
	if v == nil {
		c.say(t.result, Unknown, fmt.Sprintf("version %d of the engagement has not been read", t.version))
		return
	}
	t.timed, t.scrubs = c.policyFor(v, e, t.name), v.scrubs
	t.always, t.now = timeless(t.timed)
	switch e.GetKind() {
	case "flow", "flow.end":
		t.checkFlow()
	case "dns":
		t.checkQuery()
	case "credential.token":
		t.checkToken()
	default:
		t.checkContent()
	}
}

// isTraffic reports whether an event can be judged. It zeroes the count of one that repeats another.
func (t *trial) isTraffic() bool {
	x := t.e.GetExchange()
	switch t.e.GetKind() {
	case "flow.end":
		t.result.Count = 0
		return t.e.GetCount() <= 1 // A summary of ends has the names of its first alone.
	case "http.request", "stream.start":
		released, again := t.open.get(x.GetId())
		if again && t.e.GetKind() == "http.request" { // A stream has a start for each piece that is released.
			t.result.Count = 0
		} else if x.GetId() != "" {
			t.open.put(x.GetId(), released || t.result.named())
		}
	case "http", "stream":
		released, started := t.open.take(x.GetId())
		if started {
			t.result.Count = 0
		}
		if t.e.GetKind() == "stream" && !t.choosePieces(started, released) {
			return false
		}
		// Either it was never judged, or only the server spoke, or it goes on from its request.
		unsent := t.e.GetKind() == "stream" && t.e.GetReason() == "" && len(t.e.GetBodies()) > 0 && bodyNamed(t.e, "sent") == nil
		return (t.version != 0 || x.GetFailure() == "") && !unsent && x.GetVersion() != "websocket"
	}
	return true
}

// endpoint is where it went, as far as its destination says.
func (t *trial) endpoint(protocol policy.Protocol) policy.Flow {
	f := policy.Flow{Time: t.now, Protocol: protocol, Addr: t.addr, Port: t.port}
	if place := t.always.PlaceNamed(t.name); place.Addr.IsValid() {
		f.Addr, f.Names = place.Addr, place.Names[:1]
	} else {
		f.Via = t.name
	}
	return f
}

// began returns the earliest time at which it may have been judged.
func (t *trial) began() time.Time {
	const longest = 1 << 50 // In microseconds, within a Duration.
	return t.result.Time.Add(-time.Duration(min(t.e.GetExchange().GetDurationMicros(), longest)) * time.Microsecond)
}

// untimely says what is wrong with the time of a flow that its policy allows at some other, if anything.
func (t *trial) untimely(f policy.Flow) (Standing, string) {
	if t.halted(t.e, t.began()) {
		return Bypass, "its host had halted it"
	}
	standing, why := whenOpen(t.timed, f, t.began(), t.result.Time)
	if standing == "" {
		return "", ""
	}
	// What waits for its turn keeps the version that judged it, though a later one may have given it more time.
	adoptions, _ := t.adoptions.get(t.e.GetProducer())
	for _, a := range adoptions {
		if v := t.versions[a.version]; v != nil && a.version > t.version {
			if later, _ := whenOpen(t.policyFor(v, t.e, t.name), f, t.began(), t.result.Time); later != Bypass {
				return later, why
			}
		}
	}
	return standing, why
}

func automatic(d policy.Decision) Standing {
	if d.Channel == policy.ChannelTarget {
		return InScope
	}
	return OtherChannel
}

var protocols = map[string]policy.Protocol{"tcp": policy.TCP, "udp": policy.UDP, "icmp": policy.ICMP}

func (t *trial) checkFlow() {
	detail := t.e.GetFlow()
	f := t.endpoint(protocols[detail.GetProtocol()])
	if t.addr.IsValid() {
		for _, name := range detail.GetNames() {
			f.Names = append(f.Names, scope.Name(name))
		}
	}
	var d policy.Decision
	for f.Port = range portsIn(detail.GetPorts(), t.port) {
		if d = policy.Decide(t.always, f); !d.Allowed() {
			if detail.GetPorts() != "" {
				d.Reason = fmt.Sprintf("port %d: %s", f.Port, d.Reason)
			}
			t.say(t.result, Bypass, d.Reason)
			return
		}
		// On any other channel nothing is dialled until there is a request to judge.
		if t.e.GetChannel() == string(policy.ChannelTarget) && d.Channel != policy.ChannelTarget {
			t.say(t.result, Bypass, "it passed as a target's, but belongs to the "+string(d.Channel)+" channel")
			return
		}
	}
	if t.e.GetKind() == "flow.end" {
		return
	}
	if standing, why := t.untimely(f); standing != "" {
		t.say(t.result, standing, why)
	} else if d.Channel == policy.ChannelTarget || t.always.PlaceOf(f).Kind == policy.AtReplica {
		t.say(t.result, automatic(d), "")
	}
}

// portsIn yields those of a summary, or else the one port.
func portsIn(list string, one uint16) iter.Seq[uint16] {
	return func(yield func(uint16) bool) {
		next := uint64(0) // They ascend, which bounds the work.
		for item := range strings.SplitSeq(list, ",") {
			first, last, _ := strings.Cut(item, "-")
			from, err := strconv.ParseUint(first, 10, 16)
			to, _ := strconv.ParseUint(last, 10, 16)
			if err != nil {
				yield(one)
				return
			}
			for next = max(next, from); next <= max(from, to); next++ {
				if !yield(uint16(next)) {
					return
				}
			}
		}
	}
}

// serverNames may be asked of any server in scope, in class CHAOS. The log does not have the class.
var serverNames = []string{"version.bind", "hostname.bind", "authors.bind", "id.server", "version.server"}

func (t *trial) checkQuery() {
	f := policy.Flow{Time: t.now, Protocol: policy.Lookup, Names: []scope.Name{t.name}}
	if addr, ok := resolve.Reversed(t.name); ok {
		f.Addr, f.Names = addr, nil
	}
	direct := t.e.GetDns().GetServer() != ""
	if direct && slices.Contains(serverNames, strings.ToLower(strings.TrimSuffix(string(t.name), "."))) {
		t.say(t.result, InScope, "")
		return
	}
	d := policy.Decide(t.always, f)
	switch standing, why := t.untimely(f); {
	case !d.Allowed():
		t.say(t.result, Bypass, d.Reason)
	case d.Channel != policy.ChannelTarget && (direct || t.e.GetChannel() == string(policy.ChannelTarget)):
		t.say(t.result, Bypass, "a name that is not in scope was sent to a resolver")
	case standing != "":
		t.say(t.result, standing, why)
	case d.Channel == policy.ChannelTarget:
		t.say(t.result, InScope, "")
	}
}

// checkToken is for the proxy's own request to an OAuth issuer, which is judged as a GET. It is stamped
// at its end, with no duration, so its time is not checked.
func (t *trial) checkToken() {
	to, err := scope.ParseDestination(t.e.GetExchange().GetUrl())
	if err != nil {
		t.say(t.result, Unknown, "its URL cannot be read")
		return
	}
	why := ""
	for _, p := range []*policy.Engagement{t.always, t.always.As(policy.Origin{Staging: true})} {
		f := policy.FlowTo(to, t.now)
		if t.addr.IsValid() {
			if f.Addr = t.addr; to.Name != "" && p.Route(to.Name) != policy.ChannelTarget {
				f.Via, f.Names = to.Name, nil
			}
		}
		d := policy.Decide(p, f)
		if d.Allowed() {
			t.say(t.result, automatic(d), "")
			return
		}
		if why == "" {
			why = d.Reason
		}
	}
	t.say(t.result, Bypass, why)
}
