package trajectory

import (
	"cmp"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	commonv1 "go.opentelemetry.io/proto/otlp/common/v1"
	tracev1 "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const (
	// SandboxAttribute, on a span or its resource, is how a harness says whose timeline it belongs on.
	SandboxAttribute = "firebreak.sandbox"
	// detailsEvent is where the conventions put content that is kept out of the span's own attributes.
	detailsEvent = "gen_ai.client.inference.operation.details"
)

// A Span is one that follows the GenAI conventions.
type Span struct {
	// Sandbox is the one that it claims.
	Sandbox string

	span       *tracev1.Span
	attributes map[string]*commonv1.AnyValue
}

// spansOf picks the Spans out of an export, in the order in which they ended. That puts an agent's span after
// those of its work, which have the same messages.
func spansOf(export *tracev1.TracesData) (spans []Span) {
	for _, resource := range export.GetResourceSpans() {
		sandbox := ""
		for _, pair := range resource.GetResource().GetAttributes() {
			if pair.GetKey() == SandboxAttribute {
				sandbox = clip(pair.GetValue().GetStringValue(), maxName)
			}
		}
		for _, scope := range resource.GetScopeSpans() {
			for _, span := range scope.GetSpans() {
				s := Span{Sandbox: sandbox, span: span, attributes: map[string]*commonv1.AnyValue{}}
				for _, event := range span.GetEvents() {
					if event.GetName() == detailsEvent {
						s.take(event.GetAttributes())
					}
				}
				if s.take(span.GetAttributes()); len(s.attributes) > 0 {
					spans = append(spans, s)
				}
			}
		}
	}
	slices.SortStableFunc(spans, func(a, b Span) int { return cmp.Compare(a.span.GetEndTimeUnixNano(), b.span.GetEndTimeUnixNano()) })
	return spans
}

func (s *Span) take(pairs []*commonv1.KeyValue) {
	for _, pair := range pairs {
		if key, ok := strings.CutPrefix(pair.GetKey(), "gen_ai."); ok {
			s.attributes[key] = pair.GetValue()
		} else if pair.GetKey() == SandboxAttribute {
			s.Sandbox = pair.GetValue().GetStringValue()
		}
	}
}

// text returns the first of some attributes that it has. The conventions let one be a structure, or that as JSON.
func (s Span) text(keys ...string) string {
	for _, key := range keys {
		switch v := natural(s.attributes[key]).(type) {
		case nil:
		case string:
			return v
		default:
			var out strings.Builder
			encoder := json.NewEncoder(&out)
			encoder.SetEscapeHTML(false)
			if encoder.Encode(v) != nil { // It has a number that JSON lacks.
				return fmt.Sprint(v)
			}
			return strings.TrimSpace(out.String())
		}
	}
	return ""
}

func natural(v *commonv1.AnyValue) any {
	switch v := v.GetValue().(type) {
	case *commonv1.AnyValue_StringValue:
		return v.StringValue
	case *commonv1.AnyValue_BoolValue:
		return v.BoolValue
	case *commonv1.AnyValue_IntValue:
		return v.IntValue
	case *commonv1.AnyValue_DoubleValue:
		return v.DoubleValue
	case *commonv1.AnyValue_BytesValue:
		return v.BytesValue
	case *commonv1.AnyValue_ArrayValue:
		items := []any{}
		for _, item := range v.ArrayValue.GetValues() {
			items = append(items, natural(item))
		}
		return items
	case *commonv1.AnyValue_KvlistValue:
		pairs := map[string]any{}
		for _, pair := range v.KvlistValue.GetValues() {
			pairs[pair.GetKey()] = natural(pair.GetValue())
		}
		return pairs
	}
	return nil
}

func (s Span) count(keys ...string) uint64 { return value{raw: []byte(s.text(keys...))}.count() }

// A spanReader keeps why steps may be missing.
type spanReader struct {
	reader
	Span
	notes []string
}

// read passes on an attribute that should be a list. If it is not, it is kept as one step.
func (r *spanReader) read(kind string, each func(value), keys ...string) {
	text := r.text(keys...)
	if list, err := parse([]byte(text), false); err == nil && list.is('[') {
		for _, item := range list.items {
			each(item)
		}
		return
	}
	// An SDK cuts an attribute that is over its limit.
	if r.say(kind, text); strings.HasPrefix(text, "[") {
		r.notes = append(r.notes, "gen_ai."+keys[0]+" is cut short or is not JSON, and is kept as text")
	}
}

