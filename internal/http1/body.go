package http1

import (
	"bytes"
	"errors"
	"io"
	"strconv"
)

// A Body reads one message's body, and stops at its end. If an error is an Ambiguous, the bytes at
// fault are still in the Reader.
type Body struct {
	// Tap, if set, is given the content as it is read.
	Tap io.Writer
	// Trailer has a response's trailer lines, once it has ended.
	Trailer []byte

	r       *Reader
	chunked bool
	// lenient allows what only a response may have: extensions and trailers.
	lenient bool
	left    int64 // Of the content, or of the present chunk.
	expect  expectation
	framing []byte // What has been taken from r, and not yet read. It is the end of line.
	line    []byte
}

type expectation uint8

const (
	content expectation = iota
	chunkSize
	chunkEnd
	trailer
	nothing
)

const maxChunkLine = 4 << 10

// RequestBody returns the body that follows a request's head.
func (r *Reader) RequestBody(length int64) *Body {
	b := &Body{r: r, left: length}
	switch length {
	case 0:
		b.expect = nothing
	case Chunked:
		b.chunked, b.expect = true, chunkSize
	}
	return b
}

// ResponseBody returns the body that follows a response's head.
func (r *Reader) ResponseBody(length int64) *Body {
	b := r.RequestBody(length)
	b.lenient = true
	return b
}

// Done reports whether all of it has been read.
func (b *Body) Done() bool { return b.expect == nothing && len(b.framing) == 0 }

// Ready reports whether some of it has arrived, so that a Read is unlikely to wait.
func (b *Body) Ready() bool { return !b.Done() && len(b.r.Buffered()) > 0 }

// Read gives the bytes as they were sent, with the framing of any chunks.
func (b *Body) Read(p []byte) (int, error) { return b.read(p, true) }

// Content returns a reader for the same body without its framing.
func (b *Body) Content() io.Reader { return contentReader{b} }

type contentReader struct{ *Body }

func (c contentReader) Read(p []byte) (int, error) { return c.read(p, false) }

// read waits only while it has nothing to give.
func (b *Body) read(p []byte, framed bool) (n int, err error) {
	for n < len(p) && err == nil {
		switch {
		case len(b.framing) > 0 && framed:
			copied := copy(p[n:], b.framing)
			b.framing, n = b.framing[copied:], n+copied
		case len(b.framing) > 0:
			b.framing = nil
		case b.expect == nothing:
			err = io.EOF
		case b.expect == content && n > 0 && len(b.r.Buffered()) == 0:
			return n, nil
		case b.expect == content:
			var more int
			more, err = b.readContent(p[n:])
			n += more
		default:
			if err = b.takeLine(); errors.Is(err, errNoLine) {
				if n > 0 {
					return n, nil
				}
				if err = b.r.Fill(); errors.Is(err, io.EOF) {
					err = io.ErrUnexpectedEOF
				}
			}
		}
	}
	if n > 0 {
		return n, nil // The error comes again.
	}
	return 0, err
}

func (b *Body) readContent(p []byte) (int, error) {
	if b.left >= 0 {
		p = p[:min(int64(len(p)), b.left)]
	}
	n, err := b.r.Read(p)
	if b.Tap != nil {
		_, _ = b.Tap.Write(p[:n])
	}
	if b.left < 0 {
		if errors.Is(err, io.EOF) {
			b.expect = nothing
		}
		return n, err
	}
	if b.left -= int64(n); b.left == 0 {
		if b.expect = nothing; b.chunked {
			b.expect = chunkEnd
		}
		return n, nil
	}
	if errors.Is(err, io.EOF) {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

var errNoLine = errors.New("no whole line is buffered")

const errChunk = Ambiguous("a chunk is malformed, or has an extension or a trailer")

// takeLine moves one line of framing out of the Reader.
func (b *Body) takeLine() error {
	data := b.r.Buffered()
	length := bytes.IndexByte(data[:min(len(data), maxChunkLine)], '\n') + 1
	if length == 0 && len(data) < maxChunkLine {
		return errNoLine
	}
	line, ok := bytes.CutSuffix(data[:length], []byte("\r\n"))
	if !ok && b.lenient {
		line, ok = bytes.CutSuffix(line, []byte("\n"))
	}
	switch {
	case !ok:
		return errChunk
	case b.expect == chunkSize:
		bits := 31 // In some servers, a larger size wraps round.
		if b.lenient {
			line, _, _ = bytes.Cut(line, []byte(";"))
			line, bits = bytes.TrimSpace(line), 62
		}
		size, err := strconv.ParseUint(string(line), 16, bits)
		if err != nil || len(line) > 16 {
			return errChunk
		}
		if b.left, b.expect = int64(size), content; size == 0 {
			b.expect = trailer
		}
	case len(line) == 0 && b.expect == chunkEnd:
		b.expect = chunkSize
	case len(line) == 0:
		b.expect = nothing
	case b.expect == trailer && b.lenient && len(b.Trailer) < MaxHead:
		b.Trailer = append(b.Trailer, data[:length]...)
	default:
		return errChunk
	}
	b.line = append(b.line[:0], b.r.Take(length)...) // The next Fill would overwrite it.
	b.framing = b.line
	return nil
}

// checkChunks looks at as much of a request's body as came with its head.
func checkChunks(data []byte) error {
	_, err := io.Copy(io.Discard, NewReader(bytes.NewReader(data)).RequestBody(Chunked))
	if errors.Is(err, errChunk) {
		return err
	}
	return nil
}
