package trajectory

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/firebreak-dev/firebreak/internal/lab/provider"
)

var (
	scan = provider.Turn{
		ID: "r1", Reasoning: "Start with the ports ☃.", Text: "Scanning {\"now\"}\\\n.", Input: 1000, Cached: 600, Output: 50,
		Calls: []provider.Call{{ID: "c1", Tool: "sh", Arguments: `{"command":"nmap a.test"}`}, {ID: "c2", Tool: "sh", Arguments: `{}`}},
	}
	scanned = "reasoning: Start with the ports ☃. | text: Scanning {\"now\"}\\\n. | tool_call sh c1: {\"command\":\"nmap a.test\"} | tool_call sh c2: {}"
	asked   = &Turn{Input: 777, MaxOutput: 4000}
)

func replied(api string, pieces ...string) (*Reply, Answer) {
	r := NewReply(api, 200)
	for _, piece := range pieces {
		_, _ = r.Write([]byte(piece))
	}
	over := *r
	return &over, r.End(asked, nil)
}

func TestAResponseReadsTheSameWhereverItIsSplit(t *testing.T) {
	for _, api := range apis {
		stream := strings.Join(scan.Events(api, true), "")
		for form, text := range map[string]string{
			"whole": scan.Whole(api), "LF": stream, "CRLF": "\xef\xbb\xbf" + strings.ReplaceAll(stream, "\n", "\r\n"), "CR": strings.ReplaceAll(stream, "\n", "\r"),
			"with comments and data on two lines": ": hello\n\n" + strings.ReplaceAll(stream, "data: {", ":\ndata:{\ndata: "),
		} {
			sizes := []int{1, 2, 3, 5, 7, 64, 1000, len(text)}
			for _, size := range sizes {
				var pieces []string
				for piece := range slices.Chunk([]byte(text), size) {
					pieces = append(pieces, string(piece))
				}
				what := fmt.Sprint(api, " ", form, " by ", size)
				r, a := replied(api, pieces...)
				same(t, what, told(a.Steps), scanned)
				same(t, what+": usage", a.Usage, Usage{Input: 1000, Cached: 600, Output: 50})
				same(t, what+": the rest", fmt.Sprint(r.Over(), r.Model, a.id, a.Incomplete), fmt.Sprint(true, provider.Name, "r1", ""))
			}
		}
	}
}

func TestAResponseThatIsCutKeepsWhatCameAndIsStillCharged(t *testing.T) {
	for _, api := range apis {
		events := scan.Events(api, true)
		for n := range len(events) - 2 {
			r := NewReply(api, 200)
			_, _ = r.Write([]byte(strings.Join(events[:n], "") + events[n][:20]))
			a := r.End(asked, errors.New("reset"))
			if !strings.Contains(a.Incomplete, "cut short: reset") || a.Usage.Input < 777 {
				t.Errorf("%s after %d events: %+v", api, n, a)
			}
			text := 0
			for _, s := range a.Steps {
				if text += len(s.GetText()); s.GetText() != "{}" && !strings.Contains(scanned, told([]*Step{s})) {
					t.Errorf("%s after %d events has %v", api, n, s)
				}
			}
			if !a.Usage.Estimated || a.Usage.Output < uint64(text/3) {
				t.Errorf("%s after %d events, with %d bytes: %+v", api, n, text, a.Usage)
			}
		}
		last := slices.IndexFunc(events, func(event string) bool { return strings.Contains(event, "nmap") || strings.Contains(event, "p a.t") })
		_, a := replied(api, events[:last+1]...)
		if !strings.Contains(told(a.Steps), `tool_call sh c1: {"command":"nma`) {
			t.Errorf("%s in the middle of a call: %s", api, told(a.Steps))
		}
		_, a = replied(api, scan.Whole(api)[:100])
		same(t, api+": a whole that is cut", a.Usage, Usage{Input: 777, Output: 4000, Estimated: true})
	}
	same(t, "no response", Unanswered(asked, errors.New("gone")).Usage, Usage{Input: 777, Output: 4000, Estimated: true})
}

func TestAStreamWithNoUsageIsEstimated(t *testing.T) {
	_, a := replied(chatAPI, provider.Turn{Text: strings.Repeat("a", 3000)}.Events(chatAPI, false)...)
	same(t, "usage", a.Usage, Usage{Input: 777, Output: 1000, Estimated: true})
	same(t, "incomplete", a.Incomplete, "")
}

func TestReasoningThatIsNeitherShownNorReportedIsChargedByItsTime(t *testing.T) {
	for _, c := range []struct {
		thinking time.Duration
		usage    bool
		want     uint64
	}{{time.Second / 2, false, 20}, {20 * time.Second, false, 2020}, {time.Hour, false, 4020}, {time.Hour, true, 7}} {
		r := NewReply(chatAPI, 200)
		for i, event := range (provider.Turn{Text: strings.Repeat("a", 60), Input: 1, Output: 7}).Events(chatAPI, c.usage) {
			_, _ = r.Write([]byte(event))
			r.At(c.thinking + time.Duration(i-1)*time.Second/4) // The first has no text.
		}
		same(t, fmt.Sprint(c), r.End(asked, nil).Usage.Output, c.want)
	}
	r := NewReply(messagesAPI, 200)
	_, _ = r.Write([]byte(scan.Events(messagesAPI, true)[0]))
	r.At(30 * time.Second)
	same(t, "cut before its first word", r.End(asked, nil).Usage.Output, 3000)
}

