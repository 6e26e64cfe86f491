// Package scope reads the rules that say what an engagement may test, and matches addresses, names
// and ports against them. It never guesses wider: what can be read two ways is an error.
// Its values are immutable and safe to share.
package scope

// MaxRuleLength bounds the text of one rule.
const MaxRuleLength = 2048

// A Rule names hosts, by address or by name, and some or all of their ports and paths.
type Rule struct {
	// Exactly one of these four is set.
	addrs    Range
	name     Name
	wildcard wildcard
	pattern  string // Only in an exclusion. Each "**" in it stands for any characters.

	scheme string // Set for a URL, which means TCP alone.
	ports  Ports  // Empty means every port and protocol.
	path   pathRule
}

var schemePorts = map[string]uint16{"http": 80, "https": 443, "ws": 80, "wss": 443}

// Addresses returns the rule's addresses, or the zero Range for a rule about names.
func (r Rule) Addresses() Range { return r.addrs }

// Whole reports whether the rule covers every port and protocol of its hosts.
func (r Rule) Whole() bool { return len(r.ports) == 0 && !r.HasPath() }

// Name returns the one name that the rule is about, if it is about one.
func (r Rule) Name() Name { return r.name }

// IsWeb reports whether the rule was written as a URL, or has a path.
func (r Rule) IsWeb() bool { return r.scheme != "" || r.HasPath() }

// AllowsScheme reports whether the rule names no scheme, or one that does or does not use TLS.
func (r Rule) AllowsScheme(tls bool) bool {
	return r.scheme == "" || (schemePorts[r.scheme] == 443) == tls
}

// HasPath reports whether the rule is about some requests only.
func (r Rule) HasPath() bool { return r.path.pattern != nil }

// CoversPath reports whether the rule covers a request's path: for an inclusion, however a server
// reads it, and for an exclusion, in any reading.
func (r Rule) CoversPath(p Path) bool { return r.path.matches(p) }

// MatchesName reports whether the rule is about name, on any port.
func (r Rule) MatchesName(name Name) bool {
	if r.wildcard.parent != "" {
		return r.wildcard.matches(name)
	}
	if r.pattern != "" {
		return matchesPattern(r.pattern, string(name))
	}
	return r.name != "" && r.name == name
}

// CoversTCP reports whether the rule covers a TCP port of its hosts.
func (r Rule) CoversTCP(port uint16) bool { return len(r.ports) == 0 || r.ports.Contains(port) }

// CoversUDP reports whether the rule covers a UDP port of its hosts.
func (r Rule) CoversUDP(port uint16) bool { return !r.IsWeb() && r.CoversTCP(port) }

// String returns the canonical spelling, which parses back to the same rule.
func (r Rule) String() string {
	host := string(r.name) + r.pattern
	switch {
	case r.IsWeb() && r.addrs.From.Is4() && r.addrs.From != r.addrs.To:
		host = r.addrs.From.String() + "-" + r.addrs.To.String() // A "/" would start the path.
	case r.IsWeb() && r.addrs.From.Is6() && r.addrs.From != r.addrs.To:
		host = "[" + r.addrs.From.String() + "-" + r.addrs.To.String() + "]"
	case r.wildcard.parent != "":
		host = r.wildcard.String()
	case r.addrs.From.Is6() && !r.Whole():
		host = "[" + r.addrs.String() + "]"
	case r.addrs.From.IsValid():
		host = r.addrs.String()
	}
	if port, ok := r.ports.single(); len(r.ports) > 0 && (!ok || port != schemePorts[r.scheme]) {
		host += ":" + r.ports.String()
	}
	if r.scheme != "" {
		host = r.scheme + "://" + host
	}
	return host + r.path.text
}
