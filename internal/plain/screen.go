package plain

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

const (
	escapeByte = 0x1b
	// maxSequence is far above the longest that draws anything: a colour for text, ground and underline together.
	maxSequence = 256

	// ResetScreen undoes the modes that a program may have left a terminal in.
	ResetScreen = "\x1b[?47;1047l\x1b7\x1b[r\x1b8" + // The main screen, all of which scrolls, with the cursor where it is.
		"\x1b[?1;5;9l\x1b[?1000;1002;1003;1004;1005;1006;1015;1016l\x1b[?2004;2026l" + // tmux ignores one long list.
		"\x1b[4l\x1b[?7;25h\x1b[0 q" +
		"\x1b>\x1b(B\x0f\x1b[m"
)

// A Screen passes on what a full-screen program needs of a terminal: text, the cursor, colours and modes. It drops
// what reaches beyond the screen, or has the terminal repeat text as if it were typed: the title, the clipboard,
// links, files, printing, the window, the keyboard, and whatever a multiplexer would hand to the terminal behind it.
type Screen struct {
	To io.Writer
	// Past is how many bytes are still to come that were shown once before. Their questions have had answers.
	Past uint64
	// Asked tells whether the terminal has been asked anything.
	Asked bool
	// held is the start of a character or a sequence.
	held []byte
	// inString means that all is dropped until a control string ends.
	inString bool
}

func (s *Screen) Write(p []byte) (int, error) {
	var out []byte
	rest := slices.Concat(s.held, p)
	for len(rest) > 0 {
		n, keep := s.next(rest)
		if n == 0 {
			break
		}
		if keep {
			out = append(out, rest[:n]...)
		}
		rest, s.Past = rest[n:], s.Past-min(s.Past, uint64(n))
	}
	s.held = bytes.Clone(rest)
	_, err := s.To.Write(out)
	return len(p), err
}

// next returns the length of what data starts with, or 0 if that is not yet whole.
func (s *Screen) next(data []byte) (n int, keep bool) {
	if data[0] == escapeByte {
		s.inString = false
		return s.sequence(data)
	}
	if s.inString {
		// A line break ends none, but a stray introducer must not hide all that follows.
		s.inString = !strings.ContainsRune("\a\x18\x1a\n", rune(data[0]))
		return 1, false
	}
	if !utf8.FullRune(data) {
		return 0, false
	}
	c, n := utf8.DecodeRune(data)
	return n, (c != utf8.RuneError || n > 1) && (!unicode.IsControl(c) || strings.ContainsRune("\a\b\t\n\v\f\r\x0e\x0f", c))
}

// sequence reads one as ECMA-48 has them: parameters if it is a control sequence, intermediate bytes, and a final one.
func (s *Screen) sequence(data []byte) (n int, keep bool) {
	n = 1
	skip := func(from, to byte) string {
		start := n
		for n < min(len(data), maxSequence) && from <= data[n] && data[n] <= to {
			n++
		}
		return string(data[start:n])
	}
	isControl := len(data) > 1 && data[1] == '['
	var parameters string
	if isControl {
		n++
		parameters = skip('0', '?')
	}
	between := skip(' ', '/')
	switch {
	case n == len(data):
		return 0, false
	case n >= maxSequence || data[n] < '0' || data[n] > '~':
		return n, false
	}
	final := rune(data[n])
	if !isControl {
		s.inString = between == "" && strings.ContainsRune("]P^_Xk", final)
		return n + 1, (between == "" && strings.ContainsRune("78=>DEHMc", final)) || ((between == "(" || between == ")") && strings.ContainsRune("0AB", final))
	}
	switch between + string(final) {
	case "n": // Where the cursor is, which line editors ask. The answer is numbers.
		return n + 1, (parameters == "6" || parameters == "5") && s.ask()
	case "c": // What the terminal can do, likewise.
		return n + 1, (parameters == "" || parameters == "0") && s.ask()
	case " q", "!p": // The cursor's shape, and a soft reset.
		return n + 1, true
	case "h", "l":
		return n + 1, isScreenMode(parameters)
	case "J": // Other numbers erase what has scrolled off.
		return n + 1, slices.Contains([]string{"", "0", "1", "2"}, parameters)
	}
	// With a private mark, the same letters ask questions and change what keys send, so that none could detach.
	return n + 1, between == "" && !strings.ContainsAny(parameters, "<=>?") && strings.ContainsRune("@ABCDEFGHIKLMPSTXZ`abdefgmrsu", final)
}

// ask reports whether a question is to be passed on.
func (s *Screen) ask() bool {
	s.Asked = s.Asked || s.Past == 0
	return s.Past == 0
}

// screenModes are for cursor keys, the cursor, wrapping, the mouse, focus, the other screen, pasting and drawing at once.
var screenModes = strings.Fields("1 5 7 9 12 25 47 1000 1002 1003 1004 1005 1006 1015 1016 1047 1048 1049 2004 2026")

func isScreenMode(parameters string) bool {
	modes, private := strings.CutPrefix(parameters, "?")
	if !private {
		return modes == "4" // Inserting.
	}
	return !slices.ContainsFunc(strings.Split(modes, ";"), func(mode string) bool { return !slices.Contains(screenModes, mode) })
}
