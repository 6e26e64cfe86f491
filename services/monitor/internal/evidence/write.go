package evidence

import (
	"context"
	"database/sql"
	"time"

	"golang.org/x/mod/sumdb/note"

	"github.com/firebreak-dev/firebreak/internal/fault"
)

// blobTimeout ends a write to blobs that have stopped answering.
const blobTimeout = 30 * time.Second

// A standing is the tenant's quota and the signing key, as a write's own transaction has read them.
type standing struct {
	quota int64
	key   note.Signer
}

type writing func(context.Context, *sql.Tx, standing) error

// Write returns once all that f wrote is on disk. It does nothing unless this monitor is the log's writer at that moment.
// f must use the context that it is given.
func (s *Store) Write(ctx context.Context, log LogName, f func(context.Context, *sql.Tx) error) error {
	return s.writeWith(ctx, log, nil, func(ctx context.Context, tx *sql.Tx, _ standing) error { return f(ctx, tx) })
}

// writeWith first stores the blobs that f will name.
func (s *Store) writeWith(ctx context.Context, log LogName, packs map[LogName]*pack, f writing) error {
	s.countWrite(log.Owner(), 1)
	defer s.countWrite(log.Owner(), -1)
	t, err := s.Hold(ctx, log)
	if err != nil {
		return err
	}
	bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), blobTimeout)
	defer cancel()
	for name, p := range packs {
		if err := s.putBlob(bounded, name, p); err != nil {
			s.mayHaveStrays(log)
			return err
		}
	}
	if len(packs) > 0 {
		fault.Point("evidence.packed")
	}
	undone := true // Unless f has succeeded, after which a commit that seems to fail may not have.
	err = s.write(ctx, t, func(ctx context.Context, tx *sql.Tx, now standing) error {
		err := f(ctx, tx, now)
		undone = err != nil
		return err
	})
	if err == nil || len(packs) == 0 {
		return err
	}
	s.mayHaveStrays(log)
	bounded, cancel = context.WithTimeout(context.WithoutCancel(ctx), blobTimeout)
	defer cancel()
	for name, p := range packs {
		if undone && len(p.data) > 0 {
			_ = s.blobs.Delete(bounded, p.id.key(name)) // Or else a sweep does.
		}
	}
	return err
}

func (s *Store) countWrite(tenant string, n int) {
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	if s.seat.writes[tenant] += n; s.seat.writes[tenant] == 0 {
		delete(s.seat.writes, tenant)
		s.seat.rested.Notify()
	}
}

// write calls f under the tenant's lock, but only if the database still has the tenure's term. With no f it only checks that.
func (s *Store) write(ctx context.Context, t *Tenure, f writing) error {
	return s.db.WriteLocked(ctx, tenantLock+t.Tenant, func(ctx context.Context, tx *sql.Tx) (err error) {
		var now standing
		var term int64
		var purged bool
		var key string
		// A writer that stalls with the lock must not keep its successor waiting for long.
		patience := s.db.Pick("''", "set_config('idle_in_transaction_session_timeout', '10s', true)")
		err = tx.QueryRowContext(ctx, "SELECT term, purged, quota, "+keyInUse+", "+patience+" FROM tenants WHERE name = ?", t.Tenant).Scan(&term, &purged, &now.quota, &key, new(string))
		switch {
		case err != nil:
			return err
		case purged:
			s.end(t)
			return ErrPurged
		case term != t.term:
			s.end(t)
			return ErrElsewhere
		case f == nil:
			return nil
		}
		if now.key, err = s.signerOf(ctx, tx, key); err != nil {
			return err
		}
		return f(ctx, tx, now)
	})
}
