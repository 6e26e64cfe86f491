package listener

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/routes"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
)

// A cluster runs real listeners in this process, with a real etcd. The tests speak for the scheduler and the
// proxies, and the monitor is a fake that keeps what it is sent.
type cluster struct {
	etcd  *state.Store
	creds map[pki.Role]*pki.Credentials

	mu     sync.Mutex
	events []*firebreakv1.Event
	count  int
}

func newCluster(t *testing.T) *cluster {
	t.Chdir(t.TempDir()) // For the copies of halts.
	c := &cluster{etcd: statetest.Store(t), creds: map[pki.Role]*pki.Credentials{}}
	authority, err := pki.OpenAuthority("authority.pem")
	testenv.Check(t, err)
	for _, role := range []pki.Role{pki.Listener, pki.Scheduler, pki.Proxy} {
		dir := t.TempDir()
		testenv.Check(t, errors.Join(authority.Issue(dir, pki.Identity{Role: role, Instance: "test"}), os.WriteFile(filepath.Join(dir, pki.CAFile), authority.PEM(), 0o600)))
		c.creds[role], err = pki.Load(dir)
		testenv.Check(t, err)
	}
	return c
}

func (c *cluster) Ingest(_ context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, e := range req.GetEvents() {
		e.Tenant, e.Engagement = req.GetTenant(), req.GetEngagement()
		c.events = append(c.events, e)
	}
	return &meshv1.IngestResponse{}, nil
}

func (c *cluster) next() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.count++
	return c.count
}

// A running listener is also the scheduler's connection to it.
type running struct {
	*grpc.ClientConn
	asProxy *grpc.ClientConn
	// face is its address on the network that it faces.
	face string
	stop func()
}

const firstLease, outsider = 21000, "127.0.0.1"

func (c *cluster) tryStart(t *testing.T, place database.Place, change func(*service.ListenerConfig)) (*running, error) {
	l := &running{face: fmt.Sprint("127.80.", os.Getpid()%256, ".", c.next())}
	config := service.Config{Listen: l.face + ":0", Listener: service.ListenerConfig{
		EtcdTimeout: time.Minute, Callbacks: service.DefaultCallbackQuotas, Board: service.BoardQuotas{MessagesPerSecond: 4000, Messages: 1000, MiB: 16, Topics: 10},
		Network: service.ListenerNetwork{
			Domain: "oast.test", Addresses: []netip.Addr{netip.MustParseAddr(l.face)}, Bind: l.face, DNSPort: 20953, LeasePorts: service.PortRange{First: firstLease, Last: firstLease + 5},
		},
	}}
	if change != nil {
		change(&config.Listener)
	}
	events, err := spool.Open(t.TempDir(), spool.Options{Quota: 16 << 20, StallAfter: time.Hour}, c)
	testenv.Check(t, err)
	others, disconnect := service.NewListenerConn(c.etcd, c.creds[pki.Listener])
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan string, 1), make(chan error, 1)
	go func() {
		defer close(ended)
		defer events.Close()
		defer disconnect()
		env := service.Env{Config: config, Credentials: c.creds[pki.Listener], Ready: func(address string) { ready <- address }}
		ended <- serve(ctx, env, &service.Mesh{Store: c.etcd, Spool: events, Listener: others}, place)
	}()
	l.stop = func() {
		cancel()
		for range ended {
		}
	}
	t.Cleanup(func() {
		l.stop()
		_, err := c.etcd.Client.Delete(context.Background(), "/firebreak/listeners/", clientv3.WithPrefix()) // It may have had no time to.
		testenv.Check(t, err)
	})
	select {
	case err := <-ended:
		return nil, err
	case address := <-ready:
		l.ClientConn, l.asProxy = must(rpc.Dial(c.creds[pki.Scheduler], pki.Listener, address)), must(rpc.Dial(c.creds[pki.Proxy], pki.Listener, address))
		t.Cleanup(func() { l.Close(); l.asProxy.Close() })
		return l, nil
	}
}

