package http1

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// The lengths of bodies that have no number.
const (
	Chunked    = -1
	UntilClose = -2
)

// A Request is a head that every server reads in the same way.
type Request struct {
	// Head is its exact bytes.
	Head                    string
	Method, Target, Version string
	Fields                  Fields
	// Length is that of its body, or Chunked.
	Length int64
	// WebSocket means that it asks for that upgrade. Any other is ambiguous.
	WebSocket bool
}

// An Ambiguous says why bytes can be read in more than one way.
type Ambiguous string

func (a Ambiguous) Error() string { return string(a) }

// maxBlankLines may come before a request, as some clients send one after a body.
const maxBlankLines = 2

// ReadRequest takes the next head. With an error it has taken nothing, so after a timeout it can be
// called again. A bad chunk that came with the head is reported here, and a later one by the Body.
func (r *Reader) ReadRequest() (*Request, error) {
	lines, blank, next, searched := r.paused.lines, r.paused.blank, r.paused.next, r.paused.searched
	for {
		data := r.Buffered()
		fresh, _, ended := bytes.Cut(data[searched:], []byte("\n"))
		fresh = bytes.TrimSuffix(fresh, []byte("\r"))
		if lines == 0 && bytes.ContainsFunc(fresh, isControl) {
			return nil, Ambiguous("its first line has a control character")
		}
		if searched += len(fresh); !ended {
			switch err := r.Fill(); {
			case errors.Is(err, ErrFull):
				return nil, Ambiguous("its head is longer than 64 KiB")
			case errors.Is(err, io.EOF) && lines == 0 && next == len(data):
				return nil, err
			case errors.Is(err, io.EOF):
				return nil, Ambiguous("its head is cut short")
			case err != nil:
				r.paused = progress{lines, blank, next, searched}
				return nil, err
			}
			continue
		}
		searched += bytes.IndexByte(data[searched:], '\n') + 1
		line, length := data[next:searched], searched-next
		next = searched
		switch {
		case !bytes.HasSuffix(line, []byte("\r\n")):
			return nil, Ambiguous("a line ends with no carriage return")
		case length > 2 && lines == 0 && !bytes.HasSuffix(line, []byte(" HTTP/1.1\r\n")) && !bytes.HasSuffix(line, []byte(" HTTP/1.0\r\n")):
			return nil, errRequestLine // At once, since a server may answer it with no more.
		case length > 2:
			lines++
		case lines == 0 && blank == maxBlankLines:
			return nil, Ambiguous("blank lines come before it")
		case lines == 0:
			blank++
		default:
			req, err := ParseRequest(string(data[:next]))
			if err == nil && req.Length == Chunked {
				err = checkChunks(data[next:])
			}
			if err != nil {
				return nil, err
			}
			r.Take(next)
			return req, nil
		}
	}
}

const errRequestLine = Ambiguous("its first line is not a method, a target and HTTP/1.0 or HTTP/1.1")

func isControl(c rune) bool { return c < ' ' || c == 0x7f }

// ParseRequest reads one whole head. Its error is an Ambiguous.
func ParseRequest(head string) (*Request, error) {
	req := &Request{Head: head, Fields: make(Fields, 0, strings.Count(head, "\n"))}
	line, rest, _ := strings.Cut(strings.TrimLeft(head, "\r\n"), "\r\n")
	req.Method, line, _ = strings.Cut(line, " ")
	req.Target, req.Version, _ = strings.Cut(line, " ")
	if !isToken(req.Method) || strings.ContainsFunc(req.Target, isControl) || (req.Version != "HTTP/1.1" && req.Version != "HTTP/1.0") {
		return nil, errRequestLine
	}
	for rest != "\r\n" {
		line, after, whole := strings.Cut(rest, "\r\n")
		name, value, hasColon := strings.Cut(line, ":")
		if !whole || !hasColon || !isToken(name) || !httpguts.ValidHeaderFieldValue(value) {
			return nil, Ambiguous("a header is folded or malformed")
		}
		req.Fields, rest = append(req.Fields, Field{name, strings.Trim(value, " \t"), rest[:len(line)+2]}), after
	}
	if err := req.checkTarget(); err != nil {
		return nil, err
	}
	if err := req.readFraming(); err != nil {
		return nil, err
	}
	return req, nil
}

func (req *Request) checkTarget() error {
	authority, _, absolute := req.cutAuthority()
	switch {
	case strings.EqualFold(req.Method, http.MethodConnect):
		return Ambiguous("CONNECT opens a tunnel")
	case strings.HasSuffix(req.Target, "\x85") || strings.HasSuffix(req.Target, "\xa0"):
		return Ambiguous("its target ends with what is a space in Latin-1")
	case absolute && (authority == "" || strings.ContainsAny(authority, `@\%`)):
		return Ambiguous("the host in its target can be read in several ways")
	case !absolute && !strings.HasPrefix(req.Target, "/") && (req.Target != "*" || req.Method != http.MethodOptions):
		return Ambiguous("its target is neither a path nor a URL")
	}
	return nil
}

// decisive are the headers that say where a request goes and where it ends.
var decisive = []string{"Host", "Content-Length", "Transfer-Encoding", "Upgrade", "Expect"}

func (req *Request) readFraming() error {
	var count [5]int
	for _, f := range req.Fields {
		for i, name := range decisive {
			if !f.Resembles(name) {
				continue
			}
			if count[i]++; count[i] > 1 || !f.Is(name) || (name != "Upgrade" && req.Fields.Lists("Connection", name)) {
				return Ambiguous(name + " is repeated, misspelt or named in Connection")
			}
			ok := true
			switch name {
			case "Content-Length":
				req.Length, ok = parseLength(f.Value)
			case "Transfer-Encoding":
				req.Length, ok = Chunked, f.Value == "chunked" && req.Version == "HTTP/1.1"
			case "Upgrade":
				req.WebSocket = true
				ok = strings.EqualFold(f.Value, "websocket") && req.Method == http.MethodGet
			case "Expect":
				ok = strings.EqualFold(f.Value, "100-continue")
			}
			if !ok {
				return Ambiguous("its " + name + " is not one that can be followed")
			}
		}
	}
	if (count[1] > 0 && count[2] > 0) || (req.WebSocket && req.Length != 0) {
		return Ambiguous("its body's length is given in two ways")
	}
	return nil
}

func (req *Request) cutAuthority() (authority, rest string, absolute bool) {
	if strings.HasPrefix(req.Target, "/") {
		return "", req.Target, false
	}
	scheme, rest, _ := strings.Cut(req.Target, "://")
	if !strings.EqualFold(scheme, "http") && !strings.EqualFold(scheme, "https") {
		return "", req.Target, false
	}
	if i := strings.IndexAny(rest, "/?#"); i >= 0 {
		return rest[:i], rest[i:], true
	}
	return rest, "", true
}

// Hosts returns those that it names: in its target, and in its Host.
func (req *Request) Hosts() []string {
	hosts := req.Fields.All("Host")
	if authority, _, absolute := req.cutAuthority(); absolute {
		return append([]string{authority}, hosts...)
	}
	return hosts
}

// PathAndQuery returns those parts of its target, still encoded.
func (req *Request) PathAndQuery() (path, query string) {
	_, rest, _ := req.cutAuthority()
	path, query, _ = strings.Cut(rest, "?")
	if !strings.HasPrefix(path, "/") {
		path = "/" + path
	}
	return path, query
}

// Encode writes the head anew. Headers that were not changed keep their bytes.
func (req *Request) Encode() []byte {
	return req.Fields.appendTo([]byte(req.Method + " " + req.Target + " " + req.Version + "\r\n"))
}
