package standing

import (
	"context"
	"errors"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Keeper stores things for engagements.
type Keeper interface {
	// Kept returns the engagements for which it has anything.
	Kept(ctx context.Context) ([]Key, error)
	// Forget removes all that it has for one.
	Forget(ctx context.Context, key Key) error
}

// Sweep has a keeper forget the engagements that are closed. Their evidence is all that is left of them.
func (r *Registry) Sweep(ctx context.Context, keeper Keeper) error {
	keys, err := keeper.Kept(ctx)
	errs := []error{err}
	for _, key := range keys {
		record, err := r.store.Engagements.Get(ctx, key.stored())
		if err == nil && engagement.Closed(record) {
			// So that nothing is still being written.
			if err = r.Flush(ctx, key); err == nil {
				err = keeper.Forget(ctx, key)
			}
		}
		errs = append(errs, state.IgnoreNotFound(err)) // A restore brings its record later.
	}
	return errors.Join(errs...)
}
