// Package http1 watches HTTP/1 without changing a byte of it.
//
// Servers disagree about all that the grammar forbids, and about some of what it allows. So a request
// either keeps to a narrow grammar that they all read in one way, or it is ambiguous, and then nothing
// is claimed about it or about what follows it. No type here is safe for concurrent use.
package http1

import (
	"bytes"
	"errors"
	"io"
)

// MaxHead bounds the head of a request or a response.
const MaxHead = 64 << 10

const firstBuffer = 2 << 10

// A Reader lets its user look at bytes before taking them.
type Reader struct {
	src        io.Reader
	buffer     []byte
	start, end int
	// paused is how far the search for a head's end had got at a timeout. To start again each time
	// would cost the square of the head's length.
	paused progress
}

type progress struct {
	// lines and blank count those that have ended. The next starts at next, and has no end before searched.
	lines, blank, next, searched int
}

// NewReader reads from src.
func NewReader(src io.Reader) *Reader { return &Reader{src: src} }

// Buffered returns what has been read and not taken. It is valid until the next Fill or Read.
func (r *Reader) Buffered() []byte { return r.buffer[r.start:r.end] }

// Take removes n buffered bytes and returns them, valid as for Buffered.
func (r *Reader) Take(n int) []byte {
	r.start, r.paused = r.start+n, progress{}
	return r.buffer[r.start-n : r.start]
}

// ErrFull means that MaxHead bytes are buffered.
var ErrFull = errors.New("more than 64 KiB are waiting")

// Fill buffers at least one more byte. After a timeout it can be called again.
func (r *Reader) Fill() error {
	held := r.Buffered()
	if len(held) == MaxHead {
		return ErrFull
	}
	// Only a connection that fills its buffer gets a larger one.
	if r.end == len(r.buffer) && len(r.buffer) < MaxHead {
		r.buffer = make([]byte, min(max(firstBuffer, 4*len(r.buffer)), MaxHead))
	}
	r.start, r.end = 0, copy(r.buffer, held)
	for {
		n, err := r.src.Read(r.buffer[r.end:])
		if r.end += n; n > 0 {
			return nil // An error that came with them comes again.
		} else if err != nil {
			return err
		}
	}
}

// Await returns once a byte is buffered.
func (r *Reader) Await() error {
	if r.start < r.end {
		return nil
	}
	return r.Fill()
}

// Rest returns all that has not been taken. It takes the place of r, whose buffer it does not keep.
func (r *Reader) Rest() io.Reader {
	return io.MultiReader(bytes.NewReader(bytes.Clone(r.Buffered())), r.src)
}

func (r *Reader) Read(p []byte) (int, error) {
	if r.start == r.end {
		return r.src.Read(p)
	}
	return copy(p, r.Take(min(len(p), r.end-r.start))), nil
}
