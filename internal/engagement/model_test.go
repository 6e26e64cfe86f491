package engagement

import (
	"fmt"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/policy"
)

func TestTheModelChannelsTerms(t *testing.T) {
	for text, want := range map[string]uint64{"500000": 500_000, "1_000": 1000, "500k": 500_000, "2.3M": 2_300_000} {
		e, compiled := parse(t, "channels:\n  model: {hosts: llm.test, paths: /v1/embeddings, provider_tools: [web_search_20250305, code_interpreter, web_search], token_budget: "+text+"}")
		terms := compiled.Channels[policy.ChannelModel]
		if terms.TokenBudget != want || fmt.Sprint(terms.ProviderTools) != "[web_search code_execution]" || len(terms.Paths.Rules()) != 1 {
			t.Errorf("%s compiled to %+v", text, terms)
		}
		if notices := fmt.Sprint(e.GetNotices()); !strings.Contains(notices, "(web_search, code_execution), and that egress is unmediated") || !strings.Contains(notices, "pass unread") {
			t.Errorf("the notices are %s", notices)
		}
	}
	for text, want := range map[string]string{
		"model: {token_budget: 0}": "above 0", "model: {token_budget: -5}": "above 0", "model: {token_budget: 5MB}": "above 0", "model: {token_budget: }": "has no value",
		"model: {provider_tools: '*'}": "not a name", "model: {provider_tools: [(no type)]}": "not a name", "tooling: {token_budget: 5}": "unknown key",
	} {
		if _, err := Parse("e.yaml", head+"channels:\n  "+text, now, NoLoader); err == nil || !strings.HasPrefix(err.Error(), "e.yaml:4: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
