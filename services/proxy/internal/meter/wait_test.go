package meter

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

func limited(owner string, rate float64) policy.Budget {
	return policy.Budget{Owner: owner, Limit: policy.Limit{Packets: rate}}
}

// Wait is Follow under budgets that never change.
func (m *Meter) Wait(ctx context.Context, sandbox string, kind Kind, budgets []policy.Budget, n int) error {
	return m.Follow(ctx, sandbox, kind, n, func() <-chan struct{} { return nil }, func() []policy.Budget { return budgets })
}

// A tally counts what was let go.
type tally struct{ atomic.Int64 }

// flood has clients ask for n at a time, for as long as the test lasts.
func (c *tally) flood(t *testing.T, m *Meter, sandbox string, clients, n int, budgets ...policy.Budget) {
	for range clients {
		go func() {
			for t.Context().Err() == nil && m.Wait(t.Context(), sandbox, Packets, budgets, n) == nil {
				c.Add(int64(n))
			}
		}()
	}
}

// over returns how many are let go in the next d.
func (c *tally) over(d time.Duration) float64 {
	before := c.Load()
	time.Sleep(d)
	return float64(c.Load() - before)
}

func within(t *testing.T, what string, got, want, tolerance float64) {
	t.Helper()
	if math.Abs(got-want) > want*tolerance {
		t.Errorf("%s: got %.0f, want %.0f within %.0f%%", what, got, want, 100*tolerance)
	}
}

func TestARateHoldsForAllHostsTogether(t *testing.T) {
	for _, rate := range []float64{0.01, 0.3, 1, 3.9, 50, 2000, 500_000} {
		for _, hosts := range []int{1, 2, 5} {
			t.Run(fmt.Sprint(rate, " a second on ", hosts), func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					ledger, span := newLedger(), max(10, 30/rate)
					var all tally
					for range hosts {
						all.flood(t, ledger.host(t), "a", 3, 1+int(rate/1000), limited("all", rate))
					}
					within(t, "let go", all.over(time.Duration(span)*time.Second), rate*span, 0.1)
					ledger.with(func() {
						if each := float64(ledger.writes) / span / float64(hosts); each > 6 {
							t.Errorf("each host wrote %.1f times a second", each)
						}
					})
				})
			})
		}
	}
}

func TestALightHostGetsWhatItAsksAndAHeavyOneTheRest(t *testing.T) {
	for _, c := range []struct{ rate, light float64 }{{1, 0.1}, {10, 0.3}, {10, 2}, {1000, 1}, {1000, 300}} {
		t.Run(fmt.Sprint(c.light, " of ", c.rate), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ledger, budget, span := newLedger(), limited("all", c.rate), max(30, 200/c.rate)
				var heavy, light tally
				heavy.flood(t, ledger.host(t), "a", 10, 1, budget)
				m := ledger.host(t)
				go func() {
					for due := time.Now(); t.Context().Err() == nil && m.Wait(t.Context(), "b", Packets, []policy.Budget{budget}, 1) == nil; {
						light.Add(1)
						due = due.Add(time.Duration(float64(time.Second) / c.light))
						wait.Sleep(t.Context(), time.Until(due))
					}
				}()
				time.Sleep(time.Duration(span) * time.Second)
				within(t, "the light host", float64(light.Load()), c.light*span, 0.15)
				within(t, "both", float64(light.Load()+heavy.Load()), c.rate*span, 0.1)
			})
		})
	}
}

func TestIdlenessSavesNothingUp(t *testing.T) {
	for _, hosts := range []int{1, 5} {
		synctest.Test(t, func(t *testing.T) {
			ledger, budget := newLedger(), limited("all", 1000)
			var meters []*Meter
			for range hosts {
				m := ledger.host(t)
				testenv.Check(t, m.Wait(t.Context(), "a", Packets, []policy.Budget{budget}, 1))
				meters = append(meters, m)
				time.Sleep(3 * time.Second)
			}
			time.Sleep(time.Hour)
			ledger.with(func() {
				if ledger.writes > 4*hosts {
					t.Errorf("%d writes for %d packets", ledger.writes, hosts)
				}
			})
			var all tally
			for _, m := range meters {
				all.flood(t, m, "a", 10, 1, budget)
			}
			if got := all.over(100 * time.Millisecond); hosts == 1 && got > 160 {
				t.Errorf("%.0f went in the first 100 ms", got)
			}
			if time.Sleep(900 * time.Millisecond); all.Load() > 1550 {
				t.Errorf("%d went from %d hosts in the first second", all.Load(), hosts)
			}
		})
	}
}

