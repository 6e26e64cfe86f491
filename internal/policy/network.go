package policy

import (
	"crypto/x509"
	"net/netip"
	"slices"
	"syscall"

	"github.com/firebreak-dev/firebreak/internal/scope"
)

// A Network is ranges that the platform has given one tenant, and how they are reached.
type Network struct {
	Name   string
	Ranges scope.Set
	// Domains are the names that lead into it, each with all below it.
	Domains   []scope.Name
	Labels    map[string]string
	Sources   []netip.Addr
	Resolvers []netip.AddrPort
	// CA is in PEM.
	CA string
	// Unserved says why this host does not reach it, if it does not.
	Unserved string
}

// On returns the network as it is for a host, given its labels and its own addresses.
func (n Network) On(labels map[string]string, local []netip.Prefix) Network {
	given := n
	n.Sources = slices.DeleteFunc(slices.Clone(n.Sources), func(source netip.Addr) bool {
		_, has := containing(local, source)
		return !has
	})
	for _, source := range given.Sources {
		if !n.SourceFor(source).IsValid() {
			n.Unserved = "it has none of its source addresses"
		}
	}
	for key, value := range n.Labels {
		if has, ok := labels[key]; !ok || has != value {
			n.Unserved = "it lacks its labels"
		}
	}
	return n
}

// SourceFor returns the address from which another is reached, or none if the host chooses.
func (n *Network) SourceFor(addr netip.Addr) netip.Addr {
	for _, source := range n.Sources {
		if source.Is4() == addr.Is4() {
			return source
		}
	}
	return netip.Addr{}
}

// NetworkAt returns the one that has an address, or nil.
func (s *Site) NetworkAt(addr netip.Addr) *Network {
	for i := range s.Given {
		for range s.Given[i].Ranges.ForAddr(addr) {
			return &s.Given[i]
		}
	}
	return nil
}

// NetworkNamed returns the one that has a name in its domains, or nil.
func (s *Site) NetworkNamed(name scope.Name) *Network {
	for i, n := range s.Given {
		if slices.ContainsFunc(n.Domains, func(domain scope.Name) bool { return isUnder(name, domain) }) {
			return &s.Given[i]
		}
	}
	return nil
}

// A Way is how an address is reached. The zero Way is the host's own. A connection does not outlive its way.
type Way struct {
	Network string
	Source  netip.Addr
	CA      string
	Seal    Seal
}

// A Seal is a network with no uplink, in which a self-test's engagement has all of its sockets. It is comparable.
type Seal interface {
	// Move puts a socket there that has not been used yet, or else fails.
	Move(syscall.RawConn) error
	// CA is that of its servers, in PEM.
	CA() string
}

// Prepare must be called with each new socket, as the Control of a dialer is.
func (w Way) Prepare(_, _ string, socket syscall.RawConn) error {
	if w.Seal == nil {
		return nil
	}
	return w.Seal.Move(socket)
}

// WayTo returns that of an address.
func (s *Site) WayTo(addr netip.Addr) Way {
	if s.Seal != nil {
		return Way{Seal: s.Seal, CA: s.Seal.CA()}
	}
	if n := s.NetworkAt(addr); n != nil {
		return Way{Network: n.Name, Source: n.SourceFor(addr), CA: n.CA}
	}
	return Way{}
}

// Roots returns the CAs by which a server there is verified, given the host's own.
func (w Way) Roots(own *x509.CertPool) *x509.CertPool {
	if w.CA == "" {
		return own
	}
	roots := x509.NewCertPool()
	if own != nil {
		roots = own.Clone()
	}
	roots.AppendCertsFromPEM([]byte(w.CA))
	return roots
}

// unserved returns why this host may not go to an address or ask for a name, or "". By the host's own
// routes and resolver they would lead to somebody else.
func (s *Site) unserved(addr netip.Addr, names []scope.Name) string {
	why := s.NetworkAt(addr).refusal()
	for _, name := range names {
		if why == "" {
			why = s.NetworkNamed(name).refusal()
		}
	}
	return why
}

func (n *Network) refusal() string {
	if n == nil || n.Unserved == "" {
		return ""
	}
	return "this host does not serve the network " + n.Name + ": " + n.Unserved
}
