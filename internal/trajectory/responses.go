package trajectory

import (
	"cmp"
	"strconv"
	"strings"
)

var responses = dialect{
	fields: words(commonFields, `input instructions access_programs context_management conversation image include max_output_tokens
		max_tool_calls moderation parallel_tool_calls personality previous_response_id prompt_cache_key prompt_cache_options
		prompt_cache_retention reasoning safety_identifier storage_routing store stream_options text top_logprobs truncation user client_metadata`),
	request: (*reader).responsesRequest, whole: (*Reply).response, event: (*Reply).responsesEvent,
}

func (r *reader) responsesRequest(root value) {
	r.MaxOutput = root.get("max_output_tokens").count()
	conversation := root.get("conversation")
	if conversation.is('{') {
		conversation = conversation.get("id")
	}
	r.conversation, r.previous = conversation.str(), root.get("previous_response_id").str()
	r.held = r.conversation != "" || r.previous != ""
	r.say(System, root.get("instructions").str())
	if prompt := root.get("prompt"); prompt.present() {
		r.say(System, `{"prompt":`+r.verbatim(prompt)+"}")
	}
	r.define(root.get("tools"), r.openAITool)
	r.openAIChoice(root.get("tool_choice"))
	r.instruct(root.get("text", "format"))
	for _, item := range parts(root.get("input")) {
		r.responsesItem(item)
	}
}

func (r *reader) responsesItem(item value) {
	if !item.is('{') {
		r.say(Prompt, item.str())
		return
	}
	id := item.first("call_id", "id").str()
	switch kind := item.kind(); {
	case kind == "message" || (kind == "" && item.first("role", "content").present()):
		for _, part := range parts(item.get("content")) {
			r.say(kindOf(item.get("role").str()), r.plain(part))
		}
	case kind == "reasoning":
		r.say(Reasoning, cmp.Or(strings.Trim(r.plain(item.get("summary"))+"\n"+r.plain(item.get("content")), "\n"), encrypted))
	case kind == "mcp_approval_response":
		r.use(remoteMCP)
		r.say(Prompt, item.text())
	case kind == "additional_tools" || kind == "tool_search_output":
		r.define(item.get("tools"), r.openAITool)
	case kind == "configuration_update":
		r.responsesUpdate(item.get("tools"))
		r.say(System, item.text())
	case kind == "shell_call_output" || kind == "program_output":
		r.result("", id, r.verbatim(item.first("output", "result")))
	case strings.HasSuffix(kind, "_call_output"):
		r.result(item.get("name").str(), id, r.plain(item.get("output")))
	case strings.HasSuffix(kind, "_call") || kind == "program" || kind == "mcp_approval_request":
		tool := cmp.Or(item.get("name").str(), strings.TrimSuffix(kind, "_call"))
		r.call(tool, id, item.first("arguments", "input", "action", "actions", "operation", "code", "queries", "revised_prompt").text())
		if output := item.first("output", "outputs", "results", "error"); output.present() { // The provider ran it.
			r.result(tool, id, output.text())
		}
	case kind == "compaction":
		r.say(Reasoning, encrypted)
	case (kind == "" && len(item.items) <= 2 && id != "" && !item.get("tools").present()) || kind == "item_reference" || kind == "mcp_list_tools" || kind == "compaction_trigger" || kind == "reasoning_deadline" || kind == "current_time_reminder":
		r.say(System, r.verbatim(item))
	default:
		r.use(kind)
		r.say(System, r.verbatim(item))
	}
}

// responsesUpdate takes every object in a list of a change for a tool, whatever is to be done with it.
func (r *reader) responsesUpdate(change value) {
	if change.is('"') {
		change.expect('{', "an object")
	}
	for _, item := range change.items {
		if item.is('{') && change.is('[') {
			r.openAITool(item)
		} else if !item.is('"') {
			r.responsesUpdate(item)
		}
	}
}

func (r *Reply) response(response value) {
	r.identify(response)
	output := response.get("output")
	if !output.is('[') && !r.streamed {
		r.note("the response has no output")
	}
	for i, item := range output.list() {
		r.put(strconv.Itoa(i), func(in *reader) { in.responsesItem(item) })
	}
	usage := response.get("usage")
	u := Usage{Input: usage.get("input_tokens").count(), Output: usage.get("output_tokens").count(), Cached: usage.get("input_tokens_details", "cached_tokens").count()}
	r.count(u)
	r.final = u.Total() > 0
	if status := response.get("status").str(); status == "queued" || status == "in_progress" {
		r.note("the response goes on in the background")
		r.unseen = true
	}
	r.failed(response.get("error"))
}

func (r *Reply) responsesEvent(event value) {
	item, delta := event.get("output_index").text(), event.get("delta")
	switch event.kind() {
	case "response.created":
		r.identify(event.get("response"))
	case "response.output_item.added":
		if strings.HasSuffix(event.get("item").kind(), "_call") {
			r.put(item, func(in *reader) { in.responsesItem(event.get("item")) })
		}
	case "response.output_item.done":
		r.put(item, func(in *reader) { in.responsesItem(event.get("item")) })
	case "response.output_text.delta", "response.refusal.delta", "response.audio.transcript.delta":
		r.extend(item, Text, delta.str())
	case "response.reasoning_summary_text.delta", "response.reasoning_text.delta":
		r.extend(item, Reasoning, delta.str())
	case "response.function_call_arguments.delta", "response.custom_tool_call_input.delta", "response.mcp_call_arguments.delta",
		"response.code_interpreter_call_code.delta", "response.shell_call_command.delta":
		r.extend(item, ToolCall, delta.str())
	case "response.completed", "response.incomplete", "response.failed":
		r.response(event.get("response"))
		r.ended, r.over = true, true
	}
}
