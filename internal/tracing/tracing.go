// Package tracing is how services make OpenTelemetry spans. A trace begins only where Begin is called, and all
// else is recorded as a part of one or not at all. Spans carry ids and status codes: never a body, a secret, or the
// text of an error, which can quote either.
package tracing

import (
	"context"
	"log/slog"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
	"google.golang.org/grpc/status"
)

// Header is the W3C header that names a span's parent.
const Header = "traceparent"

const tracerName = "firebreak"

func tracer() trace.Tracer { return otel.Tracer(tracerName) }

type oursAlone struct{ trace.TracerProvider }

// OursAlone leaves out libraries' spans, which would begin traces and quote errors.
func OursAlone(provider trace.TracerProvider) trace.TracerProvider { return oursAlone{provider} }

func (p oursAlone) Tracer(name string, options ...trace.TracerOption) trace.Tracer {
	if name != tracerName {
		return noop.Tracer{}
	}
	return p.TracerProvider.Tracer(name, options...)
}

// Begin starts a new trace, whatever ctx is a part of.
func Begin(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	// With no provider, a span would take on the ids of the one in its context.
	return tracer().Start(trace.ContextWithSpanContext(ctx, trace.SpanContext{}), name, options...)
}

// Start starts a span in ctx's trace. If there is none, the span does nothing.
func Start(ctx context.Context, name string, options ...trace.SpanStartOption) (context.Context, trace.Span) {
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return ctx, noop.Span{}
	}
	return tracer().Start(ctx, name, options...)
}

// End ends a span, with err's status code.
func End(span trace.Span, err error) {
	if err != nil {
		span.SetStatus(codes.Error, status.Code(err).String())
	}
	span.End()
}

// Parent returns the traceparent of ctx's span, or "".
func Parent(ctx context.Context) string {
	carrier := propagation.MapCarrier{}
	propagation.TraceContext{}.Inject(ctx, carrier)
	return carrier[Header]
}

// Resume returns ctx in the trace that Parent named, or in none if that cannot be read. The text must come from a
// member of the mesh.
func Resume(ctx context.Context, traceparent string) context.Context {
	ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	return propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{Header: traceparent})
}

// Carry returns ctx in the trace of another context, for work that outlasts the call that asked for it.
func Carry(ctx, from context.Context) context.Context {
	return trace.ContextWithSpanContext(ctx, trace.SpanContextFromContext(from))
}

// Outcome is an attribute for one of a few words of our own.
func Outcome(word string) attribute.KeyValue { return attribute.String("firebreak.outcome", word) }

type logHandler struct{ slog.Handler }

// InLogs adds the ids of a context's trace and span to what is logged with it.
func InLogs(h slog.Handler) slog.Handler { return logHandler{h} }

func (h logHandler) Handle(ctx context.Context, r slog.Record) error {
	if span := trace.SpanContextFromContext(ctx); span.IsValid() {
		r = r.Clone()
		r.AddAttrs(slog.String("trace_id", span.TraceID().String()), slog.String("span_id", span.SpanID().String()))
	}
	return h.Handler.Handle(ctx, r)
}

func (h logHandler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return logHandler{h.Handler.WithAttrs(attrs)}
}

func (h logHandler) WithGroup(name string) slog.Handler { return logHandler{h.Handler.WithGroup(name)} }
