package state

import (
	"context"

	clientv3 "go.etcd.io/etcd/client/v3"
)

// A Tx is a set of changes that are made together, and only if what was read for them is still so.
// It takes about a thousand reads and as many changes, and a MiB.
type Tx struct {
	ctx        context.Context //nolint:containedctx // That of the call to Transact.
	conditions []clientv3.Cmp
	changes    []clientv3.Op
	// confirmed means that etcd has answered a read, and so the cache will do for the rest.
	confirmed bool
	held      map[string]func()
}

// Transact calls f and commits what it wrote, again and again until nothing that it read has changed
// meanwhile. After an error from etcd, the changes may or may not have been made.
func (s *Store) Transact(ctx context.Context, f func(*Tx) error) error {
	for {
		if done, err := s.try(&Tx{ctx: ctx}, f); done || err != nil {
			return err
		}
	}
}

func (s *Store) try(tx *Tx, f func(*Tx) error) (done bool, err error) {
	defer func() {
		if len(tx.held) > 0 {
			s.cache.settle(tx.ctx)
		}
		for _, release := range tx.held {
			release()
		}
	}()
	if err := f(tx); err != nil || len(tx.changes) == 0 {
		return true, err
	}
	return s.cache.commit(tx.ctx, tx.conditions, tx.changes...)
}

// Hold calls take, unless this try has done so under the same name. What that returns is called when the try
// is over, and the cache has its changes. It is for keeping one process's transactions from undoing each other.
func (tx *Tx) Hold(name string, take func() (release func())) {
	if tx.held == nil {
		tx.held = map[string]func(){}
	}
	if tx.held[name] == nil {
		tx.held[name] = take()
	}
}

// Context is that of the call to Transact.
func (tx *Tx) Context() context.Context { return tx.ctx }

// Read returns a record. The transaction depends on it, or on there being none.
func (t Table[T]) Read(tx *Tx, key Key) (T, error) {
	get := t.get
	if tx.confirmed {
		get = t.recall
	}
	record, revision, err := get(tx.ctx, key)
	tx.confirmed = tx.confirmed || IgnoreNotFound(err) == nil
	tx.conditions = append(tx.conditions, clientv3.Compare(clientv3.ModRevision(t.path(key)), "=", revision))
	return record, err
}

// ReadAll returns the records below a prefix. The transaction depends on none being added or changed.
func (t Table[T]) ReadAll(tx *Tx, prefix Key) ([]T, error) {
	records, revision, err := t.all(tx.ctx, prefix)
	tx.conditions = append(tx.conditions, clientv3.Compare(clientv3.ModRevision(t.below(prefix)), "<", revision+1).WithPrefix())
	return records, err
}

// Write stores a record.
func (t Table[T]) Write(tx *Tx, key Key, record T, options ...clientv3.OpOption) {
	tx.changes = append(tx.changes, t.putOps(key, record, options...)...)
}

// Rewrite is Write for a record that has only been sealed again. A secret's mark, and so its Revision, stays as it was.
func (t Table[T]) Rewrite(tx *Tx, key Key, record T) {
	tx.changes = append(tx.changes, t.putOp(key, record))
}

// Erase removes a record, if there is one.
func (t Table[T]) Erase(tx *Tx, key Key) {
	tx.changes = append(tx.changes, t.deleteOps(t.path(key))...)
}

// EraseAll removes the records below a prefix.
func (t Table[T]) EraseAll(tx *Tx, prefix Key) {
	tx.changes = append(tx.changes, t.deleteOps(t.below(prefix), clientv3.WithPrefix())...)
}
