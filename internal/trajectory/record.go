package trajectory

import (
	"iter"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/scrub"
	"github.com/firebreak-dev/firebreak/internal/spool"
)

const (
	// Kind is that of the events, and BodyName that of the body which has their steps.
	Kind, BodyName = "trajectory", "steps"
	// MaxBody bounds that body. More steps, or a longer one, go on in the next event.
	MaxBody = 1 << 20

	maxName, maxIncomplete = 256, 1024
)

// A Record is steps that were learnt of together.
type Record struct {
	Detail *firebreakv1.TrajectoryDetail
	Steps  []*Step
}

// RecordOf completes a detail with what a request came to.
func RecordOf(detail *firebreakv1.TrajectoryDetail, a Answer) Record {
	detail.InputTokens, detail.OutputTokens, detail.CachedTokens = a.Usage.Input, a.Usage.Output, a.Usage.Cached
	detail.Estimated, detail.Incomplete = a.Usage.Estimated, a.Incomplete
	return Record{Detail: detail, Steps: a.Steps}
}

// Size is about how many bytes its steps take in the log.
func (r Record) Size() (size int) {
	for _, s := range r.Steps {
		size += len(s.GetText()) + len(s.GetTool()) + len(s.GetCallId()) + stepOverhead
	}
	return size
}

// Events yields at least one, less every secret. Each is a copy of like, and the last has the tokens.
func (r Record) Events(like *firebreakv1.Event, scrubber *scrub.Scrubber) iter.Seq[*firebreakv1.Event] {
	// Scrubbed before it is cut, or the start of a secret would stay.
	name := func(text string) string { return clip(scrubber.String(text), maxName) }
	detail := proto.CloneOf(r.Detail)
	detail.Model, detail.Conversation, detail.Exchange = name(detail.GetModel()), name(detail.GetConversation()), name(detail.GetExchange())
	detail.Incomplete = clip(scrubber.String(detail.GetIncomplete()), maxIncomplete)
	return func(yield func(*firebreakv1.Event) bool) {
		var steps []*Step
		room := MaxBody
		flush := func(last bool) bool {
			d := proto.CloneOf(detail)
			if !last {
				d.InputTokens, d.OutputTokens, d.CachedTokens, d.Estimated, d.Incomplete = 0, 0, 0, false, ""
			}
			e := eventOf(like, d, steps)
			steps, room = nil, MaxBody
			return yield(e)
		}
		for _, s := range r.Steps {
			text, tool, id := strings.ToValidUTF8(scrubber.String(s.GetText()), "\uFFFD"), name(s.GetTool()), name(s.GetCallId())
			_, names := within(tool+id, MaxBody)
			for continued := false; !continued || text != ""; continued = true {
				end, size := within(text, MaxBody-names-stepOverhead)
				if size += names + stepOverhead; size > room && !flush(false) {
					return
				}
				steps = append(steps, &Step{
					Kind: s.GetKind(), Text: text[:end], Tool: tool, CallId: id, Time: s.GetTime(),
					Truncated: s.GetTruncated(), Replayed: s.GetReplayed(), Continued: continued || s.GetContinued(),
				})
				text, room = text[end:], room-size
			}
		}
		flush(true)
	}
}

// within returns how many bytes of text take no more than room in JSON, and how much they take at most.
func within(text string, room int) (end, size int) {
	for i, c := range text {
		cost := utf8.RuneLen(c)
		switch {
		case strings.ContainsRune("\"\\\n\r\t", c):
			cost = 2
		case c < ' ':
			cost = len(`\u0000`)
		}
		if size+cost > room {
			return i, size
		}
		size += cost
	}
	return len(text), size
}

func eventOf(like *firebreakv1.Event, detail *firebreakv1.TrajectoryDetail, steps []*Step) *firebreakv1.Event {
	data, err := protojson.Marshal(&firebreakv1.Trajectory{Steps: steps})
	if err != nil { // Only a time that is out of range can do this.
		data, detail.Incomplete = []byte("{}"), "its steps cannot be written: "+err.Error()
	}
	e := proto.CloneOf(like)
	e.Kind, e.Detail, e.Bodies = Kind, &firebreakv1.Event_Trajectory{Trajectory: detail}, []*firebreakv1.Body{spool.BodyOf(BodyName, data, len(data))}
	return e
}
