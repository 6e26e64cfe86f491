package recheck

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// EngagementIn returns the version of the engagement that an event holds, or nil.
func EngagementIn(e *firebreakv1.Event) *firebreakv1.Engagement {
	stored := &firebreakv1.Engagement{}
	if body := bodyNamed(e, "engagement"); body == nil || (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body.GetData(), stored) != nil {
		return nil
	}
	return stored
}

// Needs reports whether nothing could be rechecked without an event's body.
func Needs(e *firebreakv1.Event, body *firebreakv1.Body) bool {
	return body.GetName() == "engagement" && (e.GetKind() == "policy" || strings.HasPrefix(e.GetKind(), "engagement."))
}

func bodyNamed(e *firebreakv1.Event, name string) *firebreakv1.Body {
	for _, body := range e.GetBodies() {
		if body.GetName() == name {
			return body
		}
	}
	return nil
}

type version struct {
	policy *policy.Engagement
	// scrubs means that it has secrets, which the evidence has asterisks for.
	scrubs bool
}

func (c *Checker) adopt(e *firebreakv1.Event) {
	if c.versions[e.GetPolicyVersion()] != nil {
		return
	}
	stored := EngagementIn(e)
	compiled, err := engagement.Policy(stored)
	if stored == nil || err != nil {
		return
	}
	// The log has only the forbidden hosts that the version names, and not whether this is dev. The rest can only have denied more.
	compiled.Site.Networks = policy.AllPrivateNetworks()
	if len(c.versions) == maxVersions {
		delete(c.versions, slices.Min(slices.Collect(maps.Keys(c.versions))))
	}
	c.versions[e.GetPolicyVersion()] = &version{compiled, len(engagement.SecretsOf(stored)) > 0}
	for _, g := range stored.GetGrants() {
		c.stand(g, e.GetPolicyVersion())
	}
}

// An adoption is a proxy's taking up of a version, by the clock that stamps its traffic.
type adoption struct {
	version uint32
	at      time.Time
}

func (c *Checker) noteAdoption(e *firebreakv1.Event) {
	list, _ := c.adoptions.get(e.GetProducer())
	if len(list) == 0 || list[len(list)-1].version != e.GetPolicyVersion() {
		c.adoptions.put(e.GetProducer(), append(list[max(0, len(list)+1-maxVersions):], adoption{e.GetPolicyVersion(), e.GetTime().AsTime()}))
	}
}

// versionAt returns the one that an event's proxy had at an earlier time, and whether it has had no other since.
func (c *Checker) versionAt(e *firebreakv1.Event, then time.Time) (_ uint32, steady bool) {
	list, _ := c.adoptions.get(e.GetProducer())
	for i, a := range slices.Backward(list) {
		if !a.at.After(then) {
			return a.version, i == len(list)-1 && a.version == e.GetPolicyVersion() && then.After(a.at.Add(Slack))
		}
	}
	return e.GetPolicyVersion(), false
}

// IsStaging reports whether an event's sandbox stands for a staging target, which came through the forward proxy.
func IsStaging(sandbox string) bool { return strings.HasPrefix(sandbox, "staging-") }

// policyFor returns a version as it judged an event's origin.
func (c *Checker) policyFor(v *version, e *firebreakv1.Event, name scope.Name) *policy.Engagement {
	_, build := c.builds.get(e.GetSandbox())
	p := v.policy.As(policy.Origin{Replica: scope.Name(e.GetReplica()), Staging: IsStaging(e.GetSandbox()), Build: build})
	if e.GetChannel() == string(policy.ChannelListener) {
		p.Site.Callbacks = name // The listener's public domain is not in the log either.
	}
	return p
}

// timeless returns a policy without its windows, and a time before it expires.
func timeless(p *policy.Engagement) (*policy.Engagement, time.Time) {
	always := *p
	always.Windows = nil
	return &always, p.Expires.Add(-time.Second)
}

// maxInstants bounds the times that are tried in a long exchange: a day of a weekly window's minutes.
const maxInstants = 24 * 60

// whenOpen says whether a flow that a timeless policy passes could have passed at some time in a span.
func whenOpen(p *policy.Engagement, f policy.Flow, from, to time.Time) (Standing, string) {
	if from = from.Add(-Slack); len(p.Windows) == 0 && from.Before(p.Expires) {
		return "", ""
	}
	f = policy.Flow{Time: from, Protocol: f.Protocol, Addr: f.Addr, Port: f.Port, Names: f.Names, Via: f.Via}
	for range maxInstants {
		d := policy.Decide(p, f)
		if d.Verdict != policy.Deny {
			return "", ""
		}
		next := p.NextChange(f.Time)
		if !next.After(f.Time) || next.After(to) {
			return Bypass, d.Reason
		}
		f.Time = next
	}
	return Unknown, "it lasted too long to tell in which testing window it passed"
}

// maxNames is how many are kept for an address. A wildcard record gives one any number.
const maxNames = 128

// names are those that the log shows a proxy to have resolved to one address, the latest last. What is in
// list never changes, so it can be shared.
type names struct {
	list []scope.Name
	more bool
}

func (c *Checker) learn(addr netip.Addr, name scope.Name) {
	known, ok := c.names.get(addr)
	if !ok {
		known = &names{more: c.names.forgot}
		c.names.put(addr, known)
	}
	switch {
	case slices.Contains(known.list, name):
	case len(known.list) == maxNames:
		known.list, known.more = append(known.list[1:], name), true
	default:
		known.list = append(known.list, name)
	}
}

func (c *Checker) learnAnswer(e *firebreakv1.Event) {
	if e.GetVerdict() != string(policy.Allow) || e.GetChannel() != string(policy.ChannelTarget) {
		return
	}
	for _, answer := range e.GetDns().GetAnswers() {
		if addr, err := netip.ParseAddr(answer); err == nil {
			c.learn(addr, scope.Name(e.GetDestination()))
		}
	}
}

// namesOf returns an address's, and whether the proxy can have had no others.
func (c *Checker) namesOf(addr netip.Addr) (_ []scope.Name, all bool) {
	if known, ok := c.names.get(addr); ok {
		return known.list, !known.more && !c.holed
	}
	return nil, !c.names.forgot && !c.holed
}
