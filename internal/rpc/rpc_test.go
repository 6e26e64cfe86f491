package rpc

import (
	"context"
	"io"
	"net"
	"path/filepath"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

var check = testenv.Check

// handlers stand in for a service's, behind real servers. The sandbox "slow" takes until release is closed.
type handlers struct {
	firebreakv1.UnimplementedSandboxServiceServer
	firebreakv1.UnimplementedEventServiceServer
	firebreakv1.UnimplementedBoardServiceServer
	meshv1.UnimplementedNodeServiceServer
	meshv1.UnimplementedGuardServiceServer

	node             meshv1.NodeServiceClient
	entered, release chan struct{}
}

func (h *handlers) linger(ctx context.Context, release <-chan struct{}) error {
	h.entered <- struct{}{}
	select {
	case <-release:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func vmFor(s *firebreakv1.Sandbox) *meshv1.CreateVMRequest {
	return &meshv1.CreateVMRequest{Sandbox: s, Claim: &meshv1.Claim{}}
}

func (h *handlers) CreateSandbox(ctx context.Context, req *firebreakv1.CreateSandboxRequest) (*firebreakv1.CreateSandboxResponse, error) {
	s := &firebreakv1.Sandbox{Id: "sb-1", Tenant: "acme", Engagement: req.GetEngagement(), Metadata: req.GetMetadata()}
	_, err := h.node.CreateVM(ctx, vmFor(s))
	return &firebreakv1.CreateSandboxResponse{Sandbox: s}, err
}

func (h *handlers) GetSandbox(ctx context.Context, _ *firebreakv1.GetSandboxRequest) (*firebreakv1.GetSandboxResponse, error) {
	_, err := h.node.CreateVM(ctx, vmFor(&firebreakv1.Sandbox{}))
	return &firebreakv1.GetSandboxResponse{}, err
}

func (h *handlers) CreateVM(ctx context.Context, req *meshv1.CreateVMRequest) (*meshv1.CreateVMResponse, error) {
	switch s := req.GetSandbox(); s.GetEngagement() {
	case "slow":
		return &meshv1.CreateVMResponse{}, h.linger(ctx, h.release)
	case "broken":
		return nil, status.Errorf(codes.Internal, "it said %v", s.GetMetadata())
	case "odd":
		return nil, status.Error(codes.Code(100+len(s.GetMetadata()["note"])), "as a guest's agent may answer")
	}
	return &meshv1.CreateVMResponse{}, nil
}

func (h *handlers) Enforce(context.Context, *meshv1.EnforceRequest) (*meshv1.EnforceResponse, error) {
	return &meshv1.EnforceResponse{}, nil
}

func (h *handlers) StreamEvents(_ *firebreakv1.StreamEventsRequest, stream firebreakv1.EventService_StreamEventsServer) error {
	_ = h.linger(stream.Context(), h.release)
	return nil
}

func (h *handlers) ReadMessages(ctx context.Context, _ *firebreakv1.ReadMessagesRequest) (*firebreakv1.ReadMessagesResponse, error) {
	return nil, h.linger(ctx, nil)
}

// A bench is a public server that calls one in the mesh, and a client with no certificate.
type bench struct {
	*handlers
	api, host    Lifecycle
	address      string
	client, mesh *grpc.ClientConn
	sandboxes    firebreakv1.SandboxServiceClient
	// stop returns once both have.
	stop func()
}

func newBench(t *testing.T, more ...grpc.ServerOption) *bench {
	authority, err := pki.OpenAuthority(filepath.Join(t.TempDir(), pki.AuthorityFile))
	check(t, err)
	issue := func(role pki.Role) *pki.Credentials {
		dir := t.TempDir()
		check(t, authority.Issue(dir, pki.Identity{Role: role, Instance: "test"}))
		creds, err := pki.Load(dir)
		check(t, err)
		return creds
	}
	b := &bench{handlers: &handlers{entered: make(chan struct{}, 8), release: make(chan struct{})}}
	ctx, cancel := context.WithCancel(t.Context())
	var serving sync.WaitGroup
	b.stop = func() {
		cancel()
		serving.Wait()
	}
	t.Cleanup(b.stop)
	serve := func(l *Lifecycle, s *grpc.Server) string {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		l.SetReady(true)
		serving.Go(func() {
			if err := Serve(l.In(ctx), s, listener); err != nil {
				t.Error(err)
			}
		})
		return listener.Addr().String()
	}

	scheduler, host := issue(pki.Scheduler), NewMeshServer(issue(pki.NodeAgent))
	meshv1.RegisterNodeServiceServer(host, b.handlers)
	meshv1.RegisterGuardServiceServer(host, b.handlers)
	b.mesh, err = Dial(scheduler, pki.NodeAgent, serve(&b.host, host))
	check(t, err)
	t.Cleanup(func() { b.mesh.Close() })
	b.node = meshv1.NewNodeServiceClient(b.mesh)

	api := NewPublicServer(scheduler, func(ctx context.Context, _ string) (context.Context, error) {
		if Header(ctx, "authorization") == "bad" {
			return nil, status.Error(codes.Unauthenticated, "no")
		}
		return ctx, nil
	}, func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) }, more...)
	firebreakv1.RegisterSandboxServiceServer(api, b.handlers)
	firebreakv1.RegisterEventServiceServer(api, b.handlers)
	firebreakv1.RegisterBoardServiceServer(api, b.handlers)
	b.address = serve(&b.api, api)
	config := scheduler.Client(pki.Scheduler)
	config.GetClientCertificate = nil
	b.client, err = grpc.NewClient(target(b.address), grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
	check(t, err)
	t.Cleanup(func() { b.client.Close() })
	b.sandboxes = firebreakv1.NewSandboxServiceClient(b.client)
	return b
}

func (b *bench) create(ctx context.Context, engagement, note string, options ...grpc.CallOption) error {
	_, err := b.sandboxes.CreateSandbox(ctx, &firebreakv1.CreateSandboxRequest{Engagement: engagement, Metadata: map[string]string{"note": note}}, options...)
	return err
}

// begin returns once a call has reached its handler.
func (b *bench) begin(t *testing.T, call func() error) <-chan error {
	t.Helper()
	done := make(chan error, 1)
	go func() { done <- call() }()
	select {
	case <-b.entered:
	case err := <-done:
		t.Fatalf("it ended with %v", err)
	}
	return done
}

func wantCode(t *testing.T, err error, code codes.Code) {
	t.Helper()
	if status.Code(err) != code {
		t.Errorf("got %v; want %s", err, code)
	}
}
