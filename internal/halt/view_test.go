package halt

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"
	"pgregory.net/rapid"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

func at(second int) time.Time { return time.Unix(1_000_000+int64(second), 0) }

func recordOf(id string, s Scope, kill bool, since int) *meshv1.HaltRecord {
	return &meshv1.HaltRecord{Halt: &firebreakv1.Halt{Id: id, Kill: kill, Time: timestamppb.New(at(since))}, Tenant: s.Tenant, Engagement: s.Engagement, Sandbox: s.Sandbox}
}

// The same names recur in each tenant and engagement.
var scopes = []Scope{
	{}, {"a", "", ""}, {"b", "", ""}, {"a", "e", ""}, {"a", "f", ""}, {"b", "e", ""}, {"a", "e", "s"}, {"a", "e", "t"}, {"a", "f", "s"}, {"b", "e", "s"},
}

func inside(s, around Scope) bool {
	return (around.Tenant == "" || around.Tenant == s.Tenant) && (around.Engagement == "" || around.Engagement == s.Engagement) && (around.Sandbox == "" || around.Sandbox == s.Sandbox)
}

func TestAHaltCoversAllInsideItAndNothingElse(t *testing.T) {
	for _, halted := range scopes {
		view := NewView(recordOf("halt-1", halted, false, 0))
		for _, s := range scopes {
			if got := view.Refusal(s) != nil; got != inside(s, halted) || got != halted.Covers(s) {
				t.Errorf("with %#v paused, whether %#v is: %v", halted, s, got)
			}
		}
	}
}

func TestAKillShowsBeforeAPause(t *testing.T) {
	sandbox, tenant := Scope{"a", "e", "s"}, Scope{Tenant: "a"}
	view := NewView(recordOf("pause", sandbox, false, 0), recordOf("kill", tenant, true, 1))
	if why, _ := errors.AsType[Error](view.Refusal(sandbox)); why != (Error{tenant, true}) || view.On(sandbox).GetId() != "kill" {
		t.Errorf("got %v, by %v", why, view.On(sandbox))
	}
}

func TestIdleTimeAgreesWithCountingSeconds(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const horizon = 40
		second, s := rapid.IntRange(0, horizon), rapid.SampledFrom(scopes).Draw(t, "scope")
		var records []*meshv1.HaltRecord
		var paused [horizon]bool
		for i := range rapid.IntRange(0, 6).Draw(t, "halts") {
			start, end := second.Draw(t, "start"), horizon
			r := recordOf(fmt.Sprint("halt-", i), rapid.SampledFrom(scopes).Draw(t, "halted"), false, start)
			if rapid.Bool().Draw(t, "lifted") {
				end = second.Draw(t, "end") // Before its start, if two clocks differ.
				r.LiftTime = timestamppb.New(at(end))
			}
			for n := start; n < end && inside(s, Of(r)); n++ {
				paused[n] = true
			}
			records = append(records, r)
		}
		from, to, want := second.Draw(t, "from"), second.Draw(t, "to"), time.Duration(0)
		for n := from; n < to; n++ {
			if paused[n] {
				want += time.Second
			}
		}
		if got := NewView(records...).Idle(s, at(from), at(to)); got != want {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}
