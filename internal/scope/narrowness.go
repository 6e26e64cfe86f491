package scope

import "slices"

// Narrowness orders the rules that match one name: the more of the name a rule spells, the greater it
// is. It is at least 1.
func (r Rule) Narrowness() int {
	if r.name != "" {
		return 1 + len(r.name)
	}
	return 1 + len(r.wildcard.prefix) + len(r.wildcard.suffix) + len(r.wildcard.parent)
}

// Ties reports whether two inclusions have an endpoint in common, of which neither spells more.
func (r Rule) Ties(other Rule) bool {
	a, b := r.addrs, other.addrs
	if r.name != other.name || r.wildcard != other.wildcard || (a != b && !a.Contains(b.From) && !b.Contains(a.From)) {
		return false
	}
	startsIn := func(these Ports, those Rule) bool {
		return len(these) == 0 || slices.ContainsFunc(these, func(run portRun) bool { return those.CoversTCP(run.from) })
	}
	return startsIn(r.ports, other) || startsIn(other.ports, r)
}
