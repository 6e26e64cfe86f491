package build

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

func TestNoTenantTakesEveryTurnOrWaitsWithoutLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q queue
		var mu sync.Mutex
		var running, told []string
		ends := map[string]context.CancelFunc{}
		start := func(name string) { // Its first letter is its tenant.
			ctx, end := context.WithCancel(t.Context())
			ends[name] = end
			go func() {
				if leave, err := q.enter(ctx, name[:1], func() { told = append(told, name) }); err == nil {
					defer leave()
					mu.Lock()
					running = append(running, name)
					mu.Unlock()
					<-ctx.Done()
				}
			}()
			synctest.Wait()
		}
		want := func(got []string, want string) {
			t.Helper()
			if !slices.Equal(got, strings.Fields(want)) {
				t.Errorf("got %v, want %s", got, want)
			}
		}
		for _, name := range strings.Fields("a1 a2 a3 a4 b1 c1 d1") {
			start(name)
		}
		want(running, "a1 a2 b1 c1")
		want(told, "a3 a4 d1")
		for _, name := range []string{"b1", "a3", "a1"} { // The second gives up waiting.
			ends[name]()
			synctest.Wait()
		}
		want(running, "a1 a2 b1 c1 d1 a4")

		start("a5")
		start("e1") // It is later, but its tenant has no turn.
		ends["a2"]()
		synctest.Wait()
		want(running[6:], "e1")

		for range maxQueuedForTenant - 2 {
			start("a")
		}
		if _, err := q.enter(t.Context(), "a", func() { t.Fatal("it waits") }); status.Code(err) != codes.ResourceExhausted {
			t.Errorf("one too many: %v", err)
		}
		if _, err := q.enter(t.Context(), "f", func() {}); !strings.Contains(status.Convert(err).Message(), "has waited") {
			t.Errorf("with no turn ever free: %v", err)
		}
	})
}
