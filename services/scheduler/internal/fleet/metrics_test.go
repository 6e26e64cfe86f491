package fleet

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"

	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestTheLeaderAloneReportsOnTheCluster(t *testing.T) {
	ctx, store := t.Context(), statetest.Store(t)
	halts, err := halt.OpenMirror(store, t.TempDir())
	testenv.Check(t, err)
	for name, host := range map[string]*meshv1.HostRecord{"up": {}, "cordoned": {Cordoned: true}, "down": {}, "lost": {Lost: true}, "removed": {Lost: true, Removed: true}} {
		host.Node = &meshv1.NodeRecord{Name: name, MaxSandboxes: 10, MaxMemoryMib: 4096}
		testenv.Check(t, store.Hosts.Put(ctx, state.Key{name}, host))
		if name == "up" || name == "cordoned" {
			claim := &meshv1.Claim{Node: name, Sandbox: "sb-" + name, Vm: "vm", Template: &firebreakv1.Template{MemoryMib: 1024}}
			testenv.Check(t, errors.Join(store.Nodes.Put(ctx, state.Key{name}, host.GetNode()), store.Claims.Put(ctx, state.ClaimKey(claim), claim),
				store.Sandboxes.Put(ctx, state.Key{"acme", claim.GetSandbox()}, &firebreakv1.Sandbox{State: running})))
		}
	}
	pause := &meshv1.HaltRecord{Halt: &firebreakv1.Halt{Id: "halt-1"}, Tenant: "acme", Engagement: "shop"}
	testenv.Check(t, errors.Join(store.Halts.Put(ctx, state.Key{"acme", "shop", "*", "halt-1"}, pause), store.HaltChanges.Put(ctx, state.Key{"all"}, &emptypb.Empty{})))

	term, end := context.WithCancel(ctx)
	defer end()
	var leading sync.WaitGroup
	leading.Go(func() { (&Fleet{Store: store, Halts: halts}).measure(term) })
	testenv.Eventually(t, func() error {
		if !strings.Contains(metricstest.Scrape(t, pki.Scheduler).Text, `firebreak_halts_in_force{scope="platform"}`) {
			return errors.New("it has not measured")
		}
		return nil
	})
	metricstest.Scrape(t, pki.Scheduler).Want(map[string]float64{
		`firebreak_leader`: 1, `firebreak_sandboxes{state="running"}`: 2, `firebreak_sandboxes{state="lost"}`: 0,
		`firebreak_hosts{state="up"}`: 1, `firebreak_hosts{state="cordoned"}`: 1, `firebreak_hosts{state="down"}`: 1, `firebreak_hosts{state="lost"}`: 1,
		`firebreak_capacity_vms{part="used"}`: 2, `firebreak_capacity_vms{part="free"}`: 9,
		`firebreak_capacity_memory_bytes{part="used"}`: 2 << 30, `firebreak_capacity_memory_bytes{part="free"}`: 3 << 30,
		`firebreak_halts_in_force{scope="engagement"}`: 1, `firebreak_halts_in_force{scope="platform"}`: 0,
	})
	end()
	leading.Wait()
	page := metricstest.Scrape(t, pki.Scheduler)
	if page.Want(map[string]float64{"firebreak_leader": 0}); strings.Contains(page.Text, "firebreak_hosts") {
		t.Error("it still reports on the cluster")
	}
}
