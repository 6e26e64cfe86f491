package fleet

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// callGrace outlasts the calls that a tenant had open when its tokens went.
const callGrace = 3 * time.Second

// Purge removes all of a tenant. Its record goes last, so the reconciler finishes what a failure interrupts.
func (f *Fleet) Purge(ctx context.Context, name, actor string) error {
	ctx, done := f.work(ctx, "tenant/"+name)
	defer done()
	key := state.Key{name}
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		tenant, err := f.Store.Tenants.Read(tx, key)
		if err == nil {
			tenant.Purging = true
			f.Store.Tenants.Write(tx, key, tenant)
			f.Store.Tokens.EraseAll(tx, key)
		}
		return err
	})
	if err != nil {
		return err
	}
	fault.Point("purge.marked")
	if err := f.finishPurge(ctx, name, actor); err != nil {
		return status.Errorf(codes.Unavailable, "the tenant's tokens are refused, and the purge will finish by itself: %s", status.Convert(err).Message())
	}
	return nil
}

func (f *Fleet) finishPurge(ctx context.Context, name, actor string) error {
	quiet := time.Now().Add(callGrace)
	if err := f.closeAll(ctx, name, actor); err != nil {
		return err
	}
	if !wait.Sleep(ctx, time.Until(quiet)) {
		return errStopping
	}
	if err := f.closeAll(ctx, name, actor); err != nil { // A call that was open may have made another.
		return err
	}
	for entry, err := range f.Store.Snapshots.List(ctx, state.Key{name}, "") { // Forensic ones outlive their engagements.
		if err == nil {
			err = state.IgnoreNotFound(f.DeleteSnapshot(ctx, state.Key{name, entry.Name}, actor))
		}
		if err != nil {
			return err
		}
	}
	if err := cmp.Or(f.purgeDurable(ctx, name), f.purgeStores(ctx, name)); err != nil {
		return err
	}
	fault.Point("purge.emptied")
	if _, err := f.Halts.Confirmed(ctx); err != nil {
		return err
	}
	if err := f.Halts.Forget(ctx, func(r *meshv1.HaltRecord) bool { return r.GetTenant() == name }); err != nil {
		return err
	}
	// Hosts remove what has no record, whenever they are back.
	return f.transact(ctx, func(tx *state.Tx) error {
		f.Store.EraseTenant(tx, name)
		f.Store.Purged.Write(tx, state.Key{name}, &emptypb.Empty{})
		return nil
	})
}

// closeAll begins with all at once, so that one which cannot finish leaves no other running.
func (f *Fleet) closeAll(ctx context.Context, tenant, actor string) error {
	names, err := f.Store.Engagements.Names(ctx, state.Key{tenant})
	for name := range names {
		_, refused := f.beginClosing(ctx, state.Key{tenant, name}, actor)
		err = cmp.Or(err, refused)
	}
	var closes errgroup.Group
	closes.SetLimit(8)
	for name := range names {
		closes.Go(func() error {
			_, err := f.Close(ctx, state.Key{tenant, name}, actor)
			return err
		})
	}
	return cmp.Or(closes.Wait(), err)
}

func (f *Fleet) purgeStores(ctx context.Context, tenant string) error {
	req := &meshv1.PurgeStoreRequest{Tenant: tenant}
	if _, err := meshv1.NewStoreServiceClient(f.Monitor).PurgeStore(ctx, req); err != nil {
		return err
	}
	has, err := f.HasListener(ctx)
	if has {
		_, err = meshv1.NewStoreServiceClient(f.Listener).PurgeStore(ctx, req)
	}
	return err
}

// HasListener reports whether the cluster has ever had a listener. One that is down still has its files.
func (f *Fleet) HasListener(ctx context.Context) (bool, error) {
	known, err := f.Store.Members.Names(ctx, state.Key{string(pki.Listener)})
	return len(known) > 0, err
}
