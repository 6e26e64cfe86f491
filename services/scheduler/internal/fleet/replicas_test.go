package fleet

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var (
	check   = testenv.Check
	mainKey = state.Key{"t", "e", MainBranch}
)

// A paperSet is an engagement's replicas in a real etcd. Their host and VMs are fakes, for scale: only records.
type paperSet struct {
	*Fleet
	t        *testing.T
	e        *firebreakv1.Engagement
	template *firebreakv1.Template
}

// declareOnPaper gives each replica a template whose configuration has the given size.
func declareOnPaper(t *testing.T, replicas, configBytes int) paperSet {
	s := paperSet{
		Fleet: &Fleet{Store: statetest.Store(t)}, t: t,
		e:        &firebreakv1.Engagement{Tenant: "t", Name: "e", ExpireTime: timestamppb.New(time.Now().Add(time.Hour))},
		template: &firebreakv1.Template{Name: "app", MemoryMib: 1, Config: &firebreakv1.ImageConfig{Env: map[string]string{"A": strings.Repeat("a", configBytes)}}},
	}
	for i := range replicas {
		s.e.Replicas = append(s.e.Replicas, &firebreakv1.ReplicaSpec{Name: fmt.Sprint("r", i), Template: "app"})
	}
	check(t, s.Store.Templates.Put(t.Context(), state.Key{"t", "app"}, s.template))
	s.update()
	return s
}

func (s paperSet) update() {
	check(s.t, s.Store.Tenants.Put(s.t.Context(), mainKey[:1], &firebreakv1.Tenant{Name: mainKey[0]}))
	check(s.t, s.Store.Engagements.Put(s.t.Context(), mainKey[:2], s.e))
}

func (s paperSet) addHost(diskFull bool) {
	node := &meshv1.NodeRecord{Name: "h", Isolation: firebreakv1.Isolation_ISOLATION_KVM, MaxSandboxes: 100, MaxMemoryMib: 100, LargestMemoryMib: 100, DiskFull: diskFull}
	check(s.t, s.Store.Nodes.Put(s.t.Context(), state.Key{"h"}, node))
	check(s.t, s.Store.Hosts.Put(s.t.Context(), state.Key{"h"}, &meshv1.HostRecord{Node: node}))
}

// makeReady gives each replica a VM in the given state.
func (s paperSet) makeReady(now firebreakv1.SandboxState) {
	s.addHost(false)
	ctx, branch := s.t.Context(), newBranch(mainKey, "")
	branch.Members = map[string]*meshv1.Member{}
	for _, spec := range s.e.GetReplicas() {
		vm := newReplica(mainKey, spec, s.template)
		vm.State, vm.Node = now, "h"
		claim := &meshv1.Claim{Node: "h", Tenant: "t", Sandbox: vm.GetId(), Vm: vm.GetId(), Template: s.template}
		check(s.t, s.Store.Sandboxes.Put(ctx, keyOf(vm), vm))
		check(s.t, s.Store.Claims.Put(ctx, state.ClaimKey(claim), claim))
		branch.Members[spec.GetName()] = &meshv1.Member{Sandbox: vm.GetId(), SpecSha256: sumOf(spec), State: replicaReady}
	}
	check(s.t, s.Store.Branches.Put(ctx, mainKey, branch))
}

func (s paperSet) shows(text string) *firebreakv1.ListReplicasResponse {
	s.t.Helper()
	list, err := s.Replicas(s.t.Context(), s.e, MainBranch)
	if check(s.t, err); !strings.Contains(list.String(), text) {
		s.t.Fatalf("missing %q in %.1000s", text, list)
	}
	return list
}

func TestTriesAreSpacedUntilTheEngagementChanges(t *testing.T) {
	var b backoff
	var tries []int
	for second := range 150 {
		revision, due := int64(1+second/140), false
		// The first try takes ten seconds.
		if b, due = b.next(time.Unix(int64(second), 0), revision, 5*time.Second, second > 0 && second <= 10); due {
			tries = append(tries, second)
		}
	}
	if fmt.Sprint(tries) != "[0 15 25 45 75 105 135 140 145]" {
		t.Errorf("it tried at %v", tries)
	}
}

