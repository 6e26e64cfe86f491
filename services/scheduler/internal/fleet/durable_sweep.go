package fleet

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Objects are removed only on the word of a record: a folder's, or a purged tenant's. So a cluster that is
// started on an empty etcd, before its backup has been restored, removes none.

const (
	durableInterval = 10 * time.Second
	// purgedInterval is how often objects are looked for that hosts wrote as their tenant was being purged.
	purgedInterval = 10 * time.Minute
	// dropFoldersTimeout is how long a client waits for objects to go. The leader removes the rest.
	dropFoldersTimeout = 20 * time.Second
	// writeLimit is longer than a host goes on writing once it has been asked to.
	writeLimit = workTimeout + 10*time.Minute
	// maxTakeOvers is how many interrupted snapshots the leader stores at once.
	maxTakeOvers = 8
)

// withStorage sends nothing unless use does.
func (f *Fleet) withStorage(ctx context.Context, use func(*blob.Store) error) error {
	if !f.Storage.HasS3() {
		return errNoStorage
	}
	storage, err := f.Storage.OpenBlobs(ctx, chunk.Area)
	if err != nil {
		return err
	}
	defer storage.Close()
	return use(storage)
}

// dropFolders only hastens what the leader does once no snapshot uses them.
func (f *Fleet) dropFolders(ctx context.Context, tenant string, folders map[string]string) {
	if len(folders) > 0 {
		ctx, cancel := context.WithTimeout(ctx, dropFoldersTimeout)
		defer cancel()
		_ = f.collect(ctx, tenant, slices.Collect(maps.Values(folders)))
	}
}

// collect empties a tenant's folders that no snapshot uses: if any are named, those alone, even if they have been before.
func (f *Fleet) collect(ctx context.Context, tenant string, named []string) error {
	table := f.Store.Folders
	// Before the snapshots, since one that takes a folder up changes its revision.
	revisions, revisionsErr := table.Revisions(ctx, state.Key{tenant})
	snapshots, err := f.Store.Snapshots.All(ctx, state.Key{tenant})
	if err = cmp.Or(revisionsErr, err); err != nil {
		return err
	}
	for _, record := range snapshots {
		for _, name := range record.GetFolders() {
			delete(revisions, name)
		}
	}
	if maps.DeleteFunc(revisions, func(name string, _ int64) bool { return named != nil && !slices.Contains(named, name) }); len(revisions) == 0 {
		return nil
	}
	return f.withStorage(ctx, func(storage *blob.Store) (err error) {
		for name, revision := range revisions {
			folder, failure := f.doom(ctx, state.Key{tenant, name}, revision)
			if failure == nil && folder.GetDoomed() {
				failure = f.empty(ctx, storage, tenant, folder, named != nil)
			}
			err = errors.Join(err, state.IgnoreNotFound(failure))
		}
		return err
	})
}

// doom marks a folder that no snapshot used at a revision, unless it has changed since, and returns it.
func (f *Fleet) doom(ctx context.Context, key state.Key, revision int64) (folder *meshv1.FolderRecord, err error) {
	table := f.Store.Folders
	err = f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		if folder, err = table.Read(tx, key); err != nil || folder.GetDoomed() {
			return err
		}
		now, err := table.Revision(ctx, key)
		if folder.Doomed = now == revision; folder.GetDoomed() {
			table.Write(tx, key, folder)
		}
		return err
	})
	return folder, err
}

// empty removes a doomed folder's objects. Its record goes once no host can still be writing to it.
func (f *Fleet) empty(ctx context.Context, storage *blob.Store, tenant string, folder *meshv1.FolderRecord, again bool) error {
	key, last := state.Key{tenant, folder.GetName()}, time.Since(folder.GetWriteTime().AsTime()) > writeLimit
	if folder.GetEmptied() && !last && !again {
		return nil
	}
	fault.Point("durable.doomed")
	if err := storage.DeletePrefix(ctx, chunk.FolderPrefix(tenant, folder.GetName())); err != nil {
		return err
	}
	if last {
		return f.Store.Folders.Delete(ctx, key)
	}
	_, err := f.Store.Folders.Update(ctx, key, func(stored *meshv1.FolderRecord) error {
		stored.Emptied = true
		return nil
	})
	return err
}

// purgeDurable removes all that a tenant has in object storage, and the records of its folders. Its snapshots must
// have been deleted. It is safe to repeat.
func (f *Fleet) purgeDurable(ctx context.Context, tenant string) error {
	folders, err := f.Store.Folders.Names(ctx, state.Key{tenant})
	if err != nil || (len(folders) == 0 && !f.Storage.HasS3()) {
		return err
	}
	err = f.withStorage(ctx, func(storage *blob.Store) error { return storage.DeletePrefix(ctx, chunk.TenantPrefix(tenant)) })
	if err != nil || len(folders) == 0 {
		return err
	}
	return f.Store.Transact(ctx, func(tx *state.Tx) error {
		f.Store.Folders.EraseAll(tx, state.Key{tenant})
		return nil
	})
}

// tendDurable finishes the storing and removing that a crash or an outage interrupted, until ctx ends.
func (f *Fleet) tendDurable(ctx context.Context) {
	if !f.Storage.HasS3() {
		return
	}
	var purging sync.WaitGroup
	defer purging.Wait()
	purging.Go(func() {
		repeat(ctx, purgedInterval, "cannot clear purged tenants from object storage", func() error { return f.sweepPurged(ctx) })
	})
	var takeOvers errgroup.Group // They outlast the term if need be, as a client's request would.
	takeOvers.SetLimit(maxTakeOvers)
	repeat(ctx, durableInterval, "cannot remove deleted snapshots from object storage", func() error { return f.sweepDurable(ctx, &takeOvers) })
}

func repeat(ctx context.Context, interval time.Duration, complaint string, do func() error) {
	for failing := false; ctx.Err() == nil; wait.Sleep(ctx, interval) {
		err := do()
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn(complaint, "error", err)
		}
		failing = err != nil
	}
}

func (f *Fleet) sweepPurged(ctx context.Context) error {
	purged, err := f.Store.Purged.Names(ctx, nil)
	for tenant := range purged {
		err = cmp.Or(err, f.purgeDurable(ctx, tenant))
	}
	return err
}

func (f *Fleet) sweepDurable(ctx context.Context, takeOvers *errgroup.Group) error {
	folders, err := f.Store.Folders.Names(ctx, nil)
	tenants := map[string]bool{}
	for key := range folders {
		tenant, _, _ := strings.Cut(key, "/")
		tenants[tenant] = true
	}
	for tenant := range tenants {
		snapshots, unread := f.Store.Snapshots.All(ctx, state.Key{tenant})
		for _, record := range snapshots {
			// If another scheduler is still at it, the host only has this call wait for that one.
			if about := record.GetSnapshot(); len(record.GetFolders()) > 0 && !about.GetDurable() && !f.isBusy(about.GetId()) {
				f.takeOverStoring(ctx, takeOvers, snapshotKey(about))
			}
		}
		err = errors.Join(err, unread, f.collect(ctx, tenant, nil))
	}
	return err
}

func (f *Fleet) takeOverStoring(ctx context.Context, takeOvers *errgroup.Group, key state.Key) {
	ctx, done := f.work(ctx, key[1])
	if !takeOvers.TryGo(func() error {
		defer done()
		if _, err := f.store(ctx, key); err != nil {
			slog.Debug("not repaired", "id", key[1], "what", "storing", "error", err)
		}
		return nil
	}) {
		done()
	}
}