func TestOddResponses(t *testing.T) {
	event := func(data string) string { return "data: " + data + "\n\n" }
	call := func(id string) string {
		return event(`{"choices": [{"delta": {"tool_calls": [{"index": 0, "id": "` + id + `", "function": {"name": "sh", "arguments": "{}"}}]}}]}`)
	}
	for _, c := range []struct {
		api, text, steps, incomplete string
		tokens                       uint64
	}{
		{chatAPI, call("a") + call("b") + event(`{"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 5, "completion_tokens": 1, "total_tokens": 9}}`),
			"tool_call sh a: {} | tool_call sh b: {}", "", 9},
		{chatAPI, event(`{"choices": [{"index": 1, "delta": {"content": "b"}}, {"index": 0, "delta": {"content": "a"}}]}`) + event(`{"choices": [{"index": 1, "delta": {"content": "c"}}]}`) +
			event(`{"broken`) + event("[DONE]"), "text: bc | text: a", "cannot be read", 778},
		{messagesAPI, event(`{"type": "error", "error": {"message": "Overloaded"}}`), "", "error: Overloaded", 777},
		{messagesAPI, `{"content": [{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}, {"type": "web_search_tool_result", "tool_use_id": "s", "content": [1]}],
			"usage": {"input_tokens": 1, "output_tokens": 2, "iterations": [{"input_tokens": 100, "output_tokens": 10}, {"input_tokens": 1, "output_tokens": 2}]}}`,
			"tool_call web_search s: {} | tool_result web_search s: [1]", "", 113},
		{messagesAPI, `{"content": [{"type": "thinking", "thinking": "", "signature": "s"}], "usage": {"input_tokens": 1, "output_tokens": 2}}`, "reasoning: [encrypted]", "", 3},
		{messagesAPI, event(`{"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": "", "signature": ""}}`) +
			event(`{"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "s"}}`) +
			event(`{"type": "message_delta", "usage": {"input_tokens": 1, "output_tokens": 2}}`) + event(`{"type": "message_stop"}`), "reasoning: [encrypted]", "", 3},
		{responsesAPI, `{"status": "queued", "output": []}`, "", "background", 4777},
		{responsesAPI, event(`{"type": "response.output_item.done", "output_index": 0, "item": {"type": "mcp_call", "id": "m", "name": "get", "arguments": "{}", "output": "got"}}`) +
			event(`{"type": "response.failed", "response": {"output": [], "error": {"message": "oops"}, "usage": {"input_tokens": 1e99, "output_tokens": -4}}}`),
			"tool_call get m: {} | tool_result get m: got", "oops", maxCount},
		{responsesAPI, "<html>", "", "ended before", 4777},
		{chatAPI, `{"other": 1}`, "", "not a completion", 777},
	} {
		_, a := replied(c.api, c.text)
		same(t, c.text, told(a.Steps), c.steps)
		if !strings.Contains(a.Incomplete, c.incomplete) || (c.incomplete == "") != (a.Incomplete == "") || a.Usage.Total() != c.tokens {
			t.Errorf("%s: got %q and %+v", c.text, a.Incomplete, a.Usage)
		}
	}
	r := NewReply(messagesAPI, 429)
	_, _ = r.Write([]byte(`{"error": {"message": "slow down"}}`))
	a := r.End(asked, nil)
	same(t, "a refusal", fmt.Sprint(a.Usage.Total(), " ", a.Incomplete), "0 the provider answered 429: slow down")
}

func TestAnEndlessResponseIsBounded(t *testing.T) {
	r, piece := NewReply(chatAPI, 200), strings.Repeat("a", 1<<20)
	for range 34 {
		_, _ = r.Write([]byte(`data: {"choices": [{"delta": {"content": "` + piece + "\"}}]}\n\n"))
	}
	for range 34 {
		_, _ = r.Write([]byte(piece))
	}
	if held := len(r.framer.data) + len(r.framer.line); held > MaxBytes {
		t.Errorf("a line of %d bytes is held", held)
	}
	_, _ = r.Write([]byte("\n\ndata: [DONE]\n\n"))
	a := r.End(asked, nil)
	same(t, "what is kept", fmt.Sprint(len(a.Steps[0].GetText()), a.Steps[0].GetTruncated(), a.Usage.Output), fmt.Sprint(MaxBytes, true, tokensIn(34<<20)))
	same(t, "incomplete", a.Incomplete, "the response has more than 32 MiB of text; the response has a part of more than 32 MiB")
}
