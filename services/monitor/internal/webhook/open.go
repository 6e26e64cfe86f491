package webhook

import (
	"context"

	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/outbound"
)

// Open is New for the store in ctx, which has taken in the file that the outbox once was.
func Open(ctx context.Context, _ string, caller outbound.Caller, record Recorder) (*Notifier, error) {
	return New(evidence.FromContext(ctx), caller, record), nil
}

// Close leaves the store open.
func (*Notifier) Close() error { return nil }
