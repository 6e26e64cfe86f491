package trajectory

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"testing"

	commonv1 "go.opentelemetry.io/proto/otlp/common/v1"
	tracev1 "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// span writes one in OTLP's JSON, from pairs of key and text.
func span(end int, pairs ...string) string {
	var attributes []string
	for i := 0; i < len(pairs); i += 2 {
		value := fmt.Sprintf(`{"stringValue": %q}`, pairs[i+1])
		if strings.Contains(pairs[i+1], `Value"`) {
			value = pairs[i+1]
		}
		attributes = append(attributes, fmt.Sprintf(`{"key": "gen_ai.%s", "value": %s}`, pairs[i], value))
	}
	return fmt.Sprintf(`{"traceId": "5b8efff798038103d269b633813fc60c", "spanId": "EEE19B7EC3C1B1%02d", "kind": 3, "startTimeUnixNano": "1", "endTimeUnixNano": "%d",
		"attributes": [%s]}`, end, end, strings.Join(attributes, ","))
}

func exported(t *testing.T, m *Memory, spans ...string) (records []Record) {
	t.Helper()
	read, err := ReadExport([]byte(`{"resourceSpans": [{"later": 1, "scopeSpans": [{"spans": [`+strings.Join(spans, ",")+`]}]}]}`), true)
	testenv.Check(t, err)
	for _, s := range read {
		testenv.Check(t, m.Span("", s, func(r Record) error { records = append(records, r); return nil }))
	}
	return records
}

func TestAnAgentsSpansGiveEachStepOnce(t *testing.T) {
	const (
		ask    = `{"role": "user", "parts": [{"type": "text", "content": "go"}]}`
		call   = `{"role": "assistant", "parts": [{"type": "reasoning", "content": "hm"}, {"type": "tool_call", "id": "c1", "name": "sh", "arguments": {"a": 1}}]}`
		result = `{"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "out"}]}`
		done   = `[{"role": "assistant", "parts": [{"type": "text", "content": "done"}], "finish_reason": "stop"}]`
		rules  = `[{"type": "text", "content": "rules"}]`
	)
	spans := []string{
		span(40, "operation.name", "invoke_agent", "input.messages", "["+ask+"]", "output.messages", done),
		span(10, "operation.name", "chat", "request.model", "m", "system_instructions", rules, "input.messages", "["+ask+"]", "output.messages", "["+call+"]",
			"usage.input_tokens", `{"intValue": "30"}`, "usage.output_tokens", `{"intValue": 4}`, "usage.cache_read.input_tokens", `{"intValue": 20}`),
		span(20, "operation.name", "execute_tool", "tool.name", "sh", "tool.call.id", "c1", "tool.call.result", "out",
			"tool.call.arguments", `{"kvlistValue": {"values": [{"key": "a", "value": {"intValue": 1}}]}}`),
		span(30, "operation.name", "chat", "system_instructions", rules, "input.messages", "["+ask+","+call+","+result+"]", "output.messages", done),
		`{"name": "GET /", "attributes": [{"key": "http.method", "value": {"stringValue": "GET"}}]}`,
	}
	m := &Memory{}
	records := exported(t, m, spans...)
	var got []string
	for _, r := range records {
		got = append(got, told(r.Steps)+r.Detail.GetIncomplete())
		same(t, "the conversation", r.Detail.GetConversation(), records[0].Detail.GetConversation())
	}
	same(t, "steps", strings.Join(got, "\n"), "system: rules | prompt: go | reasoning: hm | tool_call sh c1: {\"a\":1}\ntool_result sh c1: out\ntext: done")
	d, steps := records[0].Detail, records[0].Steps
	same(t, "the first", fmt.Sprintln(d.GetSource(), d.GetModel(), d.GetExchange(), d.GetInputTokens(), d.GetCachedTokens(), d.GetOutputTokens(), steps[1].GetTime().GetNanos(), steps[2].GetTime().GetNanos()),
		"otlp m eee19b7ec3c1b110 30 20 4 1 10\n")
	same(t, "records of the same export, sent again", len(exported(t, m, spans...)), 0)
}

func TestSpansThatLackSomethingSaySo(t *testing.T) {
	tool := func(end int) string {
		return span(end, "operation.name", "execute_tool", "tool.name", "sh", "tool.call.result", "out")
	}
	for _, c := range []struct{ spans, steps, incomplete string }{
		{span(1, "operation.name", "chat"), "", "capture content"},
		{span(1, "operation.name", "execute_tool", "tool.name", "sh"), "tool_call sh: ", "no gen_ai.tool.call.result"},
		{span(1, "input.messages", `[{"role": "us`), `prompt: [{"role": "us`, "cut short"},
		{span(1, "prompt", `[{"role": "user", "content": "old"}]`, "completion", "older"), "prompt: old | text: older", ""},
		{tool(1) + "," + tool(2), "tool_call sh:  | tool_result sh: out", ""},
		{`{"status": {"code": 2, "message": "boom"}, "events": [{"name": "` + detailsEvent + `", "attributes": [{"key": "gen_ai.input.messages", "value": {"stringValue": "a"}}]}]}`, "prompt: a", "boom"},
	} {
		records := exported(t, &Memory{}, c.spans)
		last := records[len(records)-1]
		same(t, c.spans, told(last.Steps), c.steps)
		if got := last.Detail.GetIncomplete(); !strings.Contains(got, c.incomplete) || (got == "") != (c.incomplete == "") {
			t.Errorf("%s: incomplete is %q", c.spans, got)
		}
	}
}

func TestASpanThatWasNotRecordedIsNotRemembered(t *testing.T) {
	data, err := proto.Marshal(&tracev1.TracesData{ResourceSpans: []*tracev1.ResourceSpans{{ScopeSpans: []*tracev1.ScopeSpans{{Spans: []*tracev1.Span{{
		Attributes: []*commonv1.KeyValue{{Key: "gen_ai.prompt", Value: &commonv1.AnyValue{Value: &commonv1.AnyValue_StringValue{StringValue: "go"}}}},
	}}}}}}})
	testenv.Check(t, err)
	spans, err := ReadExport(data, false)
	testenv.Check(t, err)
	m, full := &Memory{}, errors.New("full")
	for range 2 {
		same(t, "the error", m.Span("", spans[0], func(r Record) error { return map[string]error{"prompt: go": full}[told(r.Steps)] }), full)
	}
}

func TestAnExportIsMeasuredBeforeItIsDecoded(t *testing.T) {
	wrap := func(data []byte, fields ...protowire.Number) []byte {
		for _, field := range fields {
			data = protowire.AppendBytes(protowire.AppendTag(nil, field, protowire.BytesType), data)
		}
		return data
	}
	var nested []byte
	for range maxDepth {
		nested = wrap(nested, 1, 5)
	}
	for want, data := range map[string][]byte{
		"values": wrap(bytes.Repeat(wrap(nil, 2), maxValues), 2, 1), "deep": wrap(nested, 2, 9, 2, 2, 1), "not protobuf": []byte("{}"), "32 MiB": make([]byte, MaxBytes+1),
	} {
		if _, err := ReadExport(data, false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if _, err := ReadExport([]byte(`{"resourceSpans": [`+strings.Repeat("{},", maxValues)+`{}]}`), true); !errors.Is(err, errValues) {
		t.Errorf("in JSON: %v", err)
	}
}
