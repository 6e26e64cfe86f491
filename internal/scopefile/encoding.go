package scopefile

import (
	"bytes"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	utf16 "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
)

var lineEnds = strings.NewReplacer("\r\r\n", "\n", "\r\n", "\n", "\r", "\n", "\u2028", "\n", "\u2029", "\n", "\u0085", "\n")

// decode returns the text with "\n" for every line end.
func (r *reader) decode(data []byte) (string, bool) {
	starts := func(mark string) bool { return bytes.HasPrefix(data, []byte(mark)) }
	var from encoding.Encoding
	switch {
	case len(data) > MaxBytes:
		r.Add(1, "the file is larger than the limit of %d MiB", MaxBytes>>20)
		return "", false
	case starts("PK\x03\x04") || starts("\xd0\xcf\x11\xe0") || starts("%PDF"):
		r.Add(1, "this is a spreadsheet or a document; save its scope as CSV or plain text")
		return "", false
	case starts("\xff\xfe\x00\x00") || starts("\x00\x00\xfe\xff"):
		from = utf32.UTF32(utf32.LittleEndian, utf32.ExpectBOM)
	case starts("\xff\xfe") || (len(data) > 1 && data[1] == 0):
		from = utf16.UTF16(utf16.LittleEndian, utf16.UseBOM)
	case starts("\xfe\xff") || starts("\x00"):
		from = utf16.UTF16(utf16.BigEndian, utf16.UseBOM)
	case !utf8.Valid(data) && bytes.ContainsFunc(data, func(c rune) bool { return c >= utf8.RuneSelf && c != utf8.RuneError }):
		// In either encoding, some name might come out as another.
		r.Add(lineAt(string(data), bytes.IndexRune(data, utf8.RuneError)), "this is not UTF-8, though other parts are; save the file as UTF-8")
		return "", false
	case !utf8.Valid(data):
		from = charmap.Windows1252
		r.notice(1, "this is not UTF-8, and was read as Windows-1252")
	}
	if from != nil {
		data, _ = from.NewDecoder().Bytes(data) // What it cannot decode becomes U+FFFD.
	}
	text := strings.TrimSuffix(lineEnds.Replace(strings.TrimPrefix(string(data), "\ufeff")), "\x1a")
	if i := strings.IndexByte(text, 0); i >= 0 {
		r.Add(lineAt(text, i), "this is not text; save the file as UTF-8")
		return "", false
	}
	return text, true
}

func lineAt(text string, offset int) int {
	return 1 + strings.Count(text[:min(offset, len(text))], "\n")
}

// undecorate gives what a word processor or a web page made of typed text its plain form again.
func undecorate(text string) string {
	return strings.TrimSpace(strings.Map(func(c rune) rune {
		switch {
		case c == '\n':
			return c
		case unicode.Is(unicode.Cf, c) || unicode.Is(unicode.Variation_Selector, c):
			return -1
		case unicode.IsSpace(c):
			return ' '
		case unicode.Is(unicode.Pd, c) || c == '−':
			return '-'
		case strings.ContainsRune("“”„«»", c):
			return '"'
		case strings.ContainsRune("‘’‚", c):
			return '\''
		case c == '∗' || c == '＊':
			return '*'
		}
		return c
	}, text))
}

// word reduces a heading, a key or a cell to its letters and digits, in lower case.
func word(text string) string {
	return strings.Map(func(c rune) rune {
		if unicode.IsLetter(c) || unicode.IsDigit(c) {
			return unicode.ToLower(c)
		}
		return -1
	}, text)
}
