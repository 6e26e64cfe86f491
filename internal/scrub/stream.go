package scrub

import (
	"bytes"
	"errors"
	"io"
	"time"
)

const (
	// idle is how long a raw stream's last word waits for the rest of a secret.
	idle = 200 * time.Millisecond

	firstRead, maxRead = 4 << 10, 64 << 10
)

// A window scrubs bytes that come in pieces.
type window struct {
	scrubber *Scrubber
	// ends are kinds that end a secret here, even if one holds them.
	ends kind
	// raw is the end of what has come, which a secret may go on from. Its first given bytes have been passed on.
	raw   []byte
	given int
}

// pass takes a piece, and writes to out what cannot be the start of a secret, or else all. Even then,
// the rest of a secret whose start has gone is scrubbed.
func (w *window) pass(out *bytes.Buffer, piece []byte, all bool) {
	x, data := w.scrubber.current(), piece
	if len(w.raw) > 0 {
		w.raw = append(w.raw, piece...)
		data = w.raw
	}
	held := x.unfinished(data, w.ends)
	upTo := max(w.given, len(data)-held)
	if all {
		upTo = len(data)
	}
	out.Write(data[w.given:upTo])
	fresh := out.Bytes()[out.Len()-(upTo-w.given):]
	x.find(data, func(start, end int) {
		if start, end = max(start, w.given), min(end, upTo); start < end {
			blank(fresh[start-w.given : end-w.given])
		}
	})
	// What is held may be the end of a secret as well, so enough stays to find that again.
	from := min(upTo, max(0, len(data)-held-x.reach))
	w.raw, w.given = append(w.raw[:0], data[from:]...), upTo-from
}

// A pump is a reader whose step makes more output. The first error ends it.
type pump struct {
	step func(out *bytes.Buffer) error
	out  bytes.Buffer
	err  error
}

func (p *pump) Read(into []byte) (int, error) {
	for p.out.Len() == 0 && p.err == nil {
		p.out.Reset()
		p.err = p.step(&p.out)
	}
	if p.out.Len() == 0 {
		return 0, p.err
	}
	return p.out.Read(into)
}

// A scratch is a buffer that grows only if it is filled, as most responses are small.
type scratch struct {
	buffer []byte
	filled bool
}

// read returns bytes that are valid until the next call.
func (s *scratch) read(src io.Reader) ([]byte, error) {
	if s.buffer == nil || (s.filled && len(s.buffer) < maxRead) {
		s.buffer = make([]byte, max(firstRead, 4*len(s.buffer)))
	}
	n, err := src.Read(s.buffer)
	s.filled = n == len(s.buffer)
	return s.buffer[:n], err
}

// patient scrubs what has an end. Its last word waits for as long as it takes, and is lost if src fails.
func (s *Scrubber) patient(src io.Reader, ends kind) io.Reader {
	w, buffer := window{scrubber: s, ends: ends}, scratch{}
	return &pump{step: func(out *bytes.Buffer) error {
		piece, err := buffer.read(src)
		w.pass(out, piece, errors.Is(err, io.EOF))
		return err
	}}
}

// Stream scrubs bytes in an unknown protocol. The other side may be waiting for an answer to them,
// so nothing is held through a silence of 200 ms. A Read of src may outlive one of the result, until
// src is closed.
func (s *Scrubber) Stream(src io.Reader) io.Reader {
	if s == nil {
		return src
	}
	type result struct {
		piece []byte
		err   error
	}
	w, buffer := window{scrubber: s}, scratch{}
	var pending chan result
	return &pump{step: func(out *bytes.Buffer) error {
		var r result
		switch {
		case pending != nil:
			r, pending = <-pending, nil
		case w.given == len(w.raw):
			r.piece, r.err = buffer.read(src)
		default:
			done := make(chan result, 1)
			go func() {
				piece, err := buffer.read(src)
				done <- result{piece, err}
			}()
			timer := time.NewTimer(idle)
			defer timer.Stop()
			select {
			case r = <-done:
			case <-timer.C:
				pending = done
			}
		}
		w.pass(out, r.piece, r.err != nil || pending != nil)
		return r.err
	}}
}
