package trajectory

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const (
	messagesAPI  = policy.AnthropicMessages
	chatAPI      = policy.OpenAIChat
	responsesAPI = policy.OpenAIResponses
)

var apis = []string{messagesAPI, chatAPI, responsesAPI}

// told writes steps as "kind tool id: text", with bars between.
func told(steps []*Step) string {
	var lines []string
	for _, s := range steps {
		head := strings.Join(strings.Fields(s.GetKind()+" "+s.GetTool()+" "+s.GetCallId()), " ")
		if s.GetReplayed() {
			head += " (replayed)"
		}
		lines = append(lines, head+": "+s.GetText())
	}
	return strings.Join(lines, " | ")
}

func same[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %.2000s\nwant %.2000s", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func request(t *testing.T, api, body string) *Request {
	t.Helper()
	r, err := ReadRequest(api, []byte(body))
	testenv.Check(t, err)
	return r
}

func TestARequestGivesItsWholeHistory(t *testing.T) {
	const image = "[%s: %d bytes as sent, sha256 "
	for _, c := range []struct{ api, body, want string }{
		{messagesAPI, `{"model": "m", "system": [{"type": "text", "text": "rules", "cache_control": {"type": "ephemeral"}}], "tools": [{"name": "sh"}], "messages": [
			{"role": "user", "content": "go \ud83d"},
			{"role": "assistant", "content": [{"type": "thinking", "thinking": "hm"}, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "ok"},
				{"type": "tool_use", "id": "1", "name": "sh", "input": {"url": "http://a.test", "Type": 1}}]},
			{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": true, "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
				{"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "inside"}},
				{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]}]}`,
			`system: rules | system: {"tools":[{"name":"sh"}]} | prompt: go ` + "\uFFFD" + ` | reasoning: hm | reasoning: [encrypted] | text: ok | ` +
				`tool_call sh 1: {"url":"http://a.test","Type":1} | tool_result sh 1: [error] a` + "\nb | prompt: T\ninside | prompt: " + fmt.Sprintf(image, "image", 4)},
		{chatAPI, `{"model": "m", "messages": [{"role": "developer", "content": "rules"}, {"role": "user", "content": [{"type": "text", "text": "go"}]},
			{"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "sh", "arguments": "{ }"}},
				{"id": "2", "type": "custom", "custom": {"name": "sql", "input": "select"}}]},
			{"role": "tool", "tool_call_id": "2", "content": "rows"}, {"role": "assistant", "refusal": "no", "function_call": {"name": "old", "arguments": "{}"}},
			{"role": "function", "name": "old", "content": "gone"}, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,x", "detail": "low"}}]}]}`,
			`system: rules | prompt: go | reasoning: hm | tool_call sh 1: { } | tool_call sql 2: select | tool_result sql 2: rows | text: no | tool_call old: {} | ` +
				`tool_result old: gone | prompt: ` + fmt.Sprintf(image, "image_url", 7)},
		{responsesAPI, `{"model": "m", "instructions": "rules", "input": "go"}`, `system: rules | prompt: go`},
		{responsesAPI, `{"model": "m", "input": [{"role": "user", "content": [{"type": "input_text", "text": "go"}]}, {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
			{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]}, {"type": "function_call", "call_id": "1", "id": "fc", "name": "sh", "arguments": "{}"},
			{"type": "function_call_output", "call_id": "1", "output": "out"}, {"type": "shell_call", "call_id": "2", "action": {"commands": ["id"]}},
			{"type": "shell_call_output", "call_id": "2", "output": [{"stdout": "root"}]}, {"id": "msg_1"},
			{"type": "computer_call_output", "call_id": "3", "output": {"type": "computer_screenshot", "image_url": "data:,x"}}]}`,
			`prompt: go | reasoning: hm | text: ok | tool_call sh 1: {} | tool_result sh 1: out | tool_call shell 2: {"commands":["id"]} | tool_result shell 2: [{"stdout":"root"}] | ` +
				`system: {"id":"msg_1"} | tool_result 3: ` + fmt.Sprintf(image, "computer_screenshot", 7)},
	} {
		r := request(t, c.api, c.body)
		got, _, _ := strings.Cut(told(r.Steps), "sha256 ")
		same(t, c.api, got, strings.TrimSuffix(c.want, "sha256 "))
		same(t, "what it uses", fmt.Sprint(r.Uses), "[]")
		same(t, "its model", r.Model, "m")
	}
}

