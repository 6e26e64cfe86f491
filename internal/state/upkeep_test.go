package state_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

func TestEveryTableHasARule(t *testing.T) {
	store := statetest.Store(t)
	if names := store.Unruled(); len(names) > 0 {
		t.Errorf("say in rules.go who uses %q, and whether a backup has them", names)
	}
	if lasting := store.Lasting(); lasting["secrets"] == nil || lasting["proposals"] == nil || lasting["claims"] != nil || lasting["trust"] != nil {
		t.Errorf("a backup has %v", slices.Sorted(maps.Keys(lasting)))
	}
}

// lateWatcher is a fault: its first watch is that of a client that comes back after its revision has gone.
type lateWatcher struct {
	clientv3.Watcher
	back  chan struct{}
	ended func()
	used  atomic.Bool
}

func (w *lateWatcher) Watch(ctx context.Context, key string, options ...clientv3.OpOption) clientv3.WatchChan {
	if w.used.Swap(true) {
		w.ended()
		return w.Watcher.Watch(ctx, key, options...)
	}
	<-w.back
	return w.Watcher.Watch(ctx, key, append(options, clientv3.WithRev(1))...)
}

func TestAWatchMissesNoChangeAcrossACompaction(t *testing.T) {
	ctx, store, key := t.Context(), statetest.Store(t), state.Key{"host"}
	put := func(address string) error { return store.Proxies.Put(ctx, key, &meshv1.ProxyRecord{Address: address}) }
	var seen atomic.Pointer[meshv1.ProxyRecord]
	sees := func(address string) {
		t.Helper()
		testenv.Eventually(t, func() error {
			if got := seen.Load().GetAddress(); got != address {
				return fmt.Errorf("the reader has %q, not %q", got, address)
			}
			return nil
		})
	}
	ended, rewatch := make(chan struct{}), make(chan struct{})
	watcher := &lateWatcher{Watcher: store.Client.Watcher, back: make(chan struct{}), ended: sync.OnceFunc(func() { close(ended); <-rewatch })}
	store.Client.Watcher = watcher
	changes := store.Proxies.Changes(ctx, key)
	go func() { // It never polls.
		for {
			select {
			case <-ctx.Done():
				return
			case <-changes:
				record, _ := store.Proxies.Get(ctx, key)
				seen.Store(record)
			}
		}
	}()

	check(t, errors.Join(put("first"), put("compacted")))
	revision, err := store.Now(ctx)
	check(t, err)
	_, err = store.Client.Compact(ctx, revision, clientv3.WithCompactPhysical())
	check(t, err)
	close(watcher.back)
	sees("compacted")
	<-ended
	check(t, put("between two watches"))
	close(rewatch)
	sees("between two watches")
	check(t, put("afterwards"))
	sees("afterwards")
}

func TestASecretsRevisionIsKnownWithoutItsValue(t *testing.T) {
	ctx, store, key := t.Context(), statetest.Store(t), state.Key{"acme", "key"}
	var last int64
	moves := func(what string, want bool, err error) {
		t.Helper()
		all, allErr := store.Secrets.Revisions(ctx, key[:1])
		revision, oneErr := store.Secrets.Revision(ctx, key)
		if check(t, errors.Join(err, allErr, oneErr)); (revision != last) != want || all["key"] != revision {
			t.Errorf("after %s, its revision went from %d to %d, and is listed as %v", what, last, revision, all)
		}
		last = revision
	}
	in := func(change func(*state.Tx)) error {
		return store.Transact(ctx, func(tx *state.Tx) error { change(tx); return nil })
	}
	record := &meshv1.SecretRecord{}
	_, err := store.Client.Put(ctx, "/firebreak/secrets/acme/key", "")
	moves("an earlier version's write", false, err)
	moves("an upgrade", true, store.MarkSecrets(ctx))
	moves("a restart", false, store.MarkSecrets(ctx))
	moves("a write", true, in(func(tx *state.Tx) { store.Secrets.Write(tx, key, record) }))
	moves("resealing", false, in(func(tx *state.Tx) { store.Secrets.Rewrite(tx, key, record) }))
	moves("a deletion", true, store.Secrets.Delete(ctx, key))
	moves("a restore", true, store.Load(ctx, []*meshv1.BackupRecord{{Table: "secrets", Key: "acme/key"}}))
	moves("a purge", true, in(func(tx *state.Tx) { store.Secrets.EraseAll(tx, key[:1]) }))
	if last != 0 {
		t.Error("its mark outlived it")
	}
}

func TestADumpIsOfOneRevision(t *testing.T) {
	ctx, store := t.Context(), statetest.Store(t)
	var records []*meshv1.BackupRecord
	for n := range 150 { // More than one read's.
		records = append(records, &meshv1.BackupRecord{Table: "tokens", Key: fmt.Sprintf("acme/%03d", n)})
	}
	lease, err := store.Client.Grant(ctx, 600)
	check(t, err)
	check(t, errors.Join(store.Load(ctx, records), store.Tokens.Put(ctx, state.Key{"acme", "leased"}, &meshv1.TokenRecord{}, clientv3.WithLease(lease.ID))))
	revision, err := store.Now(ctx)
	check(t, errors.Join(err, store.Tokens.Delete(ctx, state.Key{"acme", "149"}), store.Tenants.Put(ctx, state.Key{"later"}, &firebreakv1.Tenant{})))
	var dumped []*meshv1.BackupRecord
	for record, err := range store.Dump(ctx, revision) {
		check(t, err)
		dumped = append(dumped, record)
	}
	if !slices.EqualFunc(dumped, records, func(a, b *meshv1.BackupRecord) bool { return proto.Equal(a, b) }) {
		t.Errorf("the dump: %v", dumped)
	}
}
