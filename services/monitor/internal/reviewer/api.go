package reviewer

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

const oldLimit, newLimit = "max_tokens", "max_completion_tokens"

// callOf writes a request of Anthropic's Messages or OpenAI's Chat Completions. It offers no tool, and asks for
// nothing that only some compatible servers have.
func callOf(r *firebreakv1.Reviewer, key string, p prompt, old bool) (http.Header, []byte, error) {
	type message struct {
		Role    string `json:"role"`
		Content string `json:"content"`
	}
	header, call := http.Header{}, map[string]any{"model": r.GetModel()}
	keyHeader, keyValue, limit := "Authorization", "Bearer "+key, newLimit
	if r.GetApi() == "anthropic" {
		keyHeader, keyValue, old = "X-Api-Key", key, true
		header.Set("Anthropic-Version", "2023-06-01")
		call["system"], call["messages"] = p.system, []message{{"user", p.user}}
	} else {
		call["messages"] = []message{{"system", p.system}, {"user", p.user}}
	}
	if old {
		limit = oldLimit
	}
	if call[limit] = maxOutputTokens; key != "" {
		header.Set(keyHeader, keyValue)
	}
	body, err := json.Marshal(call)
	return header, body, err
}

// An answer is what a model said, less its reasoning.
type answer struct {
	text          string
	input, output int64
	// stopped is why it may not have finished.
	stopped string
}

// content is text, or a list of blocks of which some are text.
type content string

func (c *content) UnmarshalJSON(data []byte) error {
	var blocks []struct{ Type, Text string }
	if json.Unmarshal(data, &blocks) != nil {
		return json.Unmarshal(data, (*string)(c))
	}
	var text strings.Builder
	for _, block := range blocks {
		if block.Type == "text" {
			text.WriteString(block.Text)
		}
	}
	*c = content(text.String())
	return nil
}

var stops = map[string]string{
	"max_tokens": "it ran out of tokens", "length": "it ran out of tokens", "refusal": "it declined", "content_filter": "it declined",
}

func answerIn(api string, body []byte) (answer, error) {
	var reply struct {
		Content    *content
		StopReason string `json:"stop_reason"`
		Choices    []struct {
			Message      struct{ Content content }
			FinishReason string `json:"finish_reason"`
		}
		Usage struct {
			Input      uint32 `json:"input_tokens"`
			CacheRead  uint32 `json:"cache_read_input_tokens"`
			CacheWrite uint32 `json:"cache_creation_input_tokens"`
			Output     uint32 `json:"output_tokens"`
			Prompt     uint32 `json:"prompt_tokens"`
			Completion uint32 `json:"completion_tokens"`
		}
	}
	err := json.Unmarshal(body, &reply)
	switch u := reply.Usage; {
	case err == nil && api == "anthropic" && reply.Content != nil:
		return answer{string(*reply.Content), int64(u.Input) + int64(u.CacheRead) + int64(u.CacheWrite), int64(u.Output), stops[reply.StopReason]}, nil
	case err == nil && api == "openai" && len(reply.Choices) > 0:
		return answer{string(reply.Choices[0].Message.Content), int64(u.Prompt), int64(u.Completion), stops[reply.Choices[0].FinishReason]}, nil
	}
	return answer{}, fmt.Errorf("its answer is not one of the %s API; check reviewer.url and reviewer.api", api)
}

// errorIn returns the message in the body of a refusal, or "".
func errorIn(body []byte) string {
	var nested struct{ Error struct{ Message string } }
	var flat struct{ Error, Message string }
	_, _ = json.Unmarshal(body, &nested), json.Unmarshal(body, &flat) // Each takes what fits it.
	return cmp.Or(nested.Error.Message, flat.Error, flat.Message)
}
