package reviewer

import (
	"context"
	"database/sql"

	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

var migrations = []string{`
CREATE TABLE spent (tenant TEXT NOT NULL, engagement TEXT NOT NULL, tokens INTEGER NOT NULL, PRIMARY KEY (tenant, engagement)) WITHOUT ROWID;
`}

// A ledger has the tokens that each engagement's reviewer has spent.
type ledger struct{ db *database.DB }

func (l ledger) spent(ctx context.Context, log evidence.LogName) (tokens int64, err error) {
	err = l.db.Reader.QueryRowContext(ctx, "SELECT coalesce(sum(tokens), 0) FROM spent WHERE tenant = ? AND engagement = ?", log.Tenant, log.Engagement).Scan(&tokens)
	return tokens, err
}

func (l ledger) set(ctx context.Context, log evidence.LogName, tokens int64) error {
	return l.db.Transact(ctx, func(tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "INSERT OR REPLACE INTO spent VALUES (?, ?, ?)", log.Tenant, log.Engagement, tokens)
		return err
	})
}
