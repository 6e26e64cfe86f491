package scope

import (
	"iter"
	"net/netip"
	"strings"
)

// A Set is a list of rules, indexed so that a look-up does not grow with the number of rules.
// The zero Set is empty.
type Set struct {
	rules    []Rule
	byName   map[Name][]int         // A name's own rules, and the wildcards directly below it.
	byPrefix map[netip.Prefix][]int // Each range, under the narrowest prefix that holds it.
	lengths  []int                  // The prefix lengths in byPrefix.
	patterns []Rule                 // These have no index.
	partial  []Rule                 // Those about names that have a path.
	hasNames bool
}

// NewSet indexes rules.
func NewSet(rules ...Rule) Set {
	s := Set{rules: rules, byName: map[Name][]int{}, byPrefix: map[netip.Prefix][]int{}}
	seen := map[int]bool{}
	for i, rule := range rules {
		if !rule.addrs.From.IsValid() {
			if s.hasNames = true; rule.HasPath() {
				s.partial = append(s.partial, rule)
			}
			if rule.pattern != "" {
				s.patterns = append(s.patterns, rule)
				continue
			}
			key := rule.name + rule.wildcard.parent
			s.byName[key] = append(s.byName[key], i)
			continue
		}
		p := rule.addrs.commonPrefix()
		s.byPrefix[p] = append(s.byPrefix[p], i)
		if !seen[p.Bits()] {
			seen[p.Bits()] = true
			s.lengths = append(s.lengths, p.Bits())
		}
	}
	return s
}

// Rules returns the rules in their given order. The caller must not change them.
func (s Set) Rules() []Rule { return s.rules }

// HasNames reports whether any rule is about names.
func (s Set) HasNames() bool { return s.hasNames }

// NamesWithPaths returns the rules that are about names and have a path. The caller must not change them.
func (s Set) NamesWithPaths() []Rule { return s.partial }

// Strings returns each rule's canonical spelling.
func (s Set) Strings() []string {
	out := make([]string, len(s.rules))
	for i, rule := range s.rules {
		out[i] = rule.String()
	}
	return out
}

// ForAddr yields the rules about addr, on any port.
func (s Set) ForAddr(addr netip.Addr) iter.Seq[Rule] {
	return func(yield func(Rule) bool) {
		for _, rule := range s.patterns {
			if addr.IsValid() && matchesPattern(rule.pattern, addr.String()) && !yield(rule) {
				return
			}
		}
		for _, bits := range s.lengths {
			if bits > addr.BitLen() {
				continue
			}
			p, _ := addr.Prefix(bits)
			for _, i := range s.byPrefix[p] {
				if s.rules[i].addrs.Contains(addr) && !yield(s.rules[i]) {
					return
				}
			}
		}
	}
}

// ForName yields the rules about name, on any port.
func (s Set) ForName(name Name) iter.Seq[Rule] {
	return func(yield func(Rule) bool) {
		for _, rule := range s.patterns {
			if rule.MatchesName(name) && !yield(rule) {
				return
			}
		}
		for rest, more := string(name), true; more; _, rest, more = strings.Cut(rest, ".") {
			for _, i := range s.byName[Name(rest)] {
				if s.rules[i].MatchesName(name) && !yield(s.rules[i]) {
					return
				}
			}
		}
	}
}
