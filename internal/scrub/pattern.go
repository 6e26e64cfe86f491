package scrub

import (
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// expansion is the most bytes that spell one byte of a secret: 4/3 in base64, times 6 when escaped.
const expansion = 8

// A pattern is one encoding of a secret. Encoders disagree about which punctuation they escape and
// how, but leave letters and digits alone. So it is found by its longest run of those, and then
// followed outwards through any mixture of escapes.
type pattern struct {
	anchor string
	// before runs backwards from the anchor.
	before, after []part
	// In base64 the character at either end may be shared with a neighbour. It has bits of the secret too.
	sharesFirst, sharesLast bool
}

// A part is the spellings of one character, or the one spelling of some letters and digits.
type part []string

func patternsOf(secret string) []*pattern {
	patterns := []*pattern{newPattern(secret, &textSpellings)}
	digits, escaped := hex.EncodeToString([]byte(secret)), percent(secret, "%")
	for _, text := range slices.Compact([]string{digits, strings.ToUpper(digits), escaped, strings.ToUpper(escaped)}) {
		patterns = append(patterns, &pattern{anchor: text})
	}
	for shift := range 3 {
		text := base64.RawStdEncoding.EncodeToString(append(make([]byte, shift), secret...))
		bits := 8 * (shift + len(secret))
		p := newPattern(text[(8*shift+5)/6:bits/6], &base64Spellings)
		p.sharesFirst, p.sharesLast = shift != 0, bits%6 != 0
		patterns = append(patterns, p)
	}
	return patterns
}

func percent(text, sign string) string {
	var escaped []byte
	for i := range len(text) {
		escaped = hex.AppendEncode(append(escaped, sign...), []byte{text[i]})
	}
	return string(escaped)
}

func isPlain(c byte) bool { return '0' <= c && c <= '9' || 'a' <= c|0x20 && c|0x20 <= 'z' }

func newPattern(text string, ascii *[utf8.RuneSelf]part) *pattern {
	var parts []part
	anchor, at := "", -1
	for text != "" {
		n := 0
		for n < len(text) && isPlain(text[n]) {
			n++
		}
		switch {
		case n > 0:
			if n > len(anchor) {
				anchor, at = text[:n], len(parts)
			}
			parts = append(parts, part{text[:n]})
		case text[0] < utf8.RuneSelf:
			n, parts = 1, append(parts, ascii[text[0]])
		default:
			_, n = utf8.DecodeRuneInString(text)
			parts = append(parts, spellingsOf(text[:n]))
		}
		text = text[n:]
	}
	p := &pattern{anchor: anchor, before: parts[:max(at, 0)], after: parts[at+1:]}
	slices.Reverse(p.before)
	return p
}

var textSpellings, base64Spellings = func() (text, either [utf8.RuneSelf]part) {
	for c := range text {
		text[c] = spellingsOf(string(rune(c)))
	}
	either['+'], either['/'] = slices.Concat(text['+'], text['-']), slices.Concat(text['/'], text['_'])
	return text, either
}()

// spellingsOf lists how URLs, JSON and HTML write one character.
func spellingsOf(char string) part {
	named := map[string]part{
		// A server that decodes a value once too often makes a space of a plus.
		" ": {"+", "%2B"}, "+": {" ", "&plus;"}, "/": {`\/`, "&sol;"}, `\`: {`\\`}, `"`: {`\"`, "&quot;"}, "'": {`\'`, "&apos;"},
		"&": {"&amp;"}, "<": {"&lt;"}, ">": {"&gt;"}, "\n": {`\n`}, "\r": {`\r`}, "\t": {`\t`}, "\b": {`\b`}, "\f": {`\f`},
	}
	once, twice := percent(char, "%"), percent(char, "%25")
	all := append(part{char, once, strings.ToUpper(once), twice, strings.ToUpper(twice), percent(char, `\x`)}, named[char]...)
	if r, _ := utf8.DecodeRuneInString(char); utf8.ValidString(char) {
		var lower, upper string
		for _, unit := range utf16.Encode([]rune{r}) {
			lower, upper = lower+fmt.Sprintf(`\u%04x`, unit), upper+fmt.Sprintf(`\u%04X`, unit)
		}
		all = append(all, lower, upper)
		for _, format := range []string{"&#%d;", "&#%03d;", "&#x%x;", "&#x%X;"} {
			all = append(all, fmt.Sprintf(format, r))
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}

// match reports the extent of the pattern in data, if its anchor is at a place.
func (p *pattern) match(data []byte, at int, found func(start, end int)) {
	if !has(data, at, p.anchor) {
		return
	}
	end, ok := follow(data, at+len(p.anchor), p.after, false)
	if !ok {
		return
	}
	start, ok := follow(data, at, p.before, true)
	if !ok {
		return
	}
	if p.sharesFirst && start > 0 && isBase64(data[start-1]) {
		start--
	}
	if p.sharesLast && end < len(data) && isBase64(data[end]) {
		end++
	}
	found(start, end)
}

func isBase64(c byte) bool { return isPlain(c) || c == '+' || c == '/' || c == '-' || c == '_' }

func has(data []byte, at int, text string) bool {
	return at >= 0 && at+len(text) <= len(data) && string(data[at:at+len(text)]) == text
}

// follow returns the furthest place that parts lead to. There can be several, as "%" starts "%25".
func follow(data []byte, from int, parts []part, backwards bool) (int, bool) {
	var room [2][4]int
	places, next := append(room[0][:0], from), room[1][:0]
	for _, spellings := range parts {
		for _, place := range places {
			for _, text := range spellings {
				start, to := place, place+len(text)
				if backwards {
					start, to = place-len(text), place-len(text)
				}
				if has(data, start, text) && !slices.Contains(next, to) {
					next = append(next, to)
				}
			}
		}
		if len(next) == 0 {
			return 0, false
		}
		places, next = next, places[:0]
	}
	if backwards {
		return slices.Min(places), true
	}
	return slices.Max(places), true
}
