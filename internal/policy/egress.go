package policy

import "slices"

// decideEgress is for all that a target sends to the outside: to a real service, or else to a person.
func (e *Engagement) decideEgress(f Flow) Decision {
	service := e.serviceFor(f.Via, f)
	switch {
	case service == nil || service.Addr.IsValid() || (f.hasPort() && !coversWeb(service.Host, f.Port)):
		return e.decideListed(ChannelTargetEgress, e.terms(ChannelTargetEgress), f)
	case e.terms(ChannelService).Mode != Allow:
		return deny(ChannelService, "the service channel is set to deny")
	}
	return e.decideListed(ChannelService, &service.Terms, f)
}

// MayAwaitGreeting reports whether a flow's client may be silent because its server speaks first, on a
// channel that dials nothing until it has content to judge.
func (e *Engagement) MayAwaitGreeting(channel Channel, f Flow) bool {
	const submissions = 465 // SMTP inside TLS.
	if slices.Contains(webPorts, f.Port) || (f.Port == submissions && !f.TLS) {
		return false
	}
	if service := e.serviceFor(f.Via, f); channel == ChannelService {
		return service != nil && !service.Addr.IsValid() && !service.Host.IsWeb() && service.Opaque != Deny
	}
	return channel == ChannelListener || channel == ChannelTargetEgress
}
