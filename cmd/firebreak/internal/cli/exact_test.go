package cli

import (
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestARequestIsShownWithItsLineEnds(t *testing.T) {
	got := strings.Join(quoted([]byte("POST /\u0430 HTTP/1.1\r\n\n\"a\\n\"\x1b[2J\xff\u200b "), 0), "\n")
	const want = `| POST /\u0430 HTTP/1.1\r\n
| \n
| "a\\n"\x1b[2J\xff\u200b\x20`
	if got != want {
		t.Errorf("got\n%s", got)
	}
}

func TestWhatIsShownGivesBackEveryByte(t *testing.T) {
	pieces := rapid.OneOf(rapid.String(), rapid.SampledFrom([]string{`\`, `"`, `\n`, `\x20`, "\r", "\n", " ", "| ", "\xff", "\xc3", "\x1b", "\u202e"}))
	rapid.Check(t, func(t *rapid.T) {
		request := strings.Join(rapid.SliceOf(pieces).Draw(t, "request"), "")
		width := rapid.SampledFrom([]int{0, 3, 20, 80}).Draw(t, "width")
		var shown string
		for _, line := range quoted([]byte(request), width) {
			text, behindMargin := strings.CutPrefix(line, "| ")
			if !behindMargin || (width > 0 && len(line) > width) || strings.ContainsFunc(line, func(c rune) bool { return c < ' ' || c > '~' }) {
				t.Fatalf("the line %q", line)
			}
			shown += text
		}
		if back, err := strconv.Unquote(`"` + strings.ReplaceAll(shown, `"`, `\"`) + `"`); err != nil || back != request {
			t.Fatalf("%s reads as %q, %v", shown, back, err)
		}
	})
}
