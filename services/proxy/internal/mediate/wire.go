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
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

// pacedWrite keeps a limit on packets smooth.
const pacedWrite = 4 * meter.Segment

// A wire is a connection to a server. Every byte to or from one passes here, so this is where stalls,
// rates and caps take hold.
type wire struct {
	Conn
	session *Session
	unwatch func() bool
	// stopped means that a cap has refused one of its writes.
	stopped atomic.Bool
	// severed means that a pause has reset it, though its session goes on.
	severed atomic.Bool
}

// Wire takes over a connection to the session's endpoint.
func (s *Session) Wire(remote Conn) Conn {
	w := &wire{Conn: remote, session: s}
	w.unwatch = context.AfterFunc(s.ctx, w.Abort)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.wires[w] = struct{}{}
	if w.astray(s.sandbox.Policy()) { // It changed during the dial.
		s.cancel(ErrCut)
	}
	return w
}

// astray reports whether a policy has another way to its server, by which that address may be somebody else's.
func (w *wire) astray(current *policy.Engagement) bool {
	remote, outside := w.Conn.(*upstream.Conn)
	return outside && current.Site.WayTo(remote.Addr) != remote.Way
}

func (w *wire) Read(p []byte) (int, error) {
	n, err := w.Conn.Read(p)
	if w.severed.Load() {
		return 0, ErrCut
	}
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
		n, err := w.Conn.Write(piece)
		s.Sent.Add(uint64(n))
		if written += n; err != nil {
			return written, err
		}
	}
	return written, nil
}

func (w *wire) Close() error {
	w.unwatch()
	w.session.mu.Lock()
	delete(w.session.wires, w)
	w.session.mu.Unlock()
	return w.Conn.Close()
}

// A Socket is one of the host's own connections.
type Socket struct{ *net.TCPConn }

// Abort resets it.
func (c Socket) Abort() {
	_ = c.SetLinger(0)
	c.Close()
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
