package evidence

import (
	"context"
	"database/sql"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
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

func noteDuties(t *tree, events []*firebreakv1.Event) error {
	for _, e := range events {
		if Pauses(e) {
			if _, err := t.tx.ExecContext(t.ctx, "INSERT INTO duties (log, id) VALUES (?, ?)", t.log, e.GetId()); err != nil {
				return err
			}
		}
	}
	return nil
}

// Duties returns, by log and in order, the ids of the alerts that pause and have not been discharged.
func (s *Store) Duties(ctx context.Context) (map[LogName][]uint64, error) {
	rows, err := s.db.Reader.QueryContext(ctx, "SELECT tenant, engagement, duties.id FROM duties JOIN logs ON logs.id = log ORDER BY duties.id")
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	duties := map[LogName][]uint64{}
	for rows.Next() {
		var log LogName
		var id uint64
		if err := rows.Scan(&log.Tenant, &log.Engagement, &id); err != nil {
			return nil, err
		}
		duties[log] = append(duties[log], id)
	}
	return duties, rows.Err()
}

// Discharge notes that an alert has been acted on.
func (s *Store) Discharge(ctx context.Context, log LogName, id uint64) error {
	return s.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "DELETE FROM duties WHERE log = (SELECT id FROM logs WHERE tenant = ? AND engagement = ?) AND id = ?",
			log.Tenant, log.Engagement, id)
		return err
	})
}

// Cursor returns the id of the last event that the reader with this name is done with, or 0.
func (s *Store) Cursor(ctx context.Context, log LogName, name string) (id uint64, err error) {
	err = s.db.Reader.QueryRowContext(ctx, `SELECT coalesce(max(cursors.id), 0) FROM cursors JOIN logs ON logs.id = log
		WHERE tenant = ? AND engagement = ? AND name = ?`, log.Tenant, log.Engagement, name).Scan(&id)
	return id, err
}

// SetCursor returns once that is on disk.
func (s *Store) SetCursor(ctx context.Context, log LogName, name string, id uint64) error {
	return s.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "INSERT OR REPLACE INTO cursors (log, name, id) SELECT id, ?, ? FROM logs WHERE tenant = ? AND engagement = ?",
			name, id, log.Tenant, log.Engagement)
		return err
	})
}
