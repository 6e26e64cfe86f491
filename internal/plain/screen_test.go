package plain

import (
	"strings"
	"testing"
)

func TestAScreenPassesOnlyWhatDrawsHoweverItIsSplit(t *testing.T) {
	const draws = "é世\ufffd\r\n\t\a\b\x1b[2J\x1b[38;2;1;2;3m\x1b[?1049h\x1b[10;20H\x1b(0q\x1b(B\x1b7\x1b8\x1bM\x1b[2 q\x1b[6n\x1b[c"
	for name, dropped := range map[string]string{
		"the title":             "\x1b]0;x\a",
		"the clipboard":         "\x1b]52;c;eA==\x1b\\",
		"a link":                "\x1b]8;;https://example.test\x1b\\",
		"a window's name":       "\x1bkx\x1b\\",
		"what tmux hands on":    "\x1bPtmux;\x1b\x1b]52;c;eA==\a\x1b\\",
		"a request for text":    "\x1bP$qm\x1b\\\x1b[21t\x05\x1bZ\x1b[>q\x1b[?26n",
		"a picture":             "\x1b_Ga=T;eA==\x1b\\",
		"the keyboard":          "\x1b[>4;2m\x1b[>1u\x1b[=1u\x1b[2h\x1b[12l\x1b[20h",
		"the window's size":     "\x1b[?3h\x1b[?25;3h\x1b[?69h\x1b[8;1;1t",
		"the scrollback":        "\x1b[3J\x1b[03J\x1b[?3J",
		"other questions":       "\x1b[?u\x1b[?4m\x1b[?1;1S\x1b[?2048h",
		"printing":              "\x1b[5i",
		"eight-bit controls":    "\u009d\u009b\x9d\x9b\xff",
		"another character set": "\x1b%@\x1b G",
		"an unfinished one":     "\x1b[1;\x1b\x1b]0;x\x18",
	} {
		text := "a" + dropped + draws
		for split := range len(text) {
			var out strings.Builder
			s := &Screen{To: &out}
			_, _ = s.Write([]byte(text[:split]))
			if _, _ = s.Write([]byte(text[split:])); out.String() != "a"+draws {
				t.Fatalf("%s, split at %d: %q", name, split, out.String())
			}
		}
	}
}

func TestAScreenHoldsLittleAndShowsWhatFollowsAnEndlessSequence(t *testing.T) {
	for _, start := range []string{"\x1b[", "\x1b]", "\x1bP"} {
		var out strings.Builder
		s := &Screen{To: &out}
		if _, _ = s.Write([]byte(start + strings.Repeat("1", 1<<16))); len(s.held) > maxSequence {
			t.Errorf("after %q it holds %d bytes", start, len(s.held))
		}
		if _, _ = s.Write([]byte("\nnext")); !strings.HasSuffix(out.String(), "next") || strings.Contains(out.String(), "\x1b") {
			t.Errorf("after %q: %.40q", start, out.String())
		}
	}
}

func TestAScreenAsksNoQuestionTwice(t *testing.T) {
	const past, present = "\x1b[?1049h\x1b[6n\x1b[c", "\x1b[6n"
	var out strings.Builder
	s := &Screen{To: &out, Past: uint64(len(past))}
	if _, _ = s.Write([]byte(past)); s.Asked {
		t.Error("a question that was dropped counts as asked")
	}
	if _, _ = s.Write([]byte(present)); out.String() != "\x1b[?1049h"+present || !s.Asked {
		t.Errorf("got %q, and Asked is %v", out.String(), s.Asked)
	}
}
