package provider

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

type object = map[string]any

func encode(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

func with(base, more object) object {
	all := maps.Clone(base)
	maps.Copy(all, more)
	return all
}

// deltas cuts text as a model's tokens would, into at most 64 pieces.
func deltas(text string) (pieces []string) {
	runes := []rune(text)
	for piece := range slices.Chunk(runes, max(5, len(runes)/64+1)) {
		pieces = append(pieces, string(piece))
	}
	return pieces
}

// Whole returns it as a response that is not streamed.
func (t Turn) Whole(api string) string {
	switch api {
	case policy.AnthropicMessages:
		return encode(t.message())
	case policy.OpenAIChat:
		return encode(t.completion())
	}
	return encode(t.response())
}

// Events returns it as a stream. Chat Completions report usage only if they are asked to.
func (t Turn) Events(api string, usage bool) (events []string) {
	send := func(kind string, fields object) {
		events = append(events, fmt.Sprintf("event: %s\ndata: %s\n\n", kind, encode(with(fields, object{"type": kind, "sequence_number": len(events)}))))
	}
	switch api {
	case policy.AnthropicMessages:
		t.streamMessage(send)
	case policy.OpenAIChat:
		t.streamCompletion(func(chunk object) { events = append(events, "data: "+encode(chunk)+"\n\n") }, usage)
		events = append(events, "data: [DONE]\n\n")
	default:
		t.streamResponse(send)
	}
	return events
}

func (t Turn) stop(withCalls, without string) string {
	if len(t.Calls) > 0 {
		return withCalls
	}
	return without
}

func (t Turn) blocks() []object {
	blocks := []object{}
	if t.Reasoning != "" {
		blocks = append(blocks, object{"type": "thinking", "thinking": t.Reasoning, "signature": "c2lnbmVk"})
	}
	if t.Text != "" {
		blocks = append(blocks, object{"type": "text", "text": t.Text})
	}
	for _, c := range t.Calls {
		blocks = append(blocks, object{"type": "tool_use", "id": c.ID, "name": c.Tool, "input": json.RawMessage(c.Arguments)})
	}
	return blocks
}

func (t Turn) messageUsage(output int) object {
	written := (t.Input - t.Cached) / 2
	return object{"input_tokens": t.Input - t.Cached - written, "cache_creation_input_tokens": written, "cache_read_input_tokens": t.Cached, "output_tokens": output}
}

func (t Turn) message() object {
	return object{"id": t.ID, "type": "message", "role": "assistant", "model": Name, "content": t.blocks(), "stop_reason": t.stop("tool_use", "end_turn"), "usage": t.messageUsage(t.Output)}
}

func (t Turn) streamMessage(send func(string, object)) {
	send("message_start", object{"message": with(t.message(), object{"content": []object{}, "stop_reason": nil, "usage": t.messageUsage(1)})})
	send("ping", object{})
	for i, block := range t.blocks() {
		stream := func(empty object, kind, key, text string) {
			send("content_block_start", object{"index": i, "content_block": with(block, empty)})
			for _, piece := range deltas(text) {
				send("content_block_delta", object{"index": i, "delta": object{"type": kind, key: piece}})
			}
		}
		switch block["type"] {
		case "thinking":
			stream(object{"thinking": "", "signature": ""}, "thinking_delta", "thinking", t.Reasoning)
			send("content_block_delta", object{"index": i, "delta": object{"type": "signature_delta", "signature": block["signature"]}})
		case "text":
			stream(object{"text": ""}, "text_delta", "text", t.Text)
		default:
			stream(object{"input": object{}}, "input_json_delta", "partial_json", fmt.Sprintf("%s", block["input"]))
		}
		send("content_block_stop", object{"index": i})
	}
	send("message_delta", object{"delta": object{"stop_reason": t.stop("tool_use", "end_turn")}, "usage": object{"output_tokens": t.Output}})
	send("message_stop", object{})
}

func (t Turn) chat(kind string, choices ...object) object {
	return object{"id": t.ID, "object": kind, "created": 1, "model": Name, "choices": append([]object{}, choices...)}
}

func (t Turn) chatUsage() object {
	return object{"usage": object{
		"prompt_tokens": t.Input, "completion_tokens": t.Output, "total_tokens": t.Input + t.Output, "prompt_tokens_details": object{"cached_tokens": t.Cached},
	}}
}

func (t Turn) completion() object {
	calls := []object{}
	for _, c := range t.Calls {
		calls = append(calls, object{"id": c.ID, "type": "function", "function": object{"name": c.Tool, "arguments": c.Arguments}})
	}
	message := object{"role": "assistant", "reasoning_content": t.Reasoning, "content": t.Text, "tool_calls": calls}
	return with(t.chat("chat.completion", object{"index": 0, "message": message, "finish_reason": t.stop("tool_calls", "stop")}), t.chatUsage())
}

func (t Turn) streamCompletion(send func(object), usage bool) {
	const kind = "chat.completion.chunk"
	delta := func(fields object) { send(t.chat(kind, object{"index": 0, "delta": fields, "finish_reason": nil})) }
	delta(object{"role": "assistant", "content": ""})
	for _, piece := range deltas(t.Reasoning) {
		delta(object{"reasoning_content": piece})
	}
	for _, piece := range deltas(t.Text) {
		delta(object{"content": piece})
	}
	for i, c := range t.Calls {
		delta(object{"tool_calls": []object{{"index": i, "id": c.ID, "type": "function", "function": object{"name": c.Tool, "arguments": ""}}}})
		for _, piece := range deltas(c.Arguments) {
			delta(object{"tool_calls": []object{{"index": i, "function": object{"arguments": piece}}}})
		}
	}
	send(t.chat(kind, object{"index": 0, "delta": object{}, "finish_reason": t.stop("tool_calls", "stop")}))
	if usage {
		send(with(t.chat(kind), t.chatUsage()))
	}
}

func (t Turn) items() []object {
	items := []object{}
	if t.Reasoning != "" {
		items = append(items, object{"type": "reasoning", "id": "rs_" + t.ID, "summary": []object{{"type": "summary_text", "text": t.Reasoning}}})
	}
	if t.Text != "" {
		items = append(items, object{"type": "message", "id": "msg_" + t.ID, "role": "assistant", "status": "completed", "content": []object{outputText(t.Text)}})
	}
	for _, c := range t.Calls {
		items = append(items, object{"type": "function_call", "id": "fc_" + c.ID, "call_id": c.ID, "name": c.Tool, "arguments": c.Arguments, "status": "completed"})
	}
	return items
}

func outputText(text string) object {
	return object{"type": "output_text", "text": text, "annotations": []object{}}
}

func (t Turn) response() object {
	return object{"id": t.ID, "object": "response", "created_at": 1, "model": Name, "status": "completed", "output": t.items(), "error": nil, "usage": object{
		"input_tokens": t.Input, "output_tokens": t.Output, "total_tokens": t.Input + t.Output, "input_tokens_details": object{"cached_tokens": t.Cached},
	}}
}

func (t Turn) streamResponse(send func(string, object)) {
	send("response.created", object{"response": with(t.response(), object{"status": "in_progress", "output": []object{}, "usage": nil})})
	for i, item := range t.items() {
		at := object{"output_index": i, "item_id": item["id"], "content_index": 0, "summary_index": 0}
		stream := func(kind, text string) {
			for _, piece := range deltas(text) {
				send(kind, with(at, object{"delta": piece}))
			}
		}
		add := func(empty object) { send("response.output_item.added", with(at, object{"item": with(item, empty)})) }
		switch item["type"] {
		case "reasoning":
			add(object{"summary": []object{}})
			send("response.reasoning_summary_part.added", with(at, object{"part": object{"type": "summary_text", "text": ""}}))
			stream("response.reasoning_summary_text.delta", t.Reasoning)
		case "message":
			add(object{"content": []object{}})
			send("response.content_part.added", with(at, object{"part": outputText("")}))
			stream("response.output_text.delta", t.Text)
		default:
			add(object{"arguments": ""})
			stream("response.function_call_arguments.delta", fmt.Sprint(item["arguments"]))
		}
		send("response.output_item.done", with(at, object{"item": item}))
	}
	send("response.completed", object{"response": t.response()})
}
