// Package inbox keeps each engagement's callback names and what has arrived for them, within its
// quotas, and makes evidence of both. An Inbox is safe for concurrent use.
package inbox

import (
	"context"
	"database/sql"
	"errors"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// Every row has its engagement as "tenant/name", and every engagement with any row has one in usage.
// Those in ports outlast their engagement.
const format1 = `
CREATE TABLE usage (engagement TEXT PRIMARY KEY, callbacks INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0, refused INTEGER NOT NULL DEFAULT 0);
CREATE TABLE names (id TEXT PRIMARY KEY, engagement TEXT NOT NULL, sandbox TEXT NOT NULL, created INTEGER NOT NULL,
	port INTEGER NOT NULL, public INTEGER NOT NULL, leased_until INTEGER NOT NULL, response BLOB);
CREATE INDEX names_by_engagement ON names (engagement, id);
CREATE INDEX names_by_port ON names (port, leased_until);
CREATE TABLE ports (port INTEGER PRIMARY KEY, engagement TEXT NOT NULL, kept_until INTEGER NOT NULL);
CREATE TABLE callbacks (engagement TEXT NOT NULL, id INTEGER NOT NULL, name TEXT NOT NULL, branch TEXT NOT NULL, host TEXT NOT NULL,
	record BLOB NOT NULL, PRIMARY KEY (engagement, id));
CREATE INDEX callbacks_by_name ON callbacks (engagement, name, id);
CREATE TABLE sessions (engagement TEXT NOT NULL, id TEXT NOT NULL, sandbox TEXT NOT NULL, secret_sha256 BLOB NOT NULL,
	public_key BLOB NOT NULL, start INTEGER NOT NULL, polled INTEGER NOT NULL, PRIMARY KEY (engagement, id));
CREATE TABLE cursors (engagement TEXT NOT NULL, session TEXT NOT NULL, sandbox TEXT NOT NULL, cursor INTEGER NOT NULL,
	PRIMARY KEY (engagement, session, sandbox));
`

// lobby is the address of the listener at which the engagement's connections to leased ports meet.
const format2 = shelf.Tables + "ALTER TABLE usage ADD COLUMN lobby TEXT NOT NULL DEFAULT '';"

// An Inbox has the names and callbacks of all engagements, in one database.
type Inbox struct {
	db      *shelf.Shelf
	quotas  service.CallbackQuotas
	network service.ListenerNetwork

	mu sync.Mutex
	// refused is counted here, so that a flood costs no writes. unsaved is the part that the database lacks.
	refused, unsaved map[standing.Key]uint64
	stop             context.CancelFunc
	saver            sync.WaitGroup
}

// Open opens or makes the database.
func Open(ctx context.Context, place database.Place, config service.ListenerConfig) (*Inbox, error) {
	db, err := shelf.Open(ctx, place, "callbacks", format1, format2)
	if err != nil {
		return nil, err
	}
	in := &Inbox{db: db, quotas: config.Callbacks, network: config.Network, unsaved: map[standing.Key]uint64{}}
	if in.refused, err = in.savedRefusals(ctx); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	ctx, in.stop = context.WithCancel(context.WithoutCancel(ctx))
	in.saver.Go(func() { in.saveRefusals(ctx) })
	return in, nil
}

// Shelf returns the database.
func (in *Inbox) Shelf() *shelf.Shelf { return in.db }

// Close closes the database.
func (in *Inbox) Close() error {
	in.stop()
	in.saver.Wait()
	return in.db.Close()
}

// each calls scan for each row of a query, until it returns errEnough.
func each(ctx context.Context, from database.Querier, scan func(*sql.Rows) error, query string, args ...any) error {
	rows, err := from.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := scan(rows); errors.Is(err, errEnough) {
			return nil
		} else if err != nil {
			return err
		}
	}
	return rows.Err()
}

var errEnough = errors.New("enough rows")

func invalid(format string, args ...any) error {
	return status.Errorf(codes.InvalidArgument, format, args...)
}

// Kept implements standing.Keeper.
func (in *Inbox) Kept(ctx context.Context) ([]standing.Key, error) {
	all, err := in.savedRefusals(ctx)
	in.mu.Lock()
	defer in.mu.Unlock()
	maps.Copy(all, in.refused) // Another listener may have removed the rows.
	return slices.Collect(maps.Keys(all)), err
}

// Forget implements standing.Keeper.
func (in *Inbox) Forget(ctx context.Context, key standing.Key) error {
	in.mu.Lock()
	delete(in.refused, key)
	delete(in.unsaved, key)
	in.mu.Unlock()
	// Usage goes last, so that a crash leaves it kept.
	for _, table := range []string{"names", "sessions", "cursors", "callbacks", "paces", "usage"} {
		if err := in.db.Remove(ctx, table, "engagement", shelf.Name(key), 500); err != nil {
			return err
		}
	}
	return nil
}

// Purge removes all of a tenant for good. Its public ports stay out of use for their time, as nobody's.
func (in *Inbox) Purge(ctx context.Context, tenant string) error {
	if err := in.db.Purge(ctx, tenant, in); err != nil {
		return err
	}
	return in.db.WriteLocked(ctx, portsLock, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE ports SET engagement = '' WHERE "+ofTenant, tenant)
		return err
	})
}

// ofTenant is the condition for the rows of the tenant ?1. In ASCII, 0 follows the slash.
const ofTenant = "engagement > ?1 || '/' AND engagement < ?1 || '0'"

// Measure counts a tenant's callbacks, and its bytes as the quota does.
func (in *Inbox) Measure(ctx context.Context, tenant string, tally shelf.Tally) error {
	return in.db.Measure(ctx, tally, "SELECT substr(engagement, length(?1 || '/') + 1), callbacks, bytes FROM usage WHERE "+ofTenant, tenant)
}

// Hear wakes those who wait here when another listener records a callback, until ctx ends.
func (in *Inbox) Hear(ctx context.Context, engagements *standing.Registry) {
	in.db.Hear(ctx, engagements, func(e *standing.Engagement) { in.activityOf(e).arrived.Notify() })
}

func (in *Inbox) greatest() string { return in.db.Pick("max", "greatest") }
