package scrub

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math"

	"github.com/klauspost/compress/flate"
)

// The bits of a frame's first two bytes.
const (
	final      = 0x80
	deflated   = 0x40
	reserved   = 0x30
	opcodeBits = 0x0f
	control    = 0x08
	masked     = 0x80

	maxControl = 125
	// deflateEnd is what RFC 7692 takes off each message, and then a last, empty block.
	deflateEnd    = "\x00\x00\xff\xff\x01\x00\x00\xff\xff"
	deflateWindow = 32 << 10
)

var errFrame = errors.New("a WebSocket frame is malformed or uses an unknown extension, so it cannot be checked for secrets")

// WebSocket scrubs a server's frames. A message in one frame keeps its framing. One in several may
// be cut in other places, so that a ping never waits behind a part of it. One that was compressed goes
// on without that.
func (s *Scrubber) WebSocket(src io.Reader) io.Reader {
	if s == nil {
		return src
	}
	f := &frames{src: bufio.NewReader(src), window: window{scrubber: s}}
	f.payload.R = f.src
	return &pump{step: f.step}
}

type frames struct {
	src    *bufio.Reader
	window window
	buffer scratch

	// Of the present frame.
	payload io.LimitedReader
	last    bool
	// Of the present message. whole means that it is in one frame, whose head has been passed on.
	open, whole, deflated bool
	// opcode is for the next frame that is written: the message's, and then 0.
	opcode byte
	piece  bytes.Buffer

	packed   bytes.Buffer
	inflater io.Reader // Set while packed is being read.
	history  []byte    // The end of earlier messages, which a compressed one may refer to.
}

func (f *frames) step(out *bytes.Buffer) error {
	if f.inflater != nil {
		return f.inflate(out)
	}
	var piece []byte
	var err error
	if f.payload.N == 0 {
		if isData, err := f.readHead(out); !isData || f.payload.N > 0 {
			return err
		}
	} else if piece, err = f.buffer.read(&f.payload); len(piece) == 0 {
		return err // One that comes with bytes comes again.
	}
	ends := f.last && f.payload.N == 0
	switch f.open = !ends; {
	case f.deflated && f.packed.Len()+len(piece) > maxMessage:
		return errTooLarge
	case f.deflated:
		if f.packed.Write(piece); ends {
			f.packed.WriteString(deflateEnd)
			f.inflater = flate.NewReaderDict(&f.packed, f.history)
		}
	case f.whole:
		f.window.pass(out, piece, ends)
	default:
		f.writeFragment(out, piece, ends)
	}
	return nil
}

// readHead starts a data frame, or passes on the whole of a control frame.
func (f *frames) readHead(out *bytes.Buffer) (isData bool, err error) {
	head := make([]byte, 2, 10)
	if _, err := io.ReadFull(f.src, head); err != nil {
		return false, err
	}
	size := uint64(head[1] &^ masked)
	if size > maxControl {
		head = head[:4+6*(size-maxControl-1)]
		if _, err := io.ReadFull(f.src, head[2:]); err != nil {
			return false, err
		}
		size = 0
		for _, b := range head[2:] {
			size = size<<8 | uint64(b)
		}
	}
	opcode := head[0] & opcodeBits
	switch {
	case head[0]&reserved != 0, head[1]&masked != 0, size > math.MaxInt64:
		return false, errFrame
	case opcode&control != 0:
		if size > maxControl || head[0]&deflated != 0 {
			return false, errFrame
		}
		payload := make([]byte, size)
		if _, err := io.ReadFull(f.src, payload); err != nil {
			return false, err
		}
		out.Write(head)
		out.Write(f.window.scrubber.Bytes(payload))
		return false, nil
	case f.open != (opcode == 0), f.open && head[0]&deflated != 0:
		return false, errFrame
	}
	f.payload.N, f.last = int64(size), head[0]&final != 0
	if !f.open {
		f.open, f.opcode, f.deflated = true, opcode, head[0]&deflated != 0
		if f.whole = f.last && !f.deflated; f.whole {
			out.Write(head)
		}
	}
	return true, nil
}

func (f *frames) inflate(out *bytes.Buffer) error {
	piece, err := f.buffer.read(f.inflater)
	ends := errors.Is(err, io.EOF)
	if err != nil && !ends {
		return err
	}
	f.history = append(f.history, piece...)
	f.history = f.history[max(0, len(f.history)-deflateWindow):]
	if f.writeFragment(out, piece, ends); ends {
		f.inflater, f.packed = nil, bytes.Buffer{}
	}
	return nil
}

func (f *frames) writeFragment(out *bytes.Buffer, piece []byte, ends bool) {
	f.piece.Reset()
	f.window.pass(&f.piece, piece, ends)
	head, size := []byte{f.opcode}, f.piece.Len()
	if ends {
		head[0] |= final
	}
	switch {
	case size == 0 && !ends:
		return
	case size <= maxControl:
		head = append(head, byte(size))
	case size <= math.MaxUint16:
		head = binary.BigEndian.AppendUint16(append(head, maxControl+1), uint16(size))
	default:
		head = binary.BigEndian.AppendUint64(append(head, maxControl+2), uint64(size))
	}
	f.opcode = 0
	out.Write(head)
	out.Write(f.piece.Bytes())
}
