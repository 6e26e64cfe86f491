package mediate

import (
	"bytes"
	"errors"
	"io"
	"net/http"
	"slices"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
)

const (
	// overlap is how much of the bytes before is judged with each piece, so that no name hides across two.
	overlap = 256
	// settling is the pause in a guest's bytes after which a person is shown what has come.
	settling = 100 * time.Millisecond
)

// A stream is the part of a session that is not requests and responses.
type stream struct {
	// passage is the last to have been judged, if the guest sent anything.
	*passage
	id, carries    string
	started        time.Time
	sent, received tape
	// refused is the piece that did not pass.
	refused []byte
	failure error
	// approved are the holds that showed its bytes.
	approved []string
}

func (t *stream) begin(p *passage, carries string) {
	if t.passage == nil {
		t.id, t.started = ids.New("x"), time.Now()
	}
	t.passage, t.carries = p, carries
}

var contentNames = map[policy.Content]string{
	policy.Raw: "raw", policy.Sealed: "tls", policy.Hello: "tls", policy.Passthrough: "tls", policy.Opaque: "opaque",
}

// pass sends a piece of a stream, if policy or a person lets it. It takes the place of the piece before.
func (s *Session) pass(f policy.Flow, piece []byte) error {
	s.link.release()
	before := s.stream.passage
	requests := 0
	if f.Content == policy.Raw { // Its Bytes start with the end of the piece before.
		requests = http1.RequestLines(f.Bytes) - http1.RequestLines(f.Bytes[:len(f.Bytes)-len(piece)])
	}
	_ = s.AwaitShare(s.ctx, requests) // It fails only with the session, which clear sees.
	p := &passage{flow: f, cost: uint64(max(1, requests)), cut: s.cancel, serving: s.sandbox.Serving()}
	s.stream.begin(p, contentNames[f.Content])
	err := s.clear(s.ctx, p, func() (showing, error) {
		if before == nil { // Later, the server's own bytes may be on their way.
			s.link.move(idle, reserved)
		}
		shown := showing{bytes: piece}
		shown.gone, shown.stop = s.watchGuest()
		return shown, nil
	})
	if s.forget(before); p.answer.Shown && p.answer.Released {
		s.stream.approved = append(s.stream.approved, p.answer.Hold)
	}
	if err == nil && f.Content == policy.Raw && (before == nil || requests > 0) {
		err = s.pace(s.ctx, meter.Requests, int(p.cost))
	}
	if err == nil && s.link.move(reserved, idle) == dropped {
		s.link, err = s.connect(s.ctx, p)
	}
	// Only the first of the pieces that need no person is written ahead.
	if err == nil && p.decision.Mutating && (before == nil || !before.decision.Mutating || p.cleared != "") {
		err = s.commit(s.ctx, func() *firebreakv1.Event { return s.streamEvent("stream.start", nil, textBody("sent", string(piece))) })
	}
	if err != nil {
		s.stream.refused = piece
		return err
	}
	if before == nil {
		s.link.announce(s.stream.id) // It is over when its link is.
	}
	s.link.mu.Lock()
	s.link.opaque = s.link.opaque || f.Content == policy.Opaque
	s.link.sealed = contentNames[f.Content] == "tls" && s.offer == nil
	s.link.mu.Unlock()
	s.listen(s.link)
	return s.send(piece)
}

func (s *Session) send(piece []byte) error {
	_, _ = s.stream.sent.Write(piece)
	if _, err := s.link.conn.Write(piece); err != nil {
		return writeError{err}
	}
	return nil
}

// takeBuffered returns a copy of all that the guest has sent and that has not been taken.
func (s *Session) takeBuffered() []byte { return slices.Clone(s.in.Take(len(s.in.Buffered()))) }

// serveUnread relays bytes that may hold any request, from taken on. Each piece is judged by itself, so
// an approval releases only what was shown.
func (s *Session) serveUnread(content policy.Content, why string, taken []byte) error {
	f := s.flow
	f.Content, f.Why = content, why
	if s.stream.passage != nil && s.stream.flow.Content == policy.Opaque && content == policy.Raw {
		f.Midway, f.Why = true, why+", and its start may have been sent already"
	}
	for {
		if len(taken) == 0 {
			if err := s.in.Await(); err != nil {
				return s.guestEnded(err)
			}
		}
		f.Time = time.Now()
		if policy.Decide(s.sandbox.Policy(), f).Verdict == policy.Hold {
			for s.fillWithin(settling) == nil {
			}
		}
		piece := append(taken, s.in.Take(len(s.in.Buffered()))...) //nolint:gocritic // taken is not used again.
		f.Bytes, taken = append(http1.Tail(f.Bytes, overlap), piece...), nil
		if err := s.pass(f, piece); err != nil {
			return s.streamFailed(err, content == policy.Raw)
		}
	}
}

