package reviewer

import (
	"context"

	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

// Open is New for the store in ctx, which has taken in the file that the ledger once was.
func Open(ctx context.Context, _ string, caller outbound.Caller) (*Reviewer, error) {
	return New(evidence.FromContext(ctx), caller), nil
}

// Close leaves the store open.
func (*Reviewer) Close() error { return nil }
