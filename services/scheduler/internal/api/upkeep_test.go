package api_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/backup"
	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/api"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/keys"
)

// dumpStore stands in for the monitor and the listener, which are other services. It keeps a dump whole or not at all.
type dumpStore struct {
	meshv1.UnimplementedStoreServiceServer
	meshv1.UnimplementedIngestServiceServer

	mu    sync.Mutex
	dump  []byte
	kinds []string
	// failure is a fault: the answer to the next load, which is kept all the same if that leaves it in doubt.
	failure error
}

func (d *dumpStore) has() []byte {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.dump
}

func (d *dumpStore) failNext(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failure = err
}

func (d *dumpStore) DumpStore(_ *meshv1.DumpStoreRequest, stream meshv1.StoreService_DumpStoreServer) error {
	return stream.Send(&meshv1.DumpStoreResponse{Data: d.has()})
}

func (d *dumpStore) LoadStore(stream meshv1.StoreService_LoadStoreServer) error {
	if d.has() != nil {
		return status.Error(codes.FailedPrecondition, "it is not empty")
	}
	dump, err := io.ReadAll(backup.Receiver(stream.Recv))
	if err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if err, d.failure = d.failure, nil; err == nil || rpc.InDoubt(err) {
		d.dump = dump
	}
	if err != nil {
		return err
	}
	return stream.SendAndClose(&meshv1.LoadStoreResponse{})
}

func (d *dumpStore) Ingest(_ context.Context, req *meshv1.IngestRequest) (*meshv1.IngestResponse, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, e := range req.GetEvents() {
		d.kinds = append(d.kinds, req.GetEngagement()+" "+e.GetKind())
	}
	return &meshv1.IngestResponse{}, nil
}

// An upkept is a scheduler's UpkeepService over a real etcd, with keys of its own.
type upkept struct {
	*api.Server
	t                 *testing.T
	client            *firebreak.Client
	monitor, listener *dumpStore
}

func serveOnLoopback(t *testing.T, register func(*grpc.Server)) *grpc.ClientConn {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	testenv.Check(t, err)
	server := grpc.NewServer()
	register(server)
	go server.Serve(listener) //nolint:errcheck // It ends with Stop.
	t.Cleanup(server.Stop)
	conn, err := grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy())
	testenv.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func newUpkept(t *testing.T, monitor, listener []byte) *upkept {
	u := &upkept{t: t, monitor: &dumpStore{dump: monitor}, listener: &dumpStore{dump: listener}}
	serve := func(d *dumpStore) *grpc.ClientConn {
		return serveOnLoopback(t, func(s *grpc.Server) {
			meshv1.RegisterStoreServiceServer(s, d)
			meshv1.RegisterIngestServiceServer(s, d)
		})
	}
	store, from, dir := statetest.Store(t), t.TempDir(), t.TempDir()
	testenv.Check(t, errors.Join(enrol.Init(from), enrol.Issue(from, dir, pki.Identity{Role: pki.Scheduler, Instance: "test"}, []string{"localhost"})))
	creds, err := pki.Load(dir)
	testenv.Check(t, err)
	hosts := &fleet.Fleet{Store: store, Monitor: serve(u.monitor), Listener: serve(u.listener)}
	hosts.Keys, err = keys.Open(store, creds)
	testenv.Check(t, err)
	hosts.Spool, err = spool.Open(t.TempDir(), spool.Options{Quota: 1 << 20, StallAfter: time.Minute}, meshv1.NewIngestServiceClient(hosts.Monitor))
	testenv.Check(t, err)
	t.Cleanup(func() { hosts.Spool.Close() })
	u.Server = &api.Server{Store: store, Fleet: hosts}
	u.client = &firebreak.Client{Upkeep: firebreakv1.NewUpkeepServiceClient(serveOnLoopback(t, func(s *grpc.Server) { firebreakv1.RegisterUpkeepServiceServer(s, u.Server) }))}
	u.put("tenants", "default", &firebreakv1.Tenant{Name: "default"})
	u.put("tokens", "default/"+ids.New("tok"), &meshv1.TokenRecord{})
	return u
}

func (u *upkept) put(table, key string, record proto.Message) {
	value, err := proto.Marshal(record)
	testenv.Check(u.t, errors.Join(err, u.Store.Load(u.t.Context(), []*meshv1.BackupRecord{{Table: table, Key: key, Value: value}})))
}

// stored lists all that is in etcd, but for locks.
func (u *upkept) stored() (all []string) {
	reply, err := u.Store.Client.Get(u.t.Context(), "/firebreak/", clientv3.WithPrefix(), clientv3.WithKeysOnly())
	testenv.Check(u.t, err)
	for _, kv := range reply.Kvs {
		if key := strings.TrimPrefix(string(kv.Key), "/firebreak/"); !strings.HasPrefix(key, "locks/") {
			all = append(all, key)
		}
	}
	return all
}

