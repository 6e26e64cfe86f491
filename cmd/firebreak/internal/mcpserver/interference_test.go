package mcpserver

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func at(second int64) *timestamppb.Timestamp { return timestamppb.New(time.Unix(second, 0)) }

func TestACommandIsToldOfItsOwnHolds(t *testing.T) {
	const approved = firebreakv1.HoldState_HOLD_STATE_APPROVED
	ended := &firebreakv1.Command{
		State: firebreakv1.CommandState_COMMAND_STATE_EXITED, StartTime: at(10), EndTime: at(20),
		Denials: []*firebreakv1.Denial{{Reason: "held as hold-named: POST may change something"}},
	}
	going := &firebreakv1.Command{State: running, StartTime: at(10)}
	for name, c := range map[string]struct {
		hold         *firebreakv1.Hold
		ended, going bool
	}{
		"made meanwhile":     {&firebreakv1.Hold{Sandbox: "sb", State: pending, CreateTime: at(15)}, true, true},
		"another sandbox's":  {&firebreakv1.Hold{Sandbox: "other", State: pending, CreateTime: at(15)}, false, false},
		"joined":             {&firebreakv1.Hold{Sandbox: "other", JoinedSandboxes: []string{"sb"}, State: pending, CreateTime: at(15)}, true, true},
		"left from before":   {&firebreakv1.Hold{Sandbox: "sb", State: pending, CreateTime: at(5)}, false, true},
		"given up on again":  {&firebreakv1.Hold{Id: "hold-named", Sandbox: "sb", State: pending, CreateTime: at(5)}, true, true},
		"answered before":    {&firebreakv1.Hold{Sandbox: "sb", State: approved, CreateTime: at(5), DecideTime: at(6)}, false, false},
		"answered meanwhile": {&firebreakv1.Hold{Sandbox: "sb", State: approved, CreateTime: at(5), DecideTime: at(15)}, true, true},
		"made later":         {&firebreakv1.Hold{Sandbox: "sb", State: pending, CreateTime: at(25)}, false, true},
		"answered later":     {&firebreakv1.Hold{Sandbox: "sb", State: approved, CreateTime: at(25), DecideTime: at(26)}, false, true},
	} {
		if c.hold.GetId() == "" {
			c.hold.Id = "hold-other"
		}
		if heldDuring(c.hold, "sb", ended) != c.ended || heldDuring(c.hold, "sb", going) != c.going {
			t.Errorf("%s: want %t once it has ended, and %t while it runs", name, c.ended, c.going)
		}
	}
}

func TestWhatWasStoppedIsBoundedAndCounted(t *testing.T) {
	c := &firebreakv1.Command{DeniedCount: 1000, ShedCount: 7, DenialsUnknown: true, MissingOutputSize: 9}
	for i := range 200 {
		c.Denials = append(c.Denials, &firebreakv1.Denial{Destination: fmt.Sprint("\x1bhost", i), Reason: fmt.Sprint("reason ", i%20), Count: 2})
	}
	out := interferenceOf(c, slices.Repeat([]*firebreakv1.Hold{{State: pending}}, 20))
	first := out.Denied[0]
	if len(out.Denied) != maxReasons || len(out.Held) != maxHolds || out.Shed != 7 || first.Attempts != 20 ||
		first.Destinations[0] != `\x1bhost0` || first.Destinations[maxDestinations] != "and 2 more" {
		t.Errorf("%+v", out)
	}
	for _, want := range []string{"(1000 in all)", "attempts that are not listed: 680", "Holds that are not listed: 4", "only a person", "incomplete: a limit", "proxy was down", "snapshot: 9"} {
		if !strings.Contains(strings.Join(out.Notes, "\n"), want) {
			t.Errorf("missing %q in %q", want, out.Notes)
		}
	}
}
