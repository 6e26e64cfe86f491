package mediate

import (
	"maps"
	"slices"
)

// Suspend cuts all that is passing, and resets the session's connections to its server. What waits for a
// person goes on waiting, and dials again if it is released. The engagement must be stalled first.
func (s *Session) Suspend() {
	s.mu.Lock()
	for p := range s.passing {
		p.cut(ErrCut)
	}
	wires := slices.Collect(maps.Keys(s.wires))
	clear(s.wires)
	s.mu.Unlock()
	for _, w := range wires {
		w.severed.Store(true)
		w.Abort()
	}
}
