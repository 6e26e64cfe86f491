package fleet

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var small = &firebreakv1.Template{Name: "small", Image: "base", Cpus: 2, MemoryMib: 200, DiskMib: 1000}

// schedulers returns three that share a real etcd. Their hosts are only records, since nothing is started.
// The options are the last one's.
func schedulers(t *testing.T, labels map[string]map[string]string, options ...grpc.DialOption) []*Fleet {
	t.Helper()
	open := statetest.Etcd(t)
	store := open()
	for name, own := range labels {
		node := &meshv1.NodeRecord{Name: name, Labels: own, Isolation: firebreakv1.Isolation_ISOLATION_KVM, MaxSandboxes: 1000, MaxMemoryMib: 1 << 20, LargestMemoryMib: 1 << 20}
		testenv.Check(t, errors.Join(store.Nodes.Put(t.Context(), state.Key{name}, node), store.Hosts.Put(t.Context(), state.Key{name}, &meshv1.HostRecord{Node: node})))
	}
	var all []*Fleet
	for _, store := range []*state.Store{store, open(), open(options...)} {
		halts, err := halt.OpenMirror(store, t.TempDir())
		testenv.Check(t, err)
		all = append(all, &Fleet{Store: store, Halts: halts})
	}
	return all
}

func (f *Fleet) open(t *testing.T, tenant *firebreakv1.Tenant, e *firebreakv1.Engagement) {
	t.Helper()
	e.Tenant, e.ExpireTime = tenant.GetName(), timestamppb.New(time.Now().Add(time.Hour))
	testenv.Check(t, errors.Join(f.Store.Tenants.Put(t.Context(), state.Key{tenant.GetName()}, tenant), f.Store.Engagements.Put(t.Context(), state.Key{tenant.GetName(), e.GetName()}, e)))
}

func (f *Fleet) order(t *testing.T, like *firebreakv1.Sandbox, count int) (made []string, short error) {
	like.Branch = MainBranch
	made, short = f.reserve(t.Context(), Order{Count: count, Template: small, Spread: true, Like: like}, "")
	return slices.DeleteFunc(made, func(id string) bool { return id == "" }), short
}

func TestQuotasAndCapsAreExactUnderRacingRequests(t *testing.T) {
	// Each request wants a host of its own, so that only the quota can make them conflict.
	hosts := map[string]map[string]string{}
	for i := range 6 {
		hosts[fmt.Sprint("host", i)] = map[string]string{"n": fmt.Sprint(i)}
	}
	all := schedulers(t, hosts)
	for i, c := range []struct {
		quota *firebreakv1.Quota
		caps  *firebreakv1.Caps
		why   string
	}{
		{&firebreakv1.Quota{Sandboxes: 5}, nil, "the tenant's quota is 5 sandboxes"},
		{&firebreakv1.Quota{Cpus: 11}, nil, "11 CPUs"},
		{&firebreakv1.Quota{MemoryMib: 1000}, nil, "1000 MiB of memory"},
		{&firebreakv1.Quota{DiskMib: 5999}, nil, "5999 MiB of disk"},
		{nil, &firebreakv1.Caps{Sandboxes: 5}, "the engagement's cap is 5 sandboxes"},
	} {
		tenant := &firebreakv1.Tenant{Name: fmt.Sprint("tenant", i), Quota: c.quota}
		all[0].open(t, tenant, &firebreakv1.Engagement{Name: "swarm", Caps: c.caps})
		all[0].open(t, tenant, &firebreakv1.Engagement{Name: "other"})
		var requests sync.WaitGroup
		for n := range 6 {
			requests.Go(func() {
				made, short := all[n%3].order(t, &firebreakv1.Sandbox{Tenant: tenant.GetName(), Engagement: "swarm", NodeLabels: map[string]string{"n": fmt.Sprint(n)}}, 3)
				if len(made) < 3 && (status.Code(short) != codes.ResourceExhausted || !strings.Contains(short.Error(), c.why)) {
					t.Errorf("got %v, want %s", short, c.why)
				}
			})
		}
		requests.Wait()
		vms, err := all[0].Store.Sandboxes.All(t.Context(), state.Key{tenant.GetName()})
		if testenv.Check(t, err); len(vms) != 5 {
			t.Errorf("%s, and there are %d", c.why, len(vms))
		}
		if _, short := all[0].order(t, &firebreakv1.Sandbox{Tenant: tenant.GetName(), Engagement: "other"}, 1); (short == nil) != (c.quota == nil) {
			t.Errorf("%s, and another engagement gets %v", c.why, short)
		}
	}
}