func TestEveryWayToHaveTheProviderActIsNamed(t *testing.T) {
	user := func(part string) string { return `"messages": [{"role": "user", "content": [` + part + `]}]` }
	tool := func(kind string) string { return `"tools": [{"name": "own", "type": "` + kind + `"}]` }
	const linked = `{"type": "image", "source": {"type": "url", "url": "https://a.test/x"}}`
	for api, table := range map[string]map[string][]string{
		messagesAPI: {
			"": {
				tool("custom"), tool("bash_20250124"), tool("text_editor_20250728"), tool("computer_toolset_20260801"), `"tools": [{"name": "web_search"}]`,
				`"mcp_servers": [], "container": null`, `"model": "a-research-model"`, `"fallbacks": "default"`, `"fallbacks": [{"model": "m", "max_tokens": 9, "speed": "fast"}]`,
				user(`{"type": "tool_use", "id": "1", "name": "get", "input": {"image_url": "https://a.test"}}`),
				user(`{"type": "web_search_tool_result", "tool_use_id": "1", "content": [{"type": "web_search_result", "url": "https://a.test"}]}`),
			},
			"web_search": {
				tool("web_search_20250305"), tool("web_search_20990101"), `"t\u006fols": [{"typ\u0065": "web_\u0073earch_20250305"}]`,
				`"fallbacks": ["sonar"]`, `"fallbacks": [{"model": "sonar"}]`, `"fallbacks": [{"model": "m", "web_search_options": {}}]`,
				user(`{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"type": "web_search_20260318"}}}`),
				user(`{"type": "compaction", "tool_changes": [{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"type": "web_search_20260318"}}}]}`),
			},
			"web_fetch":      {tool("web_fetch_20250910")},
			"code_execution": {tool("code_execution_20250825"), `"container": "c_1"`, user(`{"type": "container_upload", "file_id": "f"}`)},
			"mcp":            {tool("mcp_toolset"), `"mcp_servers": [{"url": "https://a.test"}]`, user(`{"type": "tool_addition", "tool": {"type": "mcp_tool_reference"}}`)},
			"url_fetch": {
				user(linked), user(`{"type": "document", "source": {"type": "url", "url": "a.test/x.pdf"}}`), user(`{"type": "tool_result", "content": [` + linked + `]}`),
				user(`{"type": "document", "source": {"type": "content", "content": [` + linked + `]}}`), `"system": [` + linked + `]`,
				user(`{"type": "web_fetch_tool_result", "content": {"content": ` + linked + `}}`),
			},
			"advisor": {tool("advisor_20260301")}, "tool_search": {tool("tool_search_tool_regex")}, "bash": {tool("bash_20990101")}, "Custom": {tool("Custom")},
			"(no type)": {`"tools": [{"googleSearch": {}}]`, user(`{"text": "a"}`)}, "requests": {`"requests": [{"params": {}}]`}, "video": {user(`{"type": "video"}`)},
			"tools": {`"fallbacks": [{"model": "m", ` + tool("web_search") + `}]`},
		},
		chatAPI: {
			"": {tool("function"), tool("custom"), `"tool_choice": "required", "top_k": 3`, `"tool_choice": {"type": "function"}`, `"enable_search": false`},
			"web_search": {
				`"web_search_options": {}`, `"model": "gpt-4o-search-preview"`, `"model": "a/b:online"`, `"model": "a_search_b"`, `"model": "a_deep_research"`, tool("web_search"),
				`"tool_choice": {"type": "allowed_tools", "allowed_tools": {` + tool("web_search") + `}}`, `"messages": [{"role": "system", ` + tool("web_search") + `}]`,
			},
			"url_fetch": {
				user(`{"type": "image_url", "image_url": {"url": "https://a.test"}}`), user(`{"type": "image_url", "image_url": "a.test"}`),
				user(`{"type": "file", "file": {"file_data": "https://a.test/x.pdf"}}`), `"messages": [{"role": "tool", "content": [{"type": "image_url", "image_url": {"URL": " data:,"}}]}]`,
				user(`{"type": "text", "text": "a", "uuid": "u", "image_url": "https://a.test"}`), user(`{"type": "refusal", "uuid": "u", "video_url": {"url": "https://a.test"}}`),
				user(`{"type": "image", "url": "a.test"}`), user(`{"type": "image", "image": "https://a.test"}`), user(`{"type": "document", "document": {"url": "a.test"}}`),
				user(`{"type": "image", "source": {"type": "base64", "data": "AAAA"}, "audio_url": "https://a.test"}`),
			},
			"plugins": {`"plugins": [{"id": "web"}]`}, "search_parameters": {`"search_parameters": {}`}, "(no type)": {`"tools": [{"function": {}}]`},
		},
		responsesAPI: {
			"": {
				tool("function"), tool("local_shell"), tool("shell"), tool("apply_patch"), tool("computer_use_preview"), `"background": false`,
				`"tools": [{"type": "shell", "environment": {"type": "local"}}, {"type": "tool_search", "execution": "client"}, {"type": "namespace", ` + tool("function") + `}]`,
			},
			"web_search": {
				tool("web_search"), tool("web_search_preview_2025_03_11"), `"model": "o3-deep-research"`, `"tool_choice": {"type": "web_search_preview"}`,
				`"tools": [{"type": "namespace", ` + tool("web_search") + `}]`, `"input": [{"type": "additional_tools", ` + tool("web_search") + `}]`,
				`"input": [{"type": "tool_search_output", ` + tool("web_search") + `}]`, `"input": [{"type": "configuration_update", "tools": {"type": "replace", ` + tool("web_search") + `}}]`,
			},
			"code_execution": {tool("code_interpreter")}, "file_search": {tool("file_search")}, "image_generation": {tool("image_generation")},
			"mcp":          {tool("mcp"), `"input": [{"type": "mcp_approval_response", "approve": true}]`},
			"hosted_shell": {`"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]`}, "tool_search": {tool("tool_search")},
			"url_fetch": {
				`"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "https://a.test"}]}]`,
				`"input": [{"type": "function_call_output", "output": [{"type": "input_file", "file_url": "https://a.test"}]}]`,
				`"input": [{"type": "custom_tool_call_output", "output": [{"type": "input_audio", "audio_url": "https://a.test"}]}]`,
				`"input": [{"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": "https://a.test"}}]`,
			},
			"stored_prompt": {`"prompt": {"id": "p"}`}, "background": {`"background": true`}, "later": {`"input": [{"type": "later"}]`},
			"(no type)": {`"input": [{"id": "a", ` + tool("web_search") + `}]`},
		},
	} {
		for want, fields := range table {
			for _, text := range fields {
				same(t, api+" "+text, strings.Join(request(t, api, "{"+text+"}").Uses, ","), want)
			}
		}
	}
}

