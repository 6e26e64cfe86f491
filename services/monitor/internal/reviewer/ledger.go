package reviewer

import (
	"context"

	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// A ledger has the tokens that each engagement's reviewer has spent. Only a log's writer can change it, so no other pays for a call.
type ledger struct{ store *evidence.Store }

func (l ledger) spent(ctx context.Context, log evidence.LogName) (int64, error) {
	tokens, err := l.store.Cursor(ctx, log, evidence.SpentCursor)
	return int64(tokens), err
}

func (l ledger) set(ctx context.Context, log evidence.LogName, tokens int64) error {
	return l.store.SetCursor(ctx, log, evidence.SpentCursor, uint64(max(tokens, 0)))
}
