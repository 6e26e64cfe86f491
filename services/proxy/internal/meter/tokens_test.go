package meter

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func tokens(n uint64) func() uint64 { return func() uint64 { return n } }

func wantSpent(t *testing.T, err error, text string) {
	t.Helper()
	if _, ok := errors.AsType[*Spent](err); !ok || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v; want %q", err, text)
	}
}

func TestManyHostsGoNoMoreThanOneRequestOverATokenBudget(t *testing.T) {
	const budget, most = 100_000, 5_000
	for _, mistaken := range []float64{0, 0.3} {
		synctest.Test(t, func(t *testing.T) {
			ledger := newLedger()
			ledger.mistaken = mistaken
			var used, ids atomic.Uint64
			var agents sync.WaitGroup
			for range 3 {
				m := ledger.host(t)
				for range 20 {
					agents.Go(func() {
						for used.Load() < 2*budget {
							id := fmt.Sprint(ids.Add(1))
							if err := m.Reserve(t.Context(), id, most, tokens(budget)); errors.Is(err, errUncounted) {
								continue
							} else if err != nil {
								wantSpent(t, err, "budget of 100000 tokens is spent")
								return
							}
							n := uint64(most/2 + rand.N(most/2))
							used.Add(n)
							time.Sleep(rand.N(3 * time.Second))
							m.Settle(t.Context(), id, most, n)
						}
					})
				}
			}
			agents.Wait()
			if got := used.Load(); got < budget || got >= budget+most || ledger.ledger.GetTokens() != got {
				t.Errorf("%d were used and %d counted, with %.0f%% of writes in doubt", got, ledger.ledger.GetTokens(), 100*mistaken)
			}
		})
	}
}

func TestTheReservationOfAProxyThatDiesCountsAsUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := newLedger()
		slow, m := ledger.host(t), ledger.host(t)
		testenv.Check(t, slow.Reserve(t.Context(), "a", 100, tokens(100)))
		wantSpent(t, m.Reserve(t.Context(), "b", 1, tokens(100)), "set aside")
		time.Sleep(reservationLife)
		wantSpent(t, m.Reserve(t.Context(), "b", 1, tokens(100)), "(100 used)")
		slow.Settle(t.Context(), "a", 100, 130)
		wantSpent(t, m.Reserve(t.Context(), "b", 1, tokens(130)), "(130 used)")
		testenv.Check(t, m.Reserve(t.Context(), "b", 1, tokens(131)))
	})
}

func TestWithoutEtcdNoTokenIsGivenOrLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := newLedger()
		m := ledger.host(t)
		testenv.Check(t, m.Reserve(t.Context(), "a", 10, tokens(100)))
		ledger.with(func() { ledger.away = true })
		m.Settle(t.Context(), "a", 10, 500)
		if err := m.Reserve(t.Context(), "b", 10, tokens(100)); !errors.Is(err, errUncounted) {
			t.Errorf("got %v", err)
		}
		ledger.with(func() { ledger.away = false })
		wantSpent(t, m.Reserve(t.Context(), "c", 10, tokens(100)), "(500 used)")
	})
}

func TestOneSandboxLeavesRoomForTheRequestsOfOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m, plenty := newLedger().host(t), tokens(1e9)
		for i := range maxReservedByOne {
			testenv.Check(t, m.Reserve(t.Context(), ReservationID("sb-a", fmt.Sprint(i)), 1, plenty))
		}
		wantSpent(t, m.Reserve(t.Context(), ReservationID("sb-a", "more"), 1, plenty), "too many requests")
		testenv.Check(t, m.Reserve(t.Context(), ReservationID("sb-ab", "0"), 1, plenty))
		m.Settle(t.Context(), ReservationID("sb-a", "0"), 1, 1)
		testenv.Check(t, m.Reserve(t.Context(), ReservationID("sb-a", "more"), 1, plenty))
	})
}

func TestWhatIsOwedToAnAbsentLedgerIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := newLedger()
		m := ledger.host(t)
		ledger.with(func() { ledger.away = true })
		for i := range 2 * maxReserved {
			if err := m.Reserve(t.Context(), fmt.Sprint(i), 1, tokens(100)); !errors.Is(err, errUncounted) {
				t.Fatalf("got %v", err)
			}
		}
		if owed := m.owing(); owed > maxReserved {
			t.Errorf("%d settlements are kept", owed)
		}
		ledger.with(func() { ledger.away = false })
		testenv.Check(t, m.Reserve(t.Context(), "a", 1, tokens(100)))
	})
}
