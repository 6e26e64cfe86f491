package forward

import (
	"context"
	"maps"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/halt"
)

// Obey returns once the staging targets in a scope have no connection that a halt forbids.
func (p *Proxy) Obey(ctx context.Context, scope halt.Scope) error {
	p.mu.Lock()
	all := slices.Collect(maps.Values(p.stations))
	p.mu.Unlock()
	for _, s := range all {
		if scope.Covers(halt.Of(s.who)) {
			if err := s.outpost.Obey(ctx); err != nil {
				return err
			}
		}
	}
	return nil
}
