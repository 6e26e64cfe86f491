package database

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"sync"
	"time"
)

// writeTimeout ends a Write to a PostgreSQL that has stopped answering, since no caller's context can.
const writeTimeout = 45 * time.Second

// Transact returns once all that f wrote is on disk. If f fails, none of it is. If the error is
// ErrUnavailable, the commit may have happened all the same.
func (db *DB) Transact(ctx context.Context, f func(*sql.Tx) error) error {
	tx, err := db.writer.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := f(tx); err != nil {
		_ = tx.Rollback()
		return err
	}
	return tx.Commit()
}

// Lock waits until no other transaction, of any process, has a key, and keeps it until tx ends. Take
// several in one order everywhere. In SQLite a transaction has every key already.
func (db *DB) Lock(ctx context.Context, tx *sql.Tx, key string) error {
	if !db.Shared() {
		return nil
	}
	sum := sha256.Sum256([]byte(db.schema + "/" + key))
	_, err := tx.ExecContext(ctx, "SELECT pg_advisory_xact_lock(?)", int64(binary.BigEndian.Uint64(sum[:])))
	return err
}

// A queue has the changes that will be committed together.
type queue struct {
	committing sync.Mutex
	// These are guarded by the DB's lock.
	changes []*change
	users   int
}

type change struct {
	apply func(context.Context, *sql.Tx) error
	err   error
	done  bool // Guarded by committing.
}

// Write is Transact for small changes that come many at a time: those that wait together share one
// sync. f must use the context that it is given, which the caller's does not end, since a statement that
// is interrupted undoes the others too.
func (db *DB) Write(ctx context.Context, f func(context.Context, *sql.Tx) error) error {
	if !db.Shared() {
		return db.WriteLocked(ctx, "", f)
	}
	// The server shares syncs by itself, and changes that shared a transaction could deadlock with another's.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), writeTimeout)
	defer cancel()
	return db.Transact(ctx, func(tx *sql.Tx) error { return f(ctx, tx) })
}

// WriteLocked is Write with the Lock of a key. However many wait for one key, they take one connection,
// so they do not keep those with other keys waiting.
func (db *DB) WriteLocked(ctx context.Context, key string, f func(context.Context, *sql.Tx) error) error {
	own, name := &change{apply: f}, db.Pick("", key)
	db.mu.Lock()
	q := db.queues[name]
	if q == nil {
		q = &queue{}
		db.queues[name] = q
	}
	q.changes, q.users = append(q.changes, own), q.users+1
	db.mu.Unlock()
	defer func() {
		db.mu.Lock()
		defer db.mu.Unlock()
		if q.users--; q.users == 0 {
			delete(db.queues, name)
		}
	}()

	q.committing.Lock()
	defer q.committing.Unlock()
	if own.done {
		return own.err
	}
	db.mu.Lock()
	batch := q.changes
	q.changes = nil
	db.mu.Unlock()

	err := db.commit(context.WithoutCancel(ctx), key, batch)
	for _, c := range batch {
		if c.done = true; c.err == nil {
			c.err = err
		}
	}
	return own.err
}

func (db *DB) commit(ctx context.Context, key string, batch []*change) error {
	if db.Shared() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, writeTimeout)
		defer cancel()
	}
	return db.Transact(ctx, func(tx *sql.Tx) error {
		if err := db.Lock(ctx, tx, key); err != nil {
			return err
		}
		if len(batch) == 1 {
			return batch[0].apply(ctx, tx)
		}
		for _, c := range batch {
			if _, err := tx.ExecContext(ctx, "SAVEPOINT change"); err != nil {
				return err
			}
			end := "RELEASE change"
			if c.err = c.apply(ctx, tx); c.err != nil {
				end = "ROLLBACK TO change; " + end
			}
			if _, err := tx.ExecContext(ctx, end); err != nil {
				return err
			}
		}
		return nil
	})
}
