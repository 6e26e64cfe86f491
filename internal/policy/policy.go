// Package policy decides what may leave a guest. Decide is a pure function: the proxy, the CLI and
// the tests all call it, and nothing else makes that decision.
package policy

import (
	"iter"
	"net/netip"
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An Engagement is all that a decision depends on. The zero Engagement allows nothing.
type Engagement struct {
	Version          uint32
	Expires          time.Time
	Include, Exclude scope.Set
	// Dedicated are names whose addresses serve nobody else. Passthrough are endpoints whose TLS is
	// not terminated, and Brokered those that a credential is bound to.
	Dedicated, Passthrough, Brokered scope.Set
	// Windows, if there are any, are when targets may be reached.
	Windows  []Window
	Channels map[Channel]Terms
	Limits   Limits
	Pins     []Pin
	Replicas []Replica
	Services []Service
	Site     Site
	// Forbidden are the hosts that it lists and that the platform forbade when this version was made. They
	// stay forbidden until the next version, whatever Site says by then.
	Forbidden scope.Set
	// From is whose traffic it judges.
	From Origin
}

// A Site is what the platform, as opposed to the tenant, says about addresses.
type Site struct {
	// Own are the addresses of our hosts and services.
	Own []netip.Prefix
	// Networks are the private ranges that any tenant may list, as under dev. Given are the tenant's own.
	Networks []netip.Prefix
	Given    []Network
	// Forbidden are the hosts that the platform closes to every tenant.
	Forbidden scope.Set
	// Callbacks is the domain under which the listener faces a network, if it does.
	Callbacks scope.Name
	// Seal, if set, is the network that takes the place of the host's. It bears on no decision.
	Seal Seal
}

// Verdict is what happens to a flow.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	Hold  Verdict = "hold"
	Deny  Verdict = "deny"
)

// A Decision is the answer about one flow. Reason leaves out the address and port, so that like
// attempts can be counted together.
type Decision struct {
	Channel Channel
	Verdict Verdict
	Reason  string
	// Ground is set in some denials.
	Ground Ground
	// Mutating means that it may change something.
	Mutating bool
	// Doubt, in a hold, is why its method does not describe it. No grant for a method releases it.
	Doubt Doubt
	// FromTarget means that it is about a replica's or a staging target's traffic.
	FromTarget bool
}

// Allowed reports whether the flow may pass.
func (d Decision) Allowed() bool { return d.Verdict == Allow }

func deny(channel Channel, reason string) Decision {
	return Decision{Channel: channel, Verdict: Deny, Reason: reason}
}

// tighten changes the decision only to a stricter one.
func (d *Decision) tighten(verdict Verdict, reason string) {
	switch {
	case verdict == Allow || d.Verdict == Deny || d.Verdict == verdict:
	case verdict == Hold:
		d.Verdict, d.Reason = Hold, reason
	default:
		d.Verdict, d.Reason, d.Doubt = Deny, reason, ""
	}
}

// doubt holds what is not denied. The first doubt is the one that is named.
func (d *Decision) doubt(doubt Doubt, reason string) {
	if d.Verdict != Deny && d.Doubt == "" {
		d.Verdict, d.Doubt, d.Reason = Hold, doubt, reason
	}
}

// Decide judges one flow. The checks run from those that nothing can override to those that the
// engagement controls, and whatever is left is denied.
func Decide(e *Engagement, f Flow) Decision {
	d := e.decide(f)
	if len(e.Site.Given) > 0 && d.Verdict != Deny && e.PlaceOf(f).Kind == Outside {
		if why := e.Site.unserved(f.Addr, append([]scope.Name{f.Via}, f.Names...)); why != "" {
			d = deny(ChannelForbidden, why).on(GroundPrivate)
		}
	}
	if e.From.Build && d.Verdict != Deny && d.Channel != ChannelTooling {
		return deny(d.Channel, "a template's set-up may use the tooling channel alone")
	}
	d.FromTarget = e.From.IsTarget()
	return d
}

func (e *Engagement) decide(f Flow) Decision {
	place := e.PlaceOf(f)
	if f.Addr.IsValid() && place.Kind == Outside {
		if why := e.Site.closed(f.Addr); why != "" {
			return deny(ChannelForbidden, why)
		}
	}
	if place.Kind == Outside && (forbids(e.Site.Forbidden, f) || forbids(e.Forbidden, f)) {
		return deny(ChannelForbidden, byPlatform)
	}
	if !f.Time.Before(e.Expires) {
		return deny(ChannelInternet, "the engagement has expired")
	}
	if f.Protocol == Other {
		return deny(ChannelInternet, "only TCP, UDP and ICMP echo and timestamp are relayed")
	}
	if f.Content == HTTP && f.Request == nil {
		return deny(ChannelInternet, "there is no request to judge")
	}
	switch {
	case place.Kind != Outside:
		f.Names = place.Names
	case f.Via != "":
		f.Names = []scope.Name{f.Via}
	case !f.Addr.IsValid() && len(f.Names) == 1 && e.Route(f.Names[0]) != ChannelTarget:
		f.Via = f.Names[0]
	}

	for rule := range rulesAbout(e.Exclude, f.Addr, slices.Concat(f.Names, f.Aliases)) {
		// Unlike an inclusion, an excluded URL also takes the UDP port: HTTP/3 would reach it there.
		if rule.Whole() || (f.hasPort() && rule.CoversTCP(f.Port) && !rule.HasPath()) {
			return deny(ChannelTarget, "excluded by "+rule.String())
		}
	}
	switch {
	case place.Kind != Outside:
		return e.decidePlace(place, f)
	case slices.ContainsFunc(f.Names, func(name scope.Name) bool { return isUnder(name, guestnet.Domain) }):
		return deny(ChannelForbidden, "forbidden: Firebreak has no such name")
	case e.From.IsTarget():
		return e.decideEgress(f)
	}
	if channel := e.channelOf(f); channel != ChannelTarget {
		return e.decideListed(channel, e.terms(channel), f)
	}
	return e.decideTarget(f)
}

// rulesAbout yields the rules that match an address or one of its names.
func rulesAbout(set scope.Set, addr netip.Addr, names []scope.Name) iter.Seq[scope.Rule] {
	return func(yield func(scope.Rule) bool) {
		for rule := range set.ForAddr(addr) {
			if !yield(rule) {
				return
			}
		}
		for _, name := range names {
			for rule := range set.ForName(name) {
				if !yield(rule) {
					return
				}
			}
		}
	}
}