func (c *cluster) start(t *testing.T, place database.Place, change func(*service.ListenerConfig)) *running {
	t.Helper()
	l, err := c.tryStart(t, place, change)
	testenv.Check(t, err)
	return l
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func equal(t *testing.T, what string, got, want any) {
	t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("%s: got %.500s, want %.500s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func contains(t *testing.T, got any, want string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(got), want) {
		t.Errorf("got %.500s, want %q in it", fmt.Sprint(got), want)
	}
}

// A job is an engagement that has a virtual service, and a target outside.
type job struct {
	t            *testing.T
	cluster      *cluster
	tenant, name string
	routes       []byte
}

func (c *cluster) job(t *testing.T, tenant string) job {
	j := job{t: t, cluster: c, tenant: tenant, name: fmt.Sprint("job-", c.next())}
	written := routes.NewWriter()
	testenv.Check(t, written.Add(routes.Route{Path: "/", Status: "202", Headers: [][2]string{{"Whose", tenant}}}))
	j.routes = must(written.List()).Data
	j.save(firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING)
	return j
}

func (j job) save(now firebreakv1.EngagementState) {
	open := &firebreakv1.Channel{Name: "listener", Mode: "auto", Mutating: "auto", Opaque: "auto"}
	testenv.Check(j.t, j.cluster.etcd.Engagements.Put(j.t.Context(), state.Key{j.tenant, j.name}, &firebreakv1.Engagement{
		Name: j.name, State: now, ExpireTime: timestamppb.New(time.Now().Add(time.Hour)), Staging: &firebreakv1.Staging{Sources: []string{outsider}},
		Channels: []*firebreakv1.Channel{open},
		Services: []*firebreakv1.ServiceSpec{{Host: "pay.test", Terms: open, Virtual: &firebreakv1.VirtualService{Address: "198.18.130.1", Sha256: routes.Digest(j.routes)}}},
	}))
}

// as is the context of a call that the scheduler makes for an agent's token.
func (j job) as(token string) context.Context {
	return metadata.AppendToOutgoingContext(rpc.OnBehalfOf(j.t.Context(), j.tenant, token), rpc.RoleHeader, "agent")
}

func (j job) post(to grpc.ClientConnInterface, token, topic, text string, attachments ...*firebreakv1.BoardAttachment) (uint64, error) {
	reply, err := firebreakv1.NewBoardServiceClient(to).PostMessage(j.as(token),
		&firebreakv1.PostMessageRequest{Engagement: j.name, Topic: topic, Text: text, Attachments: attachments, RequestId: text[:min(len(text), 20)]})
	return reply.GetMessage().GetId(), err
}

func (j job) read(from grpc.ClientConnInterface, req *firebreakv1.ReadMessagesRequest) (*firebreakv1.ReadMessagesResponse, error) {
	req.Engagement = j.name
	return firebreakv1.NewBoardServiceClient(from).ReadMessages(j.as("reader"), req)
}

func (j job) messages(from grpc.ClientConnInterface, topic string) (all []string) {
	for _, m := range must(j.read(from, &firebreakv1.ReadMessagesRequest{Topic: topic, PageSize: 1000})).GetMessages() {
		all = append(all, fmt.Sprint(m.GetId(), ":", m.GetText()))
	}
	return all
}

func (j job) mint(at *running, lease bool) (*firebreakv1.CallbackName, error) {
	reply, err := firebreakv1.NewCallbackServiceClient(at).CreateCallbackName(j.as("minter"), &firebreakv1.CreateCallbackNameRequest{Engagement: j.name, Lease: lease})
	return reply.GetName(), err
}

func (j job) callbacks(from *running, req *firebreakv1.ReadCallbacksRequest) (*firebreakv1.ReadCallbacksResponse, error) {
	req.Engagement = j.name
	return firebreakv1.NewCallbackServiceClient(from).ReadCallbacks(j.as("reader"), req)
}

func (j job) putRoutes(at *running) error {
	_, err := meshv1.NewRoutesServiceClient(at).PutRoutes(j.t.Context(), &meshv1.PutRoutesRequest{Tenant: j.tenant, Engagement: j.name, Routes: j.routes})
	return err
}

// dial opens a tunnel from the sandbox, or from a replica.
func (j job) dial(at *running, replica string, to meshv1.Destination, name string, port uint32) net.Conn {
	conn := must(tunnel.Dial(j.t.Context(), meshv1.NewTunnelServiceClient(at.asProxy), &meshv1.TunnelHeader{
		From: &meshv1.Attachment{Tenant: j.tenant, Engagement: j.name, Branch: "main", Sandbox: "sb-" + replica, Replica: replica}, Destination: to, Name: name, Port: port,
	}))
	j.t.Cleanup(func() { conn.Abort() })
	return conn
}

// ask makes one request, and returns the status, the header Whose and the body.
func ask(conn net.Conn, method, url, body string) string {
	defer conn.Close()
	request := must(http.NewRequestWithContext(context.Background(), method, url, strings.NewReader(body)))
	go func() { _ = request.Write(conn) }()
	reply, err := http.ReadResponse(bufio.NewReader(conn), request)
	if err != nil {
		return err.Error()
	}
	defer reply.Body.Close()
	text, _ := io.ReadAll(reply.Body)
	return fmt.Sprintf("%d %s%s", reply.StatusCode, reply.Header.Get("Whose"), text)
}

const toListener = meshv1.Destination_DESTINATION_LISTENER

// callBack returns the status that a replica gets.
func (j job) callBack(at *running, host, path, body string) string {
	return fmt.Sprintf("%.3s", ask(j.dial(at, "web", toListener, host, 80), http.MethodPost, "http://"+host+path, body))
}

func (j job) askVirtual(at *running) string {
	return ask(j.dial(at, "web", meshv1.Destination_DESTINATION_SERVICE, "pay.test", 80), http.MethodGet, "http://pay.test/", "")
}

// evidence returns the events of a kind that the monitor has, once every listener has sent it all.
func (j job) evidence(kind string) (found []*firebreakv1.Event) {
	all, disconnect := service.NewListenerConn(j.cluster.etcd, j.cluster.creds[pki.Scheduler])
	defer disconnect()
	testenv.Eventually(j.t, func() error {
		_, err := meshv1.NewListenerServiceClient(all).FlushListener(j.t.Context(), &meshv1.FlushListenerRequest{Tenant: j.tenant, Engagement: j.name})
		return err
	})
	j.cluster.mu.Lock()
	defer j.cluster.mu.Unlock()
	for _, e := range j.cluster.events {
		if e.GetEngagement() == j.name && e.GetKind() == kind {
			found = append(found, e)
		}
	}
	return found
}

// joined checks that what each end says reaches the other, and then its end.
func joined(t *testing.T, a, b net.Conn) {
	t.Helper()
	for _, pair := range [][2]net.Conn{{a, b}, {b, a}} {
		_ = pair[1].SetReadDeadline(time.Now().Add(90 * time.Second))
		go func() {
			_, _ = io.WriteString(pair[0], "hello")
		}()
		heard := make([]byte, 5)
		if _, err := io.ReadFull(pair[1], heard); err != nil || string(heard) != "hello" {
			t.Fatalf("the other end has heard %q, %v", heard, err)
		}
	}
	a.Close()
	if rest, err := io.ReadAll(b); err != nil || len(rest) > 0 {
		t.Errorf("at the end: %q, %v", rest, err)
	}
	b.Close()
}
