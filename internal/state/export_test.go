package state

// Unruled returns the tables that have no rule.
func (s *Store) Unruled() (names []string) {
	for name := range s.tables() {
		if _, ok := rules[name]; !ok {
			names = append(names, name)
		}
	}
	return names
}
