package engagement

import (
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Check reports whether a destination is a target, which does not depend on the time, and what the
// proxy would do with it now. What only another channel would pass or hold is no target.
func Check(e *policy.Engagement, destination string, now time.Time) (in bool, d policy.Decision) {
	to, err := scope.ParseDestination(destination)
	if err != nil {
		return false, policy.Decision{Verdict: policy.Deny, Reason: "it cannot be read: " + err.Error()}
	}
	d = decideTimeless(e, to)
	switch {
	case d.Verdict == policy.Deny:
		return false, d
	case d.Channel == policy.ChannelInternet:
		d.Verdict, d.Reason = policy.Hold, "not in scope; the internet channel would hold a request for a person"
		return false, d
	case d.Channel != policy.ChannelTarget:
		d.Reason = "not in scope, but a host of the " + string(d.Channel) + " channel"
		return false, d
	case d.Doubt == policy.DoubtExclusion:
		return false, d
	case d.Verdict == policy.Hold:
		d.Reason = "in scope, but it would be held: " + d.Reason
	}
	if current := policy.Decide(e, policy.FlowTo(to, now)); current.Verdict == policy.Deny {
		d.Verdict, d.Reason = policy.Deny, d.Reason+"; for now it is denied: "+current.Reason
	}
	return true, d
}

// Reaches reports whether a URL's host and port are in scope or on a listed channel, windows aside.
func Reaches(e *policy.Engagement, url string) bool {
	to, err := scope.ParseDestination(url)
	anywhere := *e
	anywhere.Site.Networks, to.Path = policy.AllPrivateNetworks(), ""
	d := decideTimeless(&anywhere, to)
	return err == nil && d.Allowed() && d.Channel != policy.ChannelInternet
}

// decideTimeless decides as before the expiry, and within a testing window.
func decideTimeless(e *policy.Engagement, to scope.Destination) policy.Decision {
	always := *e
	always.Windows = nil
	return policy.Decide(&always, policy.FlowTo(to, e.Expires.Add(-time.Second)))
}
