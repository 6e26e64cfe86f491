package har

import (
	"fmt"
	"net/url"
	"regexp"
	"strings"
	"unicode/utf8"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A pair is a header, a cookie or a parameter.
type pair struct {
	Name    string `json:"name"`
	Value   string `json:"value"`
	Comment string `json:"comment,omitempty"`
}

// pairOf loses no byte, though JSON can only hold Unicode.
func pairOf(name, value string) pair {
	if utf8.ValidString(name) && utf8.ValidString(value) {
		return pair{Name: name, Value: value}
	}
	return pair{latin1(name), latin1(value), "not UTF-8; each character stands for one byte"}
}

func latin1(text string) string {
	characters := make([]rune, len(text))
	for i := range len(text) {
		characters[i] = rune(text[i])
	}
	return string(characters)
}

// A head is read without judging it, since attack traffic belongs in the archive too.
type head struct {
	line    string
	fields  []pair
	size    int64
	removed bool
}

func readHead(body *firebreakv1.Body) head {
	if body == nil {
		return head{fields: []pair{}, size: -1}
	}
	line, rest, _ := strings.Cut(strings.TrimLeft(string(body.GetData()), "\r\n"), "\n")
	return head{strings.TrimSpace(line), readFields(rest), int64(body.GetSize()), body.GetRemoved()}
}

func readFields(text string) []pair {
	fields := []pair{}
	for line := range strings.Lines(text) {
		if name, value, _ := strings.Cut(strings.TrimRight(line, "\r\n"), ":"); name != "" || value != "" {
			fields = append(fields, pairOf(name, strings.Trim(value, " \t")))
		}
	}
	return fields
}

func (h head) all(name string) (values []string) {
	for _, field := range h.fields {
		if strings.EqualFold(field.Name, name) {
			values = append(values, field.Value)
		}
	}
	return values
}

func (h head) get(name string) string {
	if values := h.all(name); len(values) > 0 {
		return values[0]
	}
	return ""
}

func appendCookie(cookies []pair, text string) []pair {
	if name, value, _ := strings.Cut(strings.TrimSpace(text), "="); name != "" {
		return append(cookies, pairOf(name, value))
	}
	return cookies
}

// readQuery keeps the order, and what cannot be unescaped as it is.
func readQuery(query string) []pair {
	unescape := func(text string) string {
		if plain, err := url.QueryUnescape(text); err == nil {
			return plain
		}
		return text
	}
	pairs := []pair{}
	for item := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(item, "="); item != "" {
			pairs = append(pairs, pairOf(unescape(name), unescape(value)))
		}
	}
	return pairs
}

var escaped = regexp.MustCompile(`^%[[:xdigit:]]{2}`)

// escapeURL encodes what a client may send but no URL may hold.
func escapeURL(text string) string {
	var out strings.Builder
	for i, c := range []byte(text) {
		if (c == '%' && !escaped.MatchString(text[i:])) || c <= ' ' || c >= 0x7f || strings.IndexByte("\"#<>\\^`{|}", c) >= 0 {
			fmt.Fprintf(&out, "%%%02X", c)
		} else {
			out.WriteByte(c)
		}
	}
	return out.String()
}
