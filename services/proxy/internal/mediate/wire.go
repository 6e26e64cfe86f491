package mediate

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
)

// pacedWrite keeps a limit on packets smooth.
const pacedWrite = 4 * meter.Segment

// A wire is a connection to a server. Every byte to or from one passes here, so this is where stalls,
// rates and caps take hold.
type wire struct {
	net.Conn
	tcp     *net.TCPConn
	session *Session
	unwatch func() bool
	// stopped means that a cap has refused one of its writes.
	stopped atomic.Bool
}

// Wire takes over a connection to the session's endpoint.
func (s *Session) Wire(remote *net.TCPConn) Conn {
	w := &wire{Conn: remote, tcp: remote, session: s}
	w.unwatch = context.AfterFunc(s.ctx, w.Abort)
	return w
}

func (w *wire) Read(p []byte) (int, error) {
	n, err := w.tcp.Read(p)
	if s := w.session; !s.sandbox.Flowing(s.ctx) {
		return 0, context.Cause(s.ctx)
	}
	w.session.Received.Add(uint64(n))
	return n, err
}

func (w *wire) Write(p []byte) (written int, err error) {
	s := w.session
	for written < len(p) {
		piece, budgets := p[written:], s.budgets()
		if slices.ContainsFunc(budgets, func(b policy.Budget) bool { return b.Packets > 0 }) {
			piece = piece[:min(len(piece), pacedWrite)]
		}
		if err := s.pace(s.ctx, meter.Packets, meter.PacketsIn(len(piece))); err != nil {
			return written, err
		}
		if err := s.sandbox.Meter.Spend(s.ctx, budgets, len(piece)); err != nil {
			if exhausted, ok := errors.AsType[*meter.Exhausted](err); ok {
				w.stopped.Store(true)
				s.exhausted.Store(exhausted)
			}
			return written, err
		}
		if s.exhausted.Load() != nil && !w.stopped.Load() {
			s.exhausted.Store(nil) // It was an earlier connection's, and the cap has been raised since.
		}
		if !s.sandbox.Flowing(s.ctx) {
			return written, context.Cause(s.ctx)
		}
		n, err := w.tcp.Write(piece)
		s.Sent.Add(uint64(n))
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

func (w *wire) CloseWrite() error { return w.tcp.CloseWrite() }

func (w *wire) Close() error {
	w.unwatch()
	return w.tcp.Close()
}

func (w *wire) Abort() {
	_ = w.tcp.SetLinger(0)
	w.tcp.Close()
}

// A secured is TLS over another Conn.
type secured struct {
	*tls.Conn
	under Conn
}

func (c secured) CloseWrite() error { return errors.Join(c.Conn.CloseWrite(), c.under.CloseWrite()) }
func (c secured) Abort()            { c.under.Abort() }

// A resumed is a Conn from which something has been read ahead.
type resumed struct {
	Conn
	in io.Reader
}

func (c resumed) Read(p []byte) (int, error) { return c.in.Read(p) }

const bufferSize = 64 << 10

var buffers = sync.Pool{New: func() any { return new([bufferSize]byte) }}

// A writeError is the failure of the side that was being written to.
type writeError struct{ error }

func (e writeError) Unwrap() error { return e.error }

// relay writes first, and then all of src. If more is ready, it goes in one write with first.
func relay(dst io.Writer, first []byte, src io.Reader, ready bool) error {
	buffer, _ := buffers.Get().(*[bufferSize]byte)
	defer buffers.Put(buffer)
	held := 0
	if ready && len(first) < bufferSize/2 {
		held = copy(buffer[:], first)
	} else if len(first) > 0 {
		if _, err := dst.Write(first); err != nil {
			return writeError{err}
		}
	}
	for {
		n, err := src.Read(buffer[held:])
		if held += n; held > 0 {
			if _, err := dst.Write(buffer[:held]); err != nil {
				return writeError{err}
			}
		}
		if held = 0; errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}
