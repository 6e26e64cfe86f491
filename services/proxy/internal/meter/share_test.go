package meter

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestASandboxWaitsBehindOneOfAnothersRequestsForItsTenantsQuota(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := NewShare()
		s.Set(10)
		ctx, giveUp := context.WithCancel(t.Context())
		var flood sync.WaitGroup
		for range 1000 {
			flood.Go(func() { _ = s.Wait(ctx, "loud", 1) })
		}
		synctest.Wait()
		began := time.Now()
		if err := s.Wait(t.Context(), "quiet", 1); err != nil || time.Since(began).Round(time.Millisecond) != 200*time.Millisecond {
			t.Errorf("it waited %s: %v", time.Since(began), err)
		}
		giveUp()
		if flood.Wait(); len(s.lines) > 0 {
			t.Errorf("it still has %v", s.lines)
		}
	})
}
