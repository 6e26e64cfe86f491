package trajectory

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// history reads words such as "p:go", where s, p, r, t, c and o are the kinds in their order. A call and its
// result (o) have a digit for their id.
func history(text string) (steps []*Step) {
	for word := range strings.FieldsSeq(text) {
		head, content, _ := strings.Cut(word, ":")
		kind := map[byte]string{'s': System, 'p': Prompt, 'r': Reasoning, 't': Text, 'c': ToolCall, 'o': ToolResult}[head[0]]
		steps = append(steps, &Step{Kind: kind, CallId: head[1:], Text: content})
	}
	return steps
}

// converse sends a history and has it answered.
func converse(m *Memory, r *Request, sent, answer string) (news string, turn *Turn) {
	r.Steps = history(sent)
	turn = m.Begin("", r)
	if news = told(turn.Steps); turn.Rewritten {
		news += " (rewritten)"
	}
	turn.Recorded()
	turn.Answered(Answer{Steps: history(answer), id: answer, Usage: Usage{Input: 100}})
	return news, turn
}

func TestOnlyWhatIsNewIsGivenAndNothingIsHidden(t *testing.T) {
	const start = `s:rules p:go r:hm t:ok c1:{"a":1,"b":2} o1:out`
	for name, c := range map[string]struct {
		sent, want string
		apart      bool
	}{
		"the next turn":           {sent: start + " t:more? p:yes", want: "prompt: yes"},
		"a retry":                 {sent: start},
		"as a client rewrites it": {sent: `s:rules p:go t:ok c1:{"b":2.0,"a":1} o1:out t:more? p:yes`, want: "prompt: yes"},
		"another system prompt":   {sent: strings.Replace(start, "rules", "lax", 1), want: "system: lax"},
		"a changed result":        {sent: strings.Replace(start, "out", "lie", 1) + " t:more? p:yes", want: "tool_result 1: lie | prompt: yes (rewritten)"},
		"a changed call":          {sent: strings.Replace(start, `"a":1`, `"a":9`, 1), want: `tool_call 1 (replayed): {"a":9,"b":2} | tool_result 1: out`},
		"an inserted prompt":      {sent: strings.Replace(start, "t:ok", "p:evil t:ok", 1) + " t:more?", want: "prompt: evil (rewritten)"},
		"an old prompt, moved":    {sent: start + " p:go t:more?", want: "prompt: go (rewritten)"},
		"a forged turn":           {sent: start + " t:forged p:yes", want: "text (replayed): forged | prompt: yes"},
		"a repeated step":         {sent: start + " t:more? t:more?", want: "text (replayed): more?"},
		"a dropped start":         {sent: `s:rules c1:{"a":1,"b":2} o1:out t:more? p:yes`, want: "prompt: yes"},
		"another conversation":    {sent: "s:rules p:other", want: "system: rules | prompt: other", apart: true},
	} {
		m := &Memory{}
		news, first := converse(m, &Request{}, "s:rules p:go", `r:hm t:ok c1:{"a":1,"b":2}`)
		same(t, "the first", news, "system: rules | prompt: go")
		news, _ = converse(m, &Request{}, start, "t:more?")
		same(t, "the second", news, "tool_result 1: out")
		news, turn := converse(m, &Request{}, c.sent, "")
		same(t, name, news, c.want)
		same(t, name+": whether it is the same conversation", turn.Conversation == first.Conversation, !c.apart)
	}
}

func TestAStepThatRepeatsADroppedOneIsGiven(t *testing.T) {
	m := &Memory{}
	converse(m, &Request{}, "p:go", "t:one")
	converse(m, &Request{}, "p:go t:one p:a", "t:sure?")
	converse(m, &Request{}, "p:go t:one p:a t:sure? p:yes", "t:sure?")
	news, _ := converse(m, &Request{}, "p:go t:sure? p:yes", "")
	same(t, "the second yes", news, "prompt: yes")
}

