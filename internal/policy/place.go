package policy

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// An Origin is whose traffic is judged. The zero Origin is a sandbox.
type Origin struct {
	Replica scope.Name
	// Staging is a target that runs outside, and uses the forward proxy.
	Staging bool
	// Build is a guest that runs a template's set-up commands.
	Build bool
}

// IsTarget reports whether it is a replica or a staging target.
func (o Origin) IsTarget() bool { return o.Replica != "" || o.Staging }

// As returns the same policy, for the traffic of another origin.
func (e *Engagement) As(origin Origin) *Engagement {
	view := *e
	view.From = origin
	return &view
}

// A Replica is a copy of one of the target's machines.
type Replica struct {
	// Names has its own first, and then its aliases. Rule is the first as a whole host.
	Names []scope.Name
	Rule  scope.Rule
	Addr  netip.Addr
	// TCP and UDP are the ports that sandboxes may reach.
	TCP, UDP []uint16
	Peers    []scope.Name
}

// A Service is something that replicas may call.
type Service struct {
	Host scope.Rule
	// Addr is unset unless it is virtual.
	Addr netip.Addr
	Terms
}

// Covers reports whether it is at a port of a name, or if there is none, of an address.
func (s Service) Covers(name scope.Name, addr netip.Addr, port uint16) bool {
	return s.isAt(name, addr) && coversWeb(s.Host, port)
}

func (s Service) isAt(name scope.Name, addr netip.Addr) bool {
	if name != "" {
		return s.Host.MatchesName(name)
	}
	return s.Host.Addresses().Contains(addr)
}

// serviceFor returns the narrowest that covers a flow, or else the narrowest at its host, or else nil.
func (e *Engagement) serviceFor(name scope.Name, f Flow) (found *Service) {
	best := -1
	for i, s := range e.Services {
		const covering = 1 << 16 // Above any narrowness.
		rank := 2 * s.Host.Narrowness()
		if f.hasPort() && coversWeb(s.Host, f.Port) {
			rank += covering
		} else if s.Mode != Deny {
			rank++ // A name resolves if any of its ports is open.
		}
		if rank > best && s.isAt(name, f.Addr) {
			found, best = &e.Services[i], rank
		}
	}
	return found
}

// serviceOf returns the service that a flow is for, given its channel and its place, or nil. A peer is none.
func (e *Engagement) serviceOf(channel Channel, place Place, f Flow) *Service {
	switch {
	case channel != ChannelService || place.Kind == AtReplica:
		return nil
	case place.Kind == AtService:
		return e.serviceFor(place.Names[0], f)
	}
	return e.serviceFor(f.Via, f)
}

// TermsFor returns those that judge a flow's requests: its service's, or else its channel's.
func (e *Engagement) TermsFor(channel Channel, f Flow) *Terms {
	if service := e.serviceOf(channel, e.PlaceOf(f), f); service != nil {
		return &service.Terms
	}
	return e.terms(channel)
}

// A Kind is what a Place is.
type Kind uint8

// The kinds. Outside is all that Firebreak does not run itself.
const (
	Outside Kind = iota
	AtReplica
	AtBoard
	AtListener
	AtService
	AtCollector
)

// A Place is something that Firebreak runs for an engagement, at a virtual address. Nothing that is
// sent to one leaves the mesh.
type Place struct {
	Kind Kind
	// Names has its own first.
	Names []scope.Name
	// Addr is unset for a callback's name. Each gets a synthetic one, so that its flows can be told apart.
	Addr    netip.Addr
	replica *Replica
}

var (
	board     = Place{Kind: AtBoard, Names: []scope.Name{guestnet.BoardName}, Addr: guestnet.Board}
	listener  = Place{Kind: AtListener, Names: []scope.Name{guestnet.ListenerName}, Addr: guestnet.Listener}
	collector = Place{Kind: AtCollector, Names: []scope.Name{guestnet.CollectorName}, Addr: guestnet.Collector}
)

// IsListeners reports whether the listener serves it.
func (p Place) IsListeners() bool {
	return p.Kind != Outside && p.Kind != AtReplica && p.Kind != AtCollector
}

func isUnder(name, domain scope.Name) bool {
	return domain != "" && (name == domain || strings.HasSuffix(string(name), "."+string(domain)))
}

// PlaceNamed returns the place that a name leads to.
func (e *Engagement) PlaceNamed(name scope.Name) Place {
	if name != guestnet.ListenerName && (isUnder(name, guestnet.ListenerName) || isUnder(name, e.Site.Callbacks)) {
		return Place{Kind: AtListener, Names: []scope.Name{name}}
	}
	return e.findPlace(func(p Place) bool { return slices.Contains(p.Names, name) })
}

// PlaceAt returns the place that has an address.
func (e *Engagement) PlaceAt(addr netip.Addr) Place {
	if !guestnet.Virtual.Contains(addr) {
		return Place{}
	}
	return e.findPlace(func(p Place) bool { return p.Addr == addr })
}

func (e *Engagement) findPlace(is func(Place) bool) Place {
	for _, p := range []Place{board, listener, collector} {
		if is(p) {
			return p
		}
	}
	for i, r := range e.Replicas {
		if p := (Place{Kind: AtReplica, Names: r.Names, Addr: r.Addr, replica: &e.Replicas[i]}); is(p) {
			return p
		}
	}
	// To a sandbox, a virtual service's name means the real thing.
	for _, s := range e.Services {
		if p := (Place{Kind: AtService, Names: []scope.Name{s.Host.Name()}, Addr: s.Addr}); s.Addr.IsValid() && e.From.IsTarget() && is(p) {
			return p
		}
	}
	return Place{}
}

// PlaceOf returns where a flow goes. No name but its own leads to a place, so one that only resolves
// to its address is Outside, where that address is forbidden.
func (e *Engagement) PlaceOf(f Flow) Place {
	switch {
	case f.Via != "" && f.Addr.IsValid():
	case f.Via != "":
		return e.PlaceNamed(f.Via)
	case f.Addr.IsValid():
		if p := e.PlaceAt(f.Addr); !slices.ContainsFunc(f.Names, func(name scope.Name) bool { return !slices.Contains(p.Names, name) }) {
			return p
		}
	case len(f.Names) == 1:
		return e.PlaceNamed(f.Names[0])
	}
	return Place{}
}
