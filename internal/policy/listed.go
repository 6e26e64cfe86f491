package policy

import (
	"net/http"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Listed are the channels that an engagement gives hosts. A host that two list alike belongs to the first.
var Listed = []Channel{ChannelModel, ChannelTooling, ChannelDependency}

// Route returns the channel of a name: that of the narrowest rule about it. A tie goes to a listed
// channel, whose hosts are not to be attacked. Only a target's name gets its real address.
func (e *Engagement) Route(name scope.Name) Channel {
	if e.From.IsTarget() {
		if e.serviceFor(name, Flow{}) != nil {
			return ChannelService
		}
		return ChannelTargetEgress
	}
	route, narrowest := ChannelInternet, 0
	try := func(channel Channel, hosts scope.Set) {
		for rule := range hosts.ForName(name) {
			if n := rule.Narrowness(); n > narrowest {
				route, narrowest = channel, n
			}
		}
	}
	for _, channel := range Listed {
		try(channel, e.Channels[channel].Hosts)
	}
	try(ChannelTarget, e.Include)
	return route
}

// channelOf returns the channel of a sandbox's flow. What no other channel takes is the target's to judge.
func (e *Engagement) channelOf(f Flow) Channel {
	if f.Via != "" {
		return e.Route(f.Via)
	}
	if f.Protocol != TCP || !f.Addr.IsValid() {
		return ChannelTarget
	}
	scoped := false
	for rule := range rulesAbout(e.Include, f.Addr, f.Names) {
		if scoped = true; rule.CoversTCP(f.Port) && onPurpose(rule, f.Addr) {
			return ChannelTarget
		}
	}
	for _, channel := range Listed {
		for rule := range e.Channels[channel].Hosts.ForAddr(f.Addr) {
			if coversWeb(rule, f.Port) {
				return channel
			}
		}
	}
	if !scoped && (f.Port == 80 || f.Port == 443) {
		return ChannelInternet
	}
	return ChannelTarget
}

// coversWeb takes a host with no port for its two web ports.
func coversWeb(rule scope.Rule, port uint16) bool {
	return rule.CoversTCP(port) && (!rule.Whole() || port == 80 || port == 443)
}

// decideListed is for every channel that leads outside, but the target's. These carry only HTTP that
// has one reading, and where their terms say so, what is not HTTP at all.
func (e *Engagement) decideListed(channel Channel, terms *Terms, f Flow) Decision {
	unlisted := channel == ChannelInternet || channel == ChannelTargetEgress
	// A name never opens more of a private address than its listing does.
	listings := func(yield func(scope.Rule) bool) {
		for _, set := range []scope.Set{terms.Addresses, terms.Hosts} {
			for rule := range set.ForAddr(f.Addr) {
				if (f.Protocol == Lookup || rule.CoversTCP(f.Port)) && !yield(rule) {
					return
				}
			}
		}
	}
	if why := e.checkPrivate(f.Addr, listings); why != "" {
		return deny(ChannelForbidden, why).on(GroundPrivate)
	}
	d := Decision{Channel: channel, Verdict: Allow, Reason: "not in scope"}
	var hosts []scope.Rule
	if channel == ChannelTargetEgress {
		d.Reason = "no service of the target's"
	} else if !unlisted {
		d.Reason = "a host of the " + string(channel) + " channel"
		about := terms.Hosts.ForName(f.Via)
		if f.Via == "" {
			about = terms.Hosts.ForAddr(f.Addr)
		}
		hosts = slices.DeleteFunc(slices.Collect(about), func(rule scope.Rule) bool { return !coversWeb(rule, f.Port) })
	}
	switch {
	case terms.Mode == Deny && channel == ChannelInternet:
		return deny(channel, d.Reason)
	case terms.Mode == Deny && unlisted:
		return deny(channel, d.Reason+", and its other egress is set to deny")
	case terms.Mode == Deny:
		return deny(channel, d.Reason+", which is set to deny")
	case f.Protocol == Lookup:
		return d
	case f.Protocol != TCP && e.From.IsTarget():
		return deny(channel, d.Reason+"; only TCP can pass, since a packet cannot wait for a person")
	case f.Protocol != TCP || (!unlisted && len(hosts) == 0):
		return deny(channel, d.Reason+"; only HTTP to its listed ports can pass")
	case f.Content == Unseen:
		return d
	case f.Content == Opaque && e.From.IsTarget() && terms.Opaque != Deny:
		return e.decideOpaque(d, terms, hosts, f)
	case f.Content != HTTP:
		return deny(channel, strings.TrimPrefix(f.Why+"; the "+string(channel)+" channel takes only well-formed HTTP", "; "))
	}

	if f.Via == "" {
		f.Names = nil
	}
	claims := f.claims()
	agreed := f.agreed(claims)
	if agreed == (claim{}) {
		return deny(channel, "its DNS name, SNI and Host do not agree").on(GroundMismatch)
	}
	paths := pathsOf(f.Request)
	e.excludePaths(&d, f, claims, agreed, paths)
	if !unlisted && !slices.ContainsFunc(hosts, func(rule scope.Rule) bool { return rule.AllowsScheme(f.TLS) && coversAll(rule, paths) }) {
		return deny(channel, "only other URLs of this host are listed, as in "+hosts[0].String())
	}
	d.tighten(terms.Mode, "the "+string(channel)+" channel is manual")
	if unlisted {
		d.tighten(Hold, "the "+string(channel)+" channel is never automatic")
	}
	read := isSafe(f.Request) && f.Request.Method != http.MethodTrace && (f.Request.Method != http.MethodOptions || channel == ChannelDependency)
	if channel == ChannelTooling && isGitFetch(f.Request, paths) {
		read = true
	}
	listed := false
	for rule := range rulesAbout(terms.Paths, f.Addr, f.Names) {
		listed = listed || (rule.CoversTCP(f.Port) && coversAll(rule, paths))
	}
	if channel == ChannelModel {
		terms.judgeCall(&d, f, listed)
	}
	terms.judgeRequest(&d, f, paths, read || (listed && channel != ChannelModel))
	return d
}

// decideOpaque is for a target's stream to a host that may take one, such as a mail server.
func (e *Engagement) decideOpaque(d Decision, terms *Terms, hosts []scope.Rule, f Flow) Decision {
	if claims := f.claims(); len(claims) > 0 && f.agreed(claims) == (claim{}) {
		return deny(d.Channel, "its DNS name and SNI do not agree").on(GroundMismatch)
	}
	if len(hosts) > 0 && !slices.ContainsFunc(hosts, func(rule scope.Rule) bool { return !rule.IsWeb() }) {
		return deny(d.Channel, "it is not HTTP, and only URLs of this host are listed, as in "+hosts[0].String())
	}
	if len(hosts) == 0 {
		d.tighten(Hold, "the "+string(d.Channel)+" channel is never automatic")
	}
	d.tighten(terms.Mode, "the "+string(d.Channel)+" channel is manual")
	d.tighten(terms.Opaque, "it is not HTTP")
	return d
}

func isGitFetch(req *http1.Request, paths []scope.Path) bool {
	_, query := req.PathAndQuery()
	return req.Method == http.MethodPost && query == "" && len(paths) == 1 &&
		slices.Equal(req.Fields.All("Content-Type"), []string{"application/x-git-upload-pack-request"}) &&
		paths[0].All(func(path string) bool { return strings.HasSuffix(path, "/git-upload-pack") })
}
