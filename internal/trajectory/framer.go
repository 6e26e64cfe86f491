package trajectory

import "bytes"

// A framer finds the JSON in a response: one object, or the data of each server-sent event. It goes by the
// content, since a client does not heed the Content-Type either.
type framer struct {
	limit int
	// begun is set at the first byte that says which it is.
	begun, streamed bool
	// data is the object or the event so far, and overflowed means that there was more than the limit.
	data       []byte
	overflowed bool

	// For a stream.
	line    []byte
	afterCR bool
	// For an object.
	depth           int
	quoted, escaped bool
}

// write calls take with each whole that p completes, or with nil for one that was too large.
func (f *framer) write(p []byte, take func([]byte)) {
	// A byte-order mark may be split too, so its bytes go one by one.
	for !f.begun && len(p) > 0 {
		if bytes.IndexByte([]byte(" \t\r\n\xef\xbb\xbf"), p[0]) >= 0 {
			p = p[1:]
		} else {
			f.begun, f.streamed = true, p[0] != '{'
		}
	}
	if f.streamed {
		f.writeStream(p, take)
	} else {
		f.writeObject(p, take)
	}
}

func (f *framer) keep(to *[]byte, p []byte) {
	if len(f.data)+len(f.line)+len(p) > f.limit {
		f.overflowed, f.data = true, nil
		p = p[:min(len(p), 1)] // The line is still no blank one.
		f.line = f.line[:0]
	}
	*to = append(*to, p...)
}

func (f *framer) dispatch(take func([]byte)) {
	if f.overflowed {
		take(nil)
	} else if len(bytes.TrimSpace(f.data)) > 0 {
		take(f.data)
	}
	f.data, f.overflowed = f.data[:0], false
}

// writeObject knows the end as soon as it has come, before the client does.
func (f *framer) writeObject(p []byte, take func([]byte)) {
	for i, c := range p {
		switch {
		case f.escaped:
			f.escaped = false
		case f.quoted:
			f.escaped, f.quoted = c == '\\', c != '"'
		case c == '"':
			f.quoted = true
		case c == '{':
			f.depth++
		case c == '}':
			if f.depth--; f.depth == 0 {
				f.keep(&f.data, p[:i+1])
				f.dispatch(take)
				return
			}
		}
	}
	f.keep(&f.data, p)
}

func (f *framer) writeStream(p []byte, take func([]byte)) {
	for len(p) > 0 {
		if f.afterCR && p[0] == '\n' {
			f.afterCR, p = false, p[1:]
			continue
		}
		end := bytes.IndexAny(p, "\r\n")
		if f.afterCR = end >= 0 && p[end] == '\r'; end < 0 {
			f.keep(&f.line, p)
			return
		}
		f.keep(&f.line, p[:end])
		if p = p[end+1:]; len(f.line) == 0 {
			f.dispatch(take)
		}
		f.endLine()
	}
}

func (f *framer) endLine() {
	if data, ok := bytes.CutPrefix(f.line, []byte("data:")); ok && !f.overflowed {
		f.data = append(append(f.data, data...), '\n')
	}
	f.line = f.line[:0]
}

// end takes a stream's last event, though no blank line followed it. The guest has had its bytes.
func (f *framer) end(take func([]byte)) {
	if f.streamed {
		f.endLine()
		f.dispatch(take)
	}
}
