package rpc

import (
	"context"
	"slices"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// TraceHeader, in the trailer of a call to the public API, is the id of its trace if one was recorded.
const TraceHeader = "firebreak-trace-id"

// polled start the names of the methods that clients call over and over, or leave open.
var polled = []string{"Get", "List", "Query", "Watch", "Stream", "ReadMessages", "ReadCallbacks", "WriteStdin", "RecordTrajectory"}

func beginsTrace(method string) bool {
	return strings.HasPrefix(method, "/firebreak.v1.") && !slices.ContainsFunc(polled, func(start string) bool { return strings.HasPrefix(shortName(method), start) })
}

func aboutCall(method string, kind trace.SpanKind) []trace.SpanStartOption {
	return []trace.SpanStartOption{
		trace.WithSpanKind(kind), trace.WithAttributes(attribute.String("rpc.system.name", "grpc"), attribute.String("rpc.method", method[1:])),
	}
}

// serverSpan continues a trace for a member of the mesh alone. Any other caller's is only linked to: by it, a tenant
// could overrule the sampler, or add spans to another's trace.
func serverSpan(ctx context.Context, method string, public bool) (_ context.Context, span trace.Span, isRoot bool) {
	var parent trace.SpanContext
	if text := Header(ctx, tracing.Header); text != "" {
		parent = trace.SpanContextFromContext(tracing.Resume(ctx, text))
	}
	switch {
	case parent.IsValid() && PeerCertificate(ctx) != nil:
		ctx, span = tracing.Start(trace.ContextWithSpanContext(ctx, parent), method[1:], aboutCall(method, trace.SpanKindServer)...)
		return ctx, span, false
	case public && beginsTrace(method):
		ctx, span = tracing.Begin(ctx, method[1:], aboutCall(method, trace.SpanKindServer)...)
		if span.AddLink(trace.Link{SpanContext: parent}); span.IsRecording() {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(TraceHeader, span.SpanContext().TraceID().String()))
		}
		return ctx, span, true
	}
	return ctx, trace.SpanFromContext(ctx), false
}

func endCallSpan(span trace.Span, err error) {
	if span.IsRecording() {
		span.SetAttributes(attribute.String("rpc.response.status_code", status.Code(err).String()))
		tracing.End(span, err)
	}
}

// clientSpan passes ctx's trace on, if it has one. end may be called more than once.
func clientSpan(ctx context.Context, method string) (_ context.Context, end func(error)) {
	// A large snapshot takes thousands of calls.
	if !trace.SpanContextFromContext(ctx).IsValid() || shortName(method) == "ReadChunks" {
		return ctx, nil
	}
	ctx, span := tracing.Start(ctx, method[1:], aboutCall(method, trace.SpanKindClient)...)
	headers, _ := metadata.FromOutgoingContext(ctx)
	headers = metadata.Join(headers)
	headers.Set(tracing.Header, tracing.Parent(ctx))
	return metadata.NewOutgoingContext(ctx, headers), func(err error) { endCallSpan(span, err) }
}

func traceUnary(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
	ctx, end := clientSpan(ctx, method)
	err := next(ctx, method, req, reply, conn, options...)
	if end != nil {
		end(err)
	}
	return err
}

func traceStream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, next grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	ctx, end := clientSpan(ctx, method)
	if end == nil {
		return next(ctx, desc, conn, method, options...)
	}
	stream, err := next(ctx, desc, conn, method, append(slices.Clip(options), grpc.OnFinish(end))...)
	if err != nil {
		end(err)
	}
	return stream, err
}