var (
	backupPassphrase = []byte("correct horse battery")
	backedUp         = &firebreakv1.Engagement{Tenant: "acme", Name: "shop", Credentials: []*firebreakv1.Credential{{Secret: "key"}}}
)

func usedCluster(t *testing.T) *upkept {
	u := newUpkept(t, bytes.Repeat([]byte("evidence"), 100_000), []byte("board"))
	snapshot := func(id string, durable bool, purpose meshv1.Purpose) {
		u.put("snapshots", "acme/"+id, &meshv1.SnapshotRecord{Purpose: purpose, Snapshot: &firebreakv1.Snapshot{Id: id, Durable: durable, Nodes: []string{"host1"}}})
		u.put("snapshot-names", "acme/shop/name-"+id, &meshv1.SnapshotRef{Id: id})
	}
	snapshot("durable", true, meshv1.Purpose_PURPOSE_KEEP)
	snapshot("local", false, meshv1.Purpose_PURPOSE_KEEP)
	for place, record := range map[string]proto.Message{
		"tenants acme": &firebreakv1.Tenant{Name: "acme"}, "tokens acme/tok": &meshv1.TokenRecord{}, "purged gone": &emptypb.Empty{},
		"engagements acme/shop": backedUp, "networks acme/lab": &firebreakv1.Network{}, "templates acme/big": &firebreakv1.Template{},
		"engagements acme/over":   &firebreakv1.Engagement{Tenant: "acme", Name: "over", State: firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED},
		"halts acme/*/*/halt-old": &meshv1.HaltRecord{Tenant: "acme", Halt: &firebreakv1.Halt{Id: "halt-old", Kill: true}},
		"ledgers acme/shop":       &meshv1.Ledger{Tokens: 7}, "images acme/sum": &meshv1.ImageRecord{Nodes: []string{"host1"}},
		"dockets acme/shop":    &meshv1.Docket{Pending: map[string]*meshv1.PendingHold{"a": {}}, Grants: []*firebreakv1.Grant{{Id: "grant"}}},
		"holds acme/shop/hold": &firebreakv1.Hold{State: firebreakv1.HoldState_HOLD_STATE_PENDING},
		"sandboxes acme/sb":    &firebreakv1.Sandbox{Tenant: "acme", Engagement: "shop", Id: "sb"}, "claims host1/sb/sb": &meshv1.Claim{},
		"hosts host1": &meshv1.HostRecord{}, "members listener/one": &meshv1.MemberRecord{},
		"secrets acme/damaged": &meshv1.SecretRecord{Sealed: [][]byte{{1, 2, 3}}},
	} {
		table, key, _ := strings.Cut(place, " ")
		u.put(table, key, record)
	}
	_, err := u.Fleet.Keys.SetSecret(t.Context(), state.Key{"acme", "key"}, []byte("hunter2"))
	testenv.Check(t, err)
	_, err = u.Fleet.Keys.Authority(t.Context(), state.Key{"acme", "shop"})
	testenv.Check(t, err)
	return u
}

func (u *upkept) backUp() *bytes.Reader {
	var file bytes.Buffer
	_, err := u.client.BackUp(u.t.Context(), &file, backupPassphrase)
	testenv.Check(u.t, err)
	return bytes.NewReader(file.Bytes())
}

func (u *upkept) refuses(file io.ReadSeeker, why string) {
	u.t.Helper()
	if _, err := u.client.RestoreBackup(u.t.Context(), file, backupPassphrase); !strings.Contains(fmt.Sprint(err), why) {
		u.t.Errorf("got %v; want %q", err, why)
	}
}

