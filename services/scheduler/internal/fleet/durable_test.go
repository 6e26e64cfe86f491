package fleet

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/chunk"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// A storingHost stands in for a nodeagent, for faults. Package snapshot tests what a real one writes. etcd, the
// mesh and the S3 server are real.
type storingHost struct {
	meshv1.UnimplementedNodeServiceServer
	storage *blob.Store
	// meanwhile, if set, is called once, half way through a write.
	meanwhile atomic.Pointer[func() error]
}

func (h *storingHost) ListParts(_ context.Context, req *meshv1.ListPartsRequest) (*meshv1.ListPartsResponse, error) {
	return &meshv1.ListPartsResponse{Parts: []string{req.GetSnapshot().GetId(), "template-public"}}, nil
}

func (h *storingHost) StoreSnapshot(ctx context.Context, req *meshv1.StoreSnapshotRequest) (_ *meshv1.StoreSnapshotResponse, err error) {
	for _, name := range []string{"pack", chunk.IndexObject} {
		for _, folder := range req.GetFolders() {
			err = errors.Join(err, h.storage.Put(ctx, chunk.FolderPrefix(req.GetTenant(), folder)+name, []byte(name)))
		}
		if do := h.meanwhile.Swap(nil); do != nil {
			if err := (*do)(); err != nil {
				return nil, rpc.Final(ctx, err)
			}
		}
	}
	return &meshv1.StoreSnapshotResponse{}, err
}

type durableFleet struct {
	*Fleet
	host *storingHost
}

func newDurableFleet(t *testing.T, config service.StorageConfig) durableFleet {
	authority, err := pki.OpenAuthority(filepath.Join(t.TempDir(), "authority.pem"))
	testenv.Check(t, err)
	credentials := func(role pki.Role) *pki.Credentials {
		dir := t.TempDir()
		testenv.Check(t, errors.Join(authority.Issue(dir, pki.Identity{Role: role, Instance: "host1"}), os.WriteFile(filepath.Join(dir, pki.CAFile), authority.PEM(), 0o600)))
		loaded, err := pki.Load(dir)
		testenv.Check(t, err)
		return loaded
	}
	storage, storageErr := config.OpenBlobs(t.Context(), chunk.Area)
	events, eventsErr := spool.Open(t.TempDir(), spool.Options{Quota: 1 << 20, StallAfter: time.Minute}, anyMonitor{})
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Check(t, errors.Join(storageErr, eventsErr, err))
	f := durableFleet{&Fleet{Store: statetest.Store(t), Spool: events, Storage: config, Hosts: rpc.NewPool(credentials(pki.Scheduler), pki.NodeAgent)}, &storingHost{storage: storage}}
	server := rpc.NewMeshServer(credentials(pki.NodeAgent))
	meshv1.RegisterNodeServiceServer(server, f.host)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(func() {
		server.Stop()
		f.Hosts.Close()
		events.Close()
		storage.Close()
	})
	testenv.Check(t, f.Store.Nodes.Put(t.Context(), state.Key{"host1"}, &meshv1.NodeRecord{Name: "host1", Address: listener.Addr().String()}))
	return f
}

// kept records a snapshot on two hosts, of which the first is down.
func (f durableFleet) kept(t *testing.T, tenant, id string) state.Key {
	about := &firebreakv1.Snapshot{Id: id, Tenant: tenant, Engagement: "shop", State: ready, Nodes: []string{"host0", "host1"}}
	testenv.Check(t, f.Store.Snapshots.Put(t.Context(), snapshotKey(about), &meshv1.SnapshotRecord{Snapshot: about, Purpose: meshv1.Purpose_PURPOSE_KEEP}))
	return snapshotKey(about)
}

func (f durableFleet) durable(t *testing.T, tenant, id string) state.Key {
	t.Helper()
	key := f.kept(t, tenant, id)
	if about, err := f.MakeDurable(t.Context(), key, "token"); !about.GetDurable() {
		t.Fatalf("%v, %v", about, err)
	}
	return key
}

