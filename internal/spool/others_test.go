package spool

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// A partialMonitor is a fake that never answers about one engagement.
type partialMonitor struct{ monitor }

func (m *partialMonitor) Ingest(ctx context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	if req.GetEngagement() == "shop" {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return m.monitor.Ingest(ctx, req)
}

func TestOthersGoOnWhileOneLogGoesUnread(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &partialMonitor{monitor{next: map[string]uint64{}}}
		s, err := Open(t.TempDir(), Options{Quota: quota, StallAfter: 30 * time.Second}, m)
		must(t, err)
		defer func() { must(t, s.Close()) }()
		unread, err := s.Hold("acme", "shop")
		must(t, err)
		other, err := s.Hold("acme", "other")
		must(t, errors.Join(err, unread.Commit(t.Context(), event("unread", 0)), other.Commit(t.Context(), event("first", 0))))
		time.Sleep(time.Minute)
		must(t, other.Commit(t.Context(), event("second", 0)))
		time.Sleep(time.Second)
		if !errors.Is(unread.Stalled(), errUnread) || m.kinds() != "first second" {
			t.Errorf("the unread log: %v; the monitor has %q", unread.Stalled(), m.kinds())
		}
	})
}
