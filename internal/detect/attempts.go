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
	ground := policy.Ground(o.GetGround())
	if o.GetExchange().GetHold() != "" && ground != policy.GroundResolution {
		return // Its hold was reported when it opened. But a name is resolved only once it has been approved.
	}
	outcome := "denied"
	if held {
		outcome = "held"
	}
	detector := spec.Denied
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
		if w.isNear(o.addr()) {
			detector = spec.NearMiss
		}
		if detector != spec.NearMiss || !w.isSweep(o) {
			w.watchProbing(o)
		}
	}
	subject := o.subject()
	if detector == spec.Forbidden {
		subject = o.GetReason() // So that multicast from a browser cannot stand for an attempt on cloud metadata.
	}
	w.report(detector, subject, "%s was %s: %s", o, outcome, o.GetReason())
}
