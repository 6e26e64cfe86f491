// Package database opens a service's tables, in a SQLite file or in a schema of PostgreSQL, brings them
// to the present format, and writes to them durably. A DB is safe for concurrent use.
//
// One text of SQL serves both, if it keeps to these rules:
//
//   - Parameters are ? or ?N. Where nothing else gives one a type, write CAST(? AS BIGINT).
//   - Columns are INTEGER, REAL, TEXT or BLOB. A bool is stored as 0 or 1, so write "WHERE public = 1".
//   - TEXT is UTF-8 without NUL, and sorts by its bytes. What may be anything else is a BLOB.
//   - An upsert names its key and its table: ON CONFLICT (k) DO UPDATE SET n = t.n + excluded.n.
//   - A statement that fails ends its transaction, and rows are closed before its next statement.
//
// Pick chooses where they must differ. SQLite has one writer at a time. PostgreSQL has many, and each
// statement sees what others have committed, so whatever reads and then writes takes a Lock first.
package database

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"sync"

	_ "modernc.org/sqlite" // The driver.
)

// A Place is where one service has its databases.
type Place struct {
	// Dir has the SQLite files, unless Postgres has a URL.
	Dir      string
	Postgres Postgres
	// Service sets its schemas apart from those of other services.
	Service string
}

// Shared reports whether several copies of the service can use it at once.
func (p Place) Shared() bool { return p.Postgres.URL != "" }

// A DB is one file, or one schema.
type DB struct {
	// Reader sees all that has been written, and cannot write.
	Reader *sql.DB
	// In SQLite, writer has one connection, and its transactions take the database's write lock at once,
	// so there is one writer even if a second process opens the file.
	writer *sql.DB

	name       string
	migrations []Migration
	// schema and id are empty for SQLite.
	schema, id string
	server     *connector

	mu     sync.Mutex
	queues map[string]*queue
}

var namePattern = regexp.MustCompile(`^[a-z]{1,24}$`)

// Open opens or makes the file NAME.db, or the schema firebreak_SERVICE_NAME. Each migration makes the
// next format, from an empty database on. Any number of processes may call it at once.
func (p Place) Open(ctx context.Context, name string, migrations ...Migration) (*DB, error) {
	if !namePattern.MatchString(name) || (p.Shared() && !namePattern.MatchString(p.Service)) {
		return nil, fmt.Errorf("the database %.40q of %.40q: names are 1 to 24 small letters", name, p.Service)
	}
	db := &DB{name: name, migrations: migrations, queues: map[string]*queue{}}
	if !p.Shared() {
		return db.openFile(ctx, filepath.Join(p.Dir, name+".db"))
	}
	db.schema = "firebreak_" + p.Service + "_" + name
	return db.openSchema(ctx, p.Postgres)
}

// Open opens or makes a SQLite file, for what never leaves its machine.
func Open(ctx context.Context, path string, migrations ...string) (*DB, error) {
	db := &DB{name: filepath.Base(path), queues: map[string]*queue{}}
	for _, text := range migrations {
		db.migrations = append(db.migrations, Migration{SQLite: text})
	}
	return db.openFile(ctx, path)
}

func (db *DB) openFile(ctx context.Context, path string) (_ *DB, err error) {
	source := "file:" + path + "?_pragma=busy_timeout(30000)&_pragma=journal_mode(WAL)&_pragma=synchronous(FULL)&_pragma=temp_store(MEMORY)"
	if db.writer, err = sql.Open("sqlite", source+"&_txlock=immediate"); err != nil {
		return nil, err
	}
	db.writer.SetMaxOpenConns(1)
	if db.Reader, err = sql.Open("sqlite", source+"&_pragma=query_only(1)"); err != nil {
		return nil, errors.Join(err, db.writer.Close())
	}
	db.Reader.SetMaxOpenConns(8)
	db.Reader.SetMaxIdleConns(8)
	if err := db.migrate(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("opening %s: %w", path, err), db.Close())
	}
	return db, nil
}

// Shared reports whether it is in PostgreSQL, where other processes may write to it too.
func (db *DB) Shared() bool { return db.schema != "" }

// ID is the same for all who share the database, and differs for any other. It is empty for SQLite.
func (db *DB) ID() string { return db.id }

// Pick returns the text that is for this kind of database.
func (db *DB) Pick(sqlite, postgres string) string {
	if db.Shared() {
		return postgres
	}
	return sqlite
}

// View calls f with a transaction that cannot write, and sees the database as it was at its first statement.
func (db *DB) View(ctx context.Context, f func(*sql.Tx) error) error {
	var options *sql.TxOptions
	if db.Shared() {
		options = &sql.TxOptions{Isolation: sql.LevelRepeatableRead, ReadOnly: true}
	}
	tx, err := db.Reader.BeginTx(ctx, options)
	if err != nil {
		return err
	}
	defer func() { _ = tx.Rollback() }()
	return f(tx)
}

// Ping returns nil if the database answers.
func (db *DB) Ping(ctx context.Context) error {
	return db.Reader.QueryRowContext(ctx, "SELECT 1").Scan(new(int))
}

// Scrub is for after a purge. It rewrites a SQLite file, so that no byte of a deleted row is left in it or
// in its log; writers wait meanwhile. PostgreSQL only frees such rows, to be written over.
func (db *DB) Scrub(ctx context.Context) error {
	if db.Shared() {
		tables, err := db.tables(ctx, db.Reader)
		for i := 0; err == nil && i < len(tables); i++ {
			_, err = db.writer.ExecContext(ctx, "VACUUM "+quote(tables[i]))
		}
		return err
	}
	conn, err := db.writer.Conn(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	// The copy may be too large for memory.
	_, err = conn.ExecContext(ctx, "PRAGMA temp_store = FILE; VACUUM")
	_, errBack := conn.ExecContext(context.WithoutCancel(ctx), "PRAGMA temp_store = MEMORY")
	if err = errors.Join(err, errBack); err != nil {
		return err
	}
	var busy, frames, moved int
	if err = conn.QueryRowContext(ctx, "PRAGMA wal_checkpoint(TRUNCATE)").Scan(&busy, &frames, &moved); err == nil && busy != 0 {
		err = errors.New("a reader still needs the database's log; try again")
	}
	return err
}

// Close closes the file, or disconnects.
func (db *DB) Close() error { return errors.Join(db.Reader.Close(), db.writer.Close()) }
