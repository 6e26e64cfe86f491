package evidence

import (
	"context"
	"database/sql"

	"github.com/firebreak-dev/firebreak/internal/database"
)

const (
	// logID is a log's number, and inLog the condition for its rows, given its tenant and engagement.
	logID = "(SELECT id FROM logs WHERE tenant = ? AND engagement = ?)"
	inLog = "log = " + logID
)

// A Querier is a transaction, or the database's readers.
type Querier interface {
	database.Querier
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

type statement struct {
	text string
	args []any
}

func stmt(text string, args ...any) statement { return statement{text, args} }

// run stops at the first that fails.
func run(ctx context.Context, tx *sql.Tx, statements ...statement) error {
	for _, s := range statements {
		if _, err := tx.ExecContext(ctx, s.text, s.args...); err != nil {
			return err
		}
	}
	return nil
}

// change is for what belongs to no tenant's writer.
func (s *Store) change(ctx context.Context, statements ...statement) error {
	return s.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error { return run(ctx, tx, statements...) })
}

// each calls visit once each row has been scanned into the same variables. visit must not use the database.
func each(ctx context.Context, from database.Querier, query string, args, into []any, visit func()) error {
	rows, err := from.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		if err := rows.Scan(into...); err != nil {
			return err
		}
		visit()
	}
	return rows.Err()
}
