package mediate

import (
	"errors"
	"io"
	"net/netip"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/scope"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

const (
	dialTimeout = 10 * time.Second
	// settingsPatience is how long an HTTP/2 server's greeting waits to see whether its client is one too.
	settingsPatience = 2 * time.Second
)

// A link is a connection to the server, and the goroutine that listens to it. The methods that do not
// send work on nil, which is no connection.
type link struct {
	conn Conn
	in   *http1.Reader
	// addr and aliases are what a name of another channel resolved to.
	addr    netip.Addr
	aliases []scope.Name
	// way is how it was reached, if it is outside.
	way policy.Way
	// server is nil without TLS.
	server *server
	// replica is the tunnel under it, if it leads to one.
	replica *switchboard.Conn

	// known is closed once the guest's first bytes have been identified, and done when the listener has ended.
	known, done chan struct{}
	knowing     sync.Once

	mu    sync.Mutex
	state linkState
	// next is the request that was sent last, until its response begins.
	next *exchange
	// sealed means that the server's bytes are encrypted for the guest.
	sealed bool
	// opaque means that a stream which is not HTTP has been let through.
	opaque bool
}

type linkState uint8

const (
	// idle passes on whatever the server does.
	idle linkState = iota
	// reserved is while the guest's bytes wait. A server that tires of waiting is then dropped unseen.
	reserved
	dropped
	// unframed relays the server's bytes as they come, and ended has passed on its end.
	unframed
	ended
	takenBack
)

func newLink(conn Conn) *link {
	return &link{conn: conn, in: http1.NewReader(conn), known: make(chan struct{})}
}

// linkTo takes over a connection to the session's endpoint.
func (s *Session) linkTo(remote Conn) *link {
	l := newLink(s.Wire(remote))
	if s.place.Kind == policy.AtReplica {
		l.replica, _ = remote.(*switchboard.Conn)
	} else if outside, ok := remote.(*upstream.Conn); ok {
		l.way = outside.Way
	}
	return l
}

// move changes the state if it is from, and returns what it is then.
func (l *link) move(from, to linkState) linkState {
	if l == nil {
		return dropped
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state == from && (to != reserved || l.next == nil) {
		l.state = to
	}
	return l.state
}

// release lets a greeting that was kept back reach the guest.
func (l *link) release() {
	if l != nil {
		l.knowing.Do(func() { close(l.known) })
	}
}

// takeBack ends the listener, so that the connection can be used for another protocol. It fails if
// the guest has heard from the server already.
func (l *link) takeBack() bool {
	if l == nil {
		return true
	}
	if l.move(idle, takenBack) != takenBack {
		return false
	}
	l.release()
	_ = l.conn.SetReadDeadline(time.Unix(1, 0))
	l.wait()
	_ = l.conn.SetReadDeadline(time.Time{})
	l.state, l.done = idle, nil
	return true
}

// drop closes it, and tells the guest nothing.
func (l *link) drop() {
	if l == nil {
		return
	}
	l.mu.Lock()
	l.state = dropped
	l.mu.Unlock()
	l.release()
	l.conn.Close()
}

func (l *link) wait() {
	if l.done != nil {
		<-l.done
	}
}

// expect names the request that the server's next bytes answer, if it is still listened to for that.
func (l *link) expect(x *exchange) linkState {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.state == reserved || l.state == idle {
		l.state, l.next = idle, x
	}
	return l.state
}

// listen starts relaying what the server sends, unless that has been done.
func (s *Session) listen(l *link) {
	if l.done != nil {
		return
	}
	l.done = make(chan struct{})
	guest, done := s.guest, l.done
	s.workers.Go(func() {
		defer close(done)
		thread.GrowStack()
		err := s.relayServer(l, guest)
		if state := l.move(unframed, ended); state == dropped || state == takenBack {
			return
		}
		if l.move(idle, ended); err == nil || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			_ = guest.CloseWrite()
		} else {
			s.cancel(err)
		}
	})
}

func (s *Session) relayServer(l *link, guest Conn) error {
	for {
		err := l.in.Await()
		if err == nil && opensHTTP2(l.in.Buffered()) {
			select {
			case <-l.known:
			case <-s.ctx.Done():
			case <-time.After(settingsPatience):
			}
		}
		l.mu.Lock()
		x, sealed := l.next, l.sealed
		if l.next = nil; x == nil && l.state == idle {
			l.state = unframed
		} else if l.state == reserved {
			l.state = dropped
		}
		state := l.state
		l.mu.Unlock()
		switch {
		case x != nil:
			framed, err := s.relayResponse(l, guest, x)
			if err != nil {
				return err
			}
			if !framed {
				return s.relayUnframed(l, guest, x.upgraded, false)
			}
		case state == dropped:
			return l.conn.Close()
		case state == takenBack || err != nil:
			return err
		default:
			return s.relayUnframed(l, guest, false, sealed)
		}
	}
}

// opensHTTP2 reports whether bytes start with a SETTINGS frame.
func opensHTTP2(start []byte) bool {
	return len(start) >= 9 && string(start[:2]) == "\x00\x00" && start[2]%6 == 0 && string(start[3:9]) == "\x04\x00\x00\x00\x00\x00"
}
