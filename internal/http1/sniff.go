package http1

import (
	"bytes"
	"regexp"
)

// A Guess is whether a stream is HTTP.
type Guess uint8

// The guesses.
const (
	No Guess = iota
	Maybe
	Yes
)

var (
	// A word and then a path or a URL is a request to some server, with a version or without.
	startsAsRequest = regexp.MustCompile(`^[!-~]+[ \t\v\f\r]+(/|[a-zA-Z][a-zA-Z0-9+.-]*://)`)
	namesVersion    = regexp.MustCompile(`(?i)\sHTTP\s*/\s*\d`)
)

// Sniff says whether any server might take the start of a stream for the start of a request.
func Sniff(start []byte) Guess {
	line, _, ended := bytes.Cut(bytes.TrimLeft(start, " \t\v\f\r\n"), []byte("\n"))
	word, rest, _ := bytes.Cut(line, []byte(" "))
	switch {
	case bytes.HasPrefix(rest, []byte("/")) && isToken(string(word)):
		return Yes
	case len(line) > 0 && !isToken(string(line[:1])):
		return No
	case startsAsRequest.Match(line) || namesVersion.Match(line):
		return Yes
	case ended || bytes.ContainsFunc(line, func(c rune) bool { return c < '\t' }):
		return No
	}
	return Maybe
}

// RequestLines counts what could be the end of a request's first line, wherever it is. A server that
// skips what it does not understand would start there.
func RequestLines(data []byte) (n int) {
	const version = "HTTP/"
	for {
		i := bytes.Index(data, []byte(version))
		if i < 0 {
			return n
		}
		data = data[i+len(version):]
		if rest := bytes.TrimLeft(data, "0123456789. \t\r"); len(rest) > 0 && rest[0] == '\n' {
			n++
		}
	}
}
