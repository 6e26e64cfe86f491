package rpc

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/emptypb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/tracing"
	"github.com/firebreak-dev/firebreak/internal/tracing/tracingtest"
)

const createSandbox, createVM = "firebreak.v1.SandboxService/CreateSandbox", "firebreak.mesh.v1.NodeService/CreateVM"

func TestATraceBeginsAtTheAPIWhateverTheClientSays(t *testing.T) {
	spans, b := tracingtest.Record(t), newBench(t)
	const theirs = "11111111111111111111111111111111"
	var trailer metadata.MD
	// It says that it is not to be sampled, too.
	check(t, b.create(metadata.AppendToOutgoingContext(t.Context(), tracing.Header, "00-"+theirs+"-2222222222222222-00"), "shop", "", grpc.Trailer(&trailer)))
	if len(trailer.Get(TraceHeader)) != 1 {
		t.Fatalf("its trailer is %v", trailer)
	}

	root, calls := spans.Named(createSandbox, 1)[0], spans.Named(createVM, 2)
	server, client := calls[0], calls[1]
	if id := root.SpanContext().TraceID().String(); id == theirs || id != trailer.Get(TraceHeader)[0] || root.Parent().IsValid() || root.Links()[0].SpanContext.TraceID().String() != theirs {
		t.Errorf("the trace is %s, with the parent %v and the links %v", id, root.Parent(), root.Links())
	}
	if client.Parent().SpanID() != root.SpanContext().SpanID() || server.Parent().SpanID() != client.SpanContext().SpanID() || server.SpanContext().TraceID() != root.SpanContext().TraceID() {
		t.Error("the spans are no chain")
	}
	for _, text := range []string{tracingtest.Text(root), tracingtest.Text(server)} {
		for _, want := range []string{"firebreak.sandbox=sb-1", "firebreak.tenant=acme", "firebreak.engagement=shop", "status_code=OK"} {
			if !strings.Contains(text, want) {
				t.Errorf("%s lacks %s", text, want)
			}
		}
	}
}

func TestSpansCarryNoTextOfACallersOrOfAnError(t *testing.T) {
	spans, b := tracingtest.Record(t), newBench(t)
	if err := b.create(t.Context(), "broken", "hunter2"); !strings.Contains(fmt.Sprint(err), "hunter2") {
		t.Fatalf("got %v", err)
	}
	wantCode(t, b.create(t.Context(), "Bearer hunter2", ""), codes.InvalidArgument)
	spans.Named(createSandbox, 2)
	for _, span := range spans.Ended() {
		if text := tracingtest.Text(span); strings.Contains(text, "hunter2") || !strings.Contains(text, "Error") {
			t.Error(text)
		}
	}
}

func TestPollingAndStrangersMakeNoSpans(t *testing.T) {
	spans, b := tracingtest.Record(t), newBench(t)
	_, getErr := b.sandboxes.GetSandbox(t.Context(), &firebreakv1.GetSandboxRequest{Id: "sb-1"})
	_, choreErr := b.node.CreateVM(t.Context(), vmFor(&firebreakv1.Sandbox{}))
	for _, err := range []error{getErr, choreErr, Ready(t.Context(), b.client), Ready(t.Context(), b.mesh)} {
		check(t, err)
	}
	wantCode(t, b.create(metadata.AppendToOutgoingContext(t.Context(), "authorization", "bad"), "shop", ""), codes.Unauthenticated)
	for _, span := range spans.Ended() {
		t.Error(tracingtest.Text(span))
	}
}

func TestCallsAreMeasuredAndHostileOnesAddNoSeries(t *testing.T) {
	b, before := newBench(t), metricstest.Scrape(t, pki.Scheduler)
	round := func(i int) {
		check(t, b.create(metadata.AppendToOutgoingContext(t.Context(), TenantHeader, fmt.Sprint("hostile", i)), fmt.Sprint("hostile", i), ""))
		wantCode(t, b.create(t.Context(), "odd", strings.Repeat("x", i)), codes.Code(100+i))
		wantCode(t, b.client.Invoke(t.Context(), fmt.Sprint("/firebreak.v1.SandboxService/hostile", i), &emptypb.Empty{}, &emptypb.Empty{}), codes.Unimplemented)
	}
	round(0)
	first := metricstest.Scrape(t, pki.Scheduler)
	for i := range 19 {
		round(1 + i)
	}
	last := metricstest.Scrape(t, pki.Scheduler)
	if len(last.Series) != len(first.Series) || strings.Contains(last.Text, "hostile") {
		t.Errorf("%d series became %d", len(first.Series), len(last.Series))
	}
	last.Since(before).Want(map[string]float64{
		`firebreak_calls_total{code="OK",method="` + createSandbox + `"}`:       20,
		`firebreak_calls_total{code="other",method="` + createSandbox + `"}`:    20,
		`firebreak_call_duration_seconds_count{method="` + createSandbox + `"}`: 20,
	})
}
