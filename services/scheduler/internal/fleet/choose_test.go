package fleet

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestRacingCreatesFillHostsExactly(t *testing.T) {
	all := schedulers(t, map[string]map[string]string{"a": nil, "b": nil, "c": nil, "d": nil})
	f, ctx := all[0], t.Context()
	for _, name := range []string{"a", "b", "c", "d"} {
		_, err := f.Store.Nodes.Update(ctx, state.Key{name}, func(n *meshv1.NodeRecord) error { n.MaxSandboxes = 5; return nil })
		testenv.Check(t, err)
	}
	_, err := f.Cordon(ctx, "d", true)
	testenv.Check(t, err)
	f.open(t, &firebreakv1.Tenant{Name: "acme"}, &firebreakv1.Engagement{Name: "e"})
	race := func(want string) {
		var creates sync.WaitGroup
		for n := range 45 {
			creates.Go(func() {
				if _, short := all[n%3].order(t, &firebreakv1.Sandbox{Tenant: "acme", Engagement: "e"}, 1); short != nil && status.Code(short) != codes.ResourceExhausted {
					t.Error(short)
				}
			})
		}
		creates.Wait()
		claims, err := f.Store.Claims.All(ctx, nil)
		used, usedErr := f.usage(ctx)
		testenv.Check(t, errors.Join(err, usedErr))
		stored, counted := map[string]int{}, map[string]int{}
		for _, c := range claims {
			stored[c.GetNode()]++
			counted[c.GetNode()] = used[c.GetNode()].sandboxes
		}
		if fmt.Sprint(stored) != want || fmt.Sprint(counted) != want {
			t.Errorf("etcd has %v and the inventory %v, want %s", stored, counted, want)
		}
	}
	race("map[a:5 b:5 c:5]")
	testenv.Check(t, f.Store.Transact(ctx, func(tx *state.Tx) error { f.Store.Claims.EraseAll(tx, state.Key{"b"}); return nil }))
	_, err = f.Cordon(ctx, "d", false)
	testenv.Check(t, err)
	race("map[a:5 b:5 c:5 d:5]")
}

func TestARetryThatRacesItsFirstTryGetsTheSameSandbox(t *testing.T) {
	f := schedulers(t, map[string]map[string]string{"a": nil})[0]
	f.open(t, &firebreakv1.Tenant{Name: "acme", Quota: &firebreakv1.Quota{Sandboxes: 1}}, &firebreakv1.Engagement{Name: "e"})
	request, err := NewRequest("acme", "e", &firebreakv1.CreateSandboxRequest{RequestId: "once"})
	testenv.Check(t, err)
	var tries sync.WaitGroup
	for range 16 {
		tries.Go(func() {
			order := Order{Count: 1, Template: small, Request: request, Like: &firebreakv1.Sandbox{Tenant: "acme", Engagement: "e", Branch: MainBranch}}
			if made, short := f.reserve(t.Context(), order, ""); made[0] == "" {
				t.Error(short)
			}
		})
	}
	tries.Wait()
}

func TestASchedulerWhoseWatchLagsKeepsToTheQuota(t *testing.T) {
	var lag statetest.Lag
	all := schedulers(t, map[string]map[string]string{"a": {"n": "a"}, "b": {"n": "b"}}, lag.Option())
	all[0].open(t, &firebreakv1.Tenant{Name: "acme", Quota: &firebreakv1.Quota{Sandboxes: 1}}, &firebreakv1.Engagement{Name: "e"})
	on := func(host string) *firebreakv1.Sandbox {
		return &firebreakv1.Sandbox{Tenant: "acme", Engagement: "e", NodeLabels: map[string]string{"n": host}}
	}
	testenv.Check(t, all[2].Store.ConfirmCache(t.Context()))
	lag.Lock()
	_, short := all[0].order(t, on("a"), 1)
	time.AfterFunc(time.Second, lag.Unlock)
	testenv.Check(t, short)
	if made, short := all[2].order(t, on("b"), 1); status.Code(short) != codes.ResourceExhausted {
		t.Errorf("it made %v: %v", made, short)
	}
}

func TestAHostThatIsCordonedBeforeAClaimCommitsDoesNotGetIt(t *testing.T) {
	all := schedulers(t, map[string]map[string]string{"a": nil})
	f, tries := all[0], 0
	f.open(t, &firebreakv1.Tenant{Name: "acme"}, &firebreakv1.Engagement{Name: "e"})
	s := &firebreakv1.Sandbox{Id: "sb-1", Tenant: "acme", Engagement: "e", Branch: MainBranch}
	err := f.Store.Transact(t.Context(), func(tx *state.Tx) error {
		if err := f.claimAll(tx, []*berth{{sandbox: s, template: small, start: &meshv1.Start{}}}, nil); err != nil {
			return err
		}
		tries++
		_, err := all[1].Cordon(t.Context(), "a", true)
		return err
	})
	if tries != 1 || status.Code(err) != codes.ResourceExhausted {
		t.Errorf("after %d claims: %v", tries, err)
	}
}
