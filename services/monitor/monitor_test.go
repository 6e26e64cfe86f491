package monitor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"golang.org/x/mod/sumdb/note"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check, eventually = testenv.Check, testenv.Eventually

// A cluster has a real etcd, and runs whole monitors in this process.
type cluster struct {
	authority *pki.Authority
	etcd      *state.Store
	endpoint  string
}

func newCluster(t *testing.T) *cluster {
	dir := t.TempDir()
	t.Chdir(dir) // The kill switch and the resolver have their files there.
	check(t, errors.Join(os.Mkdir(filepath.Dir(service.ResolvConfFile), 0o700), os.WriteFile(service.ResolvConfFile, []byte("nameserver 127.0.0.1\n"), 0o600)))
	authority, err := pki.OpenAuthority(filepath.Join(dir, "authority.pem"))
	check(t, err)
	c := &cluster{authority: authority}
	c.issue(t, dir, pki.Etcd, "a")
	config, identity := embed.NewConfig(), filepath.Join(dir, pki.IdentityFile)
	config.Dir, config.LogLevel, config.TickMs, config.ElectionMs = filepath.Join(dir, "data"), "panic", 20, 200
	config.ListenClientUrls, config.ListenPeerUrls, config.EnableGRPCGateway = []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}, nil, false
	config.ClientTLSInfo = transport.TLSInfo{CertFile: identity, KeyFile: identity}
	server, err := embed.StartEtcd(config)
	check(t, err)
	t.Cleanup(server.Close)
	<-server.Server.ReadyNotify()
	c.endpoint = server.Clients[0].Addr().String()
	c.etcd, err = state.Open(t.Context(), []string{c.endpoint}, c.issue(t, t.TempDir(), pki.Scheduler, "a"))
	check(t, err)
	t.Cleanup(func() { c.etcd.Close() })
	return c
}

func (c *cluster) issue(t *testing.T, dir string, role pki.Role, instance string) *pki.Credentials {
	check(t, errors.Join(c.authority.Issue(dir, pki.Identity{Role: role, Instance: instance}), os.WriteFile(filepath.Join(dir, pki.CAFile), c.authority.PEM(), 0o600)))
	creds, err := pki.Load(dir)
	check(t, err)
	return creds
}

type running struct {
	address, dir string
	stop         func()
}

func (c *cluster) start(t *testing.T, dir string, storage service.StorageConfig) (running, error) {
	ctx, cancel := context.WithCancel(t.Context())
	ready, ended := make(chan string, 1), make(chan error, 1)
	env := service.Env{
		Config:      service.Config{Listen: "127.0.0.1:0", Etcd: []string{c.endpoint}, Storage: storage},
		Credentials: c.issue(t, dir, pki.Monitor, "a"), Ready: func(address string) { ready <- address },
	}
	go func() { ended <- run(ctx, env, dir) }()
	select {
	case err := <-ended:
		cancel()
		return running{}, err
	case address := <-ready:
		stop := sync.OnceFunc(func() {
			if cancel(); <-ended != nil {
				t.Error("a monitor failed")
			}
		})
		t.Cleanup(stop)
		return running{address, dir, stop}, nil
	}
}

func (c *cluster) dial(t *testing.T, role pki.Role, monitors ...running) *grpc.ClientConn {
	var addresses []string
	for _, m := range monitors {
		addresses = append(addresses, m.address)
	}
	conn, err := service.DialMonitors(c.issue(t, t.TempDir(), role, "a"), strings.Join(addresses, ", "))
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// A cable is one monitor's way to PostgreSQL, which a test can cut.
type cable struct {
	storetest.Site
	mu    sync.Mutex
	conns []net.Conn
	isCut bool
}

func (c *cable) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isCut {
		return nil, errors.New("the cable is cut")
	}
	conn, err := c.Site.DialContext(ctx, network, address)
	if err == nil {
		c.conns = append(c.conns, conn)
	}
	return conn, err
}

