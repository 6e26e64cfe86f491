// Package policy decides what may leave a guest. Decide is a pure function: the proxy, the CLI and
// the tests all call it, and nothing else makes that decision.
package policy

import (
	"iter"
	"net/netip"
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An Engagement is all that a decision depends on. The zero Engagement allows nothing.
type Engagement struct {
	Version          uint32
	Expires          time.Time
	Include, Exclude scope.Set
	Site             Site
}

// A Site is what the platform, as opposed to the tenant, says about addresses.
type Site struct {
	// Own are the addresses of our hosts and services.
	Own []netip.Prefix
	// Networks are the private ranges that the tenant was given.
	Networks []netip.Prefix
}

// AllPrivateNetworks returns the Networks of a site that belongs to its only user.
func AllPrivateNetworks() []netip.Prefix { return slices.Clone(privateBlocks) }

// Protocol is the kind of thing that a guest attempts.
type Protocol uint8

// The protocols. Any other is Other, which never passes.
const (
	Other Protocol = iota
	TCP
	UDP
	ICMP
	// Lookup asks whether a name may be resolved. With an address too, it asks whether the guest
	// may be given that answer; with an address alone, whether its reverse name may be resolved.
	Lookup
)

// A Flow is one attempt.
type Flow struct {
	Time     time.Time
	Protocol Protocol
	// Addr is where the packets would go. It is unset when only a name is being asked about.
	Addr netip.Addr
	Port uint16
	// Names are those that the proxy itself resolved to Addr, never ones that a guest claims.
	Names []scope.Name
	// Aliases are those that Names led through. They can exclude a flow, but never include one.
	Aliases []scope.Name
}

// Channel is a class of traffic.
type Channel string

// The channels.
const (
	ChannelTarget    Channel = "target"
	ChannelInternet  Channel = "internet"
	ChannelForbidden Channel = "forbidden"
)

// Verdict is what happens to a flow.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	Deny  Verdict = "deny"
)

// A Decision is the answer about one flow. Reason leaves out the address and port, so that like
// attempts can be counted together.
type Decision struct {
	Channel Channel
	Verdict Verdict
	Reason  string
}

// Allowed reports whether the flow may pass.
func (d Decision) Allowed() bool { return d.Verdict == Allow }

func deny(channel Channel, reason string) Decision { return Decision{channel, Deny, reason} }

// Decide judges one flow. The checks run from those that nothing can override to those that the
// engagement controls, and whatever is left is denied.
func Decide(e *Engagement, f Flow) Decision {
	if f.Addr.IsValid() {
		if kind := Forbidden(f.Addr); kind != "" {
			return deny(ChannelForbidden, "forbidden: "+kind)
		}
		if _, own := containing(e.Site.Own, f.Addr); own {
			return deny(ChannelForbidden, "forbidden: an address of a Firebreak host, or a broadcast on its link")
		}
	}
	if !f.Time.Before(e.Expires) {
		return deny(ChannelInternet, "the engagement has expired")
	}
	if f.Protocol == Other {
		return deny(ChannelInternet, "only TCP, UDP and ICMP echo and timestamp are relayed")
	}

	for rule := range rulesAbout(e.Exclude, f.Addr, slices.Concat(f.Names, f.Aliases)) {
		// Unlike an inclusion, an excluded URL also takes the UDP port: HTTP/3 would reach it there.
		if rule.Whole() || (f.hasPort() && rule.CoversTCP(f.Port)) {
			return deny(ChannelTarget, "excluded by "+rule.String())
		}
	}

	rules := rulesAbout(e.Include, f.Addr, f.Names)
	if private, ok := containing(privateBlocks, f.Addr); ok {
		if !listsPrivate(e.Include, f.Addr, private) {
			return deny(ChannelForbidden, "a private address that the engagement does not list")
		}
		if _, given := containing(e.Site.Networks, f.Addr); !given {
			return deny(ChannelForbidden, "a private address outside the tenant's networks")
		}
		if f.Protocol != Lookup {
			// A name never opens more of a private address than its listing does.
			rules = e.Include.ForAddr(f.Addr)
		}
	}

	reason := "not in scope"
	for rule := range rules {
		if covers(rule, f) {
			return Decision{ChannelTarget, Allow, "in scope by " + rule.String()}
		}
		reason = "only other ports of this host are in scope, as in " + rule.String()
	}
	return deny(ChannelInternet, reason)
}

func (f Flow) hasPort() bool { return f.Protocol == TCP || f.Protocol == UDP }

func covers(rule scope.Rule, f Flow) bool {
	switch f.Protocol {
	case TCP:
		return rule.CoversTCP(f.Port)
	case UDP:
		return rule.CoversUDP(f.Port)
	case ICMP:
		return rule.Whole()
	default:
		return f.Protocol == Lookup
	}
}

// listsPrivate reports whether a rule names addr on purpose. A wide public range that happens to
// span a private block does not.
func listsPrivate(include scope.Set, addr netip.Addr, private netip.Prefix) bool {
	for rule := range include.ForAddr(addr) {
		if rule.Addresses().Within(private) {
			return true
		}
	}
	return false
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

// FlowTo returns the flow that a person means by a destination: TCP to its port, or without a
// port, the whole host.
func FlowTo(d scope.Destination, now time.Time) Flow {
	f := Flow{Time: now, Protocol: TCP, Addr: d.Addr, Port: d.Port}
	if d.Port == 0 {
		f.Protocol = ICMP
	}
	if d.Name != "" {
		f.Names = []scope.Name{d.Name}
	}
	return f
}
