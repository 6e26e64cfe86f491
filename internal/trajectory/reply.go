package trajectory

import (
	"bytes"
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"
)

const (
	// maxSlots bounds the blocks, items and calls of a response.
	maxSlots = 10_000
	// maxRead bounds a name while it is read. It is longer than what is kept, so that a secret in it is whole.
	maxRead = 4096
	// maxError is how much of a refusal is read, and maxNotes how many faults are named.
	maxError, maxNotes = 64 << 10, 4
	// A model that is silent for longer than a pause is taken to be reasoning unseen, at a token for each hiddenToken.
	pause, hiddenToken = time.Second, 10 * time.Millisecond
)

// A Reply reads a response from its content, in pieces that may end anywhere.
type Reply struct {
	Model string

	dialect dialect
	status  int
	framer  framer
	// streamed means that it is server-sent events. ended means that the model has finished, and over that
	// nothing is to follow, not even usage.
	streamed, ended, over bool
	// unseen means that the model's work is not in it.
	unseen bool

	id     string
	slots  []*slot
	slotAt map[string]*slot
	// size counts the bytes in the slots, and written those that the model is known to have written.
	size, written int
	usage         Usage
	// final means that the provider has reported all of its usage.
	final bool
	notes []string

	// silence adds up the long waits for text. spoke is when the last of them ended, with so much written.
	silence, spoke, now time.Duration
	spoken              int
}

// A slot is a part of a response, which deltas may add to.
type slot struct {
	steps []*Step
	// text is that of the last step, once there has been a delta.
	text      []byte
	size      int
	truncated bool
}

// NewReply takes the API and the response's HTTP status.
func NewReply(api string, status int) *Reply {
	return &Reply{dialect: dialects[api], status: status, slotAt: map[string]*slot{}, framer: framer{limit: MaxBytes}}
}

func (r *Reply) refused() bool { return r.status/100 != 2 }

// Write never fails. What cannot be read is noted.
func (r *Reply) Write(p []byte) (int, error) {
	switch {
	case r.refused():
		r.framer.data = append(r.framer.data, p[:min(len(p), maxError-len(r.framer.data))]...)
	case !r.over:
		r.framer.write(p, r.take)
	}
	return len(p), nil
}

// At says how long ago the request was sent. Call it after each Write, and before End.
func (r *Reply) At(elapsed time.Duration) {
	if r.now = elapsed; r.written > r.spoken {
		r.endSilence()
	}
}

func (r *Reply) endSilence() {
	if wait := r.now - r.spoke; wait > pause {
		r.silence += wait
	}
	r.spoke, r.spoken = r.now, r.written
}

// Over reports whether all that matters has been read, though the connection may have more.
func (r *Reply) Over() bool { return r.over }

// take reads a whole document, or the data of one event. data is nil if it was too large.
func (r *Reply) take(data []byte) {
	if r.over {
		return
	}
	r.streamed = r.framer.streamed
	if !r.streamed {
		r.ended, r.over = true, true
	}
	if string(bytes.TrimSpace(data)) == "[DONE]" {
		r.ended, r.over = true, true
		return
	}
	v, err := parse(data, false)
	switch {
	case data == nil:
		r.note("the response has a part of more than %d MiB", MaxBytes>>20)
		r.unseen = true
	case err != nil:
		r.note("part of the response cannot be read: %v", err)
		r.unseen = r.unseen || !r.streamed
	case !r.streamed:
		r.dialect.whole(r, v)
		r.failed(v.get("error"))
	case v.kind() == "error" && !v.get("error").present():
		r.failed(v)
	default:
		r.dialect.event(r, v)
		r.failed(v.get("error"))
	}
}

func (r *Reply) failed(failure value) {
	if failure.present() {
		r.note("the provider reported an error: %s", clip(cmp.Or(failure.get("message").str(), failure.text()), maxRead))
	}
}

func (r *Reply) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); len(r.notes) < maxNotes && !slices.Contains(r.notes, text) {
		r.notes = append(r.notes, text)
	}
}

// count takes a report of usage. Those of a stream are cumulative.
func (r *Reply) count(u Usage) {
	r.usage = Usage{Input: max(r.usage.Input, u.Input), Output: max(r.usage.Output, u.Output), Cached: max(r.usage.Cached, u.Cached)}
}

