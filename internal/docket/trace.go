package docket

import (
	"context"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// Word is a hold's state as spans, metrics and the board spell it, such as "timed_out".
func Word(state firebreakv1.HoldState) string {
	return strings.ToLower(strings.TrimPrefix(state.String(), "HOLD_STATE_"))
}

// Span starts one in the trace that a hold's record names. If it names none, the span does nothing.
func Span(h *firebreakv1.Hold, name string, options ...trace.SpanStartOption) trace.Span {
	_, span := tracing.Start(tracing.Resume(context.Background(), h.GetTraceparent()), name, options...)
	tracing.Identify(span, "hold", h)
	return span
}

// TraceAnswer adds a person's answer to its hold's trace. That and the trace of the call, which is ctx's, link to each other.
func TraceAnswer(ctx context.Context, h *firebreakv1.Hold, began time.Time) {
	span := Span(h, "hold.answer", trace.WithTimestamp(began), trace.WithLinks(trace.LinkFromContext(ctx)), trace.WithAttributes(tracing.Outcome(Word(h.GetState()))))
	trace.SpanFromContext(ctx).AddLink(trace.Link{SpanContext: span.SpanContext()})
	span.End()
}
