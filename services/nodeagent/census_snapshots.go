package nodeagent

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// countSnapshots lists before it reads, since a snapshot is made after its record.
func (c *census) countSnapshots(ctx context.Context) error {
	if err := c.images.sweep(ctx); err != nil { // First, since that is what holds them.
		return err
	}
	snapshots := c.sandboxes.Host.Snapshots
	recorded := map[string]map[string]bool{"": {}} // By tenant. A template is only ever held.
	kept := snapshots.Kept()
	unfiled, err := sandbox.Unfiled()
	if err != nil {
		return err
	}
	for _, id := range unfiled {
		delete(kept, id)
	}
	for id, tenant := range kept {
		if recorded[tenant] == nil {
			if recorded[tenant], err = c.store.Snapshots.Names(ctx, state.Key{tenant}); err != nil {
				return err
			}
		}
		if !recorded[tenant][id] {
			if err := snapshots.Drop(id); err != nil {
				return err
			}
		}
	}
	for id, tenant := range snapshots.Strays() {
		wanted, err := c.mayWant(ctx, tenant, id)
		if err == nil && !wanted && !slices.Contains(unfiled, id) {
			err = snapshots.Drop(id)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// mayWant reports whether etcd has anything that a stray could be part of.
func (c *census) mayWant(ctx context.Context, tenant, id string) (bool, error) {
	if tenant == snapshot.UnknownTenant {
		all, err := c.store.Snapshots.Names(ctx, nil)
		return slices.ContainsFunc(slices.Collect(maps.Keys(all)), func(key string) bool { return strings.HasSuffix(key, "/"+id) }), err
	}
	engagements, engagementsErr := c.store.Engagements.Names(ctx, state.Key{tenant})
	built, err := c.store.Images.Names(ctx, state.Key{tenant})
	return len(engagements)+len(built) > 0, errors.Join(engagementsErr, err)
}
