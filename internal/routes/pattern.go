package routes

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"strings"
)

const maxPathBytes = 8 << 10

// A pattern matches paths, segment by segment.
type pattern struct {
	// Each segment is its literal pieces. A parameter lies between each two.
	segments [][]string
	// open means that anything may follow the last piece, further segments too.
	open bool
}

var parameter = regexp.MustCompile(`\{[^{}/]+\}`)

func parsePattern(text, format string) (p pattern, err error) {
	switch {
	case !strings.HasPrefix(text, "/"):
		return p, fmt.Errorf("the path %.80q must start with \"/\"", text)
	case len(text) > maxPathBytes:
		return p, fmt.Errorf("the path %.80q is longer than %d bytes", text, maxPathBytes)
	}
	if format == Written {
		if text, p.open = strings.CutSuffix(text, "*"); strings.Contains(text, "*") {
			return p, errors.New("\"*\" can only end a path; write {name} for one segment")
		}
	}
	for segment := range strings.SplitSeq(text[1:], "/") {
		pieces := []string{segment}
		if format != HAR {
			pieces = parameter.Split(segment, -1)
		}
		for i, piece := range pieces {
			if format != HAR && strings.ContainsAny(piece, "{}") {
				return p, fmt.Errorf("the path %.80q has a brace that is not around a parameter's name", text)
			}
			pieces[i] = unescape(piece)
		}
		p.segments = append(p.segments, pieces)
	}
	return p, nil
}

// piecesIn is at least how many a pattern has.
func piecesIn(text string) int { return strings.Count(text, "/") + strings.Count(text, "{") }

func unescape(text string) string {
	if plain, err := url.PathUnescape(text); err == nil {
		return plain
	}
	return text
}

// split returns the segments of a path as it was sent, so that "%2F" divides nothing.
func split(path string) []string {
	segments := strings.Split(strings.TrimPrefix(path, "/"), "/")
	for i, segment := range segments {
		segments[i] = unescape(segment)
	}
	return segments
}

func (p pattern) matches(segments []string) bool {
	if len(segments) < len(p.segments) || (len(segments) > len(p.segments) && !p.open) {
		return false
	}
	for i, pieces := range p.segments {
		if !matchSegment(pieces, segments[i], p.open && i == len(p.segments)-1) {
			return false
		}
	}
	return true
}

// matchSegment gives each parameter the least that it can take, which is one byte, so it never goes back.
func matchSegment(pieces []string, text string, open bool) bool {
	text, ok := strings.CutPrefix(text, pieces[0])
	for i, piece := range pieces[1:] {
		if !ok || text == "" {
			return false
		}
		if i == len(pieces)-2 && !open {
			return strings.HasSuffix(text[1:], piece)
		}
		_, text, ok = strings.Cut(text[1:], piece)
	}
	return ok && (open || text == "")
}

// rank sorts a literal segment before one with a parameter in it, and that before a parameter alone.
func (p pattern) rank() string {
	rank := make([]byte, len(p.segments))
	for i, pieces := range p.segments {
		switch {
		case len(pieces) == 1:
		case strings.Join(pieces, "") != "":
			rank[i] = 1
		default:
			rank[i] = 2
		}
	}
	return string(rank)
}
