package engagement

import (
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
)

const dnsPort = 53

// ReadNetwork checks a network that a client has sent, and returns it in its canonical spelling. Its tenant is left out.
func ReadNetwork(given *firebreakv1.Network) (*firebreakv1.Network, error) {
	n, err := compileNetwork(given)
	if err != nil {
		return nil, err
	}
	read := &firebreakv1.Network{Name: n.Name, Ranges: n.Ranges.Strings(), NodeLabels: n.Labels}
	for _, source := range n.Sources {
		if kind := policy.Forbidden(source); kind != "" {
			return nil, fmt.Errorf("source_addresses: %s is %s", source, kind)
		}
		read.SourceAddresses = append(read.SourceAddresses, source.String())
	}
	sourceless := func(addr netip.Addr) bool { return len(n.Sources) > 0 && !n.SourceFor(addr).IsValid() }
	for _, rule := range n.Ranges.Rules() {
		addrs := rule.Addresses()
		if kind := policy.Forbidden(addrs.From); kind != "" && kind == policy.Forbidden(addrs.To) {
			return nil, fmt.Errorf("ranges: %s is %s, which nothing opens", rule, kind)
		} else if sourceless(addrs.From) {
			return nil, fmt.Errorf("source_addresses: none is of the same family as %s", rule)
		}
	}
	for _, resolver := range n.Resolvers {
		if sourceless(resolver.Addr()) {
			return nil, fmt.Errorf("source_addresses: none is of the same family as the resolver %s", resolver)
		}
		read.Resolvers = append(read.Resolvers, resolver.String())
	}
	for _, domain := range n.Domains {
		read.Domains = append(read.Domains, string(domain))
	}
	switch {
	case len(read.Ranges) == 0:
		return nil, errors.New("ranges: a network needs at least one")
	case len(read.Resolvers) > 0 && len(read.Domains) == 0:
		return nil, errors.New("domains: say which names its resolvers are for, such as corp.test")
	}
	read.Ca, err = readCertificates(given.GetCa())
	return read, err
}

// readCertificates keeps nothing else of the text. A key that came with them would go into the evidence.
func readCertificates(text string) (string, error) {
	var kept []byte
	for block, rest := pem.Decode([]byte(text)); block != nil; block, rest = pem.Decode(rest) {
		if block.Type != "CERTIFICATE" {
			return "", fmt.Errorf("ca: it holds a %.40q, and may hold only certificates", block.Type)
		}
		if _, err := x509.ParseCertificate(block.Bytes); err != nil {
			return "", fmt.Errorf("ca: %w", err)
		}
		kept = append(kept, pem.EncodeToMemory(&pem.Block{Type: block.Type, Bytes: block.Bytes})...)
	}
	if kept == nil && text != "" {
		return "", errors.New("ca: it holds no PEM certificate")
	}
	return string(kept), nil
}

// ParseRange reads an address or a range of any width.
func ParseRange(text string) (scope.Rule, error) { return onlyAddresses(scope.ParseExclude(text)) }

func parseHostAddress(text string) (netip.Addr, error) {
	addr, err := netip.ParseAddr(text)
	if err != nil || addr.Zone() != "" || addr.IsUnspecified() || addr.IsMulticast() {
		return addr, errors.New("it is not the address of one host")
	}
	return addr.Unmap(), nil
}

func parseResolver(text string) (netip.AddrPort, error) {
	port := uint16(dnsPort)
	if both, err := netip.ParseAddrPort(text); err == nil && both.Port() != 0 {
		text, port = both.Addr().String(), both.Port()
	}
	addr, err := parseHostAddress(text)
	return netip.AddrPortFrom(addr, port), err
}

func parseDomain(text string) (scope.Name, error) {
	return scope.ParseName(strings.TrimPrefix(text, "*."))
}

// parseEach names the field and the entry that it cannot read.
func parseEach[T any](field string, texts []string, parse func(string) (T, error)) (values []T, err error) {
	for _, text := range texts {
		value, err := parse(text)
		if err != nil {
			return nil, fmt.Errorf("%s: %.80q: %w", field, text, err)
		}
		values = append(values, value)
	}
	return values, nil
}

// ParseSet reads a list of rules from a network or from the platform's rules. field names it in errors.
func ParseSet(field string, texts []string, parse func(string) (scope.Rule, error)) (scope.Set, error) {
	rules, err := parseEach(field, texts, parse)
	return scope.NewSet(rules...), err
}

func compileNetwork(stored *firebreakv1.Network) (policy.Network, error) {
	n := policy.Network{Name: stored.GetName(), Labels: stored.GetNodeLabels(), CA: stored.GetCa()}
	var errs [4]error
	n.Ranges, errs[0] = ParseSet("ranges", stored.GetRanges(), ParseRange)
	n.Sources, errs[1] = parseEach("source_addresses", stored.GetSourceAddresses(), parseHostAddress)
	n.Resolvers, errs[2] = parseEach("resolvers", stored.GetResolvers(), parseResolver)
	n.Domains, errs[3] = parseEach("domains", stored.GetDomains(), parseDomain)
	return n, errors.Join(errs[:]...)
}

// Networks compiles stored networks. Any that cannot be read fails them all.
func Networks(stored []*firebreakv1.Network) (networks []policy.Network, err error) {
	for _, one := range stored {
		n, err := compileNetwork(one)
		if err != nil {
			return nil, fmt.Errorf("the network %s: %w", one.GetName(), err)
		}
		networks = append(networks, n)
	}
	return networks, nil
}

// networkHosts returns a network's ranges and names.
func networkHosts(n policy.Network) scope.Set {
	rules := slices.Clone(n.Ranges.Rules())
	for _, domain := range n.Domains {
		rules = append(rules, scope.Domain(domain)...)
	}
	return scope.NewSet(rules...)
}

// CheckApart refuses a network that shares an address or a name with another of its tenant's, since its
// traffic would have two ways to go.
func CheckApart(one *firebreakv1.Network, others []*firebreakv1.Network) error {
	all, err := Networks(append([]*firebreakv1.Network{one}, others...))
	if err != nil {
		return err
	}
	for _, other := range all[1:] {
		if shared := networkHosts(all[0]).Meeting(networkHosts(other)); len(shared) > 0 {
			return fmt.Errorf("%s overlaps the tenant's network %s", shared[0], other.Name)
		}
	}
	return nil
}