func TestAFloodStarvesNoOtherSandbox(t *testing.T) {
	total := limited("all", 100)
	target := func(i int) policy.Budget {
		return policy.Budget{Owner: fmt.Sprint(i), Limit: policy.Limit{Packets: 80}, PerTarget: true}
	}
	for name, c := range map[string]struct {
		budgets   func(client int) []policy.Budget
		otherHost bool
		share     float64
	}{
		"one rate":        {budgets: func(int) []policy.Budget { return []policy.Budget{total} }, share: 45},
		"one target":      {budgets: func(int) []policy.Budget { return []policy.Budget{target(0), total} }, share: 35},
		"1,000 targets":   {budgets: func(i int) []policy.Budget { return []policy.Budget{target(i), total} }, share: 45},
		"on another host": {budgets: func(int) []policy.Budget { return []policy.Budget{total} }, share: 30, otherHost: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				ledger := newLedger()
				m := ledger.host(t)
				var flood, modest tally
				for i := range 1000 {
					flood.flood(t, m, "flood", 1, 1, c.budgets(i)...)
				}
				time.Sleep(time.Second)
				span := 5.0
				if c.otherHost {
					m, span = ledger.host(t), 120 // Hosts share by chance.
				}
				modest.flood(t, m, "modest", 1, 1, c.budgets(0)...)
				if got := modest.over(time.Duration(span)*time.Second) / span; got < c.share {
					t.Errorf("a single client got %.1f a second, want %.0f", got, c.share)
				}
			})
		})
	}
}

func TestALargeWaitIsPaidInFullAndTakesTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, budget, began := newLedger().host(t), limited("all", 10), time.Now()
		var small tally
		small.flood(t, m, "small", 1, 1, budget)
		testenv.Check(t, m.Wait(t.Context(), "large", Packets, []policy.Budget{budget}, 100))
		within(t, "seconds", time.Since(began).Seconds(), 20, 0.1)
		within(t, "small ones meanwhile", float64(small.Load()), 100, 0.1)
	})
}

func TestANarrowRateHoldsWhenAWideOneClears(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, narrow, wide := newLedger().host(t), limited("narrow", 5), limited("wide", 100)
		ctx, stop := context.WithCancel(t.Context())
		for range 5000 {
			go func() { _ = m.Wait(ctx, "a", Packets, []policy.Budget{wide}, 1) }()
		}
		synctest.Wait()
		var sent tally
		sent.flood(t, m, "a", 200, 1, narrow, wide)
		time.Sleep(20 * time.Second)
		stop()
		if got := sent.over(4 * time.Second); got < 18 || got > 22 {
			t.Errorf("%.0f went in 4 s at 5 a second", got)
		}
	})
}

func TestTwoSlowRatesOutOfStepBothHold(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, narrow, wide := newLedger().host(t), limited("narrow", 0.1), limited("wide", 0.07)
		var sent tally
		sent.flood(t, m, "a", 1, 1, narrow, wide)
		within(t, "let go", sent.over(1000*time.Second), 70, 0.05)
	})
}

func TestKindsAndOwnersAreApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, began := newLedger().host(t), time.Now()
		for _, owner := range []string{"a", "b"} {
			for _, kind := range []Kind{Packets, Connections, Requests} {
				testenv.Check(t, m.Wait(t.Context(), "a", kind, []policy.Budget{{Owner: owner, Limit: policy.Limit{Packets: 0.01, Connections: 0.01, Requests: 0.01}}}, 1))
			}
		}
		if took := time.Since(began); took > 2*time.Second {
			t.Errorf("the first of each took %s", took)
		}
	})
}

