// Package evidence stores each engagement's events as an append-only Merkle log (RFC 6962), with a
// signed checkpoint after every batch. A Store is safe for concurrent use.
package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"path/filepath"
	"strings"

	"golang.org/x/mod/sumdb/note"
	_ "modernc.org/sqlite" // The driver.
)

// migrations each make the next format, from an empty database on.
var migrations = []string{schema, "ALTER TABLE events ADD COLUMN places BLOB;"}

// A leaf is an event without the data of its bodies, which it names by hash. Hashes are the nodes
// of the tree that this leaf completed, its own first.
const schema = `
CREATE TABLE logs (
	id INTEGER PRIMARY KEY,
	tenant TEXT NOT NULL,
	engagement TEXT NOT NULL,
	size INTEGER NOT NULL DEFAULT 0,
	checkpoint TEXT NOT NULL DEFAULT '',
	UNIQUE (tenant, engagement)
);
CREATE TABLE events (
	log INTEGER NOT NULL REFERENCES logs,
	id INTEGER NOT NULL,
	leaf BLOB NOT NULL,
	hashes BLOB NOT NULL,
	PRIMARY KEY (log, id)
) WITHOUT ROWID;
CREATE TABLE bodies (
	log INTEGER NOT NULL REFERENCES logs,
	sha256 TEXT NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (log, sha256)
);
CREATE TABLE streams (
	log INTEGER NOT NULL REFERENCES logs,
	name TEXT NOT NULL,
	next_sequence INTEGER NOT NULL,
	PRIMARY KEY (log, name)
) WITHOUT ROWID;
`

// A Store holds the logs of every engagement.
type Store struct {
	// writer has one connection, and its transactions take the database's write lock at once, so
	// each log has one writer even if a second process opens the file.
	writer, reader *sql.DB
	signer         note.Signer
	blobs          string
}

// A LogName identifies one engagement's log.
type LogName struct{ Tenant, Engagement string }

// Late names the log for what arrives after this one was sealed. A sealed log must not change, and
// what a lost host recorded must not be thrown away.
func (n LogName) Late() LogName { return LogName{n.Tenant, n.Engagement + "/late"} }

// Open opens or makes the SQLite database at path. Its blobs lie beside it.
func Open(ctx context.Context, path string, signer note.Signer) (*Store, error) {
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
	s := &Store{writer: writer, reader: reader, signer: signer, blobs: filepath.Join(filepath.Dir(path), "blobs")}
	if err := s.migrate(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("opening %s: %w", path, err), s.Close())
	}
	return s, nil
}

func (s *Store) migrate(ctx context.Context) error {
	return s.transact(ctx, func(tx *sql.Tx) error {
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

func (s *Store) transact(ctx context.Context, f func(*sql.Tx) error) error {
	tx, err := s.writer.BeginTx(ctx, nil)
	if err != nil {
		return err
	}
	if err := f(tx); err != nil {
		_ = tx.Rollback()
		return err
	}
	return tx.Commit()
}

// Close closes the database.
func (s *Store) Close() error { return errors.Join(s.reader.Close(), s.writer.Close()) }
