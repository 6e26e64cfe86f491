package desk

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/tracing"
)

// A stay is a queue's time in one hold, for its trace and the metrics. A hold has one trace, however many requests wait in it.
type stay struct {
	hold string
	span trace.Span
	// opened is zero if another proxy opened it.
	opened time.Time
}

// beginStay begins a new hold's trace, and names it in the record. Nothing of the request has a say in that. If the step is
// not committed its span is never ended, and so never sent.
func beginStay(h *firebreakv1.Hold) *stay {
	ctx, span := tracing.Begin(context.Background(), "hold", trace.WithAttributes(attribute.String("firebreak.channel", h.GetChannel())))
	if tracing.Identify(span, "hold", h); span.IsRecording() {
		h.Traceparent = tracing.Parent(ctx)
	}
	return &stay{h.GetId(), span, time.Now()}
}

// follow ends and begins stays as a step that has been committed moves the queue.
func (q *queue) follow(s *step) {
	pending := s.hold.GetState() == docket.Pending
	if q.stay != nil && (!pending || q.stay.hold != s.hold.GetId()) {
		q.stay.end(s.seen)
		q.stay = nil
	}
	switch {
	case q.stay != nil || !pending:
	case s.opened != nil:
		q.stay = s.opened
		metrics.HoldsPending.Add(1)
	default:
		q.stay = &stay{hold: s.hold.GetId(), span: docket.Span(s.hold, "hold.wait")}
	}
}

// end takes the hold as it was last read, or nil.
func (s *stay) end(h *firebreakv1.Hold) {
	if s == nil {
		return
	}
	decided := h != nil && h.GetState() != docket.Pending
	if decided {
		s.span.SetAttributes(tracing.Outcome(docket.Word(h.GetState())), attribute.Int64("firebreak.requests", int64(h.GetCount())))
	}
	if s.span.End(); s.opened.IsZero() {
		return
	}
	if metrics.HoldsPending.Add(-1); decided {
		metrics.HoldDuration.Observe(time.Since(s.opened).Seconds(), docket.Word(h.GetState()))
	}
}

// traceRelease adds the time from a hold's approval to the end of the exchange that it released.
func traceRelease(h *firebreakv1.Hold, status int, failed bool) {
	began := time.Now()
	if decided := h.GetDecideTime(); decided != nil && decided.AsTime().Before(began) { // It is by another machine's clock.
		began = decided.AsTime()
	}
	if h.GetTraceparent() == "" {
		return
	}
	span := docket.Span(h, "hold.release", trace.WithTimestamp(began), trace.WithAttributes(attribute.Int("http.response.status_code", status)))
	if failed {
		span.SetStatus(codes.Error, "it did not end well")
	}
	span.End()
}
