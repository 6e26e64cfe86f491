package http1

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
)

// A Response is a head, read as forgivingly as clients do.
type Response struct {
	Head string
	// Line is the first, without its end.
	Line   string
	Status int
	Fields Fields
}

const errNoResponse = Ambiguous("the response is not HTTP/1")

// ReadResponse takes the next head. If the error is an Ambiguous, it has taken nothing.
func (r *Reader) ReadResponse() (*Response, error) {
	for next := r.paused.next; ; {
		data := r.Buffered()
		if n := min(len(data), len("HTTP/")); string(data[:n]) != "HTTP/"[:n] {
			return nil, errNoResponse
		}
		length := bytes.IndexByte(data[next:], '\n') + 1
		if next += length; length == 0 {
			if err := r.Fill(); errors.Is(err, ErrFull) || (errors.Is(err, io.EOF) && len(data) > 0) {
				return nil, errNoResponse
			} else if err != nil {
				r.paused = progress{next: next, searched: next}
				return nil, err
			}
		} else if length == 1 || (length == 2 && data[next-2] == '\r') {
			response, err := ParseResponse(string(data[:next]))
			if err == nil {
				r.Take(next)
			}
			return response, err
		}
	}
}

// ParseResponse reads one whole head. Its error is an Ambiguous.
func ParseResponse(head string) (*Response, error) {
	line, rest, _ := strings.Cut(head, "\n")
	response := &Response{Head: head, Line: strings.TrimSpace(line), Fields: make(Fields, 0, strings.Count(rest, "\n"))}
	_, code, _ := strings.Cut(response.Line, " ")
	code, _, _ = strings.Cut(strings.TrimSpace(code), " ")
	if response.Status, _ = strconv.Atoi(code); response.Status < 100 || response.Status > 999 {
		return nil, errNoResponse
	}
	for line := range strings.Lines(rest) {
		if line != "\n" && line != "\r\n" {
			name, value, _ := strings.Cut(line, ":")
			response.Fields = append(response.Fields, Field{strings.TrimSpace(name), strings.TrimSpace(value), line})
		}
	}
	return response, nil
}

// Interim reports whether another response to the same request follows.
func (r *Response) Interim() bool {
	return r.Status < http.StatusOK && r.Status != http.StatusSwitchingProtocols
}

// Length returns that of its body, given the request's method.
func (r *Response) Length(method string) int64 {
	switch {
	case r.Status == http.StatusSwitchingProtocols:
		return UntilClose
	case r.Interim() || method == http.MethodHead || r.Status == http.StatusNoContent || r.Status == http.StatusNotModified:
		return 0
	case r.Fields.Lists("Transfer-Encoding", "chunked"):
		return Chunked
	}
	if lengths := slices.Compact(r.Fields.All("Content-Length")); len(lengths) == 1 {
		if n, err := strconv.ParseUint(lengths[0], 10, 62); err == nil {
			return int64(n)
		}
	}
	return UntilClose
}

// Encode writes the head anew. Headers that were not changed keep their bytes.
func (r *Response) Encode() []byte { return r.Fields.appendTo([]byte(r.Line + "\r\n")) }
