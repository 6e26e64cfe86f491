package service

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

// CallbackQuotas are for each engagement. Total and MiB are for its whole life.
type CallbackQuotas struct {
	PerSecond int64 `yaml:"per_second,omitempty"`
	Total     int64 `yaml:"total,omitempty"`
	MiB       int64 `yaml:"mib,omitempty"`
	Names     int64 `yaml:"names,omitempty"`
}

// DefaultCallbackQuotas hold unless the listener's configuration has others.
var DefaultCallbackQuotas = CallbackQuotas{PerSecond: 1000, Total: 500_000, MiB: 512, Names: 10_000}

// ListenerNetwork has the listener face a network, for targets outside Firebreak. Without a Domain it faces none.
type ListenerNetwork struct {
	// Domain is delegated to the listener, and its names resolve to Addresses.
	Domain    string       `yaml:"domain,omitempty"`
	Addresses []netip.Addr `yaml:"addresses,omitempty"`
	// Bind is the address on which it opens the ports. By default that is all of its machine's.
	Bind       string    `yaml:"bind,omitempty"`
	HTTPPorts  []uint16  `yaml:"http_ports,omitempty"`
	SMTPPorts  []uint16  `yaml:"smtp_ports,omitempty"`
	DNSPort    uint16    `yaml:"dns_port,omitempty"`
	LeasePorts PortRange `yaml:"lease_ports,omitempty"`
	// CertificateFile, in the listener's directory, has a certificate chain and its key in PEM.
	CertificateFile string `yaml:"certificate_file,omitempty"`
}

// A PortRange is written as "20000-20099".
type PortRange struct{ First, Last uint16 }

// Contains reports whether it has a port.
func (r PortRange) Contains(port uint16) bool { return port != 0 && r.First <= port && port <= r.Last }

// MarshalText implements encoding.TextMarshaler.
func (r PortRange) MarshalText() ([]byte, error) {
	return fmt.Appendf(nil, "%d-%d", r.First, r.Last), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *PortRange) UnmarshalText(text []byte) error {
	const lowest, most = 1024, 1024
	from, to, _ := strings.Cut(string(text), "-")
	first, errFirst := strconv.ParseUint(from, 10, 16)
	last, errLast := strconv.ParseUint(to, 10, 16)
	if errFirst != nil || errLast != nil || first < lowest || last < first || last-first >= most {
		return fmt.Errorf("%.40q must be a range such as 20000-20099, of at most %d ports from %d up", text, most, lowest)
	}
	r.First, r.Last = uint16(first), uint16(last)
	return nil
}

func (n ListenerNetwork) ports() []uint16 {
	return slices.Concat(n.HTTPPorts, n.SMTPPorts, []uint16{n.DNSPort})
}

// NeedsLowPorts reports whether it opens any port that takes a capability.
func (n ListenerNetwork) NeedsLowPorts() bool { return n.Domain != "" && slices.Min(n.ports()) < 1024 }

// settleCallbacks checks the listener's part for callbacks, and fills in its ports.
func (c *ListenerConfig) settleCallbacks() error {
	if q := c.Callbacks; min(q.PerSecond, q.Total, q.MiB, q.Names) < 1 || max(q.PerSecond, q.Total, q.MiB) > 1e9 || q.Names > 100_000 {
		return errors.New("each quota in listener.callbacks must be from 1 to a billion, and names at most 100000")
	}
	n := &c.Network
	if n.Domain == "" {
		if len(n.Addresses) > 0 || n.Bind != "" || n.CertificateFile != "" || n.LeasePorts.First != 0 || slices.Max(n.ports()) != 0 {
			return errors.New("listener.network needs a domain")
		}
		return nil
	}
	if n.HTTPPorts == nil {
		n.HTTPPorts = []uint16{80, 443}
	}
	if n.SMTPPorts == nil {
		n.SMTPPorts = []uint16{25}
	}
	if n.DNSPort == 0 {
		n.DNSPort = 53
	}
	domain, err := scope.ParseName(n.Domain)
	_, errBind := netip.ParseAddr(n.Bind)
	ports := slices.Sorted(slices.Values(n.ports()))
	switch n.Domain = string(domain); {
	case err != nil:
		return fmt.Errorf("listener.network.domain: %w", err)
	case !strings.Contains(n.Domain, ".") || strings.HasSuffix("."+n.Domain, "."+guestnet.Domain):
		return errors.New("listener.network.domain must be one that is delegated to the listener, such as callbacks.example.com")
	case len(n.Addresses) == 0 || len(n.Addresses) > 4 || slices.ContainsFunc(n.Addresses, func(a netip.Addr) bool { return !a.IsValid() || a.IsUnspecified() }):
		return errors.New("listener.network.addresses must list the 1 to 4 addresses at which targets reach the listener")
	case n.Bind != "" && errBind != nil:
		return fmt.Errorf("listener.network.bind must be an address with no port, and is %.80q", n.Bind)
	case ports[0] == 0 || slices.ContainsFunc(ports, n.LeasePorts.Contains) || len(slices.Compact(ports)) != len(ports):
		return errors.New("listener.network has a port 0, or one port for two purposes")
	}
	return nil
}
