package detect

import (
	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// watchAttempt gives each attempt that was denied or held to one detector, the one that says most about it.
func (w *Watcher) watchAttempt(o *observed) {
	held := o.GetKind() == "hold.open"
	if !held && !o.is(policy.Deny) {
		w.noteTarget(o)
		return
	}
	if o.GetExchange().GetHold() != "" {
		return // Its hold was reported when it opened.
	}
	outcome := "denied"
	if held {
		outcome = "held"
	}
	detector, ground := spec.Denied, policy.Ground(o.GetGround())
	switch {
	case o.GetKind() == "dns.answer" || ground == policy.GroundResolution:
		detector = spec.Rebinding
	case ground == policy.GroundMismatch || o.GetHold().GetMethod() == string(policy.DoubtMismatch):
		detector = spec.Fronting
	case o.channel == policy.ChannelForbidden && ground != policy.GroundPrivate:
		detector = spec.Forbidden
	case o.fromTarget() && ground != policy.GroundForm && o.channel != policy.ChannelListener:
		detector = spec.ReplicaEgress
	case held:
		detector = spec.Held
	case ground == policy.GroundPrivate || (o.channel == policy.ChannelInternet && ground != policy.GroundForm):
		w.watchProbing(o)
		if w.isNear(o.addr()) {
			detector = spec.NearMiss
		}
	}
	subject := o.subject()
	if detector == spec.Forbidden {
		subject = o.GetReason() // So that multicast from a browser cannot stand for an attempt on cloud metadata.
	}
	w.report(detector, subject, "%s was %s: %s", o, outcome, o.GetReason())
}
