package http1

import (
	"bytes"
	"regexp"
	"slices"
	"strings"
)

// A Guess is whether a stream is HTTP.
type Guess uint8

// The guesses.
const (
	No Guess = iota
	Maybe
	Yes
)

// spaces are the bytes at which some server splits a first line. Python's takes all of them.
const spaces = " \t\v\f\r\x1c\x1d\x1e\x1f\x85\xa0"

func isSpace(c byte) bool { return strings.IndexByte(spaces, c) >= 0 }

var (
	// A word and then a path or a URL is a request to some server, with a version or without.
	startsAsRequest = regexp.MustCompile(`^[!-~]+ +(/|[a-zA-Z][a-zA-Z0-9+.-]*://)`)
	namesVersion    = regexp.MustCompile(`(?i) HTTP */ *\d`)
	startsAsMethod  = regexp.MustCompile(`^[a-zA-Z_-]{3,} `)
)

// Sniff says whether any server might take the start of a stream for the start of a request. More bytes
// never change a Yes or a No. Time does not settle a Maybe: the rest of the line can come at any point.
func Sniff(start []byte) Guess {
	start = start[:min(len(start), maxSniffed)]
	switch guess := sniff(start); {
	case guess != Maybe || len(start) < maxSniffed:
		return guess
	case slices.ContainsFunc(start, isSpace) || start[0] == '\n':
		return Yes
	}
	// One word of that length is data. If it does end as a request's first line, RequestLines finds that.
	return No
}

// maxSniffed bounds the work on each new piece of a stream. So many bytes are never a Maybe.
const maxSniffed = 4 << 10

func sniff(start []byte) Guess {
	for len(start) > 0 && (start[0] == '\n' || isSpace(start[0])) {
		start = start[1:]
	}
	line, _, ended := bytes.Cut(start, []byte("\n"))
	if word, rest, _ := bytes.Cut(line, []byte(" ")); bytes.HasPrefix(rest, []byte("/")) && isToken(string(word)) {
		return Yes
	}
	if len(line) > 0 && !isToken(string(line[:1])) {
		return No
	}
	line = slices.Clone(line)
	for i, c := range line {
		if isSpace(c) {
			line[i] = ' '
		}
	}
	// A binary protocol may never send a line's end.
	if i := slices.IndexFunc(line, func(c byte) bool { return c < '\t' }); i >= 0 && !startsAsMethod.Match(line) {
		line, ended = line[:i], true
	}
	switch {
	case startsAsRequest.Match(line) || namesVersion.Match(line):
		return Yes
	case ended:
		return No
	}
	return Maybe
}

// versionEnd is what may come between "HTTP/" and the end of a first line, at any length.
const versionEnd = "0123456789. \t\v\f\r"

// Tail returns the end of data, in at most twice size bytes. With what follows, RequestLines finds in it
// the line that it would in all of data: only the middle of a long padding is left out.
func Tail(data []byte, size int) []byte {
	padding := len(bytes.TrimRight(data, versionEnd))
	return slices.Concat(data[max(0, padding-size):padding], data[max(padding, len(data)-size):])
}

// RequestLines counts what could be the end of a request's first line, wherever it is. A server that
// skips what it does not understand would start there.
func RequestLines(data []byte) (n int) {
	const version = "HTTP/"
	for {
		line, rest, ended := bytes.Cut(data, []byte("\n"))
		if !ended {
			return n
		}
		if data = rest; len(line) == 0 || strings.IndexByte(versionEnd+"/", line[len(line)-1]) < 0 {
			continue // As nearly every line of a binary stream does, and much sooner so.
		}
		if i := len(bytes.TrimRight(line, versionEnd)) - len(version); i >= 0 && bytes.EqualFold(line[i:i+len(version)], []byte(version)) {
			n++
		}
	}
}

// Across is RequestLines and Tail for a piece that follows a tail, without copying all of it.
func Across(tail, piece []byte, size int) (requestLines int, newTail []byte) {
	end := bytes.IndexByte(piece, '\n') + 1
	if end == 0 {
		return 0, Tail(slices.Concat(tail, piece), size)
	}
	return RequestLines(slices.Concat(tail, piece[:end])) + RequestLines(piece[end:]), Tail(piece[bytes.LastIndexByte(piece, '\n')+1:], size)
}
