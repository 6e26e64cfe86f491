package scope

import (
	"errors"
	"net/netip"
	"strings"
)

// A Destination is one host, by address or by name, as a person writes it.
type Destination struct {
	Addr netip.Addr
	Name Name
	Port uint16 // 0 if none was given.
	// Path is what a request would ask for, with any query. It is "" unless it was written as a URL.
	Path string
	TLS  bool
}

// ParseDestination reads an address, a name or a URL, with or without a port.
func ParseDestination(text string) (Destination, error) {
	parts, err := split(text)
	if err != nil {
		return Destination{}, err
	}
	rule, err := parts.rule()
	if err != nil {
		return Destination{}, err
	}
	port, single := rule.ports.single()
	if rule.wildcard.parent != "" || rule.pattern != "" || rule.addrs.From != rule.addrs.To || (!single && !rule.Whole()) {
		return Destination{}, errors.New("a destination is one host and at most one port")
	}
	d := Destination{Addr: rule.addrs.From, Name: rule.name, Port: port, TLS: schemePorts[parts.scheme] == 443}
	if parts.scheme != "" || parts.path != "" {
		d.Path = "/" + strings.TrimPrefix(cutAt(parts.path, "#"), "/")
	}
	if d.Path != "" && d.Port == 0 {
		d.Port, d.TLS = 443, true
	}
	return d, nil
}
