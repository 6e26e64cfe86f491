package scope

// Narrowness orders the rules that match one name: the more of the name a rule spells, the greater it
// is. It is at least 1.
func (r Rule) Narrowness() int {
	if r.name != "" {
		return 1 + len(r.name)
	}
	return 1 + len(r.wildcard.prefix) + len(r.wildcard.suffix) + len(r.wildcard.parent)
}
