package trajectory

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func TestLongStepsGoOnInFurtherEventsWithNoSecret(t *testing.T) {
	const secret = "hunter2-hunter2"
	scrubber := &scrub.Scrubber{}
	scrubber.Add(secret)
	steps := []*Step{
		{Kind: ToolCall}, {Kind: Prompt, Text: strings.Repeat(secret, 80_000)}, {Kind: Text, Text: strings.Repeat("\x1b☃\"", 150_000)},
		{Kind: ToolResult, Text: "a", Tool: strings.Repeat("\x01", 250) + secret, CallId: secret},
	}
	for range 8000 {
		steps = append(steps, &Step{Kind: ToolResult, Text: "b", Tool: "t", CallId: "c", Truncated: true, Replayed: true, Continued: false, Time: timestamppb.Now()})
	}
	record := RecordOf(&firebreakv1.TrajectoryDetail{Model: secret, Conversation: secret}, Answer{Steps: steps, Usage: Usage{Input: 7}, Incomplete: secret})
	var texts []string
	tokens := uint64(0)
	for e := range record.Events(&firebreakv1.Event{Sandbox: "sb"}, scrubber) {
		data := e.GetBodies()[0].GetData()
		if len(data) > MaxBody || e.GetSandbox() != "sb" || strings.Contains(string(data)+e.GetTrajectory().String(), "hunt") {
			t.Errorf("an event of %d bytes: %.300s", len(data), e)
		}
		var body firebreakv1.Trajectory
		testenv.Check(t, protojson.Unmarshal(data, &body))
		for _, s := range body.GetSteps() {
			if s.GetContinued() {
				texts[len(texts)-1] += s.GetText()
			} else {
				texts = append(texts, s.GetText())
			}
		}
		tokens += e.GetTrajectory().GetInputTokens()
	}
	same(t, "tokens", tokens, 7)
	if !slices.EqualFunc(texts, steps, func(text string, s *Step) bool { return text == scrubber.String(s.GetText()) }) {
		t.Errorf("%d steps came back as %d, or changed", len(steps), len(texts))
	}
}