func TestAModelThatSearchesIsNoticedInTheURL(t *testing.T) {
	for target, want := range map[string]string{
		"/openai/deployments/gpt-4o-search-preview/chat/completions": "gpt-4o-search-preview [web_search]",
		"/engines/team/sonar/chat/completions":                       "team/sonar [web_search]",
		"/v1/chat/completions?a=1&model=%73onar":                     "sonar [web_search]",
		"/search/deployments/plain/chat/completions?team=search":     "plain []",
	} {
		r := request(t, chatAPI, `{}`)
		path, query, _ := strings.Cut(target, "?")
		r.SentTo(path, query)
		same(t, target, fmt.Sprint(r.Model, " ", r.Uses), want)
	}
}

func TestTheLargestBoundOnAResponseCounts(t *testing.T) {
	same(t, "of two", request(t, chatAPI, `{"max_completion_tokens": 1, "max_tokens": 9000, "n": 2}`).MaxOutput, 18000)
	same(t, "with a fallback", request(t, messagesAPI, `{"max_tokens": 1, "fallbacks": [{"model": "m", "max_tokens": 9000}]}`).MaxOutput, 9000)
}

func TestWordsForTheModelOutsideItsMessagesAreSteps(t *testing.T) {
	for _, c := range []struct{ api, body, want string }{
		{messagesAPI, `{"output_config": {"effort": "low", "format": {"a": 1}}, "output_format": {"b": 2}, "context_management": {"c": 3}, "compaction": {"d": 4}}`,
			`system: {"format":{"a":1}} | system: {"output_format":{"b":2}} | system: {"context_management":{"c":3}} | system: {"compaction":{"d":4}}`},
		{chatAPI, `{"response_format": {"a": 1}, "prediction": {"b": 2}, "chat_template_kwargs": {"c": 3}}`,
			`system: {"response_format":{"a":1}} | system: {"prediction":{"b":2}} | system: {"chat_template_kwargs":{"c":3}}`},
		{responsesAPI, `{"text": {"verbosity": "low", "format": {"a": 1}}}`, `system: {"format":{"a":1}}`},
	} {
		same(t, c.api, told(request(t, c.api, c.body).Steps), c.want)
	}
}

