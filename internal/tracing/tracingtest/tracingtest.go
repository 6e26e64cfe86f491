// Package tracingtest keeps a test's spans in memory.
package tracingtest

import (
	"fmt"
	"testing"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// Spans are those that have ended.
type Spans struct {
	*tracetest.SpanRecorder
	t *testing.T
}

// Record takes the whole process's spans until the test ends.
func Record(t *testing.T) Spans {
	recorder := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(trace.NewTracerProvider(trace.WithSpanProcessor(recorder), trace.WithSampler(trace.ParentBased(trace.AlwaysSample()))))
	t.Cleanup(func() { otel.SetTracerProvider(noop.NewTracerProvider()) })
	return Spans{recorder, t}
}

// Named waits until there are n with a name, and returns them in the order in which they ended.
func (s Spans) Named(name string, n int) (found []trace.ReadOnlySpan) {
	s.t.Helper()
	testenv.Eventually(s.t, func() error {
		found = nil
		for _, span := range s.Ended() {
			if span.Name() == name {
				found = append(found, span)
			}
		}
		if len(found) < n {
			return fmt.Errorf("%d spans are named %s, not %d", len(found), name, n)
		}
		return nil
	})
	if len(found) > n {
		s.t.Fatalf("%d spans are named %s, not %d", len(found), name, n)
	}
	return found
}

// Text is all that a span says.
func Text(span trace.ReadOnlySpan) string {
	text := fmt.Sprint(span.Name(), span.Status(), span.Events())
	for _, a := range span.Attributes() {
		text += fmt.Sprintf(" %s=%v", a.Key, a.Value.AsInterface())
	}
	return text
}