func (c *cable) cut(cut bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, conn := range c.conns {
		conn.Close()
	}
	c.isCut = cut
}

func send(t *testing.T, to *grpc.ClientConn, tenant string, first uint64, events ...*firebreakv1.Event) error {
	_, err := meshv1.NewIngestServiceClient(to).Ingest(t.Context(), &meshv1.IngestRequest{Tenant: tenant, Engagement: "shop", Stream: "s", FirstSequence: first, Events: events})
	return err
}

func noteOf(text string) *firebreakv1.Event {
	return &firebreakv1.Event{Kind: "note", Bodies: []*firebreakv1.Body{{Name: "text", Data: []byte(text)}}}
}

// notesIn exports a log, verifies it, and returns its notes.
func notesIn(t *testing.T, from *grpc.ClientConn, tenant, key string) string {
	t.Helper()
	var file bytes.Buffer
	eventually(t, func() error {
		file.Reset()
		pieces, err := firebreakv1.NewEvidenceServiceClient(from).ExportEvidence(rpc.OnBehalfOf(t.Context(), tenant, ""), &firebreakv1.ExportEvidenceRequest{Engagement: "shop"})
		if err != nil {
			return err
		}
		return rpc.Relay(pieces.Recv, func(piece *firebreakv1.ExportEvidenceResponse) error {
			_, err := file.Write(piece.GetData())
			return err
		})
	})
	r, err := bundle.Open(&file, key)
	check(t, err)
	var notes []string
	for record, err := range r.Records() {
		if check(t, err); record.GetKind() == "note" && record.GetProducer() == "proxy/a" {
			notes = append(notes, string(record.GetBodies()[0].GetData()))
		}
	}
	return strings.Join(notes, " ")
}

