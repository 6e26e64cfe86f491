package cli

import (
	"bytes"
	"strconv"
	"strings"
	"unicode/utf8"
)

var bareQuotes = strings.NewReplacer(`\\`, `\\`, `\"`, `"`)

// exact spells text in printable ASCII, so that no two texts look the same. plain.Line only keeps a
// terminal safe: it lets look-alike and invisible characters through, and text that imitates an escape.
func exact(text string) string {
	spelt := strconv.QuoteToASCII(text)
	spelt = bareQuotes.Replace(spelt[1 : len(spelt)-1])
	if rest, blank := strings.CutSuffix(spelt, " "); blank {
		return rest + `\x20`
	}
	return spelt
}

// brief is exact for one cell or part of a line.
func brief(text string) string {
	const most = 300
	if utf8.RuneCountInString(text) <= most {
		return exact(text)
	}
	return exact(string([]rune(text)[:most])) + "…"
}

// quoted shows every byte of a request, line ends too, behind a margin. It breaks lines to fit a
// terminal's width, if that is above 0, so that none can run on and pass for one of ours.
func quoted(data []byte, width int) (lines []string) {
	const margin = "| "
	for line := range bytes.Lines(data) {
		text := exact(string(line))
		for room := width - len(margin); room > 0 && len(text) > room; text = text[room:] {
			lines = append(lines, margin+text[:room])
		}
		lines = append(lines, margin+text)
	}
	return lines
}