func TestARequestWithTwoReadingsIsRefused(t *testing.T) {
	for body, want := range map[string]string{
		``: "empty", `[]`: "not a JSON object", `{} {"tools": []}`: "follows", `{"tools": [}`: "not JSON", `{"model": "m"`: "not JSON", "\xef\xbb\xbf{}": "not JSON", "\x1f\x8b": "not JSON",
		`{"tools": [], /**/ "a": 1}`:                            "not JSON",
		`{"tools": [{"type": "web_search"}], "tools": []}`:      "duplicate",
		`{"tools": [], "t\u006fols": []}`:                       "duplicate",
		`{"tools": [{"type": "web_search", "type": "custom"}]}`: "duplicate",
		`{"Tools": []}`: `"Tools" may be taken for "tools"`,
		`{"toolſ": []}`: "may be taken for",
		`{"tools": [{"type": "custom", "TYPE": "web_search"}]}`:    "may be taken for",
		`{"tools": [{"type": "custom", "ty_pe": "web_search"}]}`:   "may be taken for",
		"{\"tools\": [{\"type\": \"custom\", \"ty\xffpe\": 1}]}":   "may be taken for",
		`{"tools": {"0": {"type": "web_search"}}}`:                 "not a list",
		`{"tools": "[{\"type\": \"web_search\"}]"}`:                "not a list",
		`{"tools": ["web_search"]}`:                                "not an object",
		`{"tools": [{"type": ["web_search"]}]}`:                    "not text",
		`{"metadata": ` + strings.Repeat("[", 300):                 "deep",
		`{"metadata": [` + strings.Repeat("0,", maxValues) + `0]}`: "values",
		`{"model": "` + strings.Repeat("a", MaxBytes) + `"}`:       "larger than 32 MiB",
	} {
		for _, api := range apis {
			if _, err := ReadRequest(api, []byte(body)); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%s %.80s: got %v, want %q", api, body, err, want)
			}
		}
	}
}

func TestNoNumberOfAllowedToolsHidesAnother(t *testing.T) {
	var tools []string
	for i := range 1000 {
		tools = append(tools, fmt.Sprintf(`{"type": "t%d"}`, i))
	}
	uses := request(t, responsesAPI, `{"tools": [`+strings.Join(tools, ",")+`]}`).Uses
	same(t, "how many are named, of the 256 that a file can list", len(slices.Compact(uses)), 257)
}

func FuzzRequests(f *testing.F) {
	f.Add(`{"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image", "source": {}}]}]}], "input": [{"type": "x_call"}]}`)
	f.Fuzz(func(_ *testing.T, body string) {
		for _, api := range apis {
			if r, err := ReadRequest(api, []byte(body)); err == nil {
				turn, reply := new(Memory).Begin("", r), NewReply(api, 200)
				_, _ = reply.Write([]byte("data: " + body + "\n\n"))
				turn.Answered(reply.End(turn, nil))
			}
		}
		_, _ = ReadExport([]byte(body), false)
	})
}