// has checks the parts that a tenant has objects of, with one entry for each folder.
func (f durableFleet) has(t *testing.T, tenant string, want ...string) {
	t.Helper()
	var parts []string
	for object, err := range f.host.storage.List(t.Context(), chunk.TenantPrefix(tenant)) {
		testenv.Check(t, err)
		parts = append(parts, strings.Split(object.Key, "/")[1])
	}
	slices.Sort(parts)
	parts = slices.Compact(parts)
	for i, folder := range parts {
		parts[i] = folder[:strings.LastIndex(folder, "-")]
	}
	if !slices.Equal(parts, want) {
		t.Errorf("%s has %v in object storage, not %v", tenant, parts, want)
	}
}

func (f durableFleet) sweep(t *testing.T) {
	t.Helper()
	var takeOvers errgroup.Group
	testenv.Check(t, errors.Join(f.sweepDurable(t.Context(), &takeOvers), takeOvers.Wait(), f.sweepPurged(t.Context())))
}

func TestDurableSnapshots(t *testing.T) {
	ctx, check, config := t.Context(), testenv.Check, service.StorageConfig{S3: storetest.NewS3(t).Config()}
	f := newDurableFleet(t, config)

	t.Run("WithNoStorageTheErrorSaysSo", func(t *testing.T) {
		_, taking := new(Fleet).DurableSnapshot(ctx, nil, "", "", Request{})
		_, making := new(Fleet).MakeDurable(ctx, nil, "")
		for _, err := range []error{taking, making} {
			if status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), "storage.s3") {
				t.Errorf("got %v", err)
			}
		}
	})

	t.Run("APartIsSharedWithinATenantUntilItsLastUserGoes", func(t *testing.T) {
		a, b, other := f.durable(t, "one", "snap-a"), f.durable(t, "one", "snap-b"), f.durable(t, "one-other", "snap-c")
		f.sweep(t)
		f.has(t, "one", "snap-a", "snap-b", "template-public")
		check(t, f.DeleteSnapshot(ctx, a, ""))
		f.has(t, "one", "snap-b", "template-public")
		check(t, f.DeleteSnapshot(ctx, b, ""))
		f.has(t, "one")
		f.has(t, other[0], "snap-c", "template-public")
	})

	t.Run("OnlyADurableOneNeedsNoHost", func(t *testing.T) {
		plain, durable := f.kept(t, "two", "snap-plain"), f.durable(t, "two", "snap-durable")
		for _, key := range []state.Key{plain, durable} {
			_, err := f.Store.Snapshots.Update(ctx, key, func(record *meshv1.SnapshotRecord) error {
				record.Snapshot.Nodes = []string{"removed"}
				return nil
			})
			check(t, err)
		}
		if _, err := f.source(ctx, plain); status.Code(err) != codes.Unavailable {
			t.Errorf("for a plain one: %v", err)
		}
		if source, err := f.source(ctx, durable); len(source.GetFolders()) != 2 || source.GetTenant() != "two" {
			t.Errorf("for a durable one: %v, %v", source, err)
		}
	})

	t.Run("AFailureLeavesTheSnapshotAndNoObject", func(t *testing.T) {
		key := f.kept(t, "three", "snap-a")
		f.host.meanwhile.Store(new(func() error { return status.Error(codes.Unavailable, "the bucket is full") }))
		_, err := f.MakeDurable(ctx, key, "")
		if record, _ := f.Store.Snapshots.Get(ctx, key); !strings.Contains(fmt.Sprint(err), "bucket is full") || record == nil || record.GetSnapshot().GetDurable() {
			t.Errorf("got %v, and %v", err, record)
		}
		f.has(t, "three")
		f.durable(t, "three", "snap-a")
		f.has(t, "three", "snap-a", "template-public")
	})

	t.Run("OneThatIsDeletedAsItIsWrittenLeavesNoObject", func(t *testing.T) {
		key := f.kept(t, "four", "snap-a")
		f.host.meanwhile.Store(new(func() error { return f.DeleteSnapshot(ctx, key, "") }))
		if _, err := f.MakeDurable(ctx, key, ""); !state.IsNotFound(err) {
			t.Errorf("got %v", err)
		}
		f.has(t, "four")
	})

	t.Run("TheLeaderFinishesWhatACrashInterrupts", func(t *testing.T) {
		planned, erased := f.kept(t, "five", "snap-a"), f.durable(t, "five", "snap-b")
		record, recordErr := f.Store.Snapshots.Get(ctx, erased)
		_, err := f.planFolders(ctx, planned, []string{"snap-a", "template-public"})
		check(t, errors.Join(recordErr, err, f.Store.Snapshots.Delete(ctx, erased)))
		term, end := context.WithCancel(ctx)
		tended := make(chan struct{})
		go func() {
			defer close(tended)
			f.tendDurable(term)
		}()
		folder := state.Key{"five", record.GetFolders()["snap-b"]}
		testenv.Eventually(t, func() error {
			stored, _ := f.Store.Snapshots.Get(ctx, planned)
			if doomed, _ := f.Store.Folders.Get(ctx, folder); !stored.GetSnapshot().GetDurable() || !doomed.GetEmptied() {
				return fmt.Errorf("%v; %v", stored, doomed)
			}
			return nil
		})
		end()
		<-tended
		f.has(t, "five", "snap-a", "template-public")

		// A host that was cut off had gone on writing.
		_, err = f.Store.Folders.Update(ctx, folder, func(old *meshv1.FolderRecord) error {
			old.WriteTime = timestamppb.New(time.Now().Add(-writeLimit))
			return f.host.storage.Put(ctx, chunk.FolderPrefix("five", folder[1])+"late", nil)
		})
		check(t, err)
		f.sweep(t)
		f.has(t, "five", "snap-a", "template-public")
		if _, err := f.Store.Folders.Get(ctx, folder); !state.IsNotFound(err) {
			t.Errorf("its record stays: %v", err)
		}
	})

	t.Run("AFolderIsEitherTakenUpOrDoomed", func(t *testing.T) {
		first, err := f.planFolders(ctx, f.kept(t, "six", "snap-a"), []string{"image"})
		check(t, errors.Join(err, f.Store.Snapshots.Delete(ctx, state.Key{"six", "snap-a"})))
		folder := state.Key{"six", first["image"]}
		unusedAt, revisionErr := f.Store.Folders.Revision(ctx, folder)
		second, err := f.planFolders(ctx, f.kept(t, "six", "snap-b"), []string{"image"})
		check(t, errors.Join(revisionErr, err))
		if found, err := f.doom(ctx, folder, unusedAt); err != nil || found.GetDoomed() || second["image"] != first["image"] {
			t.Errorf("taken up as %v, and then %v, %v", second, found, err)
		}
		check(t, f.DeleteSnapshot(ctx, state.Key{"six", "snap-b"}, ""))
		third, err := f.planFolders(ctx, f.kept(t, "six", "snap-c"), []string{"image"})
		if check(t, errors.Join(err, f.DeleteSnapshot(ctx, state.Key{"six", "snap-c"}, ""))); third["image"] == first["image"] {
			t.Error("a doomed folder was taken up")
		}
	})

	t.Run("APurgeTakesAllOfOneTenantsAndLateWritesToo", func(t *testing.T) {
		key := f.durable(t, "seven", "snap-a")
		f.durable(t, "seven-other", "snap-b")
		check(t, errors.Join(f.Store.Snapshots.Delete(ctx, key), f.purgeDurable(ctx, "seven")))
		f.has(t, "seven")
		if left, err := f.Store.Folders.Names(ctx, key[:1]); len(left) > 0 || err != nil {
			t.Errorf("left in etcd: %v, %v", left, err)
		}
		check(t, errors.Join(f.Store.Purged.Put(ctx, key[:1], &emptypb.Empty{}), f.host.storage.Put(ctx, "seven/snap-late/pack", nil)))
		f.sweep(t)
		f.has(t, "seven")
		f.has(t, "seven-other", "snap-b", "template-public")
	})

	t.Run("AClusterWithNoRecordsRemovesNothing", func(t *testing.T) {
		f.durable(t, "eight", "snap-a")
		newDurableFleet(t, config).sweep(t)
		f.has(t, "eight", "snap-a", "template-public")
	})

	t.Run("AHostWithAnotherBucketIsFoundOut", func(t *testing.T) {
		f.Storage.S3.Prefix = "elsewhere/"
		defer func() { f.Storage = config }()
		if _, err := f.MakeDurable(ctx, f.kept(t, "nine", "snap-a"), ""); !strings.Contains(fmt.Sprint(err), "the same storage.s3") {
			t.Errorf("got %v", err)
		}
	})
}
