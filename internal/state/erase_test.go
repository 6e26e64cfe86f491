package state_test

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestEraseTenantCoversEveryTableThatIsKeyedByOne(t *testing.T) {
	// A new table must be named here, or be erased.
	const others = "Client Halts HaltChanges Builds Claims Bakes Purged Platform Trust Monitors Listeners Proxies Nodes Hosts Members"
	ctx, store := t.Context(), statetest.Store(t)
	tables, wanted := reflect.ValueOf(store).Elem(), 0
	for i := range tables.NumField() {
		if field := tables.Type().Field(i); !field.IsExported() || slices.Contains(strings.Fields(others), field.Name) {
			continue
		}
		put := tables.Field(i).MethodByName("Put")
		for _, key := range []state.Key{{"acme"}, {"acme", "x", "y"}, {"acme-2"}, {"acme-2", "x"}} {
			err, _ := put.Call([]reflect.Value{reflect.ValueOf(ctx), reflect.ValueOf(key), reflect.New(put.Type().In(2).Elem())})[0].Interface().(error)
			testenv.Check(t, err)
		}
		wanted += 2
	}
	testenv.Check(t, store.Transact(ctx, func(tx *state.Tx) error {
		store.EraseTenant(tx, "acme")
		return nil
	}))
	left, err := store.Client.Get(ctx, "/firebreak/", clientv3.WithPrefix())
	testenv.Check(t, err)
	for _, kv := range left.Kvs {
		if key := string(kv.Key); strings.Contains(key, "/acme-2") {
			if !strings.Contains(key, "/secret-marks/") { // One goes with each secret.
				wanted--
			}
		} else if strings.Contains(string(kv.Key), "/acme") {
			t.Errorf("%s is left", kv.Key)
		}
	}
	if wanted != 0 {
		t.Errorf("%d of another tenant's records have gone", wanted)
	}
}
