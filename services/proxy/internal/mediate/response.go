package mediate

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"strings"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/scrub"
)

// relayResponse relays the answer to a request. framed means that the server's next bytes start another.
func (s *Session) relayResponse(l *link, guest Conn, x *exchange) (framed bool, err error) {
	defer func() {
		if x.failure == nil && !errors.Is(err, io.EOF) {
			x.failure = err
		}
		if !framed {
			l.move(idle, unframed)
		}
		x.final = err != nil
		close(x.answered)
		s.partDone(x)
	}()
	refuse := func(err error) (bool, error) {
		x.failure = err
		s.tellOf(&x.passage, err)
		s.refuse(guest, &x.passage, err, x.request.Method, false)
		return false, io.EOF
	}
	scrubber, done, err := s.scrubberFor(x)
	if err != nil {
		return refuse(err)
	}
	defer done()
	client := x.toClient(guest)

	response, err := l.in.ReadResponse()
	for ; err == nil && response.Interim(); response, err = l.in.ReadResponse() {
		if response.Status != http.StatusContinue || !x.invited {
			if _, err := io.WriteString(client, scrubber.String(response.Head)); err != nil {
				return false, err
			}
		}
	}
	_, unreadable := errors.AsType[http1.Ambiguous](err)
	switch {
	case err == nil:
	case !s.lenient() || s.exhausted.Load() != nil || (unreadable && s.entrusted.Load()):
		return refuse(fmt.Errorf("%s gave no response: %w", s.destination(), cause(err)))
	case unreadable:
		x.failure = err
		return false, nil
	default:
		x.failure = fmt.Errorf("the server gave no response: %w", cause(err))
		return false, err // A target's silence, close or reset is a finding.
	}

	x.heard(response.Status, scrubber.String(response.Head))
	if response.Status == http.StatusSwitchingProtocols {
		x.upgraded = x.request.WebSocket && response.Fields.Lists("Upgrade", "websocket")
		_, err := io.WriteString(client, x.head)
		return false, err
	}
	length := response.Length(x.request.Method)
	body := l.in.ResponseBody(length)
	if scrubber == nil || length == 0 {
		body.Tap = &x.received
		err = relay(client, []byte(x.head), body, body.Ready())
		x.trailer = string(body.Trailer)
	} else if length, err = s.relayScrubbed(client, x, response, body, scrubber); errors.Is(err, errEncoding) {
		return refuse(err)
	}
	if _, malformed := errors.AsType[http1.Ambiguous](err); malformed && s.lenient() {
		x.failure = err
		return false, nil
	}
	if err == nil && length == http1.UntilClose {
		return false, io.EOF
	}
	return err == nil, err
}

var errEncoding = errors.New("the response cannot be searched for secrets")

// relayScrubbed relays a response less its secrets, and returns the length that the guest was told.
func (s *Session) relayScrubbed(client io.Writer, x *exchange, response *http1.Response, body *http1.Body, scrubber *scrub.Scrubber) (int64, error) {
	length := response.Length(x.request.Method)
	content, decoded, err := s.scrubbed(x, scrubber, response.Fields, body.Content())
	if err != nil {
		return 0, fmt.Errorf("%w: %s", errEncoding, scrubber.String(err.Error()))
	}
	if decoded {
		response.Fields = response.Fields.Without("Content-Encoding", "Content-Length", "Transfer-Encoding")
		if length == http1.UntilClose || x.request.Version != "HTTP/1.1" || !strings.HasPrefix(response.Line, "HTTP/1.1") {
			length, response.Fields = http1.UntilClose, response.Fields.With("Connection", "close")
		} else {
			length, response.Fields = http1.Chunked, response.Fields.With("Transfer-Encoding", "chunked")
		}
		x.head = scrubber.String(string(response.Encode()))
	}
	content = s.tap(x, content)
	if length != http1.Chunked {
		return length, relay(client, []byte(x.head), content, length > 0 && body.Ready())
	}
	out := bufio.NewWriter(client)
	chunks := httputil.NewChunkedWriter(out)
	_, _ = out.WriteString(x.head)
	if err = out.Flush(); err == nil {
		err = relay(writerFunc(func(p []byte) (int, error) {
			n, err := chunks.Write(p)
			return n, errors.Join(err, out.Flush())
		}), nil, content, false)
	}
	if err == nil { // What follows the end of a compressed stream is dropped.
		_, err = io.Copy(io.Discard, body.Content())
	}
	if err != nil {
		return length, err
	}
	x.trailer = scrubber.String(string(body.Trailer))
	_, err = io.WriteString(client, "0\r\n"+x.trailer+"\r\n")
	return length, err
}
