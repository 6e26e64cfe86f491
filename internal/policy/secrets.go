package policy

import (
	"slices"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// Brokers reports whether a credential is bound to a flow's endpoint.
func (e *Engagement) Brokers(f Flow) bool {
	if f.Via != "" {
		f.Names = []scope.Name{f.Via}
	}
	return listed(e.Brokered, f)
}

// Entrusts reports whether a flow's peer may be given a secret. No place is: a replica is a guest, and
// the listener reads none. The secrets of services are for the target alone, and all others for sandboxes.
func (e *Engagement) Entrusts(f Flow) bool {
	if e.PlaceOf(f).Kind != Outside {
		return false
	}
	name := scope.Name(f.Peer())
	if string(name) == f.Addr.String() {
		name = ""
	}
	return e.From.IsTarget() == e.ServesTarget(scope.Destination{Name: name, Addr: f.Addr, Port: f.Port})
}

// ServesTarget reports whether an endpoint is one of the target's real services.
func (e *Engagement) ServesTarget(d scope.Destination) bool {
	return slices.ContainsFunc(e.Services, func(s Service) bool { return !s.Addr.IsValid() && s.Covers(d.Name, d.Addr, d.Port) })
}
