package meter

import (
	"errors"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

func capped(owner string, bytes uint64) policy.Budget {
	return policy.Budget{Owner: owner, Limit: policy.Limit{Egress: bytes}}
}

// drain spends size at a time until it is refused, and returns how much that was.
func drain(t *testing.T, m *Meter, size int, budgets ...policy.Budget) (spent int) {
	for ; spent < 1<<28; spent += size {
		if err := m.Spend(t.Context(), budgets, size); err != nil {
			if _, ok := errors.AsType[*Exhausted](err); !ok {
				t.Error(err)
			}
			break
		}
	}
	return spent
}

func TestACapIsNeverExceeded(t *testing.T) {
	for _, mistaken := range []float64{0, 0.3} {
		for range 20 {
			synctest.Test(t, func(t *testing.T) {
				ledger, limit := newLedger(), 1_000_000+rand.N(50_000_000)
				ledger.mistaken = mistaken
				var all tally
				var clients sync.WaitGroup
				for range 4 {
					m := ledger.host(t)
					for range 3 {
						clients.Go(func() {
							time.Sleep(rand.N(time.Second))
							all.Add(int64(drain(t, m, 1000+rand.N(9000), capped("all", uint64(limit)))))
						})
					}
				}
				clients.Wait()
				if got := int(all.Load()); got > limit || mistaken == 0 && got < limit*95/100 {
					t.Errorf("%d of %d were spent, with %.0f%% of writes in doubt", got, limit, 100*mistaken)
				}
			})
		}
	}
}

func TestAnExhaustedCapSaysWhoseItIsAndChargesNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, narrow, wide := newLedger().host(t), capped("the target channel", 1<<20), capped("the engagement", 3<<20)
		within(t, "under both", float64(drain(t, m, 1024, wide, narrow)), 1<<20, 0)
		began := time.Now()
		for range 1000 {
			err := m.Spend(t.Context(), []policy.Budget{wide, narrow}, 1024)
			if err == nil || !strings.Contains(err.Error(), "cap of 1MiB for the target channel") || !strings.Contains(err.Error(), "engagement update") {
				t.Fatalf("got %v", err)
			}
		}
		if took := time.Since(began); took > time.Second {
			t.Errorf("later refusals took %s", took)
		}
		within(t, "under the wide one", float64(drain(t, m, 1024, wide)), 2<<20, 0)
	})
}

func TestACapOutlivesItsHosts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger, budget := newLedger(), capped("all", 1_000_000)
		for range 3 {
			m := ledger.host(t)
			testenv.Check(t, m.Spend(t.Context(), []policy.Budget{budget}, 100_000))
			m.Close()
		}
		within(t, "after three that closed", float64(drain(t, ledger.host(t), 1000, budget)), 700_000, 0)
	})
}

func TestOtherHostsGiveBackWhatTheyDoNotSpend(t *testing.T) {
	for name, pause := range map[string]time.Duration{"idle": time.Hour, "trickling": 300 * time.Millisecond} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ledger, budgets := newLedger(), []policy.Budget{capped("all", 100_000_000)}
				other := ledger.host(t)
				for range 100 { // Fast enough for a large slice.
					testenv.Check(t, other.Spend(t.Context(), budgets, 100_000))
				}
				go func() {
					for wait.Sleep(t.Context(), pause) && other.Spend(t.Context(), budgets, 1) == nil {
					}
				}()
				if err := ledger.host(t).Spend(t.Context(), budgets, 89_500_000); err != nil {
					t.Errorf("with 90,000,000 unspent: %v", err)
				}
			})
		})
	}
}

func TestHostsThatWriteAtOnceLoseNoBytes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := newLedger()
		for range 20 {
			m := ledger.host(t)
			go func() { _ = m.Spend(t.Context(), []policy.Budget{capped("all", 1e9)}, 1000) }()
		}
		time.Sleep(time.Minute)
		ledger.with(func() { within(t, "taken", float64(ledger.ledger.GetEgress()["all"]), 20_000, 0) })
	})
}

func TestAChangedCapAppliesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newLedger().host(t)
		testenv.Check(t, m.Spend(t.Context(), []policy.Budget{capped("all", 1<<30)}, 1000))
		within(t, "lowered", float64(drain(t, m, 100, capped("all", 5000))), 4000, 0)
		within(t, "below what was spent", float64(drain(t, m, 100, capped("all", 2000))), 0, 0)
		within(t, "raised", float64(drain(t, m, 100, capped("all", 9000))), 4000, 0)
	})
}

func TestACapDoesNotSlowABulkTransfer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, began := newLedger().host(t), time.Now()
		for range 20_000 { // 20 s at 1 GB a second.
			testenv.Check(t, m.Spend(t.Context(), []policy.Budget{capped("all", 1e12)}, 1e6))
			time.Sleep(time.Millisecond)
		}
		within(t, "seconds", time.Since(began).Seconds(), 20, 0.1)
	})
}
