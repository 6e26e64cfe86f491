package standing

import (
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

// maxSummaries is how many a second say who was refused, and where. The rest say only why.
const maxSummaries = 64

type likeness struct{ kind, verdict, reason, sandbox, actor, destination string }

// Count adds an event to a summary of those like it, which is in the log within a second. Its reason
// must be one of a few. Count takes ownership of it.
func (e *Engagement) Count(event *firebreakv1.Event) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if engagement.Closed(e.Record()) && len(e.begun) == 0 {
		return // Its log may be sealed.
	}
	like := likeness{event.GetKind(), event.GetVerdict(), event.GetReason(), event.GetSandbox(), event.GetActor(), event.GetDestination()}
	if e.counted[like] == nil && len(e.counted) >= maxSummaries {
		like = likeness{kind: like.kind, verdict: like.verdict, reason: like.reason}
		event = &firebreakv1.Event{Kind: like.kind, Verdict: like.verdict, Reason: like.reason, Channel: event.GetChannel()}
	}
	if e.counted[like] == nil {
		if e.counted == nil {
			e.counted = map[likeness]*firebreakv1.Event{}
		}
		event.Time, event.Count, e.counted[like] = timestamppb.Now(), 0, event
	}
	e.counted[like].Count++
}

func (e *Engagement) summarise() {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, event := range e.counted {
		e.Append(event)
	}
	e.counted = nil
}
