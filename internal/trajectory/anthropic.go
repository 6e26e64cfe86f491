package trajectory

import "strings"

var anthropic = dialect{
	fields: words(commonFields, `messages system max_tokens stop_sequences thinking output_config output_format cache_control compaction
		context_management diagnostics fallback_credit_token fallbacks inference_geo resumption server_timeout_minutes speed thread
		billing_policy anthropic_version anthropic_beta`),
	request: (*reader).anthropicRequest, whole: (*Reply).anthropicMessage, event: (*Reply).anthropicEvent,
}

func (r *reader) anthropicRequest(root value) {
	r.MaxOutput = root.get("max_tokens").count()
	r.previous = root.get("thread", "previous_message_id").str()
	r.held = r.previous != ""
	r.anthropicContent(System, root.get("system"))
	r.define(root.get("tools"), r.anthropicTool)
	r.instruct(root.get("output_config", "format"), root.get("output_format"), root.get("context_management"), root.get("compaction"))
	for _, fallback := range parts(root.get("fallbacks")) {
		r.anthropicFallback(fallback)
	}
	for _, message := range root.get("messages").list() {
		r.anthropicContent(kindOf(message.get("role").str()), message.get("content"))
	}
}

var fallbackFields = words("model max_tokens thinking output_config speed")

// anthropicFallback is for a model that answers if the first does not. A gateway may let it replace any field.
func (r *reader) anthropicFallback(fallback value) {
	if !fallback.is('{') {
		r.useModel(fallback.str())
		return
	}
	r.onlyFields(fallback, fallbackFields)
	r.useModel(fallback.get("model").str())
	r.instruct(fallback.get("output_config", "format"))
	r.MaxOutput = max(r.MaxOutput, fallback.get("max_tokens").count())
}

func (r *reader) anthropicContent(kind string, content value) {
	for _, block := range parts(content) {
		if !block.is('{') {
			r.say(kind, block.str())
			continue
		}
		switch is := block.kind(); {
		case is == "thinking" && (block.get("thinking").str() != "" || block.get("signature").str() == ""):
			r.say(Reasoning, block.get("thinking").str())
		case is == "thinking" || is == "redacted_thinking":
			r.say(Reasoning, encrypted)
		case is == "tool_use" || is == "server_tool_use" || is == "mcp_tool_use":
			r.call(block.get("name").str(), block.get("id").str(), block.get("input").text())
		case is == "tool_result":
			text := r.plain(block.get("content"))
			if block.get("is_error").set() {
				text = "[error] " + text
			}
			r.result("", block.get("tool_use_id").str(), text)
		case strings.HasSuffix(is, "_tool_result"): // That of a tool which the provider ran.
			r.result("", block.get("tool_use_id").str(), r.verbatim(block.get("content")))
		case is == "compaction":
			r.say(kind, block.get("content").str())
			for _, change := range block.get("tool_changes").list() {
				r.anthropicChange(change)
			}
		case is == "tool_addition" || is == "tool_removal":
			r.anthropicChange(block)
		case is == "fallback":
			r.say(System, r.verbatim(block))
		default:
			r.say(kind, r.plain(block))
		}
	}
}

// anthropicChange is for tools that come or go in the middle of a conversation.
func (r *reader) anthropicChange(change value) {
	switch tool := change.get("tool"); {
	case change.kind() == "tool_removal" || tool.kind() == "tool_reference":
	case tool.kind() == "tool_definition":
		r.anthropicTool(tool.get("definition"))
	default:
		r.use(tool.kind())
	}
	r.say(System, change.text())
}

func (r *Reply) anthropicMessage(message value) {
	if !message.get("content").is('[') {
		r.note("the response is not a message")
	}
	r.anthropicStart(message)
	r.final = message.get("usage", "output_tokens").present()
}

func (r *Reply) anthropicStart(message value) {
	r.identify(message)
	r.put("message", func(in *reader) { in.anthropicContent(Text, message.get("content")) })
	r.anthropicUsage(message.get("usage"))
}

func (r *Reply) anthropicEvent(event value) {
	block := event.get("index").text()
	switch delta := event.get("delta"); event.kind() {
	case "message_start":
		r.anthropicStart(event.get("message"))
	case "content_block_start":
		r.put(block, func(in *reader) { in.anthropicContent(Text, event.get("content_block")) })
	case "content_block_delta":
		switch kind := delta.kind(); kind {
		case "text_delta", "compaction_delta":
			r.extend(block, Text, delta.first("text", "content").str())
		case "thinking_delta":
			r.extend(block, Reasoning, delta.get("thinking").str())
		case "input_json_delta":
			r.extend(block, ToolCall, delta.get("partial_json").str())
		case "signature_delta":
			if r.open(block) == nil { // None of the thinking was shown.
				r.put(block, func(in *reader) { in.say(Reasoning, encrypted) })
			}
		case "citations_delta":
		default:
			r.note("the stream has a delta of the unknown type %.60q", kind)
		}
	case "message_delta":
		r.anthropicUsage(event.get("usage"))
		r.final = r.final || event.get("usage", "output_tokens").present()
	case "message_stop":
		r.ended, r.over = true, true
	}
}

// anthropicUsage takes counts that are cumulative, and whose input leaves out the cache.
func (r *Reply) anthropicUsage(usage value) {
	read := func(v value) Usage {
		cached := v.get("cache_read_input_tokens").count()
		return Usage{Input: v.get("input_tokens").count() + v.get("cache_creation_input_tokens").count() + cached, Output: v.get("output_tokens").count(), Cached: cached}
	}
	total, parts := read(usage), Usage{}
	// The totals leave out a compaction, and what other models did.
	for _, iteration := range usage.get("iterations").list() {
		u := read(iteration)
		parts = Usage{Input: parts.Input + u.Input, Output: parts.Output + u.Output, Cached: parts.Cached + u.Cached}
	}
	r.count(total)
	r.count(parts)
}
