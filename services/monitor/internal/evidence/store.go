// Package evidence stores each engagement's events as an append-only Merkle log (RFC 6962), with a
// signed checkpoint after every batch. A Store is safe for concurrent use.
package evidence

import (
	"context"
	"path/filepath"

	"golang.org/x/mod/sumdb/note"

	"github.com/firebreak-dev/firebreak/internal/database"
)

// migrations each make the next format, from an empty database on.
var migrations = []string{schema, "ALTER TABLE events ADD COLUMN places BLOB;", progressSchema}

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
	db     *database.DB
	signer note.Signer
	blobs  string
	turns  turns
	news   news
}

// A LogName identifies one engagement's log.
type LogName struct{ Tenant, Engagement string }

// Late names the log for what arrives after this one was sealed. A sealed log must not change, and
// what a lost host recorded must not be thrown away.
func (n LogName) Late() LogName { return LogName{n.Tenant, n.Engagement + "/late"} }

// Open opens or makes the SQLite database at path. Its blobs lie beside it.
func Open(ctx context.Context, path string, signer note.Signer) (*Store, error) {
	db, err := database.Open(ctx, path, migrations...)
	if err != nil {
		return nil, err
	}
	return &Store{db: db, signer: signer, blobs: filepath.Join(filepath.Dir(path), "blobs")}, nil
}

// Close closes the database.
func (s *Store) Close() error { return s.db.Close() }
