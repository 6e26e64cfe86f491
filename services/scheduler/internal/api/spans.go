package api

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"strings"
	"sync"

	collectorv1 "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	_ "google.golang.org/grpc/encoding/gzip" // OpenTelemetry's Collector compresses by default.
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/otlp"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/trajectory"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// A harness sends spans to the API's address, by either form of OTLP.

const engagementHeader, sandboxHeader = "firebreak-engagement", "firebreak-sandbox"

// WithSpans admits OTLP's method, which has no rule of ours, as it would RecordTrajectory.
func WithSpans(authorize rpc.Authorizer) rpc.Authorizer {
	return func(ctx context.Context, method string) (context.Context, error) {
		if method == otlp.Method {
			method = firebreakv1.TrajectoryService_RecordTrajectory_FullMethodName
		}
		return authorize(ctx, method)
	}
}

// registerSpans leaves the message undecoded, since gRPC would decode it with no bound and before it asks for a token.
func (s *Server) registerSpans(server *grpc.Server) {
	turns := &exports{}
	export := func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
		raw := &emptypb.Empty{}
		if err := decode(raw); err != nil {
			return nil, err
		}
		return intercept(ctx, raw, &grpc.UnaryServerInfo{Server: s, FullMethod: otlp.Method}, func(ctx context.Context, _ any) (any, error) {
			return &emptypb.Empty{}, s.takeSpans(ctx, turns, func() ([]trajectory.Span, error) { return otlp.Read(raw.ProtoReflect().GetUnknown(), false) })
		})
	}
	service := collectorv1.TraceService_ServiceDesc
	service.Methods = []grpc.MethodDesc{{MethodName: "Export", Handler: export}}
	server.RegisterService(&service, nil)
}

// ServeSpans returns what serves OTLP/HTTP on a connection, until ctx ends.
func (s *Server) ServeSpans(ctx context.Context, authorize rpc.Authorizer) func(net.Conn) {
	turns := &exports{}
	handler := otlp.Handler(func(r *http.Request, read func() ([]trajectory.Span, error)) error {
		headers := metadata.MD{}
		for _, name := range []string{"authorization", rpc.TenantHeader, engagementHeader, sandboxHeader} {
			headers.Set(name, r.Header.Values(name)...)
		}
		ctx, err := authorize(metadata.NewIncomingContext(r.Context(), headers), otlp.Method)
		if err == nil {
			err = s.takeSpans(ctx, turns, read)
		}
		return rpc.HTTPError(r, err)
	})
	return func(conn net.Conn) {
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		handler.ServeConn(conn)
	}
}

// exports admits one of an engagement's at a time, since a few compressed kilobytes can take hundreds of
// megabytes to read. The zero value is ready to use.
type exports struct {
	mu    sync.Mutex
	busy  map[string]bool
	freed wait.Signal
}

// await waits for an engagement's turn. Call done to end that.
func (x *exports) await(ctx context.Context, engagement string) (done func(), err error) {
	if err := x.freed.Until(ctx, func() bool { return x.take(engagement) }); err != nil {
		return nil, err
	}
	return func() {
		x.mu.Lock()
		defer x.mu.Unlock()
		delete(x.busy, engagement)
		x.freed.Notify()
	}, nil
}

func (x *exports) take(engagement string) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	if x.busy[engagement] {
		return false
	}
	if x.busy == nil {
		x.busy = map[string]bool{}
	}
	x.busy[engagement] = true
	return true
}

func (s *Server) takeSpans(ctx context.Context, turns *exports, read func() ([]trajectory.Span, error)) error {
	caller := auth.From(ctx)
	name := cmp.Or(rpc.Header(ctx, engagementHeader), caller.Token.GetEngagement())
	if !ids.IsName(name) {
		return status.Errorf(codes.InvalidArgument, "name the engagement in the header %s, or use an agent's token", engagementHeader)
	}
	done, err := turns.await(ctx, caller.Tenant+"/"+name)
	if err != nil {
		return err
	}
	defer done()
	d, err := s.openDiary(ctx, name)
	if err != nil {
		return err
	}
	defer d.log.Release()
	spans, err := read()
	if err != nil {
		return err
	}
	likes := map[string]*firebreakv1.Event{}
	for _, span := range spans {
		id := cmp.Or(span.Sandbox, rpc.Header(ctx, sandboxHeader))
		if likes[id] == nil {
			if likes[id], err = s.spansFor(ctx, d, id); err != nil {
				return err
			}
		}
		like := likes[id]
		err := s.spans.Span(strings.Join([]string{caller.Tenant, name, like.GetSandbox()}, "/"), span, func(record trajectory.Record) error {
			return d.write(ctx, like, record)
		})
		if err != nil {
			return err
		}
	}
	return d.log.Sync(ctx)
}

// spansFor is stepsFor, but keeps the spans of an unknown sandbox. An exporter would drop its whole batch.
func (s *Server) spansFor(ctx context.Context, d *diary, id string) (*firebreakv1.Event, error) {
	if id == "" || ids.IsName(id) {
		if like, err := s.stepsFor(ctx, d, id); !state.IsNotFound(err) {
			return like, err
		}
	}
	like, err := s.stepsFor(ctx, d, "")
	like.Reason = "its span names a sandbox that the engagement does not have"
	return like, err
}