// serveOpaque relays what is neither TLS nor HTTP, for as long as that stays so. Its start may have been
// too short to tell, and a server may skip what it does not understand to get to a request.
func (s *Session) serveOpaque(k kind) error {
	f := s.flow
	f.Content = policy.Opaque
	var start, tail []byte // start is all so far, while k is undecided.
	for first := s.stream.passage == nil; ; first = false {
		if err := s.in.Await(); err != nil {
			return s.guestEnded(err)
		}
		if k == undecided {
			start = append(start, s.in.Buffered()...)
			k = kindOf(start)
		}
		var requests int
		requests, tail = http1.Across(tail, s.in.Buffered(), overlap)
		switch {
		case k == isTLS:
			return s.serveUnread(policy.Sealed, "its ClientHello came too slowly to be read", nil)
		case k == isHTTP1 || k == isHTTP2 || (k == undecided && http1.Sniff(start) == http1.Yes):
			return s.serveUnread(policy.Raw, "its first line came too slowly to be read", nil)
		case requests > 0:
			return s.serveUnread(policy.Raw, "it has a request after bytes that are not HTTP", nil)
		case k == isOpaque:
			start = nil
		}
		var err error
		if first {
			err = s.pass(f, s.takeBuffered())
		} else {
			err = s.send(s.in.Take(len(s.in.Buffered())))
		}
		if err != nil {
			return s.streamFailed(err, first && !s.lenient())
		}
	}
}

func (s *Session) servePassthrough() error {
	f := s.flow
	f.Content = policy.Passthrough
	if err := s.pass(f, s.takeBuffered()); err != nil {
		return s.streamFailed(err, false)
	}
	return s.relayGuest()
}

// passHello is for TLS that the proxy cannot terminate. The hello changes nothing, but what follows may.
func (s *Session) passHello(size int) error {
	f := s.flow
	f.Content = policy.Hello
	if err := s.pass(f, slices.Clone(s.in.Take(size))); err != nil {
		return s.streamFailed(err, false)
	}
	return s.serveUnread(policy.Sealed, "its TLS could not be terminated", nil)
}

// relayGuest sends the rest of the guest's bytes.
func (s *Session) relayGuest() error {
	err := relay(s.link.conn, nil, io.TeeReader(s.in, &s.stream.sent), false)
	if _, ok := errors.AsType[writeError](err); ok {
		return s.streamFailed(err, false)
	} else if err == nil {
		err = io.EOF
	}
	return s.guestEnded(err)
}

// streamFailed ends a session whose guest's bytes did not pass. Only a client that speaks HTTP can be told why.
func (s *Session) streamFailed(err error, speaksHTTP bool) error {
	s.stream.failure = err
	s.tellOf(s.stream.passage, err)
	if _, broken := errors.AsType[writeError](err); broken && s.exhausted.Load() == nil {
		s.link.wait() // For what the server said before it went.
		return err
	}
	if !speaksHTTP {
		return err
	}
	if s.link.move(idle, idle) != unframed {
		s.link.drop()
	}
	s.refuse(s.guest, s.stream.passage, err, http.MethodGet, false)
	return s.hangUp()
}

// relayUnframed relays the rest of the server's bytes.
func (s *Session) relayUnframed(l *link, guest Conn, webSocket, sealed bool) error {
	l.mu.Lock()
	anyForm := s.lenient() || l.opaque
	l.mu.Unlock()
	if (!anyForm || s.entrusted.Load()) && !webSocket {
		return nil // They answer no request, or could hide a secret in an encoding.
	}
	var src io.Reader = l.in
	if !sealed {
		scrubber, done, err := s.scrubber()
		if err != nil {
			return err
		}
		defer done()
		if src = scrubber.Stream(l.in); webSocket {
			src = scrubber.WebSocket(l.in)
		}
	}
	return relay(guest, nil, io.TeeReader(src, &s.stream.received), false)
}

// finishStream records it, once nothing else is running.
func (s *Session) finishStream(ended error) {
	t := &s.stream
	if t.passage == nil {
		if t.received.size() == 0 {
			return
		}
		t.begin(&passage{version: s.sandbox.Policy().Version}, contentNames[policy.Opaque])
	}
	if t.failure == nil && ended != nil {
		t.failure = cause(ended)
	}
	received := t.received.proto("received")
	e := s.streamEvent("stream", t.failure, t.sent.proto("sent"), textBody("refused", string(t.refused)), received)
	e.GetExchange().DurationMicros = uint64(time.Since(t.started).Microseconds())
	status := 0
	if response, err := http1.NewReader(bytes.NewReader(received.GetData())).ReadResponse(); err == nil {
		status = response.Status
	}
	for _, hold := range t.approved {
		s.sandbox.Desk.Report(hold, status, received.GetData(), e.GetExchange().GetFailure())
	}
	s.sandbox.AppendPaced(s.lifetime, e)
}

func (s *Session) streamEvent(kind string, failure error, bodies ...*firebreakv1.Body) *firebreakv1.Event {
	e := s.event(kind, s.stream.passage, failure)
	detail := s.stream.detail(e, failure)
	detail.Id, detail.Version = s.stream.id, s.stream.carries
	scrubber := s.sandbox.Vault.Scrubber(s.lifetime)
	for i, body := range bodies {
		if body.GetName() != "received" { // That was scrubbed as it was relayed.
			bodies[i] = scrubBody(body, scrubber)
		}
	}
	e.Bodies = appendBodies(nil, bodies...)
	return e
}