func TestReplicasThatDoNotFitAreLeftAloneForATime(t *testing.T) {
	s := declareOnPaper(t, 1, 0)
	tender := &tender{reconciler: reconciler{Fleet: s.Fleet}, declared: map[string]declaration{}}
	sweep := func() {
		check(t, tender.sweep(t.Context()))
		check(t, tender.repairs.Wait())
	}
	sweep()
	s.shows("no host is up")
	for id, b := range tender.backoffs {
		b.until = b.until.Add(time.Hour) // However slow the machine.
		tender.backoffs[id] = b
	}
	s.addHost(true)
	sweep()
	s.shows("no host is up")
	s.update()
	sweep()
	s.shows("disk is full")
}

func TestASetThatIsTooLargeForEtcdSaysSo(t *testing.T) {
	for _, replicas := range []int{28, 40} { // The first is refused by etcd, and the second by its client.
		s := declareOnPaper(t, replicas, 60<<10)
		s.addHost(false)
		if made, err := s.tend(t.Context(), mainKey); err == nil {
			t.Fatalf("it made %v", made)
		}
		s.shows("the set cannot be placed: the records are larger than the 1.5 MiB")
	}
}

func TestAnInitialSnapshotThatFailsIsShown(t *testing.T) {
	s := declareOnPaper(t, 28, 60<<10)
	s.makeReady(running)
	for _, before := range [maxTries]string{"is being taken", "the last try failed: the records are larger", "the last try failed"} {
		if why := s.shows(before).GetInitialFailure(); why != "" {
			t.Errorf("it has given up too soon: %s", why)
		}
		if s.takeInitial(t.Context(), mainKey) == nil {
			t.Fatal("it was taken")
		}
	}
	if list := s.shows("READY"); !strings.Contains(list.GetInitialFailure(), "1.5 MiB") || strings.Contains(list.String(), "STARTING") {
		t.Errorf("in the end: %v", list)
	}
}

func TestADeadReplicaCostsNeitherTheOldInitialSnapshotNorATry(t *testing.T) {
	s := declareOnPaper(t, 1, 0)
	s.makeReady(failed)
	old := &meshv1.SetRecord{Snapshot: &firebreakv1.ReplicaSnapshot{Tenant: "t", Engagement: "e", Id: "set-old", Name: initialName, State: ready}}
	check(t, s.Store.Sets.Put(t.Context(), setKey(old), old))
	for range maxTries {
		if err := s.takeInitial(t.Context(), mainKey); !strings.Contains(fmt.Sprint(err), "has ended") {
			t.Fatalf("taking it: %v", err)
		}
	}
	_, err := s.Store.Sets.Get(t.Context(), setKey(old))
	if why := s.shows("FAILED").GetInitialFailure(); err != nil || why != "" {
		t.Errorf("the old one: %v; the new one: %q", err, why)
	}
}

func TestAnEngagementKeepsOnlySoManySets(t *testing.T) {
	s := declareOnPaper(t, 1, 0)
	kept := 0
	for _, at := range []struct {
		count int
		want  string
	}{{maxSets - 1, "r0 is not ready"}, {maxSets, "limit of 256"}} {
		for ; kept < at.count; kept++ {
			set := &meshv1.SetRecord{Snapshot: &firebreakv1.ReplicaSnapshot{Tenant: "t", Engagement: "e", Id: fmt.Sprint("set-", kept), State: ready}}
			check(t, s.Store.Sets.Put(t.Context(), setKey(set), set))
		}
		if _, err := s.SnapshotSet(t.Context(), mainKey, "", "", Request{}); !strings.Contains(fmt.Sprint(err), at.want) {
			t.Errorf("with %d: %v", kept, err)
		}
	}
}

type countedKV struct {
	clientv3.KV
	reads int
}

func (kv *countedKV) Get(ctx context.Context, key string, options ...clientv3.OpOption) (*clientv3.GetResponse, error) {
	kv.reads++
	return kv.KV.Get(ctx, key, options...)
}

func TestFindingOneReplicaReadsNoOther(t *testing.T) {
	s := declareOnPaper(t, 8, 0)
	s.makeReady(failed)
	counted := &countedKV{KV: s.Store.Client.KV}
	s.Store.Client.KV = counted
	if vm, err := s.ReplicaVM(t.Context(), s.e, MainBranch, "r5"); vm.GetReplica() != "r5" || counted.reads != 2 {
		t.Errorf("in %d reads: %v, %v", counted.reads, vm, err)
	}
}
