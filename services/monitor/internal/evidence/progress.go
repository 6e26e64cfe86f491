package evidence

import (
	"context"
	"database/sql"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
)

// What the monitor has yet to do about its logs. A duty is an alert whose pause is not known to be in force. It is
// stored with the alert, so that no crash can come between. A cursor is how far one of a log's readers has got.
const progressSchema = `
CREATE TABLE duties (
	log INTEGER NOT NULL REFERENCES logs,
	id INTEGER NOT NULL,
	PRIMARY KEY (log, id)
) WITHOUT ROWID;
CREATE TABLE cursors (
	log INTEGER NOT NULL REFERENCES logs,
	name TEXT NOT NULL,
	id INTEGER NOT NULL,
	PRIMARY KEY (log, name)
) WITHOUT ROWID;
`

// Pauses reports whether an event is an alert on which the monitor must halt.
func Pauses(e *firebreakv1.Event) bool {
	return e.GetProducer() == Monitor && strings.HasPrefix(e.GetAlert().GetAction(), "pause")
}

func addDuty(log LogName, alert uint64) statement {
	return stmt("INSERT INTO duties (log, id) VALUES ("+logID+", ?)", log.Tenant, log.Engagement, alert)
}

// Duties returns, by log and in order, the ids of the alerts that pause and have not been discharged.
func (s *Store) Duties(ctx context.Context) (map[LogName][]uint64, error) {
	return dutiesIn(ctx, s.db.Reader)
}

func dutiesIn(ctx context.Context, from database.Querier) (map[LogName][]uint64, error) {
	duties := map[LogName][]uint64{}
	var log LogName
	var id uint64
	return duties, each(ctx, from, "SELECT tenant, engagement, duties.id FROM duties JOIN logs ON logs.id = log ORDER BY duties.id", nil,
		[]any{&log.Tenant, &log.Engagement, &id}, func() { duties[log] = append(duties[log], id) })
}

// Discharge notes that an alert has been acted on.
func (s *Store) Discharge(ctx context.Context, log LogName, id uint64) error {
	return s.Write(ctx, log, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "DELETE FROM duties WHERE "+inLog+" AND id = ?", log.Tenant, log.Engagement, id)
		return err
	})
}

// These cursors are the webhooks' and the reviewer's own.
const (
	// CopiedCursor is the last event that the outbox has taken.
	CopiedCursor = "webhooks-copied"
	// SpentCursor is no event, but the tokens that the reviewer has spent.
	SpentCursor = "reviewer-spent"
)

// Cursor returns the id of the last event that the reader with this name is done with, or 0.
func (s *Store) Cursor(ctx context.Context, log LogName, name string) (uint64, error) {
	return CursorIn(ctx, s.db.Reader, log, name)
}

// CursorIn is Cursor within a Write.
func CursorIn(ctx context.Context, from Querier, log LogName, name string) (id uint64, err error) {
	err = from.QueryRowContext(ctx, "SELECT coalesce(max(id), 0) FROM cursors WHERE "+inLog+" AND name = ?", log.Tenant, log.Engagement, name).Scan(&id)
	return id, err
}

// SetCursor returns once that is on disk.
func (s *Store) SetCursor(ctx context.Context, log LogName, name string, id uint64) error {
	return s.Write(ctx, log, func(ctx context.Context, tx *sql.Tx) error { return SetCursorIn(ctx, tx, log, name, id) })
}

// SetCursorIn is SetCursor within a Write.
func SetCursorIn(ctx context.Context, tx *sql.Tx, log LogName, name string, id uint64) error {
	return run(ctx, tx,
		stmt("INSERT INTO logs (tenant, engagement) VALUES (?, ?) ON CONFLICT DO NOTHING", log.Tenant, log.Engagement),
		stmt("INSERT INTO cursors (log, name, id) VALUES ("+logID+", ?, ?) ON CONFLICT (log, name) DO UPDATE SET id = excluded.id", log.Tenant, log.Engagement, name, id))
}
