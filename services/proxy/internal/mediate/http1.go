package mediate

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

// lingering is how long a refused client may go on sending. A reset would cost it the refusal.
const lingering = 2 * time.Second

// serveHTTP1 relays one request at a time. The link's listener relays the responses.
func (s *Session) serveHTTP1() error {
	var last *exchange
	for {
		if err := s.in.Await(); err != nil {
			s.awaitOrphan(last)
			s.sparePort(last)
			return s.guestEnded(err)
		}
		if last != nil {
			if <-last.answered; last.final {
				return s.hangUp()
			}
		}
		req, err := s.in.ReadRequest()
		if why, ok := errors.AsType[http1.Ambiguous](err); ok {
			return s.serveUnread(policy.Raw, string(why), nil)
		} else if err != nil {
			return s.guestEnded(err)
		}
		if s.link.move(idle, reserved) == ended {
			return s.hangUp()
		}
		last = s.readExchange(req)
		if more, err := s.sendRequest(last); !more {
			return err
		}
	}
}

func (s *Session) readExchange(req *http1.Request) *exchange {
	x := s.newExchange(req, s.cancel)
	body := s.in.RequestBody(req.Length)
	body.Tap, x.body.src, x.answered = &x.sent, body, make(chan struct{})
	if req.Length > 0 && req.Length <= int64(len(s.in.Buffered())) {
		x.body.held = make([]byte, req.Length)
		_, _ = io.ReadFull(body, x.body.held)
		x.body.err = io.EOF
	}
	x.invite = func() {
		if req.Fields.Get("Expect") != "" && !x.invited {
			x.invited = true
			_, _ = io.WriteString(s.guest, "HTTP/1.1 100 Continue\r\n\r\n")
		}
	}
	x.watch = func() (<-chan struct{}, func()) {
		if !x.body.whole() {
			return nil, func() {} // The guest is being read already.
		}
		return s.watchGuest()
	}
	x.parts.Store(2)
	return x
}

// sendRequest sends or refuses one, and reports whether another can follow.
func (s *Session) sendRequest(x *exchange) (more bool, err error) {
	first, rest, err := s.address(x)
	if why, ok := errors.AsType[http1.Ambiguous](err); ok {
		defer x.body.free()
		s.link.move(reserved, idle)
		return false, s.serveUnread(policy.Raw, string(why), slices.Concat([]byte(x.request.Head), x.body.held))
	} else if err != nil {
		s.link.move(reserved, idle)
		more = x.body.whole() && x.request.Version == "HTTP/1.1" && !x.request.Fields.Lists("Connection", "close")
		x.failure = err
		close(x.answered)
		s.finish(x)
		if s.refuse(s.guest, &x.passage, err, x.request.Method, more); more {
			return true, nil
		}
		return false, s.hangUp()
	}

	err = relay(s.link.conn, first, rest, false)
	s.partDone(x)
	if why, ok := errors.AsType[http1.Ambiguous](err); ok {
		return false, s.serveUnread(policy.Raw, string(why), nil)
	}
	if _, ok := errors.AsType[writeError](err); ok {
		// The listener passes on what the server said, or says that a cap is exhausted.
		if s.exhausted.Load() != nil {
			s.link.conn.Abort()
		}
		s.link.wait()
		return false, s.hangUp()
	} else if err != nil {
		return false, s.guestEnded(err)
	}
	if x.request.WebSocket {
		if <-x.answered; x.upgraded {
			s.stream.begin(&x.passage, "websocket")
			s.link.announce(s.stream.id)
			return false, s.relayGuest()
		}
	}
	return true, nil
}

// address admits a request, and readies a link for it. It returns the bytes to send, and what follows them.
func (s *Session) address(x *exchange) (first []byte, rest io.Reader, err error) {
	if err := s.admit(s.ctx, x); err != nil {
		return nil, nil, err
	}
	for {
		if s.link.move(idle, reserved) == dropped || s.stale(s.ctx, s.link) {
			s.link.drop()
			if s.link, err = s.connect(s.ctx, &x.passage); err != nil {
				return nil, nil, err
			}
		}
		out, err := s.prepare(s.ctx, x, s.link)
		if err != nil {
			return nil, nil, err
		}
		first, rest = []byte(x.request.Head), x.body.rest()
		if out.Request != x.request {
			first = out.Request.Encode()
		}
		if out.Body == nil {
			out.Body = x.body.held
		}
		x.sending(true) // Before the listener can read it.
		switch s.link.expect(x) {
		case dropped:
			x.sending(false)
			continue // A new link is not listened to yet, so this happens once.
		case idle:
			s.listen(s.link)
		default:
			if x.sending(false); x.call != nil {
				return nil, nil, denial("the server's answers on this connection are not HTTP, so its response could not be read")
			}
			if len(x.credentials) > 0 {
				return nil, nil, denial("the server's answers on this connection are not HTTP, so no secret is sent on it")
			}
			x.failure = errors.New("its response is in the connection's stream")
			close(x.answered)
			s.partDone(x)
		}
		return append(first, out.Body...), rest, nil
	}
}

func (s *Session) partDone(x *exchange) {
	if x.parts.Add(-1) == 0 {
		s.finish(x)
	}
}

// firstCloses is how often this host may be the first to close. Each keeps a port in TIME_WAIT for a minute,
// and long before those run out, finding a free one takes most of a dial's time.
var firstCloses = rate.NewLimiter(100, 4000)

// sparePort resets a link on which every request has been answered, if closing it would take a scarce port.
func (s *Session) sparePort(last *exchange) {
	if last == nil || s.link == nil {
		return
	}
	select {
	case <-last.answered:
		if s.link.move(idle, idle) == idle && !firstCloses.Allow() && s.link.move(idle, dropped) == dropped {
			s.link.conn.Abort()
		}
	default:
	}
}

// awaitOrphan keeps the end of a client from the server until an approved request has been answered.
func (s *Session) awaitOrphan(x *exchange) {
	if x == nil || !x.answer.Shown {
		return
	}
	s.holding.Add(1)
	defer s.holding.Add(-1)
	select {
	case <-x.answered:
	case <-time.After(orphanTimeout):
		s.cancel(errors.New("the client had gone, and the server took too long"))
	}
}

// refuse gives the guest the proxy's own response.
func (s *Session) refuse(guest Conn, p *passage, err error, method string, keepAlive bool) {
	status, fields, body := s.refusalTo(p, err)
	if !keepAlive {
		fields = fields.With("Connection", "close")
	}
	if method == http.MethodHead {
		body = ""
	}
	response := http1.Response{Line: fmt.Sprint("HTTP/1.1 ", status, " ", http.StatusText(status)), Fields: fields}
	_, _ = guest.Write(append(response.Encode(), body...))
}

// hangUp ends a session that can carry no more, in such a way that the guest gets all that it was sent.
func (s *Session) hangUp() error {
	if s.link.move(idle, idle) == unframed {
		_ = s.link.conn.CloseWrite()
		select {
		case <-s.link.done:
		case <-time.After(lingering):
		}
	}
	s.link.drop()
	_ = s.guest.CloseWrite()
	_ = s.guest.SetReadDeadline(time.Now().Add(lingering))
	_, _ = io.Copy(io.Discard, s.guest)
	return nil
}