func TestARestoreBringsBackWhatLastsAndReportsTheRest(t *testing.T) {
	ctx, old, fresh := t.Context(), usedCluster(t), newUpkept(t, nil, nil)
	file, before := old.backUp(), fresh.stored()
	reply, err := fresh.client.RestoreBackup(ctx, file, backupPassphrase)
	testenv.Check(t, err)

	added := slices.DeleteFunc(fresh.stored(), func(key string) bool {
		return slices.Contains(before, key) || strings.HasPrefix(key, "tokens/default/") || strings.HasPrefix(key, "halts/acme/shop/*/")
	})
	want := "[authorities/acme/shop dockets/acme/shop engagements/acme/over engagements/acme/shop halt-changes/all halts/acme/*/*/halt-old images/acme/sum " +
		"ledgers/acme/shop networks/acme/lab purged/gone secret-marks/acme/key secrets/acme/key snapshot-names/acme/shop/name-durable " +
		"snapshots/acme/durable templates/acme/big tenants/acme tokens/acme/tok]"
	if fmt.Sprint(added) != want {
		t.Errorf("it added %v", added)
	}
	if lost := fmt.Sprint(reply.GetLost(), len(reply.GetLosses()), reply.GetPaused(), reply.GetRestored()["tokens"]); lost != "map[hold:1 host:1 image:1 sandbox:1 secret:1 snapshot:1] 6 1 2" {
		t.Errorf("it reports %v", reply)
	}
	if !bytes.Equal(fresh.monitor.has(), old.monitor.has()) || string(fresh.listener.has()) != "board" {
		t.Error("the dumps differ")
	}
	was, wasErr := old.Fleet.Keys.Unseal(ctx, backedUp)
	is, err := fresh.Fleet.Keys.Unseal(ctx, backedUp)
	if testenv.Check(t, errors.Join(wasErr, err)); !proto.Equal(is, was) || string(is.GetSecrets()["key"].GetValues()[0]) != "hunter2" {
		t.Error("the secret or the CA differs")
	}
	docket, docketErr := fresh.Store.Dockets.Get(ctx, state.Key{"acme", "shop"})
	snapshot, err := fresh.Store.Snapshots.Get(ctx, state.Key{"acme", "durable"})
	if testenv.Check(t, errors.Join(docketErr, err)); len(docket.GetPending()) != 0 || len(docket.GetGrants()) != 1 || len(snapshot.GetSnapshot().GetNodes()) != 0 {
		t.Errorf("%v and %v", docket, snapshot)
	}

	// Its own pause is one that the kill switch knows, and can lift.
	switches, err := halt.OpenMirror(fresh.Store, t.TempDir())
	testenv.Check(t, errors.Join(err, switches.Sync(ctx), fresh.Fleet.Spool.Flush(ctx, "acme", "shop")))
	covering := switches.View().Covering(halt.Scope{Tenant: "acme", Engagement: "shop"})
	if len(covering) != 2 || !strings.Contains(covering[0].GetHalt().GetReason(), "restored") || !covering[1].GetHalt().GetKill() {
		t.Errorf("its halts: %v", covering)
	}
	testenv.Check(t, switches.Forget(ctx, func(*meshv1.HaltRecord) bool { return true }))
	if left, err := fresh.Store.Halts.Names(ctx, nil); err != nil || len(left) > 0 {
		t.Errorf("halts under keys that are not theirs: %v, %v", left, err)
	}
	if kinds := fmt.Sprint(fresh.monitor.kinds); kinds != "[shop halt.pause shop sandbox.lost]" {
		t.Errorf("it recorded %s", kinds)
	}

	fresh.refuses(file, "the cluster is not empty")
}

func TestABackupThatIsNotWholeChangesNothing(t *testing.T) {
	old, fresh := usedCluster(t), newUpkept(t, nil, nil)
	file, before := old.backUp(), fresh.stored()
	fresh.refuses(io.NewSectionReader(file, 0, file.Size()-1), "cut short")

	// The scheduler does not rely on its client for that.
	plain, err := backup.Decrypt(file, backupPassphrase)
	testenv.Check(t, err)
	contents, err := io.ReadAll(plain)
	testenv.Check(t, err)
	for _, bad := range [][]byte{nil, contents[:len(contents)-1], contents[:len(contents)-38], bytes.Replace(contents, []byte("board"), []byte("bored"), 1)} {
		stream, err := fresh.client.Upkeep.RestoreBackup(t.Context())
		testenv.Check(t, err)
		_, _ = backup.Sender(func(data []byte) error { return stream.Send(&firebreakv1.RestoreBackupRequest{Data: data}) }).Write(bad)
		if _, err := stream.CloseAndRecv(); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%d bytes: %v", len(bad), err)
		}
	}
	fresh.monitor.failNext(status.Error(codes.FailedPrecondition, "it has evidence"))
	fresh.refuses(file, "the monitor: it has evidence")
	if !slices.Equal(fresh.stored(), before) || fresh.monitor.has() != nil || fresh.listener.has() != nil {
		t.Errorf("it has %v", fresh.stored())
	}
}

func TestAnInterruptedRestoreGoesOnWithTheSameBackup(t *testing.T) {
	old, fresh := usedCluster(t), newUpkept(t, nil, nil)
	file := old.backUp()
	for _, d := range []*dumpStore{fresh.monitor, fresh.listener} {
		d.failNext(status.Error(codes.Unavailable, "its answer was lost"))
		fresh.refuses(file, "its answer was lost")
	}
	fresh.refuses(old.backUp(), "part of another backup")
	if _, err := fresh.client.BackUp(t.Context(), io.Discard, backupPassphrase); status.Code(err) != codes.FailedPrecondition {
		t.Errorf("a backup of half a restore: %v", err)
	}
	_, err := fresh.client.RestoreBackup(t.Context(), file, backupPassphrase)
	if testenv.Check(t, err); !slices.Contains(fresh.stored(), "tenants/acme") || slices.Contains(fresh.stored(), "restoring/only") {
		t.Errorf("it has %v", fresh.stored())
	}
}
