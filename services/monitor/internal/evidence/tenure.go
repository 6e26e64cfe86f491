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

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/database"
)

// The database says which monitor writes each tenant's logs, and in which term. Every write checks that term under the
// tenant's lock, in its own transaction. So nothing rests on a clock, or on a writer's knowing that it has been replaced.

// A transaction that takes several locks takes them in this order, and tenants' by their names.
const (
	loadLock   = "load"
	keysLock   = "keys"
	tenantLock = "tenant/"
)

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

// A post says which monitor writes a tenant's logs, and in which term. It has no writer if the last one is gone.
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