func keysOf(t *testing.T, conn *grpc.ClientConn) []string {
	t.Helper()
	reply, err := firebreakv1.NewEvidenceServiceClient(conn).GetEvidenceKey(t.Context(), &firebreakv1.GetEvidenceKeyRequest{})
	check(t, err)
	return append([]string{reply.GetPublicKey()}, reply.GetEarlierKeys()...)
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func indexHas(t *testing.T, m running, text string) bool {
	t.Helper()
	db, errDB := os.ReadFile(filepath.Join(m.dir, "index.db"))
	log, errLog := os.ReadFile(filepath.Join(m.dir, "index.db-wal"))
	check(t, errors.Join(errDB, errLog))
	return bytes.Contains(append(db, log...), []byte(text))
}

func TestTwoMonitorsShareADatabase(t *testing.T) {
	c, ctx := newCluster(t), t.Context()
	storage := service.StorageConfig{Postgres: storetest.NewPostgres(t).Place(t).Postgres, S3: storetest.NewS3(t).Config()}
	wire, wired := &cable{}, storage
	wired.Postgres.Dialer = wire
	a, err := c.start(t, t.TempDir(), wired)
	check(t, err)
	b, err := c.start(t, t.TempDir(), storage)
	check(t, err)
	proxy, scheduler := c.dial(t, pki.Proxy, a, b), c.dial(t, pki.Scheduler, a, b)
	each := []*grpc.ClientConn{c.dial(t, pki.Scheduler, a), c.dial(t, pki.Scheduler, b)}
	key := keysOf(t, each[0])[0]
	equal(t, "the second's key", keysOf(t, each[1])[0], key)
	var tenants []string
	for i := range 8 {
		tenants = append(tenants, fmt.Sprint("tenant-", i))
	}
	step := func(name string, run func(*testing.T)) {
		if !t.Run(name, run) {
			t.FailNow()
		}
	}

	step("one with another database is refused", func(t *testing.T) {
		if _, err := c.start(t, t.TempDir(), service.StorageConfig{}); !errors.Is(err, errStranger) {
			t.Errorf("got %v", err)
		}
	})

	step("either serves any call", func(t *testing.T) {
		toEach := []*grpc.ClientConn{c.dial(t, pki.Proxy, a), c.dial(t, pki.Proxy, b)}
		for _, tenant := range tenants {
			check(t, send(t, toEach[0], tenant, 1, noteOf("secret")))
			check(t, send(t, toEach[1], tenant, 1, noteOf("secret"), noteOf("2")))
		}
		for i, conn := range each {
			as := rpc.OnBehalfOf(t.Context(), tenants[0], "token")
			follower, err := firebreakv1.NewEventServiceClient(conn).StreamEvents(as, &firebreakv1.StreamEventsRequest{Engagement: "shop", Kinds: []string{"note"}, Follow: true})
			check(t, err)
			_, err = follower.Recv()
			check(t, errors.Join(err, send(t, proxy, tenants[0], uint64(3+i), noteOf(fmt.Sprint(3+i)))))
			news, err := follower.Recv()
			check(t, err)
			equal(t, "what a follower sees", string(news.GetEvents()[0].GetBodies()[0].GetData()), fmt.Sprint(3+i))
		}
		for _, tenant := range tenants {
			var bodies uint64
			for _, conn := range each {
				reply, err := firebreakv1.NewEvidenceServiceClient(conn).RedactEvidence(rpc.OnBehalfOf(ctx, tenant, "token"),
					&firebreakv1.RedactEvidenceRequest{Engagement: "shop", Containing: []byte("secret"), Reason: "x"})
				check(t, err)
				bodies += reply.GetBodies()
			}
			equal(t, "bodies removed", bodies, 1)
		}
		for _, conn := range each {
			equal(t, "the notes", notesIn(t, conn, tenants[0], key), " 2 3 4")
		}
	})

	step("the quota comes from etcd", func(t *testing.T) {
		check(t, c.etcd.Tenants.Put(ctx, state.Key{"small"}, &firebreakv1.Tenant{Name: "small", Quota: &firebreakv1.Quota{EvidenceMib: 1}}))
		next, large := uint64(1), strings.Repeat("x", 400<<10)
		eventually(t, func() error {
			err := send(t, proxy, "small", next, noteOf(large))
			if status.Code(err) == codes.ResourceExhausted && strings.Contains(err.Error(), "evidence quota") {
				return nil
			} else if err == nil {
				next++
			}
			return fmt.Errorf("got %w", err)
		})
		check(t, c.etcd.Tenants.Put(ctx, state.Key{"small"}, &firebreakv1.Tenant{Name: "small"}))
		eventually(t, func() error { return send(t, proxy, "small", next, noteOf(large)) })
		stored, err := meshv1.NewStoreServiceClient(scheduler).MeasureStore(ctx, &meshv1.MeasureStoreRequest{Tenant: "small"})
		check(t, err)
		equal(t, "its large events", stored.GetEngagements()["shop"].GetBytes()/uint64(len(large)), next)
	})

	step("a purge reaches each index", func(t *testing.T) {
		check(t, send(t, proxy, "doomed", 1, &firebreakv1.Event{Kind: "flow", Verdict: "deny", Destination: "doomed.test"}))
		for _, conn := range each {
			_, err := firebreakv1.NewEventServiceClient(conn).ListDestinations(rpc.OnBehalfOf(ctx, "doomed", ""), &firebreakv1.ListDestinationsRequest{Engagement: "shop"})
			check(t, err)
		}
		equal(t, "whether both have it", indexHas(t, a, "doomed") && indexHas(t, b, "doomed"), true)
		_, err := meshv1.NewStoreServiceClient(each[0]).PurgeStore(ctx, &meshv1.PurgeStoreRequest{Tenant: "doomed"})
		check(t, err)
		equal(t, "whether either has it", indexHas(t, a, "doomed") || indexHas(t, b, "doomed"), false)
		check(t, errors.Join(send(t, proxy, "doomed", 2, noteOf("late")), send(t, proxy, "doomed", 3, noteOf("late"))))
		stored, err := meshv1.NewStoreServiceClient(each[1]).MeasureStore(ctx, &meshv1.MeasureStoreRequest{Tenant: "doomed"})
		check(t, err)
		equal(t, "its logs", len(stored.GetEngagements()), 0)
	})

	step("one takes over from the other, and pauses", func(t *testing.T) {
		_, err := meshv1.NewSigningServiceClient(each[0]).RotateSigningKey(ctx, &meshv1.RotateSigningKeyRequest{})
		check(t, err)
		for _, tenant := range tenants[1:] {
			e := &firebreakv1.Engagement{Tenant: tenant, Name: "shop", PolicyVersion: 1, Scope: &firebreakv1.Scope{}}
			terms, err := engagement.Event("engagement.create", e)
			check(t, errors.Join(err, c.etcd.Engagements.Put(ctx, state.Key{tenant, "shop"}, e), send(t, scheduler, tenant, 1, terms)))
		}
		wire.cut(true)
		for _, tenant := range tenants[1:] {
			eventually(t, func() error {
				return send(t, proxy, tenant, 2, noteOf("2"), noteOf("3"), &firebreakv1.Event{Kind: "agent.tamper", Sandbox: "sb-1"})
			})
			equal(t, "the notes", notesIn(t, scheduler, tenant, key), " 2 3")
			eventually(t, func() error {
				if halts, err := c.etcd.Halts.All(ctx, state.Key{tenant}); len(halts) != 1 {
					return fmt.Errorf("%s has %d halts: %w", tenant, len(halts), err)
				}
				return nil
			})
		}
		wire.cut(false)
		b.stop()
		for _, tenant := range tenants[1:] {
			eventually(t, func() error { return send(t, proxy, tenant, 5, noteOf("5")) })
			equal(t, "the notes", notesIn(t, scheduler, tenant, key), " 2 3 5")
		}
		for tenant, want := range map[string]string{tenants[0]: key, tenants[1]: keysOf(t, each[0])[0]} {
			head, err := firebreakv1.NewEventServiceClient(scheduler).GetCheckpoint(rpc.OnBehalfOf(ctx, tenant, ""), &firebreakv1.GetCheckpointRequest{Engagement: "shop"})
			check(t, err)
			equal(t, "the key of the checkpoint", head.GetPublicKey(), want)
		}
	})

	step("a dump loads into a monitor on SQLite", func(t *testing.T) {
		var dump [][]byte
		pieces, err := meshv1.NewStoreServiceClient(each[0]).DumpStore(ctx, &meshv1.DumpStoreRequest{})
		check(t, err)
		check(t, rpc.Relay(pieces.Recv, func(piece *meshv1.DumpStoreResponse) error {
			dump = append(dump, piece.GetData())
			return nil
		}))
		a.stop()
		// Its directory has a key from before the database kept them.
		dir := t.TempDir()
		private, own, err := note.GenerateKey(nil, "firebreak")
		check(t, errors.Join(err, os.WriteFile(filepath.Join(dir, firstKeyFile), []byte(private+"\n"+own+"\n"), 0o600)))
		var lone running
		eventually(t, func() (err error) {
			lone, err = c.start(t, dir, service.StorageConfig{})
			return err
		})
		conn := c.dial(t, pki.Scheduler, lone)
		equal(t, "its key", keysOf(t, conn)[0], own)
		load, err := meshv1.NewStoreServiceClient(conn).LoadStore(ctx)
		check(t, err)
		for _, piece := range dump {
			if err := load.Send(&meshv1.LoadStoreRequest{Data: piece}); !errors.Is(err, io.EOF) {
				check(t, err)
			}
		}
		_, err = load.CloseAndRecv()
		check(t, err)
		equal(t, "its keys", len(keysOf(t, conn)), 3)
		equal(t, "the notes", notesIn(t, conn, tenants[1], key), " 2 3 5")
	})
}
