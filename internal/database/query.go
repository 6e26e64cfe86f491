package database

import (
	"context"
	"database/sql"
	"strings"
)

// A Querier is a transaction, or a DB's Reader.
type Querier interface {
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
}

// Column returns the one column of a query's rows.
func Column[T any](ctx context.Context, from Querier, query string, args ...any) (values []T, err error) {
	rows, err := from.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var value T
		if err := rows.Scan(&value); err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	return values, rows.Err()
}

// tables lists them in the order in which they were made, so each comes after those that it refers to.
func (db *DB) tables(ctx context.Context, from Querier) ([]string, error) {
	return Column[string](ctx, from, db.Pick(
		"SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT GLOB 'sqlite_*' ORDER BY rowid",
		"SELECT relname::text FROM pg_class WHERE relnamespace = current_schema()::regnamespace AND relkind = 'r' AND relname <> '"+formatTable+"' ORDER BY oid"))
}

func quote(name string) string { return `"` + strings.ReplaceAll(name, `"`, `""`) + `"` }
