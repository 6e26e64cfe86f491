package state_test

import (
	"fmt"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// behindItsBack writes as another process would, so that the Store is not told.
func behindItsBack(t *testing.T, store *state.Store, path string, record proto.Message) {
	t.Helper()
	value, err := proto.Marshal(record)
	testenv.Check(t, err)
	_, err = store.Client.Put(t.Context(), path, string(value))
	testenv.Check(t, err)
}

func TestACachedReadIsNeverStale(t *testing.T) {
	store := statetest.Store(t)
	testenv.Check(t, store.ConfirmCache(t.Context()))
	key := state.Key{"acme", "e"}
	for n := range 300 {
		want := fmt.Sprint(n, strings.Repeat("x", n%3*10_000)) // Every third is too large to keep.
		behindItsBack(t, store, "/firebreak/engagements/acme/e", &firebreakv1.Engagement{Name: want})
		if n%100 == 0 {
			behindItsBack(t, store, "/another/program's", &firebreakv1.Engagement{})
		}
		var got *firebreakv1.Engagement
		var err error
		if n%2 == 0 {
			got, err = store.Engagements.Get(t.Context(), key)
		} else {
			err = store.Transact(t.Context(), func(tx *state.Tx) (err error) { got, err = store.Engagements.Read(tx, key); return err })
		}
		if testenv.Check(t, err); got.GetName() != want {
			t.Fatalf("after write %d it read %.8s", n, got.GetName())
		}
		got.Name = "changed by its reader"
		if again, _ := store.Engagements.Recall(t.Context(), key); again.GetName() != want {
			t.Fatalf("after write %d it recalled %.8s", n, again.GetName())
		}
	}
	testenv.Check(t, store.Engagements.Delete(t.Context(), key))
	if _, err := store.Engagements.Recall(t.Context(), key); !state.IsNotFound(err) {
		t.Errorf("after its own delete: %v", err)
	}
	_, err := store.Client.Put(t.Context(), "/firebreak/engagements/acme/e", "\xff")
	testenv.Check(t, err)
	if _, err := store.Engagements.Get(t.Context(), key); status.Code(err) != codes.DataLoss {
		t.Errorf("a damaged record: %v", err)
	}
	_, err = store.Client.Put(t.Context(), "/firebreak/claims/host/vm", "\xff")
	testenv.Check(t, err)
	if _, err := store.Claims.Survey(t.Context()); status.Code(err) != codes.DataLoss {
		t.Errorf("a table with a damaged record: %v", err)
	}
}

func TestACacheWhoseWatchLagsIsPassedOverAndThenReadAgain(t *testing.T) {
	var lag statetest.Lag
	ctx, open := t.Context(), statetest.Etcd(t)
	writer, store := open(), open(lag.Option())
	put := func(id string) {
		testenv.Check(t, writer.Sandboxes.Put(ctx, state.Key{"acme", id}, &firebreakv1.Sandbox{Id: id}))
	}
	put("removed")
	lag.Lock()
	store.StartCache()
	testenv.Check(t, store.ConfirmCache(ctx)) // It has loaded, and its watch has yet to begin.
	testenv.Check(t, writer.Sandboxes.Delete(ctx, state.Key{"acme", "removed"}))
	put("added")
	put("added")
	if _, err := store.Sandboxes.Get(ctx, state.Key{"acme", "removed"}); !state.IsNotFound(err) {
		t.Errorf("while it lags: %v", err)
	}
	revision, err := writer.Now(ctx)
	testenv.Check(t, err)
	_, err = writer.Client.Compact(ctx, revision, clientv3.WithCompactPhysical())
	lag.Unlock()
	testenv.Check(t, err)
	all, err := store.Sandboxes.Survey(ctx)
	if testenv.Check(t, err); len(all) != 1 || all[0].GetId() != "added" {
		t.Errorf("after a compaction it has %v", all)
	}
}

func TestAFollowerIsToldOfAllThatThereIs(t *testing.T) {
	store := statetest.Store(t)
	put := func(id string, cpus uint32) {
		behindItsBack(t, store, "/firebreak/sandboxes/acme/"+id, &firebreakv1.Sandbox{Id: id, Cpus: cpus})
	}
	put("before", 1)
	testenv.Check(t, store.ConfirmCache(t.Context()))
	var total uint32
	store.Sandboxes.Follow(func(old, now *firebreakv1.Sandbox) { total += now.GetCpus() - old.GetCpus() })
	put("changed", 2)
	put("changed", 4)
	put("removed", 8)
	testenv.Check(t, store.Sandboxes.Delete(t.Context(), state.Key{"acme", "removed"}))
	put("last", 16)
	behindItsBack(t, store, "/another/program's", &firebreakv1.Engagement{}) // Of which no watch tells.
	all, err := store.Sandboxes.Survey(t.Context())
	testenv.Check(t, err)
	store.Consult(func(state.View) {
		if total != 21 || len(all) != 3 {
			t.Errorf("%d CPUs in %v", total, all)
		}
	})
}
