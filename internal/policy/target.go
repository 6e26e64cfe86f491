package policy

import (
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// webPorts are those of a name's ports on which a shared front is likely, besides any that a URL names.
var webPorts = []uint16{80, 443, 8080, 8443}

const dedicatedHint = "; if its address serves nobody else, list the name in scope.dedicated"

// A cover is an inclusion that covers a flow's port, and the name that it does so by.
type cover struct {
	scope.Rule
	name scope.Name
	// dedicated means that the endpoint is the target's alone, whatever host is asked for there.
	dedicated bool
}

// covering returns the inclusions that cover a flow, or else why there are none.
func (e *Engagement) covering(f Flow) (found []cover, whyNot string) {
	whyNot = "not in scope"
	try := func(c cover) {
		if covers(c.Rule, f) {
			found = append(found, c)
		} else if len(found) == 0 {
			whyNot = "only other ports of this host are in scope, as in " + c.String()
		}
	}
	for rule := range e.Include.ForAddr(f.Addr) {
		if onPurpose(rule, f.Addr) {
			try(cover{Rule: rule, dedicated: true})
		}
	}
	if IsPrivate(f.Addr) && f.Protocol != Lookup {
		return found, whyNot // A name never opens more of a private address than its listing does.
	}
	for _, name := range f.Names {
		if e.Route(name) != ChannelTarget {
			continue
		}
		dedicated := false
		for rule := range e.Dedicated.ForName(name) {
			dedicated = dedicated || rule.CoversTCP(f.Port)
		}
		for rule := range e.Include.ForName(name) {
			try(cover{rule, name, dedicated})
		}
	}
	return found, whyNot
}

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

func (e *Engagement) decideTarget(f Flow) Decision {
	if f.Via != "" {
		return deny(ChannelTarget, "the name has been put in scope since it was resolved; resolve it again")
	}
	if why := e.checkPrivate(f.Addr, e.Include.ForAddr(f.Addr)); why != "" {
		return deny(ChannelForbidden, why).on(GroundPrivate)
	}
	found, whyNot := e.covering(f)
	if len(found) == 0 {
		return deny(ChannelInternet, whyNot)
	}
	return e.decideCovered(f, found)
}

// decideCovered is for a flow whose address and port are in scope.
func (e *Engagement) decideCovered(f Flow, found []cover) Decision {
	terms := e.terms(ChannelTarget)
	switch {
	case terms.Mode != Allow:
		return deny(ChannelTarget, "the target channel is set to deny")
	case f.Protocol != Lookup && !e.open(f.Time):
		return deny(ChannelTarget, "outside the engagement's testing windows")
	}
	d := Decision{Channel: ChannelTarget, Verdict: Allow, Reason: "in scope by " + found[0].String()}
	if f.Content != Unseen {
		e.judgeContent(&d, f, terms, found)
	}
	if f.Content == QUIC && !d.Allowed() {
		return deny(ChannelTarget, "QUIC cannot be read, and requests here must be; use TCP")
	}
	return d
}

func (e *Engagement) judgeContent(d *Decision, f Flow, terms *Terms, found []cover) {
	claims := f.claims()
	agreed := f.agreed(claims)
	e.excludeClaims(d, f, claims)
	// On a shared address, only the rules about the name that is asked for count.
	usable := slices.DeleteFunc(slices.Clone(found), func(c cover) bool { return !c.dedicated && c.name != agreed.name })
	shared := !slices.ContainsFunc(usable, func(c cover) bool { return c.dedicated })
	wholePort := func(list []cover) bool { return slices.ContainsFunc(list, func(c cover) bool { return !c.HasPath() }) }
	const mismatch = "its DNS name, SNI and Host do not agree" + dedicatedHint

	switch f.Content {
	case HTTP:
		paths := pathsOf(f.Request)
		e.excludePaths(d, f, claims, agreed, paths)
		if len(usable) == 0 {
			d.doubt(DoubtMismatch, mismatch)
			usable = found // An approval is about the host. It opens no other path.
		}
		if !slices.ContainsFunc(usable, func(c cover) bool { return coversAll(c.Rule, paths) }) {
			d.tighten(Deny, "only other paths of this host are in scope, as in "+usable[0].String())
		}
		terms.judgeRequest(d, f, paths, isSafe(f.Request))
	case Handshake, Hello:
		if len(usable) == 0 || (f.Content == Hello && f.ECH && shared) {
			d.doubt(DoubtRaw, mismatch)
		}
	case Opaque:
		d.tighten(terms.Opaque, "it is neither TLS nor HTTP")
		isWeb := slices.Contains(webPorts, f.Port) || slices.ContainsFunc(found, func(c cover) bool { return c.IsWeb() })
		switch {
		case !wholePort(found):
			d.tighten(Deny, "only some paths of this host are in scope, as in "+found[0].String())
		case shared && isWeb:
			d.doubt(DoubtRaw, "it is not HTTP, on the web port of a name whose address may be shared"+dedicatedHint)
		case len(usable) == 0 && f.SNI != "":
			d.doubt(DoubtMismatch, mismatch)
		}
	case Passthrough:
		const unread = "TLS passes through here unread"
		if d.tighten(terms.Opaque, unread); !e.PassesThrough(f) {
			d.tighten(Deny, "this endpoint is not listed for TLS passthrough")
		}
		if len(usable) == 0 || (f.ECH && shared) {
			d.doubt(DoubtMismatch, mismatch)
		} else if rule, ok := e.pathExclusion(f, agreed.name != "" && !f.ECH); ok {
			d.doubt(DoubtExclusion, unread+", and "+rule.String()+" is excluded")
		} else if !wholePort(usable) {
			d.doubt(DoubtExclusion, unread+", and only some paths are in scope")
		} else if f.ECH {
			if rule, ok := e.anyExclusion(f); ok {
				d.doubt(DoubtExclusion, "its ClientHello may hide a name, and "+rule.String()+" is excluded")
			}
		}
	default:
		d.Mutating = true
		d.tighten(terms.Mutating, f.Why+", so it may change something")
		if rule, ok := e.anyExclusion(f); ok {
			d.doubt(DoubtRaw, f.Why+", and "+rule.String()+" is excluded")
		}
		switch {
		case shared:
			d.doubt(DoubtRaw, f.Why+dedicatedHint)
		case !wholePort(slices.DeleteFunc(usable, func(c cover) bool { return !c.dedicated })):
			d.doubt(DoubtRaw, f.Why+", and only some paths are in scope")
		case slices.ContainsFunc(terms.Rules, Rule.stops):
			d.doubt(DoubtRaw, f.Why+", and one of the engagement's rules could apply")
		case f.Content != Raw && listed(e.Brokered, f):
			d.doubt(DoubtRaw, f.Why+", and a secret in the answer could not be scrubbed")
		}
	}
}

// listed reports whether a set has a flow's endpoint.
func listed(set scope.Set, f Flow) bool {
	for rule := range rulesAbout(set, f.Addr, f.Names) {
		if rule.CoversTCP(f.Port) {
			return true
		}
	}
	return false
}