func TestWhatCountsAgainstAQuota(t *testing.T) {
	vm := func(id string, in firebreakv1.SandboxState, persistent bool) *firebreakv1.Sandbox {
		return &firebreakv1.Sandbox{Id: id, State: in, Persistent: persistent, Cpus: 1}
	}
	for name, c := range map[string]struct {
		vms      []*firebreakv1.Sandbox
		replaced string
		fits     int
	}{
		"a hibernated one has no CPU":        {[]*firebreakv1.Sandbox{vm("a", hibernated, true)}, "", 1},
		"waking needs one":                   {[]*firebreakv1.Sandbox{vm("a", hibernated, true), vm("b", running, false)}, "a", 0},
		"one that has ended has none":        {[]*firebreakv1.Sandbox{vm("a", failed, false), vm("b", lost, false)}, "", 1},
		"one that may be booted again has":   {[]*firebreakv1.Sandbox{vm("a", lost, true)}, "", 0},
		"so has one that is being deleted":   {[]*firebreakv1.Sandbox{vm("a", deleting, false)}, "", 0},
		"a roll-back over the quota goes on": {[]*firebreakv1.Sandbox{vm("a", running, false), vm("b", running, false)}, "a", 1},
	} {
		limits := &terms{tenant: &firebreakv1.Tenant{Quota: &firebreakv1.Quota{Cpus: 1}}}
		var was load
		for _, s := range c.vms {
			was = was.with(s)
		}
		replaced := slices.DeleteFunc(c.vms, func(s *firebreakv1.Sandbox) bool { return s.GetId() != c.replaced })
		if fits, err := limits.fit(was, was, []*firebreakv1.Sandbox{vm("a", hibernated, true)}, replaced); fits != c.fits {
			t.Errorf("%s: %d fit: %v", name, fits, err)
		}
	}
}

func TestASnapshotQuotaIsExactUnderRacingRequests(t *testing.T) {
	all := schedulers(t, nil)
	tenant := &firebreakv1.Tenant{Name: "acme", Quota: &firebreakv1.Quota{Snapshots: 5}}
	all[0].open(t, tenant, &firebreakv1.Engagement{Name: "e0", Caps: &firebreakv1.Caps{Snapshots: 1}})
	all[0].open(t, tenant, &firebreakv1.Engagement{Name: "e1"})
	var requests sync.WaitGroup
	for n := range 18 {
		requests.Go(func() {
			f, about := all[n%3], &firebreakv1.Snapshot{Id: fmt.Sprint("snap-", n), Tenant: "acme", Engagement: fmt.Sprint("e", n%2)}
			err := f.Store.Transact(t.Context(), func(tx *state.Tx) error {
				f.Store.Snapshots.Write(tx, snapshotKey(about), &meshv1.SnapshotRecord{Snapshot: about, Purpose: meshv1.Purpose_PURPOSE_KEEP})
				return f.roomForSnapshots(tx, "acme", about.GetEngagement(), 1)
			})
			if err != nil && status.Code(err) != codes.ResourceExhausted {
				t.Error(err)
			}
		})
	}
	requests.Wait()
	kept, err := all[0].countSnapshots(t.Context(), "acme")
	if testenv.Check(t, err); kept["e0"] > 1 || kept["e0"]+kept["e1"] != 5 {
		t.Errorf("they have %v", kept)
	}
}

func TestADedicatedHostHasOneTenantWhichHasNoOther(t *testing.T) {
	mine := map[string]string{"dedicated": "acme"}
	f := schedulers(t, map[string]map[string]string{"mine": mine, "shared": nil, "lab": {"net": "lab"}})[0]
	f.open(t, &firebreakv1.Tenant{Name: "acme", NodeLabels: mine}, &firebreakv1.Engagement{Name: "e"})
	f.open(t, &firebreakv1.Tenant{Name: "other"}, &firebreakv1.Engagement{Name: "e"})
	f.open(t, &firebreakv1.Tenant{Name: "netted"}, &firebreakv1.Engagement{Name: "e", Networks: []*firebreakv1.Network{{NodeLabels: map[string]string{"net": "lab"}}}})
	for tenant, want := range map[string]string{"acme": "[mine]", "other": "[lab shared]", "netted": "[lab]"} {
		_, short := f.order(t, &firebreakv1.Sandbox{Tenant: tenant, Engagement: "e"}, 6)
		vms, err := f.Store.Sandboxes.All(t.Context(), state.Key{tenant})
		testenv.Check(t, errors.Join(short, err))
		nodes := map[string]bool{}
		for _, s := range vms {
			nodes[s.GetNode()] = true
		}
		if got := fmt.Sprint(slices.Sorted(maps.Keys(nodes))); got != want {
			t.Errorf("%s is on %s, want %s", tenant, got, want)
		}
	}
	if made, _ := f.order(t, &firebreakv1.Sandbox{Tenant: "other", Engagement: "e", NodeLabels: mine}, 1); len(made) > 0 {
		t.Error("another tenant got the host by asking for its label")
	}
}

func TestATenantWaitsBehindOnlyOneOfAnothersRequests(t *testing.T) {
	var placing turns
	var order []string
	var waiting sync.WaitGroup
	done := placing.take("flood")
	for _, tenant := range append(slices.Repeat([]string{"flood"}, 50), "quiet") {
		waiting.Go(func() {
			defer placing.take(tenant)()
			order = append(order, tenant)
			time.Sleep(10 * time.Millisecond)
		})
		time.Sleep(time.Millisecond)
	}
	testenv.Eventually(t, func() error {
		placing.mu.Lock()
		defer placing.mu.Unlock()
		if len(placing.tenants) < 2 {
			return errors.New("it is not waiting yet")
		}
		return nil
	})
	done()
	waiting.Wait()
	if place := slices.Index(order, "quiet"); place > 25 || len(placing.tenants) > 0 {
		t.Errorf("it went after %d others, and %d queues are left", place, len(placing.tenants))
	}
}
