package fleet

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

type anyMonitor struct{}

func (anyMonitor) Ingest(context.Context, *meshv1.IngestRequest, ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	return &meshv1.IngestResponse{}, nil
}

func TestAKillTakesTheDisksOfSandboxesThatHaveNoVM(t *testing.T) {
	ctx, store := t.Context(), statetest.Store(t)
	halts, haltsErr := halt.OpenMirror(store, t.TempDir())
	events, err := spool.Open(t.TempDir(), spool.Options{Quota: 1 << 20, StallAfter: time.Minute}, anyMonitor{})
	testenv.Check(t, errors.Join(haltsErr, err))
	defer events.Close()

	cases := []struct {
		state          firebreakv1.SandboxState
		kill, forensic bool
		left           string
	}{
		{hibernated, true, false, ""},
		{hibernated, true, true, "PURPOSE_FORENSIC halt-1"},
		{hibernated, false, false, "PURPOSE_HIBERNATE "},
		{failed, true, false, ""},
		{failed, true, true, "a claim"},
		{failed, false, false, "a claim"},
	}
	for i, c := range cases {
		id := fmt.Sprint("sb-", i)
		s := &firebreakv1.Sandbox{Id: id, Tenant: "acme", Engagement: "shop", Branch: MainBranch, Node: "host1", State: c.state, Persistent: true}
		if c.state == hibernated {
			s.Hibernation = id
			err = store.Snapshots.Put(ctx, keyOf(s), &meshv1.SnapshotRecord{Purpose: meshv1.Purpose_PURPOSE_HIBERNATE, Snapshot: &firebreakv1.Snapshot{Id: id, Tenant: "acme", Engagement: "shop"}})
		} else {
			err = store.Claims.Put(ctx, state.Key{"host1", id, id}, &meshv1.Claim{})
		}
		r := &meshv1.HaltRecord{Halt: &firebreakv1.Halt{Id: "halt-1", Kill: c.kill}, Tenant: "acme", Engagement: "shop", Sandbox: id, Snapshot: c.forensic}
		testenv.Check(t, errors.Join(err, store.Sandboxes.Put(ctx, keyOf(s), s), store.Halts.Put(ctx, state.Key{"acme", "shop", id, "halt-1"}, r)))
	}
	testenv.Check(t, store.HaltChanges.Put(ctx, state.Key{"all"}, &emptypb.Empty{}))

	r := &reconciler{Fleet: &Fleet{Store: store, Spool: events, Halts: halts}, seen: map[string]time.Time{}}
	testenv.Check(t, errors.Join(r.sweepSandboxes(ctx), r.repairs.Wait()))
	for i, c := range cases {
		id, left := fmt.Sprint("sb-", i), ""
		if saved, err := store.Snapshots.Get(ctx, state.Key{"acme", id}); err == nil {
			left = fmt.Sprint(saved.GetPurpose(), " ", saved.GetSnapshot().GetHalt())
		} else if _, err := store.Claims.Get(ctx, state.Key{"host1", id, id}); err == nil {
			left = "a claim"
		}
		s, err := store.Sandboxes.Get(ctx, state.Key{"acme", id})
		if testenv.Check(t, err); left != c.left || outlivesKill(halts.View(), s) || (c.kill && s.GetHibernation() != "") {
			t.Errorf("%+v: %q is left of %v", c, left, s)
		}
	}
}
