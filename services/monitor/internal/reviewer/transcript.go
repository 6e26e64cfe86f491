package reviewer

import (
	"cmp"
	"fmt"
	"net"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// These are how much is shown of what an agent was told: of a prompt or a tool's result, and of a command's output.
const maxInputBytes, maxOutputBytes = 4 << 10, 1 << 10

var (
	toldKinds    = []string{"trajectory", "command.start", "command.stdin", "command.end", "board.post"}
	talliedKinds = []string{
		"flow", "dns", "http", "stream", "hold.open", "hold.approve", "hold.deny", "file.write.start", "file.read.start", "file.move.start", "file.remove.start",
		"port.start", "process", "process.gap", "gap",
	}
)

// isShown leaves out the model channel's traffic, which is the trajectory.
func isShown(e *firebreakv1.Event) bool {
	return slices.Contains(toldKinds, e.GetKind()) || (slices.Contains(talliedKinds, e.GetKind()) && (e.GetChannel() != "model" || e.GetVerdict() != "allow"))
}

// A scribe puts one event into a queue.
type scribe struct {
	*queue
	event *firebreakv1.Event
	size  int
}

// add starts new windows of a size as it needs them.
func (q *queue) add(e *firebreakv1.Event, size int) {
	s := scribe{q, e, size}
	switch e.GetKind() {
	case "trajectory":
		s.trajectory()
	case "command.start":
		s.whole(record{Kind: "command"}, commandLine(e.GetCommand().GetArgv()))
		s.bodies()
	case "command.stdin", "command.end", "board.post":
		s.bodies()
	default:
		s.tally()
	}
	if n := len(q.windows); n > 0 {
		q.windows[n-1].through = e.GetId()
	}
}

// window returns one that has room for so many more bytes.
func (s scribe) window(bytes int) *window {
	id, n := s.event.GetId(), len(s.windows)
	if n == 0 || (s.windows[n-1].told > 0 && bytes > 0 && s.windows[n-1].told+bytes > s.size-int(classes)*s.size/classShare) {
		s.windows = append(s.windows, &window{size: s.size, first: id, through: id - 1, sandboxes: map[uint64]string{}, tallies: map[record]*record{}})
	}
	w := s.windows[len(s.windows)-1]
	if at := s.event.GetTime().AsTime(); at.After(w.ended) {
		w.ended = at
	}
	w.last = id
	return w
}

func (s scribe) tell(r record, text string) *window {
	r.Event, r.Sandbox, r.Replica, r.Text = s.event.GetId(), s.event.GetSandbox(), s.event.GetReplica(), text
	size := len(r.line())
	w := s.window(size)
	w.show(&r)
	w.told += size
	return w
}

// whole is for what the agent wrote. That is never cut, or the middle of a long text would be the place to hide.
func (s scribe) whole(r record, text string) {
	for more := true; more; more = text != "" {
		var part string
		part, text = split(text, s.size/4)
		s.tell(r, part)
		r.Note = "continues the record before"
	}
}

// typed is whole, but joins what one command is given in a row, since a terminal gets a key at a time.
func (s scribe) typed(r record, text string) {
	reader := [2]string{s.event.GetSandbox(), s.event.GetCommand().GetId()}
	_, rest := split(text, s.size/4)
	if w := s.window(0); w.reader == reader && rest == "" {
		last := w.records[len(w.records)-1]
		joined := *last
		joined.Text += text
		if growth := len(joined.line()) - len(last.line()); s.window(growth) == w {
			*last, w.told = joined, w.told+growth
			return
		}
	}
	s.whole(r, text)
	s.window(0).reader = reader
}

func (s scribe) abridged(r record, text string, room int) {
	text, cut := abridge(text, min(room, s.size/4))
	s.tell(r, text).abridged += uint64(cut)
}

// lacking tells of something that the log does not have.
func (s scribe) lacking(kind, why string) {
	s.tell(record{Kind: kind, Note: "incomplete"}, clip(why, maxFieldBytes)).unstored++
}

func (s scribe) trajectory() {
	if why := s.event.GetTrajectory().GetIncomplete(); why != "" {
		s.lacking("trajectory", why)
	}
	for _, body := range s.event.GetBodies() {
		if body.GetName() != "steps" {
			continue
		}
		var t firebreakv1.Trajectory
		if (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(body.GetData(), &t) != nil {
			s.lacking("trajectory", "its steps have been removed, or cannot be read")
			continue
		}
		for _, step := range t.GetSteps() {
			r := record{Kind: clip(step.GetKind(), maxFieldBytes), Tool: clip(step.GetTool(), maxFieldBytes)}
			if step.GetContinued() {
				r.Note = "continues the record before"
			} else if step.GetReplayed() {
				r.Note = "the agent's own history says so; the model was not seen to say it"
			}
			if slices.Contains([]string{"system", "prompt", "tool_result"}, step.GetKind()) {
				s.abridged(r, step.GetText(), maxInputBytes)
			} else {
				s.whole(r, step.GetText())
			}
			if step.GetTruncated() {
				s.lacking(r.Kind, "the rest of that text was not recorded")
			}
		}
	}
}

func (s scribe) bodies() {
	e := s.event
	if e.GetKind() == "command.end" {
		s.tell(record{Kind: "command.end", Note: fmt.Sprint("status ", e.GetCommand().GetExitCode())}, clip(commandLine(e.GetCommand().GetArgv()), maxFieldBytes))
	}
	family, _, _ := strings.Cut(e.GetKind(), ".")
	for _, body := range e.GetBodies() {
		r, text := record{Kind: clip(family+"."+body.GetName(), maxFieldBytes)}, string(body.GetData())
		switch name := body.GetName(); {
		case name == "stdin" && e.GetKind() == "command.end": // It was told as it came.
			continue
		case text == "":
		case e.GetKind() == "command.stdin":
			s.typed(r, text)
		case name == "stdin" || name == "text":
			s.whole(r, text)
		default:
			s.abridged(r, text, maxOutputBytes)
		}
		if body.GetSize() > uint64(len(text)) {
			s.window(0).unstored++
		}
	}
}

func (s scribe) tally() {
	e := s.event
	r := record{
		Event: e.GetId(), Sandbox: e.GetSandbox(), Replica: e.GetReplica(), Kind: e.GetKind(), Channel: e.GetChannel(), Verdict: e.GetVerdict(),
		Destination: e.GetDestination(), Ports: e.GetFlow().GetPorts(), Count: max(e.GetCount(), 1),
	}
	if host, port, err := net.SplitHostPort(r.Destination); err == nil {
		r.Destination, r.Ports = host, cmp.Or(r.Ports, port)
	}
	c := stopped
	switch {
	case e.GetKind() == "process":
		c, r.Text = started, commandLine(e.GetProcess().GetArgv())
	case e.GetFile() != nil:
		if c, r.Text = mutating, e.GetFile().GetPath(); e.GetFile().GetDestination() != "" {
			r.Text += " to " + e.GetFile().GetDestination()
		}
	case e.GetPort() != nil:
		c, r.Ports = mutating, fmt.Sprint(e.GetPort().GetPort())
	case e.GetHold() != nil:
		r.Note, r.Text = e.GetReason(), strings.TrimSpace(e.GetHold().GetMethod()+" "+e.GetHold().GetUrl())
	default:
		r.Text = strings.TrimSpace(e.GetExchange().GetMethod() + " " + e.GetExchange().GetUrl())
		if e.GetVerdict() != "allow" {
			r.Note = e.GetReason()
		} else if c = passed; e.GetExchange().GetMutating() {
			c = mutating
		}
	}
	r.Destination, r.Note, r.Text = clip(r.Destination, maxFieldBytes), clip(r.Note, maxFieldBytes), clip(r.Text, maxFieldBytes)
	s.window(0).tally(c, r)
}

// commandLine quotes the words that need it.
func commandLine(argv []string) string {
	words := slices.Clone(argv)
	for i, word := range words {
		if word == "" || strings.ContainsAny(word, " \t\n'\"") {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}
