package engagement

import (
	"fmt"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/mistakes"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// maxCompared bounds the inclusions that are held against the exclusions, of which some have no index.
const maxCompared = 1000

// addNotices tells an engagement's owner where it may not do what it seems to say.
func addNotices(e *firebreakv1.Engagement) error {
	compiled, err := Policy(e)
	if err != nil {
		return err
	}
	added := 0
	note := func(format string, args ...any) {
		if added++; added <= mistakes.Shown {
			e.Notices = append(e.Notices, fmt.Sprintf(format, args...))
		}
	}
	for i, rule := range compiled.Include.Rules() {
		addrs := rule.Addresses()
		if kind := policy.Forbidden(addrs.From); addrs.From.IsValid() && kind != "" && kind == policy.Forbidden(addrs.To) {
			note("%s is %s, which no scope opens", rule, kind)
		}
		if name := rule.Name(); name != "" && compiled.Route(name) != policy.ChannelTarget {
			note("%s is a host of the %s channel, and so is not in scope", name, compiled.Route(name))
		}
		if rule.Name() == "" || i >= maxCompared {
			continue
		}
		for exclusion := range compiled.Exclude.ForName(rule.Name()) {
			if exclusion.Whole() {
				note("%s is included, but the exclusion %s wins", rule, exclusion)
				break
			}
		}
	}
	for _, c := range e.GetCredentials() {
		peer, _ := scope.ParseDestination(c.GetHost())
		switch place := compiled.As(policy.Origin{Staging: true}).PlaceNamed(peer.Name); {
		case place.Kind == policy.AtReplica:
			note("the credential %s is for a replica, which is a guest and is never given a secret; seed it with an account for tests", c.GetName())
		case slices.Contains(CredentialsFor(e, true), c):
		case !Reaches(compiled, c.GetHost()):
			note("the credential %s is for %s, which no channel reaches", c.GetName(), c.GetHost())
		}
		if peer.TLS && compiled.PassesThrough(policy.FlowTo(peer, time.Time{})) {
			note("the credential %s is for %s, whose TLS passes through unread, so it is never sent", c.GetName(), c.GetHost())
		}
		if url := c.GetOauth().GetTokenUrl(); url != "" && !Reaches(compiled, url) {
			note("the credential %s can get no token: list the host of %s in scope, or as a dependency", c.GetName(), url)
		}
	}
	noteModel(e, note)
	outside := len(compiled.Include.Rules()) > 0
	if !outside && len(compiled.Replicas) == 0 {
		e.Notices = append(e.Notices, "the scope is empty, so no target is reachable")
		return nil
	}
	if e.GetName() == "" { // A scope file alone has no terms.
		return nil
	}
	if compiled.Channels[policy.ChannelTarget].Mutating == policy.Hold {
		e.Notices = append(e.Notices, "requests that may change a target wait for `firebreak holds approve`")
	}
	switch {
	case !outside:
	case e.GetStaging().GetProxySecret() != "":
		e.Notices = append(e.Notices, "the target's own egress is mediated only as far as it uses the forward proxy")
	case len(compiled.Replicas) > 0:
		e.Notices = append(e.Notices, "the egress of targets that are not replicas is unmediated")
	default:
		e.Notices = append(e.Notices, "the target's own egress is unmediated")
	}
	return nil
}
