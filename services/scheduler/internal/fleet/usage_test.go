package fleet

import (
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestUsageIsCountedOnceAcrossLeaders(t *testing.T) {
	ctx, store, began := t.Context(), statetest.Store(t), time.Now()
	testenv.Check(t, store.Tenants.Put(ctx, state.Key{"acme"}, &firebreakv1.Tenant{Name: "acme"}))
	vm := func(tenant string, in firebreakv1.SandboxState, born int) *firebreakv1.Sandbox {
		return &firebreakv1.Sandbox{Tenant: tenant, Engagement: "shop", State: in, Cpus: 2, MemoryMib: 512, CreateTime: timestamppb.New(began.Add(time.Duration(born) * time.Second))}
	}
	sweeps := func(m *meter, from, to int, vms ...*firebreakv1.Sandbox) {
		for second := from; second <= to; second += 2 {
			m.count(ctx, store, vms, began.Add(time.Duration(second)*time.Second))
		}
	}
	want := func(what string, seconds float64) {
		t.Helper()
		used, err := store.Usage.Get(ctx, state.Key{"acme", "shop"})
		if testenv.Check(t, err); used.GetVmSeconds() != seconds || used.GetCpuSeconds() != 2*seconds || used.GetMemoryMibSeconds() != 512*seconds {
			t.Errorf("%s: got %v, want %v seconds", what, used, seconds)
		}
	}
	first, second, third := &meter{}, &meter{}, &meter{}
	sweeps(first, 0, 20, vm("acme", running, 0), vm("acme", running, 15), vm("acme", hibernated, 0), vm("purged", running, 0))
	want("one leader", 25)
	sweeps(second, 20, 30, vm("acme", running, 0))
	sweeps(first, 22, 30, vm("acme", running, 0))
	want("two at once", 35)
	sweeps(third, 50, 60, vm("acme", running, 0))
	want("after a time with none", 65)
	sweeps(third, 62, 1000, vm("acme", hibernated, 0))
	sweeps(third, 1002, 1010, vm("acme", running, 0))
	want("after a hibernation", 75)
	if _, err := store.Usage.Get(ctx, state.Key{"purged", "shop"}); !state.IsNotFound(err) {
		t.Errorf("the usage of a tenant that has gone: %v", err)
	}
}
