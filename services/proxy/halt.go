package proxy

import (
	"context"
	"maps"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/halt"
)

// Served implements halt.Subject.
func (s *server) Served() []halt.Scope { return s.engagements.InUse() }

// Obey implements halt.Subject. Each gateway cuts its own flows, so waiting for them in turn delays none.
func (s *server) Obey(ctx context.Context, scope halt.Scope) error {
	s.mu.Lock()
	vms := slices.Concat(slices.Collect(maps.Values(s.vms))...)
	s.mu.Unlock()
	for _, vm := range vms {
		if scope.Covers(halt.Of(vm.who)) {
			if err := vm.gateway.Obey(ctx); err != nil {
				return err
			}
		}
	}
	return s.forward.Obey(ctx, scope)
}
