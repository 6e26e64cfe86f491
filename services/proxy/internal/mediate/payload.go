package mediate

import (
	"errors"
	"io"
	"sync/atomic"
	"time"
)

const (
	// maxShown is the most of a body that a hold shows, and that rules are given.
	maxShown = 64 << 10
	// maxGathered bounds the bytes of bodies that one VM has in memory. Beyond it they count as too large.
	maxGathered = 64 << 20

	// slowPatience is how long bytes that are sure to come are waited for. A body of no stated length may
	// be a conversation, and gets streamPatience.
	slowPatience   = 10 * time.Second
	streamPatience = time.Second
)

// A payload is a request's body, whose start can be looked at before any of it is sent.
type payload struct {
	src io.Reader
	// total is the VM's count of gathered bytes, and counted this payload's part of it.
	total   *atomic.Int64
	counted int

	held []byte
	// err is what followed held: io.EOF if that is all.
	err error
	// reading brings the result of a read that gather stopped waiting for.
	reading chan piece
}

type piece struct {
	data []byte
	err  error
}

func (p *payload) whole() bool { return errors.Is(p.err, io.EOF) }

// gather reads until the body ends, more than limit bytes are held, or its sender pauses for too long.
func (p *payload) gather(limit int, patience time.Duration) {
	for p.err == nil && len(p.held) <= limit && p.total.Load() < maxGathered {
		if p.reading == nil {
			result, data := make(chan piece, 1), make([]byte, min(max(len(p.held), 4<<10), bufferSize))
			p.reading = result
			go func() { // It ends with the guest's connection or stream.
				n, err := p.src.Read(data)
				result <- piece{data[:n], err}
			}()
		}
		select {
		case got := <-p.reading:
			p.held, p.err, p.reading = append(p.held, got.data...), got.err, nil
			p.counted += len(got.data)
			p.total.Add(int64(len(got.data)))
		case <-time.After(patience):
			return
		}
	}
}

// rest returns a reader for what follows held.
func (p *payload) rest() io.Reader {
	return &remainder{reading: p.reading, src: p.src, piece: piece{err: p.err}}
}

type remainder struct {
	piece
	reading chan piece
	src     io.Reader
}

func (r *remainder) Read(p []byte) (int, error) {
	if r.reading != nil {
		r.piece, r.reading = <-r.reading, nil
	}
	if len(r.data) > 0 {
		n := copy(p, r.data)
		r.data = r.data[n:]
		return n, nil
	}
	if r.err != nil {
		return 0, r.err
	}
	return r.src.Read(p)
}

func (p *payload) free() {
	p.total.Add(-int64(p.counted))
	p.counted = 0
}