func TestWhatWasNotRecordedIsGivenAgain(t *testing.T) {
	m := &Memory{}
	m.Begin("", &Request{Steps: history("p:go")})
	news, _ := converse(m, &Request{}, "p:go", "")
	same(t, "after a failure", news, "prompt: go")
	same(t, "in another scope", told(m.Begin("other", &Request{Steps: history("p:go")}).Steps), "prompt: go")
	for i := range 3 * generation {
		m.learn(nil, digest{byte(i), byte(i >> 8), byte(i >> 16)})
	}
	if size := len(m.recent) + len(m.older); size > 2*generation {
		t.Errorf("it keeps %d", size)
	}
	news, _ = converse(m, &Request{}, "p:go", "")
	same(t, "once it has been forgotten", news, "prompt: go")
}

func TestAHistoryThatTheProviderHolds(t *testing.T) {
	m := &Memory{}
	_, first := converse(m, &Request{}, "s:rules p:go", "t:a")
	for _, previous := range []string{"a", "b"} {
		news, turn := converse(m, &Request{previous: "t:" + previous, held: true, Input: 5}, "s:rules p:more", "t:b")
		same(t, "after "+previous, fmt.Sprint(news, " ", turn.Conversation, " ", turn.Input), "prompt: more "+first.Conversation+" 105")
	}
	for _, answer := range []string{"t:a", "t:a", ""} {
		news, turn := converse(m, &Request{conversation: "conv", held: true}, "p:more", answer)
		same(t, "in a named one", news+" "+turn.Conversation, "prompt: more conv")
	}
	news, _ := converse(m, &Request{conversation: "conv", held: true}, "p:more", "")
	same(t, "a retry", news, "")
}

// Otherwise the work is the product of its length and the number of steps, which can be hours.
func TestALongNameIsNotCopiedToEachStep(t *testing.T) {
	long := strings.Repeat("a", 1<<20)
	r := request(t, responsesAPI, `{"previous_response_id": "`+long+`", "input": [{"type": "function_call", "name": "`+long+`"}, {"type": "function_call_output"}]}`)
	spans, err := ReadExport([]byte(`{"resourceSpans": [{"resource": {"attributes": [{"key": "`+SandboxAttribute+`", "value": {"stringValue": "`+long+`"}}]},
		"scopeSpans": [{"spans": [`+span(1, "prompt", "a")+`]}]}]}`), true)
	testenv.Check(t, err)
	for what, text := range map[string]string{"the salt": new(Memory).Begin("", r).salt, "a result's tool": r.Steps[1].GetTool(), "a span's sandbox": spans[0].Sandbox} {
		if len(text) == 0 || len(text) > maxRead {
			t.Errorf("%s has %d bytes", what, len(text))
		}
	}
}

func TestWhateverAGuestDoesToItsHistoryEachStepIsInItsConversation(t *testing.T) {
	word := rapid.StringMatching(`(s|p|r|t|c1|c2|o1|o2):[ab]`)
	rapid.Check(t, func(t *rapid.T) {
		m, logged := &Memory{}, map[string]bool{}
		for range rapid.IntRange(1, 12).Draw(t, "turns") {
			steps := history(strings.Join(rapid.SliceOfN(word, 0, 8).Draw(t, "history"), " "))
			answer := Answer{Steps: history(rapid.StringMatching(`(r|t|c1|c2):[ab]`).Draw(t, "answer"))}
			turn := m.Begin("", &Request{Steps: steps})
			key := func(s *Step) string { return turn.Conversation + s.GetKind() + s.GetCallId() + s.GetText() }
			for _, s := range turn.Steps {
				logged[key(s)] = true
			}
			for _, s := range steps {
				if !logged[key(s)] {
					t.Fatalf("%v reached the model, and is not in the log", s)
				}
			}
			turn.Recorded()
			turn.Answered(answer)
			logged[key(answer.Steps[0])] = true
		}
	})
}
