package keys

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// UnsealForMonitor returns the present values of the secrets that an engagement's reviewer and webhooks
// name, as far as they are set.
func (s *Store) UnsealForMonitor(ctx context.Context, e *firebreakv1.Engagement) (map[string][]byte, error) {
	values := map[string][]byte{}
	for _, name := range engagement.MonitorSecretsOf(e) {
		key := state.Key{e.GetTenant(), name}
		record, err := s.State.Secrets.Get(ctx, key)
		if state.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if len(record.GetSealed()) == 0 {
			continue
		}
		if values[name], err = s.Ring().Open(placeOf("secret", key), record.GetSealed()[0]); err != nil {
			return nil, err
		}
	}
	return values, nil
}
