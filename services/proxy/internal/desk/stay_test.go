package desk

import (
	"fmt"
	"strings"
	"testing"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/tracing"
	"github.com/firebreak-dev/firebreak/internal/tracing/tracingtest"
)

func TestAHoldIsOneTraceOfOurOwn(t *testing.T) {
	spans, store, before := tracingtest.Record(t), statetest.Store(t), metricstest.Scrape(t, pki.Proxy)
	here, there := newBench(t, store, "traced"), newBench(t, store, "traced")
	const guests = "00-11111111111111111111111111111111-2222222222222222-01"
	answer := make(chan Answer, 1)
	go func() {
		got, _ := here.Wait(tracing.Resume(t.Context(), guests), Question{
			Who: &meshv1.Attachment{Tenant: "acme", Engagement: "traced", Sandbox: "sb-1"}, Subject: order, Cost: 1,
			Shown: []byte("POST /order HTTP/1.1\r\ntraceparent: " + guests + "\r\n\r\nhunter2"),
		})
		answer <- got
	}()
	here.await(docket.Pending, "sb-1")
	for range 20 {
		there.begin("sb-2")
	}
	testenv.Eventually(t, func() error {
		if count := here.await(docket.Pending, "sb-1").GetCount(); count != 21 {
			return fmt.Errorf("%d have joined", count)
		}
		return nil
	})
	metricstest.Scrape(t, pki.Proxy).Since(before).Want(map[string]float64{"firebreak_holds_pending": 1, "firebreak_held_requests": 21})

	here.answer("sb-1", docket.Approved)
	h := here.await(docket.Approved, "sb-1")
	call, _ := tracing.Begin(t.Context(), "the call that approves")
	docket.TraceAnswer(call, h, time.Now())
	here.want(answer, true)
	here.Report(h.GetId(), 201, []byte("hunter2"), "hunter2")
	check(t, there.Refresh(t.Context(), nil))

	root := spans.Named("hold", 1)[0]
	if id := root.SpanContext().TraceID().String(); strings.Contains(guests, id) || root.Parent().IsValid() || !strings.Contains(h.GetTraceparent(), id) {
		t.Errorf("the trace is %s, and the hold has %s", id, h.GetTraceparent())
	}
	for name, want := range map[string]string{"hold": "requests=21", "hold.wait": "outcome=approved", "hold.answer": "outcome=approved", "hold.release": "status_code=201"} {
		span := spans.Named(name, 1)[0]
		text := tracingtest.Text(span)
		if !strings.Contains(text, want) || !strings.Contains(text, "firebreak.hold="+h.GetId()) || strings.Contains(text, "hunter2") || strings.Contains(text, "order") {
			t.Errorf("%s lacks %s or its hold, or says too much", text, want)
		}
		if name != "hold" && (span.Parent().SpanID() != root.SpanContext().SpanID() || span.SpanContext().TraceID() != root.SpanContext().TraceID()) {
			t.Errorf("%s is not the hold's child", name)
		}
	}
	metricstest.Scrape(t, pki.Proxy).Since(before).Want(map[string]float64{`firebreak_hold_duration_seconds_count{outcome="approved"}`: 1})
}
