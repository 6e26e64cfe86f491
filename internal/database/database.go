// Package database opens a service's SQLite file, brings it to the present format, and writes to it
// durably. A DB is safe for concurrent use.
package database

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"sync"

	_ "modernc.org/sqlite" // The driver.
)

// A DB is one file.
type DB struct {
	// Reader sees all that has been written, and cannot write.
	Reader *sql.DB
	// writer has one connection, and its transactions take the database's write lock at once, so
	// there is one writer even if a second process opens the file.
	writer *sql.DB

	committing sync.Mutex
	mu         sync.Mutex
	queue      []*change
}

type change struct {
	apply func(context.Context, *sql.Tx) error
	err   error
	done  bool // Guarded by committing.
}

// Open opens or makes a database. Each migration makes the next format, from an empty database on.
func Open(ctx context.Context, path string, migrations ...string) (*DB, error) {
	source := "file:" + path + "?_pragma=busy_timeout(30000)&_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)&_pragma=temp_store(MEMORY)"
	writer, err := sql.Open("sqlite", source+"&_txlock=immediate")
	if err != nil {
		return nil, err
	}
	writer.SetMaxOpenConns(1)
	reader, err := sql.Open("sqlite", source+"&_pragma=query_only(1)")
	if err != nil {
		return nil, errors.Join(err, writer.Close())
	}
	reader.SetMaxOpenConns(8)
	reader.SetMaxIdleConns(8)
	db := &DB{Reader: reader, writer: writer}
	if err := db.migrate(ctx, migrations); err != nil {
		return nil, errors.Join(fmt.Errorf("opening %s: %w", path, err), db.Close())
	}
	return db, nil
}

func (db *DB) migrate(ctx context.Context, migrations []string) error {
	return db.Transact(ctx, func(tx *sql.Tx) error {
		var found int
		if err := tx.QueryRowContext(ctx, "PRAGMA user_version").Scan(&found); err != nil {
			return err
		}
		if found < 0 || found > len(migrations) {
			return fmt.Errorf("it has format %d, and this version reads up to format %d; upgrade Firebreak", found, len(migrations))
		}
		_, err := tx.ExecContext(ctx, fmt.Sprintf("%s PRAGMA user_version = %d", strings.Join(migrations[found:], ""), len(migrations)))
		return err
	})
}

// Transact returns once all that f wrote is on disk. If f fails, none of it is.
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

// Write is Transact for small changes that come many at a time: those that wait together share one
// sync. f must use the context that it is given, which does not end, since a statement that is
// interrupted undoes the others too.
func (db *DB) Write(ctx context.Context, f func(context.Context, *sql.Tx) error) error {
	own := &change{apply: f}
	db.mu.Lock()
	db.queue = append(db.queue, own)
	db.mu.Unlock()

	db.committing.Lock()
	defer db.committing.Unlock()
	if own.done {
		return own.err
	}
	db.mu.Lock()
	batch := db.queue
	db.queue = nil
	db.mu.Unlock()

	ctx = context.WithoutCancel(ctx)
	err := db.Transact(ctx, func(tx *sql.Tx) error {
		for _, c := range batch {
			if _, err := tx.ExecContext(ctx, "SAVEPOINT change"); err != nil {
				return err
			}
			end := "RELEASE change"
			if c.err = c.apply(ctx, tx); c.err != nil {
				end = "ROLLBACK TO change; " + end
			}
			if _, err := tx.ExecContext(ctx, end); err != nil {
				return errors.Join(c.err, err)
			}
		}
		return nil
	})
	for _, c := range batch {
		if c.done = true; c.err == nil {
			c.err = err
		}
	}
	return own.err
}

// Close closes the file.
func (db *DB) Close() error { return errors.Join(db.Reader.Close(), db.writer.Close()) }
