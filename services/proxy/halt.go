package proxy

import (
	"context"

	"github.com/firebreak-dev/firebreak/internal/halt"
)

// Served implements halt.Subject.
func (s *server) Served() []halt.Scope { return s.engagements.InUse() }

// Obey implements halt.Subject. Each gateway cuts its own flows, so waiting for them in turn delays none.
func (s *server) Obey(ctx context.Context, scope halt.Scope) error {
	for _, vm := range s.allVMs() {
		if scope.Covers(halt.Of(vm.who)) {
			if err := vm.gateway.Obey(ctx); err != nil {
				return err
			}
		}
	}
	return s.forward.Obey(ctx, scope)
}
