// Package evidence stores each engagement's events as an append-only Merkle log (RFC 6962), with a
// signed checkpoint after every batch. Several monitors can share one database and its blobs: all of
// them read, and each tenant's logs have one writer at a time. A Store is safe for concurrent use.
package evidence

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"sync/atomic"

	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/database"
)

// A Store holds the logs of every engagement.
type Store struct {
	db    *database.DB
	blobs *blob.Store
	id    string
	// secret seals the signing key, and key is the last that was read.
	secret []byte
	key    atomic.Pointer[bundle.Key]

	seat  seat
	turns Turns
	news  news
}

// A LogName identifies one engagement's log.
type LogName struct{ Tenant, Engagement string }

// Late names the log for what arrives after this one was sealed. A sealed log must not change, and
// what a lost host recorded must not be thrown away.
func (n LogName) Late() LogName { return LogName{n.Tenant, n.Engagement + "/late"} }

// IsAudit reports whether it has administrative actions, and is no engagement's.
func (n LogName) IsAudit() bool { return bundle.IsAudit(n.Tenant) }

// Owner is the tenant that it is written and purged with.
func (n LogName) Owner() string {
	if n.Tenant == bundle.AuditTenant {
		return n.whole().Engagement
	}
	return n.Tenant
}

// Open opens or makes the database "evidence". Unlock must come before anything that signs or reads the key, and
// Join before any write to a log.
func Open(ctx context.Context, place database.Place, blobs *blob.Store) (*Store, error) {
	db, err := place.Open(ctx, "evidence", migrations...)
	if err != nil {
		return nil, err
	}
	s := &Store{db: db, blobs: blobs, seat: seat{id: rand.Text(), tenures: map[string]*Tenure{}, writes: map[string]int{}, peers: map[string]*Peer{}}}
	if err = s.identify(ctx); err == nil && !db.Shared() {
		err = s.upgrade(ctx, place.Dir)
	}
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return s, nil
}

// Ping fails while the database does not answer.
func (s *Store) Ping(ctx context.Context) error { return s.db.Ping(ctx) }

// identify names a new database. One that can be shared leaves that name among its blobs, for other monitors to find.
func (s *Store) identify(ctx context.Context) error {
	return s.db.WriteLocked(ctx, "storage", func(ctx context.Context, tx *sql.Tx) error {
		if err := tx.QueryRowContext(ctx, "SELECT id FROM storage").Scan(&s.id); err != nil {
			return err
		}
		if s.id == "" {
			if s.id = rand.Text(); s.Shared() {
				if err := s.blobs.Put(ctx, "-storage/"+s.id, []byte("This is where a Firebreak monitor keeps the bodies of events.\n")); err != nil {
					return err
				}
			}
			return run(ctx, tx, stmt("UPDATE storage SET id = ?", s.id))
		} else if !s.Shared() {
			return nil
		}
		_, err := s.blobs.Stat(ctx, "-storage/"+s.id)
		if errors.Is(err, blob.ErrNotFound) {
			return errors.New("the bodies of this database's events are kept somewhere else; give every monitor the same storage.s3")
		}
		return err
	})
}

// ID tells the database from any other.
func (s *Store) ID() string { return s.id }

// Shared reports whether other monitors may use it too.
func (s *Store) Shared() bool { return s.db.Shared() }

// Admitted reports whether Admit has ever been called on this database.
func (s *Store) Admitted(ctx context.Context) (admitted bool, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT admitted > 0 FROM storage").Scan(&admitted)
	return admitted, err
}

// Admit notes that this is the database of its cluster.
func (s *Store) Admit(ctx context.Context) error {
	return s.change(ctx, stmt("UPDATE storage SET admitted = 1 WHERE admitted = 0"))
}

// Generation changes whenever a log has been removed or replaced.
func (s *Store) Generation(ctx context.Context) (generation int64, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT generation FROM storage").Scan(&generation)
	return generation, err
}

// Reader is for the webhooks' outbox.
func (s *Store) Reader() Querier { return s.db.Reader }

// Close closes the database, and leaves the blobs open.
func (s *Store) Close() error {
	for _, t := range s.Tenures() {
		s.end(t)
	}
	return s.db.Close()
}
