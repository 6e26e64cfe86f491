package policy

import (
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// decidePlace is for what Firebreak runs itself.
func (e *Engagement) decidePlace(p Place, f Flow) Decision {
	switch {
	case p.Kind == AtReplica && f.Via != "":
		return deny(ChannelTarget, "the name is a replica's, which has an address of its own; resolve it again")
	case p.Kind == AtReplica && e.From.IsTarget():
		return e.decidePeer(p.replica, f)
	case p.Kind == AtReplica:
		return e.decideReplica(p.replica, f)
	case p.Kind == AtBoard && e.From.IsTarget():
		return deny(ChannelForbidden, "forbidden: the board is for sandboxes")
	case p.Kind == AtBoard:
		return e.terms(ChannelBoard).decideOwn(Decision{Channel: ChannelBoard, Reason: "the message board"}, f, f.Port == 80 || f.Port == 443)
	case p.Kind == AtCollector:
		return e.decideCollector(f)
	case p.Kind == AtListener:
		return e.decideListener(f)
	}
	service := e.serviceFor(p.Names[0], f)
	if e.terms(ChannelService).Mode != Allow {
		return deny(ChannelService, "the service channel is set to deny")
	}
	return service.decideOwn(Decision{Channel: ChannelService, Reason: "the virtual service " + service.Host.String()}, f, coversWeb(service.Host, f.Port))
}

// decideReplica is for a sandbox's traffic. A replica is the target's alone, whatever host is asked for.
func (e *Engagement) decideReplica(r *Replica, f Flow) Decision {
	declared := len(r.TCP)+len(r.UDP) > 0
	if f.hasPort() {
		declared = (f.Protocol == TCP && slices.Contains(r.TCP, f.Port)) || (f.Protocol == UDP && slices.Contains(r.UDP, f.Port))
	}
	if !declared {
		return deny(ChannelTarget, "only the declared ports of the replica "+string(r.Names[0])+" are in scope")
	}
	return e.decideCovered(f, []cover{{Rule: r.Rule, name: r.Names[0], dedicated: true}})
}

// decidePeer is for what replicas say to each other. That is the target's own business, so any content passes.
func (e *Engagement) decidePeer(to *Replica, f Flow) Decision {
	from := e.PlaceNamed(e.From.Replica).replica
	switch {
	case from == nil || (from != to && !slices.ContainsFunc(from.Peers, func(peer scope.Name) bool { return slices.Contains(to.Names, peer) })):
		return deny(ChannelForbidden, "forbidden: the replica "+string(to.Names[0])+" is not one of its peers")
	case e.terms(ChannelService).Mode != Allow:
		return deny(ChannelService, "the service channel is set to deny")
	}
	return Decision{Channel: ChannelService, Verdict: Allow, Reason: "a peer"}
}

// decideListener takes any bytes on any port, since a callback is whatever a flaw makes of it, and a
// sandbox may answer one.
func (e *Engagement) decideListener(f Flow) Decision {
	terms, d := e.terms(ChannelListener), Decision{Channel: ChannelListener, Verdict: Allow, Reason: "the listener"}
	if f.Content == Unseen || f.Content == HTTP {
		d = terms.decideOwn(d, f, true)
		// A sandbox attaches by any other port, or by an upgrade, and its bytes then reach a target whatever their form.
		if f.Content == HTTP && !e.From.IsTarget() && ((f.Port != 80 && f.Port != 443) || f.Request.WebSocket) {
			d.tighten(terms.Opaque, "it may attach to a connection")
		}
		return d
	}
	d.tighten(terms.Mode, "the listener channel is "+modeNames[terms.Mode])
	if d.tighten(terms.Opaque, "it is not well-formed HTTP"); f.Content != Opaque && slices.ContainsFunc(terms.Rules, Rule.stops) {
		d.doubt(DoubtRaw, f.Why+", and one of the engagement's rules could apply")
	}
	return d
}

var modeNames = map[Verdict]string{Hold: "manual", Deny: "set to deny"}

// decideOwn is for HTTP that the listener serves. No Host can take it anywhere else, so none need agree.
// d has the channel, and what the place is called.
func (t *Terms) decideOwn(d Decision, f Flow, isItsPort bool) Decision {
	switch d.Verdict = Allow; {
	case t.Mode == Deny:
		return deny(d.Channel, d.Reason+" is set to deny")
	case f.Protocol == Lookup:
	case f.Protocol != TCP || !isItsPort:
		return deny(d.Channel, d.Reason+" takes only TCP to its own ports")
	case f.Content == HTTP:
		d.tighten(t.Mode, d.Reason+" is manual")
		t.judgeRequest(&d, f, pathsOf(f.Request), isSafe(f.Request))
	case f.Content != Unseen:
		return deny(d.Channel, d.Reason+" takes only well-formed HTTP")
	}
	return d
}

// OTLP's own ports, for gRPC and for HTTP.
const portOTLPGRPC, portOTLPHTTP = 4317, 4318

// decideCollector is for the spans that the proxy itself takes. They go nowhere but the log, so the
// model channel's terms do not apply.
func (e *Engagement) decideCollector(f Flow) Decision {
	if e.From.IsTarget() {
		return deny(ChannelForbidden, "forbidden: the collector of spans is for sandboxes")
	}
	terms := Defaults[ChannelModel]
	d := terms.decideOwn(Decision{Channel: ChannelModel, Reason: "the collector of spans"}, f, slices.Contains([]uint16{80, 443, portOTLPGRPC, portOTLPHTTP}, f.Port))
	d.Mutating = false
	return d
}
