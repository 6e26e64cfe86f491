// Package plain keeps text from users, guests and targets from acting on a terminal.
package plain

import (
	"fmt"
	"io"
	"strings"
	"unicode"
	"unicode/utf8"
)

// Unsafe reports whether a terminal would act on c, or reorder text for it, rather than show it.
func Unsafe(c rune) bool {
	return unicode.IsControl(c) || unicode.Is(unicode.Bidi_Control, c) || c == '\u2028' || c == '\u2029'
}

// Line spells out every unsafe character, line breaks and tabs too.
func Line(text string) string { return escape(text, "") }

// Text is Line, but keeps line breaks and tabs.
func Text(text string) string { return escape(text, "\n\t") }

func escape(text, keep string) string {
	var out strings.Builder
	for len(text) > 0 {
		c, size := utf8.DecodeRuneInString(text)
		switch {
		case c == utf8.RuneError && size == 1:
			fmt.Fprintf(&out, `\x%02x`, text[0])
		case Unsafe(c) && !strings.ContainsRune(keep, c):
			quoted := fmt.Sprintf("%+q", c)
			out.WriteString(quoted[1 : len(quoted)-1])
		default:
			out.WriteRune(c)
		}
		text = text[size:]
	}
	return out.String()
}

// A Writer applies Text to a stream, and shows CRLF as a plain line break. Flush it at the end.
type Writer struct {
	To io.Writer
	// held is the start of a character, or a carriage return, that the next write may complete.
	held string
}

func (w *Writer) Write(p []byte) (int, error) {
	text := w.held + string(p)
	cut := len(strings.TrimSuffix(text, "\r"))
	for i := max(0, len(text)-utf8.UTFMax+1); i < len(text); i++ {
		if utf8.RuneStart(text[i]) && !utf8.FullRuneInString(text[i:]) {
			cut = i
			break
		}
	}
	w.held = text[cut:]
	_, err := io.WriteString(w.To, Text(strings.ReplaceAll(text[:cut], "\r\n", "\n")))
	return len(p), err
}

// Flush writes what is held back.
func (w *Writer) Flush() {
	_, _ = io.WriteString(w.To, Text(w.held))
	w.held = ""
}
