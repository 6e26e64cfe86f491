// Package chunk turns streams of messages into io.Reader and io.Writer, and says where in object storage
// the chunks of durable snapshots are.
package chunk

import (
	"bytes"
	"io"
	"slices"
)

// Size is the most data that one message carries.
const Size = 256 << 10

// Writer passes what is written to a function, at most Size at a time. Each piece is a copy,
// because gRPC may keep a message after it was sent.
type Writer func([]byte) error

func (send Writer) Write(p []byte) (int, error) {
	written := 0
	for piece := range slices.Chunk(p, Size) {
		if err := send(bytes.Clone(piece)); err != nil {
			return written, err
		}
		written += len(piece)
	}
	return written, nil
}

// NewReader reads the pieces that next returns, until it returns an error.
func NewReader(next func() ([]byte, error)) io.Reader { return &reader{next: next} }

type reader struct {
	next func() ([]byte, error)
	rest []byte
	err  error
}

func (r *reader) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.err != nil {
			return 0, r.err
		}
		r.rest, r.err = r.next()
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// Copy is io.Copy in pieces of Size.
func Copy(dst io.Writer, src io.Reader) (int64, error) {
	// Hiding WriterTo and ReaderFrom keeps them from choosing a smaller buffer.
	return io.CopyBuffer(struct{ io.Writer }{dst}, struct{ io.Reader }{src}, make([]byte, Size))
}
