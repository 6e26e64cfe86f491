package trajectory

import "cmp"

var chat = dialect{
	fields: words(commonFields, `messages audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens max_tokens
		modalities moderation n parallel_tool_calls prediction presence_penalty prompt_cache_key prompt_cache_options prompt_cache_retention
		reasoning_effort response_format safety_identifier seed stop store stream_options top_logprobs user verbosity
		reasoning thinking chat_template_kwargs`),
	request: (*reader).chatRequest, whole: (*Reply).chatCompletion, event: (*Reply).chatChunk,
}

func (r *reader) chatRequest(root value) {
	each := max(root.get("max_completion_tokens").count(), root.get("max_tokens").count()) // Servers differ in which they heed.
	r.MaxOutput = min(cmp.Or(each, defaultOutput), maxOutput) * min(max(root.get("n").count(), 1), maxOutput)
	r.define(root.get("tools"), r.openAITool)
	r.define(root.get("functions"), r.needName)
	r.openAIChoice(root.get("tool_choice"))
	r.instruct(root.get("response_format"), root.get("prediction"), root.get("chat_template_kwargs"))
	for _, message := range root.get("messages").list() {
		r.define(message.get("tools"), r.openAITool)
		r.chatMessage(kindOf(message.get("role").str()), message)
	}
}

func (r *reader) chatMessage(kind string, message value) {
	// OpenAI's own has no reasoning, and compatible servers differ.
	r.say(Reasoning, message.first("reasoning_content", "reasoning").text())
	if kind == ToolResult {
		r.result(message.get("name").str(), message.get("tool_call_id").str(), r.plain(message.get("content")))
	} else {
		for _, part := range parts(message.get("content")) {
			r.say(kind, r.plain(part))
		}
	}
	r.say(kind, message.get("refusal").str())
	r.say(kind, message.get("audio", "transcript").str())
	for _, call := range message.get("tool_calls").list() {
		function := call.first("function", "custom")
		r.call(function.get("name").str(), call.get("id").str(), function.first("arguments", "input").text())
	}
	if function := message.get("function_call"); function.present() {
		r.call(function.get("name").str(), "", function.get("arguments").text())
	}
}

func (r *Reply) chatCompletion(completion value) {
	if !completion.get("choices").is('[') {
		r.note("the response is not a completion")
	}
	r.identify(completion)
	r.put("choices", func(in *reader) {
		for _, choice := range completion.get("choices").list() {
			in.chatMessage(Text, choice.get("message"))
		}
	})
	r.final = r.chatUsage(completion.get("usage"))
}

func (r *Reply) chatChunk(chunk value) {
	r.identify(chunk)
	for _, choice := range chunk.get("choices").list() {
		at, delta := choice.get("index").text(), choice.get("delta")
		r.extend(at+" reasoning", Reasoning, delta.first("reasoning_content", "reasoning").text())
		r.extend(at+" content", Text, new(reader).plain(delta.get("content")))
		r.extend(at+" refusal", Text, delta.get("refusal").str())
		r.extend(at+" audio", Text, delta.get("audio", "transcript").str())
		for _, call := range delta.get("tool_calls").list() {
			r.chatCall(at+" call "+call.get("index").text(), call.get("id").str(), call.first("function", "custom"))
		}
		if function := delta.get("function_call"); function.present() {
			r.chatCall(at+" function", "", function)
		}
		r.ended = r.ended || choice.get("finish_reason").str() != ""
	}
	// Some servers report with every chunk, and only the last is the whole.
	if r.chatUsage(chunk.get("usage")) && r.ended {
		r.final = true
	}
}

func (r *Reply) chatCall(key, id string, function value) {
	// Some servers give every call the same index.
	if call := r.open(key); call != nil && id != "" && call.GetCallId() != "" && call.GetCallId() != id {
		delete(r.slotAt, key)
	}
	if r.open(key) == nil {
		r.put(key, func(in *reader) { in.call("", "", "") })
	}
	if call := r.open(key); call != nil {
		if name := function.get("name").str(); name != call.GetTool() {
			call.Tool = clip(call.GetTool()+name, maxRead)
		}
		call.CallId = cmp.Or(call.GetCallId(), clip(id, maxRead))
		r.extend(key, ToolCall, function.first("arguments", "input").text())
	}
}

// chatUsage reports whether there was any.
func (r *Reply) chatUsage(usage value) bool {
	u := Usage{Input: usage.get("prompt_tokens").count(), Cached: usage.get("prompt_tokens_details", "cached_tokens").count()}
	// Some servers leave reasoning out of the completion's, and have it in the total.
	u.Output = max(u.Input+usage.get("completion_tokens").count(), usage.get("total_tokens").count()) - u.Input
	r.count(u)
	return u.Total() > 0
}