func TestAChangedRateAppliesToWaiters(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newLedger().host(t)
		var sent tally
		for range 1000 {
			go func() {
				if m.Wait(t.Context(), "a", Packets, []policy.Budget{limited("all", 0.01)}, 1) == nil {
					sent.Add(1)
				}
			}()
		}
		time.Sleep(10 * time.Second)
		for _, rate := range []float64{100, 10} {
			go func() { _ = m.Wait(t.Context(), "b", Packets, []policy.Budget{limited("all", rate)}, 1) }()
			within(t, "in 5 s", sent.over(5*time.Second), 5*rate, 0.1)
		}
	})
}

func TestFollowObeysLimitsThatComeAndGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newLedger().host(t)
		var changed wait.Signal
		var current atomic.Pointer[[]policy.Budget]
		set := func(budgets ...policy.Budget) {
			current.Store(&budgets)
			changed.Notify()
		}
		set(limited("old", 0.01))
		var sent tally
		for range 100 {
			go func() {
				if m.Follow(t.Context(), "a", Packets, 1, changed.Next, func() []policy.Budget { return *current.Load() }) == nil {
					sent.Add(1)
				}
			}()
		}
		within(t, "under the old limit", sent.over(10*time.Second), 1, 0)
		set(limited("new", 10))
		within(t, "under the new one", sent.over(5*time.Second), 50, 0.1)
		set()
		synctest.Wait()
		within(t, "under none", float64(sent.Load()), 100, 0)
	})
}

func TestARestartDoesNotResetASlowRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger, began := newLedger(), time.Now()
		for range 3 {
			m := ledger.host(t)
			testenv.Check(t, m.Wait(t.Context(), "a", Packets, []policy.Budget{limited("all", 0.01)}, 1))
			m.Close()
		}
		within(t, "seconds", time.Since(began).Seconds(), 200, 0.01)
	})
}

func TestWithoutEtcdItWaits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := newLedger()
		m, budgets := ledger.host(t), []policy.Budget{{Owner: "all", Limit: policy.Limit{Packets: 100, Egress: 1000}}}
		var sent tally
		sent.flood(t, m, "a", 5, 1, budgets...)
		time.Sleep(time.Second)
		ledger.with(func() { ledger.away = true })
		if got := sent.over(time.Minute); got > 60 {
			t.Errorf("%.0f went while etcd was away", got)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		for _, err := range []error{m.Spend(ctx, budgets, 1), m.Wait(ctx, "a", Packets, budgets, 1)} {
			if !errors.Is(err, context.DeadlineExceeded) {
				t.Errorf("got %v, want it to wait until its deadline", err)
			}
		}
		ledger.with(func() { ledger.away = false })
		within(t, "afterwards", sent.over(10*time.Second), 1000, 0.1)
	})
}

func TestAWideScanLeavesTheLedgerAndTheMeterSmall(t *testing.T) {
	for _, rate := range []float64{0.2, 100} {
		synctest.Test(t, func(t *testing.T) {
			ledger, targets := newLedger(), int64(testenv.Size(12_000, 65_000))
			m := ledger.host(t)
			var next atomic.Int64
			var probes sync.WaitGroup
			for range 4096 {
				probes.Go(func() {
					for i := next.Add(1); i <= targets; i = next.Add(1) {
						each := policy.Budget{Owner: fmt.Sprint("each target ", i), Limit: policy.Limit{Packets: rate}, PerTarget: true}
						if err := m.Wait(t.Context(), "a", Packets, []policy.Budget{each, limited("all", 1e6)}, 1); err != nil {
							t.Error(err)
						}
						time.Sleep(rand.N(time.Millisecond))
					}
				})
			}
			probes.Wait()
			time.Sleep(10 * time.Second)
			m.Close()
			if ledger.largest > 100<<10 || len(m.buckets) > 0 {
				t.Errorf("the ledger reached %d bytes, and %d buckets are left", ledger.largest, len(m.buckets))
			}
		})
	}
}

func TestWhatHasNoLimitCostsNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := newLedger()
		m, budgets := ledger.host(t), []policy.Budget{{Owner: "all", Limit: policy.Limit{Requests: 1}}}
		ledger.with(func() { ledger.away = true })
		ctx := t.Context()
		if n := testing.AllocsPerRun(100, func() {
			testenv.Check(t, errors.Join(m.Wait(ctx, "a", Packets, budgets, 1), m.Spend(ctx, budgets, 1)))
		}); n > 0 {
			t.Errorf("%.0f allocations", n)
		}
	})
}