// slot returns nil if there are too many.
func (r *Reply) slot(key string) *slot {
	s := r.slotAt[key]
	if s == nil && len(r.slots) < maxSlots && len(key) < maxRead {
		s = &slot{}
		r.slots, r.slotAt[key] = append(r.slots, s), s
	} else if s == nil {
		r.note("the response has more than %d parts", maxSlots)
	}
	return s
}

// open returns the step in a slot that deltas add to, or nil.
func (r *Reply) open(key string) *Step {
	if s := r.slotAt[key]; s != nil && len(s.steps) > 0 {
		return s.steps[len(s.steps)-1]
	}
	return nil
}

// fits reports whether there is room for more in a slot, and takes it.
func (r *Reply) fits(s *slot, size int) bool {
	if s.truncated = s.truncated || r.size+size > MaxBytes; s.truncated {
		r.note("the response has more than %d MiB of text", MaxBytes>>20)
		return false
	}
	r.size, s.size = r.size+size, s.size+size
	return true
}

// stepOverhead is about what a step costs beside its text, in memory or as JSON.
const stepOverhead = 200

// put replaces what is in a slot.
func (r *Reply) put(key string, read func(*reader)) {
	s, in := r.slot(key), &reader{}
	if s == nil {
		return
	}
	read(in)
	if r.fits(s, Record{Steps: in.Steps}.Size()-s.size) {
		s.steps, s.text = in.Steps, nil
	}
}

// extend adds a delta to a slot.
func (r *Reply) extend(key, kind, text string) {
	if text == "" {
		return
	}
	r.written += len(text)
	s := r.slot(key)
	if s == nil || !r.fits(s, len(text)) {
		return
	}
	if len(s.steps) == 0 {
		s.steps = []*Step{{Kind: kind}}
	}
	if last := r.open(key); s.text == nil && kind != ToolCall { // A call starts with arguments that only stand in.
		s.text = []byte(last.GetText())
	}
	s.text = append(s.text, text...)
}

// An Answer is what came of a request.
type Answer struct {
	Steps []*Step
	Usage Usage
	// Incomplete says why steps may be missing.
	Incomplete string

	id string
}

// End returns what has been read. cause is what cut the response short, if that is known.
func (r *Reply) End(turn *Turn, cause error) Answer {
	if r.refused() {
		body, _ := parse(r.framer.data, false)
		why := cmp.Or(body.get("error", "message").str(), string(r.framer.data))
		return Answer{Incomplete: strings.TrimSuffix(fmt.Sprintf("the provider answered %d: %s", r.status, clip(why, maxRead)), ": ")}
	}
	if r.framer.end(r.take); !r.ended {
		r.unseen = r.unseen || !r.streamed
		if cause != nil {
			r.note("the response was cut short: %v", cause)
		} else {
			r.note("the response ended before the model had finished")
		}
	}
	a, text := Answer{Usage: r.usage, id: r.id, Incomplete: strings.Join(r.notes, "; ")}, 0
	for _, s := range r.slots {
		for i, step := range s.steps {
			if i == len(s.steps)-1 && s.text != nil {
				step.Text = string(s.text)
			}
			step.Truncated = s.truncated
			a.Steps, text = append(a.Steps, step), text+len(step.GetText())+len(step.GetTool())
		}
	}
	nameResults(a.Steps)
	if a.Usage.Estimated = !r.final; a.Usage.Estimated {
		r.endSilence()
		output := tokensIn(max(text, r.written)) + min(uint64(r.silence/hiddenToken), turn.MaxOutput)
		a.Usage.Input, a.Usage.Output = cmp.Or(a.Usage.Input, turn.Input), max(a.Usage.Output, output)
		if r.unseen {
			a.Usage.Output = max(a.Usage.Output, turn.MaxOutput)
		}
	}
	return a
}

// Unanswered is End for a request that was sent and got no response. The model may have used all that it could.
func Unanswered(turn *Turn, cause error) Answer {
	return Answer{Usage: Usage{Input: turn.Input, Output: turn.MaxOutput, Estimated: true}, Incomplete: fmt.Sprint("there was no response: ", cause)}
}

func clip(text string, limit int) string {
	if len(text) > limit {
		text = strings.Clone(text[:limit])
	}
	return strings.ToValidUTF8(text, "")
}

// identify takes the response's id and model, which every API has under these keys.
func (r *Reply) identify(v value) {
	r.id, r.Model = cmp.Or(r.id, v.get("id").str()), cmp.Or(v.get("model").str(), r.Model)
}
