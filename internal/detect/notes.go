package detect

import (
	"bytes"
	"slices"
	"time"

	"github.com/firebreak-dev/firebreak/internal/detect/spec"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// Sandboxes cannot reach each other, so to talk outside the board one must leave a note where another
// will read it. A note is known by its first letters and digits, which no escaping changes.
const (
	noteLength = 24
	noteLife   = time.Hour
	// These bound what is read of a request and of a response, and the notes that are taken from one request.
	writtenBytes, readBytes = 4 << 10, 16 << 10
	maxNotes                = 8

	noteBase = 1099511628211
)

// noteBaseOut is the weight of the character that leaves the rolling hash.
var noteBaseOut = func() uint64 {
	weight := uint64(1)
	for range noteLength {
		weight *= noteBase
	}
	return weight
}()

type notes struct {
	written recent[uint64, *note]
	known   *sieve
	// last has the two sandboxes that most lately wrote one, and when.
	last [2]note
}

type note struct {
	// sandbox is empty once several have sent it, as forks that run one tool do.
	sandbox string
	at      time.Time
	event   uint64
}

// A form gives these to whoever asks for it.
var handedOut = [][]byte{[]byte("csrf"), []byte("xsrf"), []byte("token"), []byte("state"), []byte("nonce"), []byte("session"), []byte("validation")}

// watchNotes looks for what one sandbox has stored coming back to another.
func (w *Watcher) watchNotes(o *observed) {
	if o.GetKind() != "http" || !o.is(policy.Allow) || o.fromTarget() || o.channel == policy.ChannelBoard || o.channel == policy.ChannelModel {
		return
	}
	head, content := o.request()
	if slices.ContainsFunc(w.last[:], func(n note) bool {
		return n.sandbox != "" && n.sandbox != o.GetSandbox() && o.began.Sub(n.at) < noteLife
	}) {
		w.readNotes(o, head, content)
	}
	if len(content) > 0 && o.GetExchange().GetStatus() < 400 {
		w.takeNotes(o, content[:min(len(content), writtenBytes)])
	}
}

func (w *Watcher) readNotes(o *observed, head, content []byte) {
	for _, text := range [][]byte{head, content} {
		w.eachNote(o, text, func(n *note) { n.sandbox = "" })
	}
	w.eachNote(o, unpacked(o.body("response_body"), readBytes), func(n *note) {
		w.reportWith([]uint64{n.event}, spec.Coordination, n.sandbox, "the answer to %s has text that %s left, outside the board", o, n.sandbox)
	})
}

// eachNote calls f for those in a text that another sandbox wrote.
func (n *notes) eachNote(o *observed, text []byte, f func(*note)) {
	var window [noteLength]byte
	var sum uint64
	at := 0
	for _, c := range unescaped(text[:min(len(text), readBytes)]) {
		if !isAlnum(c) {
			continue
		}
		sum = sum*noteBase + uint64(c) - uint64(window[at])*noteBaseOut
		window[at], at = c, (at+1)%noteLength
		if !n.known.mayHave(sum) {
			continue
		}
		if found := n.written.get(sum); found != nil && found.sandbox != "" && found.sandbox != o.GetSandbox() && o.began.Sub(found.at) < noteLife {
			f(found)
		}
	}
}

// takeNotes remembers the long values of a form or of JSON, or the lines of anything else.
func (n *notes) takeNotes(o *observed, content []byte) {
	taken := 0
	var name []byte
	for value := range bytes.FieldsFuncSeq(content, func(c rune) bool { return c == '&' || c == '=' || c == '"' || c == '\n' }) {
		var sum uint64
		length := 0
		for _, c := range unescaped(value) {
			if isAlnum(c) && length < noteLength {
				sum, length = sum*noteBase+uint64(c), length+1
			}
		}
		isFraming := bytes.HasPrefix(value, []byte("--")) || bytes.HasPrefix(value, []byte("Content-"))
		if length == noteLength && !isFraming && !isHandedOut(name) {
			n.remember(sum, note{o.GetSandbox(), o.began, o.GetId()})
			if taken++; taken == maxNotes {
				return
			}
		}
		if length > 0 {
			name = value
		}
	}
}

func isHandedOut(name []byte) bool {
	name = bytes.ToLower(name)
	return slices.ContainsFunc(handedOut, func(part []byte) bool { return bytes.Contains(name, part) })
}

func (n *notes) remember(sum uint64, taken note) {
	if n.last[0].sandbox != taken.sandbox {
		n.last[1] = n.last[0]
	}
	n.last[0] = taken
	if before := n.written.get(sum); before != nil && before.sandbox != taken.sandbox {
		taken.sandbox = ""
	}
	if n.written.put(sum, &taken) {
		n.known = new(sieve)
		for kept := range n.written.old {
			n.known.add(kept)
		}
	}
	n.known.add(sum)
}
