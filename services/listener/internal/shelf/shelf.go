// Package shelf is what the listener's databases have in common: changes take turns by tenant, whichever
// listener makes them; a purged tenant stays purged; and rates and news pass between the listeners that
// share one. A Shelf is safe for concurrent use.
package shelf

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// Tables must be made by one of each database's migrations. A purged tenant is known by its name's hash.
const Tables = `
CREATE TABLE purged (tenant_sha256 BLOB PRIMARY KEY);
CREATE TABLE paces (engagement TEXT NOT NULL, name TEXT NOT NULL, due INTEGER NOT NULL, PRIMARY KEY (engagement, name));
`

// A Shelf is one database.
type Shelf struct {
	*database.DB
	// self tells its own news from that of others.
	self string
}

// Open opens or makes a database. Each format is the SQL that migrates it from the one before.
func Open(ctx context.Context, place database.Place, name string, formats ...string) (*Shelf, error) {
	var migrations []database.Migration
	for _, format := range formats {
		migrations = append(migrations, database.Portable(format))
	}
	db, err := place.Open(ctx, name, migrations...)
	if err != nil {
		return nil, err
	}
	return &Shelf{db, rand.Text()}, nil
}

// Name is how an engagement is stored in one column.
func Name(key standing.Key) string { return key.Tenant + "/" + key.Engagement }

// KeyOf undoes Name.
func KeyOf(name string) (key standing.Key) {
	key.Tenant, key.Engagement, _ = strings.Cut(name, "/")
	return key
}

// ErrPurged refuses a change for a tenant that has been purged.
var ErrPurged = status.Error(codes.NotFound, "the engagement's tenant has been purged")

func hashOf(tenant string) []byte {
	sum := sha256.Sum256([]byte(tenant))
	return sum[:]
}

// Change is how anything is added for an engagement. It is the only writer of its tenant's rows while it
// runs. A tenant's changes take one connection between them, however many there are.
func (s *Shelf) Change(ctx context.Context, key standing.Key, f func(context.Context, *sql.Tx) error) error {
	return s.WriteLocked(ctx, "tenant/"+key.Tenant, func(ctx context.Context, tx *sql.Tx) error {
		var purged bool
		if err := tx.QueryRowContext(ctx, "SELECT EXISTS (SELECT 1 FROM purged WHERE tenant_sha256 = ?)", hashOf(key.Tenant)).Scan(&purged); err != nil {
			return err
		} else if purged {
			return ErrPurged
		}
		return f(ctx, tx)
	})
}

// Admit takes one from a rate that all the listeners share, by the database's clock. It admits anything
// in a database that is not shared, since each listener keeps to the rate by itself as well.
func (s *Shelf) Admit(ctx context.Context, tx *sql.Tx, key standing.Key, name string, perSecond, burst int) (bool, error) {
	if !s.Shared() {
		return true, nil
	}
	// due is when the bucket will be full again, in nanoseconds.
	interval := int64(time.Second) / int64(perSecond)
	result, err := tx.ExecContext(ctx, `INSERT INTO paces VALUES (?1, ?2, CAST(extract(epoch FROM clock_timestamp()) * 1e9 AS BIGINT) + ?3)
		ON CONFLICT (engagement, name) DO UPDATE SET due = greatest(paces.due + ?3, excluded.due) WHERE paces.due - excluded.due <= ?4`,
		Name(key), name, interval, int64(burst-2)*interval)
	if err != nil {
		return false, err
	}
	changed, err := result.RowsAffected()
	return changed > 0, err
}

// Tell has the other listeners look at an engagement again, once tx has been committed.
func (s *Shelf) Tell(ctx context.Context, tx *sql.Tx, key standing.Key) error {
	return s.Notify(ctx, tx, s.self+" "+Name(key))
}

// Hear calls wake with each engagement in use here of which another listener may have told, until ctx ends.
func (s *Shelf) Hear(ctx context.Context, engagements *standing.Registry, wake func(*standing.Engagement)) {
	s.Listen(ctx, func(text string) {
		switch sender, name, _ := strings.Cut(text, " "); sender {
		case s.self:
		case "":
			for _, e := range engagements.InUse() {
				wake(e)
			}
		default:
			if e := engagements.Peek(KeyOf(name)); e != nil {
				wake(e)
			}
		}
	})
}

// Page returns a query for some columns of the first rows by id, for a reader who stops at the first row
// that has more than so many bytes of record before it. from has the table and the condition.
func (s *Shelf) Page(columns, from string, rows, bytes int) string {
	if !s.Shared() {
		return fmt.Sprintf("SELECT %s FROM %s ORDER BY id LIMIT %d", columns, from, rows)
	}
	// PostgreSQL sends every row, whether or not it is read.
	return fmt.Sprintf(`SELECT %s FROM (SELECT %[1]s, sum(length(record)) OVER (ORDER BY id ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS earlier
		FROM %s ORDER BY id LIMIT %d) AS page WHERE coalesce(earlier, 0) <= %d ORDER BY id`, columns, from, rows, bytes)
}

// Remove deletes the rows of a table that have a value in a column, so many at a time, so that others can write between.
func (s *Shelf) Remove(ctx context.Context, table, column string, value any, step int) (err error) {
	statement := fmt.Sprintf(s.Pick("DELETE FROM %s WHERE rowid IN (SELECT rowid FROM %[1]s WHERE %s = ? LIMIT %d)",
		"DELETE FROM %s WHERE ctid = ANY (ARRAY (SELECT ctid FROM %[1]s WHERE %s = ? LIMIT %d))"), table, column, step)
	for removed := int64(1); removed > 0 && err == nil; {
		err = s.Transact(ctx, func(tx *sql.Tx) error {
			result, err := tx.ExecContext(ctx, statement, value)
			if err == nil {
				removed, err = result.RowsAffected()
			}
			return err
		})
	}
	return err
}

// Purge refuses every later Change for a tenant, and has the shelf's keeper forget all of it.
func (s *Shelf) Purge(ctx context.Context, tenant string, keeper standing.Keeper) error {
	err := s.Change(ctx, standing.Key{Tenant: tenant}, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "INSERT INTO purged VALUES (?)", hashOf(tenant))
		return err
	})
	if err != nil && !errors.Is(err, ErrPurged) {
		return err
	}
	keys, err := keeper.Kept(ctx)
	for i := 0; err == nil && i < len(keys); i++ {
		if keys[i].Tenant == tenant {
			err = keeper.Forget(ctx, keys[i])
		}
	}
	return err
}

// A Tally is given what is stored for an engagement.
type Tally func(engagement string, records, bytes uint64)

// Measure calls tally with each row of a query.
func (s *Shelf) Measure(ctx context.Context, tally Tally, query string, args ...any) error {
	rows, err := s.Reader.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		var engagement string
		var records, bytes uint64
		if err := rows.Scan(&engagement, &records, &bytes); err != nil {
			return err
		}
		tally(engagement, records, bytes)
	}
	return rows.Err()
}

// Keys returns the engagements whose Names a query gives.
func (s *Shelf) Keys(ctx context.Context, query string) (keys []standing.Key, err error) {
	names, err := database.Column[string](ctx, s.Reader, query)
	for _, name := range names {
		keys = append(keys, KeyOf(name))
	}
	return keys, err
}
