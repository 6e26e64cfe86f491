package meter

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestHostsShareALedgerInEtcd(t *testing.T) {
	store, key := statetest.Store(t), state.Key{"tenant", "engagement"}
	testenv.Check(t, store.Ledgers.Put(t.Context(), key, &meshv1.Ledger{Released: map[string]uint64{"grant": 7}}))
	budgets, began := []policy.Budget{{Owner: "all", Limit: policy.Limit{Requests: 100, Egress: 1 << 30}}}, time.Now()
	var hosts sync.WaitGroup
	for range 3 {
		m := New(store, key)
		defer m.Close()
		hosts.Go(func() {
			for range 50 {
				if err := errors.Join(m.Wait(t.Context(), "a", Requests, budgets, 1), m.Spend(t.Context(), budgets, 1000)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	hosts.Wait()
	if took := time.Since(began); took < 1490*time.Millisecond-horizon {
		t.Errorf("150 went in %s, at 100 a second", took)
	}
	testenv.Eventually(t, func() error {
		ledger, err := store.Ledgers.Get(t.Context(), key)
		if err != nil || ledger.GetEgress()["all"] != 150_000 || ledger.GetReleased()["grant"] != 7 {
			return errors.Join(err, fmt.Errorf("the ledger is %v", ledger))
		}
		return nil
	})
}
