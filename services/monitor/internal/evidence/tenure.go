package evidence

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/mod/sumdb/note"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

// The database says which monitor writes each tenant's logs, and in which term. Every write checks that term under the
// tenant's lock, in its own transaction. So nothing rests on a clock, or on a writer's knowing that it has been replaced.

// A transaction that takes several locks takes them in this order, and tenants' by their names.
const (
	loadLock   = "load"
	keysLock   = "keys"
	tenantLock = "tenant/"
)

// blobTimeout ends a write to blobs that have stopped answering.
const blobTimeout = 30 * time.Second

var (
	// ErrElsewhere means that another monitor writes a log. Nothing has been stored.
	ErrElsewhere = status.Error(codes.Unavailable, "another monitor has taken the tenant's logs over; try again")
	// ErrPurged is for all that would change a purged tenant's logs.
	ErrPurged = status.Error(codes.NotFound, "the tenant has been purged")
)

// IgnorePurged returns nil for ErrPurged.
func IgnorePurged(err error) error {
	if errors.Is(err, ErrPurged) {
		return nil
	}
	return err
}

// A Tenure is this monitor's time as the writer of one tenant's logs.
type Tenure struct {
	lifetime
	Tenant string
	term   int64
	// swept has the engagements that are known to have no stray blobs.
	swept sync.Map
}

// A lifetime ends once.
type lifetime struct {
	life   context.Context //nolint:containedctx // It is what a lifetime is.
	finish context.CancelFunc
}

func newLifetime() lifetime {
	life, finish := context.WithCancel(context.Background())
	return lifetime{life, finish}
}

// During returns a context that ends with it too.
func (l lifetime) During(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(l.life, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// Held returns the tenure in which this monitor writes a log, or nil. It may have been replaced without knowing.
func (s *Store) Held(log LogName) *Tenure {
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	return s.seat.tenures[log.Owner()]
}

// Tenures returns all that it holds.
func (s *Store) Tenures() []*Tenure {
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	return slices.Collect(maps.Values(s.seat.tenures))
}

// TenuresChanged returns a channel that is closed when one begins or ends. Take it before looking.
func (s *Store) TenuresChanged() <-chan struct{} { return s.seat.changed.Next() }

func (s *Store) end(t *Tenure) {
	t.finish()
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	if s.seat.tenures[t.Tenant] == t {
		delete(s.seat.tenures, t.Tenant)
		s.seat.changed.Notify()
	}
}

// Hold is Writer for a caller that cannot pass its work on.
func (s *Store) Hold(ctx context.Context, log LogName) (*Tenure, error) {
	t, other, err := s.Writer(ctx, log)
	if other != nil {
		return nil, ErrElsewhere
	}
	return t, err
}

// Writer returns this monitor's tenure of a log, or else the monitor that writes it. A tenant that has none is given one.
func (s *Store) Writer(ctx context.Context, log LogName) (*Tenure, *Peer, error) {
	if t := s.Held(log); t != nil {
		return t, nil, nil
	}
	tenant := log.Owner()
	p, err := readPost(ctx, s.db.Reader, tenant)
	if err == nil && p.writer == "" {
		err = s.db.WriteLocked(ctx, tenantLock+tenant, func(ctx context.Context, tx *sql.Tx) (err error) {
			if p, err = readPost(ctx, tx, tenant); err != nil || p.writer != "" {
				return err
			}
			if err := appoint(ctx, tx, tenant); err != nil {
				return err
			}
			p, err = readPost(ctx, tx, tenant)
			return err
		})
	}
	switch {
	case err != nil:
		return nil, nil, err
	case p.writer == "":
		return nil, nil, ErrElsewhere
	case p.writer != s.seat.id:
		return nil, s.peer(p.writer, p.address), nil
	}
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	if s.seat.tenures[tenant] == nil {
		s.seat.tenures[tenant] = &Tenure{lifetime: newLifetime(), Tenant: tenant, term: p.term}
		s.seat.changed.Notify()
	}
	return s.seat.tenures[tenant], nil, nil
}

// A post has no writer if the last one is gone.
type post struct {
	writer, address string
	term            int64
}

func readPost(ctx context.Context, from Querier, tenant string) (p post, err error) {
	var purged bool
	err = from.QueryRowContext(ctx, "SELECT coalesce(id, ''), coalesce(address, ''), term, purged FROM tenants LEFT JOIN monitors ON id = writer WHERE name = ?",
		tenant).Scan(&p.writer, &p.address, &p.term, &purged)
	if errors.Is(err, sql.ErrNoRows) {
		return p, nil
	} else if purged {
		return p, ErrPurged
	}
	return p, err
}

// appoint spreads tenants over the monitors, whichever of them asks.
func appoint(ctx context.Context, tx *sql.Tx, tenant string) error {
	monitors, err := database.Column[string](ctx, tx, "SELECT id FROM monitors")
	if err != nil {
		return err
	} else if len(monitors) == 0 {
		return ErrElsewhere
	}
	chosen := slices.MaxFunc(monitors, func(a, b string) int {
		x, y := sha256.Sum256([]byte(a+tenant)), sha256.Sum256([]byte(b+tenant))
		return bytes.Compare(x[:], y[:])
	})
	return run(ctx, tx, stmt("INSERT INTO tenants (name, writer, term) VALUES (?, ?, 1) ON CONFLICT (name) DO UPDATE SET writer = excluded.writer, term = tenants.term + 1", tenant, chosen))
}

// A standing is what a write goes by.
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

// write is the fence. With no f it only checks.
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
