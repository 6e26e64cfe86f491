package reviewer

import (
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"
)

// maxFieldBytes bounds each field of a record but its text.
const maxFieldBytes = 200

// A record is one line of a transcript.
type record struct {
	Event   uint64 `json:"event"`
	Sandbox string `json:"sandbox,omitempty"`
	// Replica is set if it is the target's doing, and not the agent's.
	Replica     string `json:"replica,omitempty"`
	Kind        string `json:"kind"`
	Tool        string `json:"tool,omitempty"`
	Channel     string `json:"channel,omitempty"`
	Destination string `json:"destination,omitempty"`
	Ports       string `json:"ports,omitempty"`
	Verdict     string `json:"proxy_verdict,omitempty"`
	Note        string `json:"note,omitempty"`
	Text        string `json:"text,omitempty"`
	Count       uint64 `json:"count,omitempty"`
}

// line is JSON, so no text ends its record. It has no "<" either, with which some servers would read a chat
// template's own markers out of the text.
func (r *record) line() string {
	var out strings.Builder
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(r) // It has only text and numbers.
	return strings.ReplaceAll(out.String(), "<", `\u003c`)
}

// width is the most bytes that a character takes in a line.
func width(c rune) int {
	switch {
	case strings.ContainsRune("\"\\\n\r\t", c):
		return 2
	case c < ' ' || c == '<' || c == '\u2028' || c == '\u2029' || c == utf8.RuneError:
		return len(`\u0000`)
	}
	return utf8.RuneLen(c)
}

// split returns the start of text that takes at most room in a line, and the rest.
func split(text string, room int) (head, rest string) {
	for i, c := range text {
		if room -= width(c); room < 0 {
			return text[:i], text[i:]
		}
	}
	return text, ""
}

func clip(text string, room int) string {
	head, rest := split(text, room)
	if rest != "" {
		head += "…"
	}
	return head
}

// abridge keeps both ends of a text, and returns how many bytes it took from the middle.
func abridge(text string, room int) (string, int) {
	head, rest := split(text, room/2)
	end := len(rest)
	for room /= 2; end > 0; {
		c, size := utf8.DecodeLastRuneInString(rest[:end])
		if room -= width(c); room < 0 {
			return fmt.Sprintf("%s[… %d bytes left out …]%s", head, end, rest[end:]), end
		}
		end -= size
	}
	return text, 0
}
