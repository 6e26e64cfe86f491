// Package rpc is the gRPC plumbing that every service shares: TLS, who may call what, validation,
// tracing, metrics, health, reflection and stopping in good order.
package rpc

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"runtime/debug"
	"time"

	"buf.build/go/protovalidate"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/auth"
	validate "github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/protovalidate"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

const (
	// MaxRequestBytes bounds a message to the public API. The largest is an engagement with its scope file.
	MaxRequestBytes = 12 << 20
	// MaxMeshBytes leaves room for the largest event inside a batch.
	MaxMeshBytes = 16 << 20

	// Fixed windows keep a slow reader from growing a service's memory.
	streamWindow = 1 << 20
	connWindow   = 8 << 20
	// A tunnel's is smaller, since a guest can open a thousand and read none.
	tunnelWindow = 128 << 10
	maxStreams   = 4096
)

// An Authorizer admits or refuses a call, and may add to its context.
type Authorizer func(ctx context.Context, method string) (context.Context, error)

// NewMeshServer serves other services, by their certificates.
func NewMeshServer(creds *pki.Credentials) *grpc.Server {
	return newServer(credentials.NewTLS(creds.MeshServer()), AuthorizeService, false, MaxMeshBytes, streamWindow)
}

// NewTunnelServer is NewMeshServer for a service that takes tunnels.
func NewTunnelServer(creds *pki.Credentials) *grpc.Server {
	return newServer(credentials.NewTLS(creds.MeshServer()), AuthorizeService, false, MaxMeshBytes, tunnelWindow)
}

// NewPublicServer serves clients that authorize admits. Those that do not speak gRPC go to serveHTTP.
// Interceptors that more adds by grpc.ChainUnaryInterceptor and grpc.ChainStreamInterceptor run after
// authorisation and validation. A stream's messages are validated as they are received.
func NewPublicServer(creds *pki.Credentials, authorize Authorizer, serveHTTP func(net.Conn), more ...grpc.ServerOption) *grpc.Server {
	return newServer(withHTTP(creds.PublicServer(), serveHTTP), authorize, true, MaxRequestBytes, streamWindow, more...)
}

func newServer(secure credentials.TransportCredentials, authorize Authorizer, public bool, maxBytes int, window int32, more ...grpc.ServerOption) *grpc.Server {
	admit := func(ctx context.Context) (context.Context, error) {
		method, _ := grpc.Method(ctx)
		return authorize(ctx, method)
	}
	onPanic := recovery.WithRecoveryHandlerContext(func(ctx context.Context, cause any) error {
		slog.ErrorContext(ctx, "panic in a handler", "cause", cause, "stack", string(debug.Stack()))
		return status.Error(codes.Internal, "internal error; see the service's log")
	})
	open, greeted, state := &calls{public: public, all: map[*call]bool{}}, &greetings{TransportCredentials: secure, conns: map[net.Conn]bool{}}, health.NewServer()
	state.SetServingStatus(Liveness, grpc_health_v1.HealthCheckResponse_SERVING)

	s := grpc.NewServer(append([]grpc.ServerOption{
		grpc.Creds(greeted),
		grpc.MaxRecvMsgSize(maxBytes), grpc.MaxConcurrentStreams(maxStreams), grpc.MaxHeaderListSize(64 << 10),
		grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(connWindow),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: 30 * time.Second}),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.ChainUnaryInterceptor(
			open.unary,
			recovery.UnaryServerInterceptor(onPanic),
			auth.UnaryServerInterceptor(admit),
			validate.UnaryServerInterceptor(protovalidate.GlobalValidator),
		),
		grpc.ChainStreamInterceptor(
			open.stream,
			recovery.StreamServerInterceptor(onPanic),
			auth.StreamServerInterceptor(admit),
			validate.StreamServerInterceptor(protovalidate.GlobalValidator),
		),
	}, more...)...)
	grpc_health_v1.RegisterHealthServer(s, state)
	reflection.Register(s)
	unserved.Store(s, &served{s, open, greeted, state})
	return s
}

// Dial returns a connection to a service, which must prove that it has the given role. It connects
// when first used and again after any failure, so services can start in any order.
func Dial(creds *pki.Credentials, role pki.Role, address string, options ...grpc.DialOption) (*grpc.ClientConn, error) {
	return grpc.NewClient(target(address), append([]grpc.DialOption{
		grpc.WithTransportCredentials(credentials.NewTLS(creds.Client(role))),
		grpc.WithAuthority(role.ServerName()),
		grpc.WithNoProxy(),
		grpc.WithIdleTimeout(0), // A halt must find its connections open, however long ago the last one was.
		grpc.WithChainUnaryInterceptor(traceUnary), grpc.WithChainStreamInterceptor(traceStream),
		grpc.WithStaticStreamWindowSize(streamWindow), grpc.WithStaticConnWindowSize(connWindow),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(MaxMeshBytes)),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 15 * time.Second}),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 20 * time.Second,
		}),
	}, options...)...)
}

func target(address string) string { return "passthrough:///" + address }

// Relay passes on a stream's messages until it ends.
func Relay[T any](recv func() (T, error), send func(T) error) error {
	for {
		message, err := recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := send(message); err != nil {
			return err
		}
	}
}