func (r *spanReader) messages(otherwise string, keys ...string) {
	r.read(otherwise, func(message value) {
		kind := otherwise
		if role := message.get("role").str(); role != "" {
			kind = kindOf(role)
		}
		if !message.get("parts").present() { // Before the conventions had parts, messages were OpenAI's.
			r.chatMessage(kind, message)
		}
		for _, part := range message.get("parts").list() {
			r.part(kind, part)
		}
	}, keys...)
}

func (r *spanReader) part(kind string, part value) {
	switch is := part.kind(); is {
	case "text":
		r.say(kind, part.get("content").text())
	case "reasoning":
		r.say(Reasoning, part.get("content").text())
	case "tool_call", "server_tool_call":
		r.call(part.get("name").str(), part.get("id").str(), part.first("arguments", is).text())
	case "tool_call_response", "server_tool_call_response":
		r.result("", part.get("id").str(), part.first("response", "result", is).text())
	case "blob":
		content := part.get("content")
		content.name = "data"
		r.say(kind, r.attachment(is, content))
	default:
		r.say(kind, part.text())
	}
}

// stamp takes the steps that have been read, as of a time.
func (r *spanReader) stamp(nanos uint64) (steps []*Step) {
	steps, r.Steps = r.Steps, nil
	for _, s := range steps {
		if at := int64(nanos); at > 0 {
			s.Time = timestamppb.New(time.Unix(0, at))
		}
	}
	return steps
}

// Span gives record what is new in a span, unless that is nothing. If record fails, nothing is remembered.
func (m *Memory) Span(scope string, s Span, record func(Record) error) error {
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(s.span)
	whole := digestOf(scope, "span", string(encoded))
	if m.knows(whole) { // Its exporter has sent it again.
		return nil
	}
	r, operation := &spanReader{Span: s}, s.text("operation.name")
	var given, made []*Step
	if tool, id := s.text("tool.name"), s.text("tool.call.id"); operation == "execute_tool" {
		r.call(tool, id, s.text("tool.call.arguments"))
		given = r.stamp(s.span.GetStartTimeUnixNano())
		if s.attributes["tool.call.result"] != nil {
			r.result(tool, id, s.text("tool.call.result"))
		} else {
			r.notes = append(r.notes, "the span has no gen_ai.tool.call.result")
		}
		if made = r.stamp(s.span.GetEndTimeUnixNano()); id == "" { // Nothing tells it from an earlier call of the same.
			given, made = nil, append(given, made...)
		}
	} else {
		r.read(System, func(part value) { r.part(System, part) }, "system_instructions")
		if tools := s.text("tool.definitions"); tools != "" {
			r.say(System, `{"tools":`+tools+"}")
		}
		r.messages(Prompt, "input.messages", "prompt")
		given = r.stamp(s.span.GetStartTimeUnixNano())
		r.messages(Text, "output.messages", "completion")
		made = r.stamp(s.span.GetEndTimeUnixNano())
		if len(given)+len(made) == 0 && slices.Contains([]string{"", "chat", "generate_content", "text_completion"}, operation) {
			r.notes = append(r.notes, "the span has no gen_ai.input.messages or gen_ai.output.messages; have its instrumentation capture content")
		}
	}
	if strings.HasPrefix(operation, "invoke_") { // Its output is that of its last call to a model.
		given, made = append(given, made...), nil
	}
	if status := s.span.GetStatus(); status.GetCode() == tracev1.Status_STATUS_CODE_ERROR {
		r.notes = append(r.notes, "the span ended in an error: "+strconv.Quote(clip(status.GetMessage(), maxRead)))
	}
	nameResults(slices.Concat(given, made))

	turn := m.Begin(scope, &Request{Steps: given, conversation: s.text("conversation.id"), reported: true})
	if strings.HasPrefix(operation, "invoke_") {
		turn.Rewritten = false
	}
	answer := Answer{Steps: slices.Concat(turn.Steps, made), Incomplete: strings.Join(r.notes, "; "), Usage: Usage{
		Input: s.count("usage.input_tokens", "usage.prompt_tokens"), Output: s.count("usage.output_tokens", "usage.completion_tokens"),
		Cached: s.count("usage.cache_read.input_tokens"),
	}}
	if len(answer.Steps) > 0 || answer.Usage.Total() > 0 || answer.Incomplete != "" {
		if err := record(RecordOf(&firebreakv1.TrajectoryDetail{
			Source: FromOTLP, Model: s.text("response.model", "request.model"), Conversation: turn.Conversation,
			Exchange: hex.EncodeToString(s.span.GetSpanId()), Rewritten: turn.Rewritten,
		}, answer)); err != nil {
			return err
		}
	}
	turn.Recorded()
	turn.Answered(Answer{Steps: made})
	m.learn(nil, whole)
	return nil
}
