package state

import (
	"context"
	"errors"
	"log/slog"
	"strings"
	"time"

	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// follow keeps the cache current until ctx ends.
func (c *cache) follow(ctx context.Context) {
	for stale := false; ctx.Err() == nil; wait.Sleep(ctx, 100*time.Millisecond) {
		if (!stale && c.revision.Load() > 0) || c.load(ctx) == nil {
			stale = errors.Is(c.watch(ctx), rpctypes.ErrCompacted)
		}
	}
}

// load reads every table as it is at one revision.
func (c *cache) load(ctx context.Context) error {
	reply, err := c.read(ctx, formatKey)
	if err != nil {
		return err
	}
	revision, loaded := reply.Header.Revision, map[string]cached{}
	for prefix, table := range c.copies {
		batch := int64(2048)
		if table.maxBytes > 0 {
			batch = largeBatch
		}
		for rest, more := prefixSpan(prefix), true; more; more = reply.More {
			if reply, err = c.read(ctx, rest.from, clientv3.WithRange(rest.to), clientv3.WithRev(revision), clientv3.WithLimit(batch)); err != nil {
				return err
			}
			for _, kv := range reply.Kvs {
				loaded[string(kv.Key)], rest.from = table.entryOf(kv), string(kv.Key)+"\x00"
			}
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, table := range c.copies {
		for path := range table.entries {
			if _, kept := loaded[path]; !kept {
				table.set(path, cached{})
			}
		}
	}
	for path, entry := range loaded {
		c.copyOf(path).set(path, entry)
	}
	c.revision.Store(revision)
	c.advanced.Notify()
	return nil
}

// watch takes in every change, since only so does it learn of every revision. It returns if its member of etcd falls behind the others.
func (c *cache) watch(ctx context.Context) error {
	watcher := clientv3.NewWatcher(c.client) // A stream of its own, which may go to another member than the last.
	defer watcher.Close()
	ctx, cancel := context.WithCancel(clientv3.WithRequireLeader(ctx))
	defer cancel()
	stalled := time.AfterFunc(callTimeout, cancel)
	changes := watcher.Watch(ctx, root, clientv3.WithPrefix(), clientv3.WithRev(c.revision.Load()+1))
	stalled.Stop()
	checks := time.NewTicker(answerPatience)
	defer checks.Stop()
	for last, lagging := int64(0), 0; lagging < 4; {
		select {
		case reply, open := <-changes:
			if !open || reply.Err() != nil || !c.apply(reply) {
				return reply.Err()
			}
		case <-checks.C:
			now := c.revision.Load()
			if now == 0 {
				return nil
			} else if now != last || now >= c.seen.Load() {
				last, lagging = now, 0
			} else if lagging++; lagging == 1 { // The change may have been to a key that is not ours.
				_ = watcher.RequestProgress(ctx)
			}
		}
	}
	return nil
}

// apply reports false if the copies have been given up.
func (c *cache) apply(reply clientv3.WatchResponse) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	old := c.revision.Load()
	revision := old
	if reply.IsProgressNotify() {
		revision = max(old, reply.Header.Revision)
	}
	for _, event := range reply.Events {
		path := string(event.Kv.Key)
		if table := c.copyOf(path); table != nil && event.Type == clientv3.EventTypeDelete {
			table.set(path, cached{})
		} else if table != nil {
			table.set(path, table.entryOf(event.Kv))
		}
		revision = event.Kv.ModRevision
	}
	defer c.advanced.Notify()
	return old > 0 && c.revision.CompareAndSwap(old, revision)
}

func (c *cache) copyOf(path string) *tableCopy {
	return c.copies[path[:len(root)+strings.IndexByte(path[len(root):], '/')+1]]
}

func (t *tableCopy) entryOf(kv *mvccpb.KeyValue) cached {
	if t.maxBytes > 0 && len(kv.Value) > t.maxBytes {
		return cached{revision: kv.ModRevision}
	}
	record, err := t.decode(kv.Key, kv.Value)
	if err != nil {
		slog.Error("leaving a record out of account", "error", err)
		record = nil
	}
	return cached{record, kv.ModRevision}
}

// set needs the cache's lock. The zero entry removes one.
func (t *tableCopy) set(path string, entry cached) {
	for _, follower := range t.followers {
		follower(t.entries[path].record, entry.record)
	}
	if t.entries[path] = entry; entry.revision == 0 {
		delete(t.entries, path)
	}
}
