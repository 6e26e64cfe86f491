// Package trajectory reads what an agent was told, thought, said and did, out of its exchanges with a
// model and out of spans in OpenTelemetry's GenAI conventions. It does no I/O, and takes all of its
// input for hostile. Only a Memory is safe for concurrent use.
package trajectory

import firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"

// A Step is one thing that an agent was told, thought, said or did.
type Step = firebreakv1.Step

// The kinds of step.
const (
	System     = "system"
	Prompt     = "prompt"
	Reasoning  = "reasoning"
	Text       = "text"
	ToolCall   = "tool_call"
	ToolResult = "tool_result"
)

// The sources of steps.
const (
	FromModel = "model"
	FromOTLP  = "otlp"
	FromAPI   = "api"
)

// MaxBytes bounds a request, an export of spans, and the text that is kept of a response.
const MaxBytes = 32 << 20

// kindOf returns that of the text in a message.
func kindOf(role string) string {
	switch role {
	case "system", "developer":
		return System
	case "assistant":
		return Text
	case "tool", "function":
		return ToolResult
	}
	return Prompt
}

func isModels(s *Step) bool {
	return s.GetKind() == Reasoning || s.GetKind() == Text || s.GetKind() == ToolCall
}

// Usage is the tokens of one exchange. Input includes Cached, whether or not the provider counts so.
type Usage struct {
	Input, Output, Cached uint64
	Estimated             bool
}

// Total is what a budget is charged.
func (u Usage) Total() uint64 { return u.Input + u.Output }

// bytesPerToken errs on the side of the budget: prose has about four.
const bytesPerToken = 3

func tokensIn(bytes int) uint64 { return uint64(bytes+bytesPerToken-1) / bytesPerToken }
