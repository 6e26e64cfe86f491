package scope

import (
	"errors"
	"iter"
	"slices"
	"strings"
)

// ParseHosts reads an address, a range, a name or a wildcard, with no port and no path.
func ParseHosts(text string) (Rule, error) {
	rule, err := ParseExclude(text)
	if err == nil && (!rule.Whole() || rule.pattern != "") {
		err = errors.New("this takes an address, a range, a name or a wildcard such as *.corp.test, with no port and no path")
	}
	return rule, err
}

// Hosts returns the rule for every port of the same hosts.
func (r Rule) Hosts() Rule {
	return Rule{addrs: r.addrs, name: r.name, wildcard: r.wildcard, pattern: r.pattern}
}

// Domain returns the rules for a name and for all below it.
func Domain(name Name) []Rule { return []Rule{{name: name}, {wildcard: wildcard{parent: name}}} }

// sample is a rule's name, or its wildcard as it is written. A rule that matches such a name, with its
// literal "*", matches every name that the wildcard does.
func (r Rule) sample() Name {
	if r.wildcard.parent != "" {
		return Name(r.wildcard.String())
	}
	return r.name
}

// Covers reports whether r is sure to have all that another rule has. Both are inclusions, or both exclusions.
func (r Rule) Covers(other Rule) bool {
	switch {
	case other.pattern != "" && r.pattern != other.pattern:
		return false
	case other.addrs.From.IsValid() && (!r.addrs.Contains(other.addrs.From) || !r.addrs.Contains(other.addrs.To)):
		return false
	case other.sample() != "" && !r.MatchesName(other.sample()):
		return false
	case r.IsWeb() && !other.IsWeb(), r.scheme != "" && schemePorts[r.scheme] != schemePorts[other.scheme]:
		return false
	}
	return other.PortsWithin(r.ports) && r.path.covers(other.path)
}

// PortsWithin reports whether a set has all of the rule's ports. The empty set stands for all.
func (r Rule) PortsWithin(ports Ports) bool {
	outside := func(run portRun) bool {
		return !slices.ContainsFunc(ports, func(wider portRun) bool { return wider.from <= run.from && run.to <= wider.to })
	}
	return len(ports) == 0 || (len(r.ports) > 0 && !slices.ContainsFunc(r.ports, outside))
}

// covers knows of the same path, and of one below a directory that has a single spelling.
func (r pathRule) covers(other pathRule) bool {
	directory := strings.TrimSuffix(r.text, "*")
	plain := strings.HasSuffix(directory, "/") && !strings.ContainsFunc(strings.NewReplacer("/", "", ".", "").Replace(strings.ToLower(directory)), notNameChar)
	return r.pattern == nil || r.text == other.text || (plain && !strings.Contains(directory, "*") && strings.HasPrefix(other.text, directory))
}

// Around yields the rules that have the first of a rule's hosts, on any port. All that cover it are among them.
func (s Set) Around(rule Rule) iter.Seq[Rule] {
	switch {
	case rule.pattern != "":
		return slices.Values(s.patterns)
	case rule.addrs.From.IsValid():
		return s.ForAddr(rule.addrs.From)
	}
	return s.ForName(rule.sample())
}

// Meeting returns those of its rules that may have a host in common with one of another set, in their order.
// Neither may hold a "**".
func (s Set) Meeting(other Set) []Rule {
	// Of two that meet, one has the other's first host. Only wildcards such as eu-* and *-prod need not.
	met, partial := map[hostsKey]bool{}, map[Name]bool{}
	for _, theirs := range other.rules {
		for ours := range s.Around(theirs) {
			met[ours.key()] = true
		}
		if theirs.wildcard.prefix+theirs.wildcard.suffix != "" {
			partial[theirs.wildcard.parent] = true
		}
	}
	return slices.DeleteFunc(slices.Clone(s.rules), func(ours Rule) bool {
		for range other.Around(ours) {
			return false
		}
		return !met[ours.key()] && !partial[ours.wildcard.parent]
	})
}

type hostsKey struct {
	addrs Range
	name  Name
}

func (r Rule) key() hostsKey { return hostsKey{r.addrs, r.sample()} }
