package scope

import (
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/unicode/norm"
)

// A Path is every way in which a server, or a chain of them, might read the path of a request.
// The zero Path is one that could be anything.
type Path struct{ readings []string }

// Beyond these, a path could be anything.
const (
	maxReadings     = 512
	maxReadingBytes = 1 << 20
)

// rewrites are what servers do to a path. They do them in any order, and some more than once.
var rewrites = []func(string) string{
	func(p string) string { return decodePercent(p, "") },
	func(p string) string { return decodePercent(p, `/\%;?#`) },
	func(p string) string { return strings.ReplaceAll(p, `\`, "/") },
	func(p string) string { return cutAt(p, "?#\x00") },
	func(p string) string { return eachSegment(p, func(s string) string { return cutAt(s, ";") }) },
	func(p string) string { return eachSegment(p, trimSegment) },
	norm.NFKC.String,
	mergeSlashes,
	removeDots,
}

// ReadPath works out the readings of a path, given without its query.
func ReadPath(path string) Path {
	if !strings.HasPrefix(path, "/") {
		path = "/" + path
	}
	readings := []string{path}
	if isPlain(path) {
		return Path{readings}
	}
	seen, size := map[string]bool{path: true}, 0
	for i := 0; i < len(readings); i++ {
		for _, rewrite := range rewrites {
			if next := rewrite(readings[i]); !seen[next] {
				seen[next], readings, size = true, append(readings, next), size+len(next)
			}
		}
		if len(readings) > maxReadings || size > maxReadingBytes {
			return Path{}
		}
	}
	return Path{readings}
}

// Known reports whether the readings could be listed.
func (p Path) Known() bool { return p.readings != nil }

// Any reports whether some reading may match.
func (p Path) Any(match func(string) bool) bool {
	return !p.Known() || slices.ContainsFunc(p.readings, match)
}

// All reports whether every reading is sure to match.
func (p Path) All(match func(string) bool) bool {
	return !p.Any(func(reading string) bool { return !match(reading) })
}

func isPlain(path string) bool {
	return !strings.ContainsFunc(path, func(c rune) bool { return c <= ' ' || c > '~' || strings.ContainsRune(`%\?#;:`, c) }) &&
		!strings.Contains(path, "//") && !strings.Contains(path, "./") && !strings.HasSuffix(path, ".")
}

func cutAt(text, any string) string {
	if i := strings.IndexAny(text, any); i >= 0 {
		return text[:i]
	}
	return text
}

func eachSegment(path string, change func(string) string) string {
	segments := strings.Split(path, "/")
	for i, segment := range segments {
		segments[i] = change(segment)
	}
	return strings.Join(segments, "/")
}

// trimSegment drops what Windows, and servers that trim, take to be no part of a name.
func trimSegment(segment string) string {
	segment = strings.TrimFunc(cutAt(segment, ":"), func(c rune) bool { return c <= ' ' })
	if trimmed := strings.TrimRight(segment, ". "); trimmed != "" {
		return trimmed
	}
	return segment
}

func mergeSlashes(path string) string {
	for strings.Contains(path, "//") {
		path = strings.ReplaceAll(path, "//", "/")
	}
	return path
}

// removeDots is that of RFC 3986. Unlike path.Clean, it keeps empty segments.
func removeDots(path string) string {
	var kept []string
	segments := strings.Split(path, "/")[1:]
	for i, segment := range segments {
		if segment == ".." && len(kept) > 0 {
			kept = kept[:len(kept)-1]
		}
		if segment != "." && segment != ".." {
			kept = append(kept, segment)
		} else if i == len(segments)-1 {
			kept = append(kept, "")
		}
	}
	return "/" + strings.Join(kept, "/")
}

// decodePercent decodes once, but for the characters in keep. It leaves what is malformed, and takes
// %uXXXX and overlong UTF-8 as lax servers do.
func decodePercent(text, keep string) string {
	hex := func(at, digits int) (uint64, bool) {
		if at+digits > len(text) {
			return 0, false
		}
		n, err := strconv.ParseUint(text[at:at+digits], 16, 16)
		return n, err == nil
	}
	var out []byte
	for i := 0; i < len(text); i++ {
		c := text[i]
		if c == '%' {
			if n, ok := hex(i+1, 2); ok && strings.IndexByte(keep, byte(n)) < 0 {
				c, i = byte(n), i+2
			} else if n, ok := hex(i+2, 4); ok && text[i+1]|0x20 == 'u' {
				out, i = append(out, string(rune(n))...), i+5
				continue
			}
		}
		if last := len(out) - 1; last >= 0 && out[last]&0xfe == 0xc0 {
			out[last] = out[last]<<6 | c&0x3f
		} else {
			out = append(out, c)
		}
	}
	return string(out)
}
