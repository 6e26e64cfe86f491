// Package inbox keeps each engagement's callback names and what has arrived for them, within its
// quotas, and makes evidence of both. An Inbox is safe for concurrent use.
package inbox

import (
	"context"
	"database/sql"
	"errors"
	"strings"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/service"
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

// An Inbox is those of all engagements, in one file.
type Inbox struct {
	db      *database.DB
	quotas  service.CallbackQuotas
	network service.ListenerNetwork

	mu sync.Mutex
	// refused is counted here, so that a flood costs no writes. unsaved says which have changed.
	refused map[standing.Key]uint64
	unsaved map[standing.Key]bool
	stop    context.CancelFunc
	saver   sync.WaitGroup
}

// Open opens or makes the file.
func Open(ctx context.Context, path string, config service.ListenerConfig) (*Inbox, error) {
	db, err := database.Open(ctx, path, format1)
	if err != nil {
		return nil, err
	}
	in := &Inbox{db: db, quotas: config.Callbacks, network: config.Network, unsaved: map[standing.Key]bool{}}
	if in.refused, err = in.savedRefusals(ctx); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	ctx, in.stop = context.WithCancel(context.WithoutCancel(ctx))
	in.saver.Go(func() { in.saveRefusals(ctx) })
	return in, nil
}

// Close closes the file.
func (in *Inbox) Close() error {
	in.stop()
	in.saver.Wait()
	return in.db.Close()
}

func stored(key standing.Key) string { return key.Tenant + "/" + key.Engagement }

func keyOf(stored string) (key standing.Key) {
	key.Tenant, key.Engagement, _ = strings.Cut(stored, "/")
	return key
}

// A querier is a transaction, or the database's readers.
type querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// each calls scan for each row of a query, until it returns errEnough.
func each(ctx context.Context, from querier, scan func(*sql.Rows) error, query string, args ...any) error {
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
func (in *Inbox) Kept(ctx context.Context) (keys []standing.Key, err error) {
	all, err := in.savedRefusals(ctx)
	for key := range all {
		keys = append(keys, key)
	}
	return keys, err
}

// Forget implements standing.Keeper.
func (in *Inbox) Forget(ctx context.Context, key standing.Key) error {
	in.mu.Lock()
	delete(in.refused, key)
	delete(in.unsaved, key)
	in.mu.Unlock()
	// A few at a time, since other engagements wait for the one writer. Usage goes last, so that a crash leaves it kept.
	for _, table := range []string{"names", "sessions", "cursors", "callbacks", "usage"} {
		for removed := int64(1); removed > 0; {
			err := in.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
				result, err := tx.ExecContext(ctx, "DELETE FROM "+table+" WHERE rowid IN (SELECT rowid FROM "+table+" WHERE engagement = ? LIMIT 500)", stored(key))
				if err == nil {
					removed, err = result.RowsAffected()
				}
				return err
			})
			if err = errors.Join(err, ctx.Err()); err != nil {
				return err
			}
		}
	}
	return nil
}
