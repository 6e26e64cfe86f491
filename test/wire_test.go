package test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// These helpers send and receive what net/http would refuse or repair.

var webSchemes = []string{"http", "https"}

// wireReply has a spelling that net/http would not keep.
const wireReply = "HTTP/1.1 200 Fine\r\nx-oDD:   spaced\r\ncontent-length: 2\r\n\r\nok"

// A wire is a server on ports 80 and 443 that keeps every byte, and understands none.
type wire struct {
	site

	mu   sync.Mutex
	seen []byte
	// due says how many replies a connection has earned.
	due func(text string) int
}

func (w *world) wire(t *testing.T, more ...string) *wire {
	t.Helper()
	return w.wireOn(t, w.bareSite(t, more...), more...)
}

func (w *world) wireOn(t *testing.T, host site, more ...string) *wire {
	t.Helper()
	s := &wire{site: host, due: func(text string) int { return strings.Count(text, "\r\n\r\n") }}
	config := lab.TLS(w.CA.Good(append([]string{s.name, s.addr}, more...)...))
	check(t, s.ServeTCP(80, func(conn *net.TCPConn) { s.keep(conn) }))
	check(t, s.ServeTCP(443, func(conn *net.TCPConn) { s.keep(tls.Server(conn, config)) }))
	return s
}

func (s *wire) keep(conn net.Conn) {
	var text []byte
	buffer := make([]byte, 64<<10)
	for replies := 0; ; {
		n, err := conn.Read(buffer)
		text = append(text, buffer[:n]...)
		s.mu.Lock()
		s.seen = append(s.seen, buffer[:n]...)
		due := s.due(string(text))
		s.mu.Unlock()
		if err != nil {
			return
		}
		for ; replies < due; replies++ {
			_, _ = io.WriteString(conn, wireReply)
		}
	}
}

func (s *wire) text() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return string(s.seen)
}

// expect forgets what it has seen, and has it reply after each part.
func (s *wire) expect(parts ...string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.seen, s.due = nil, func(text string) (n int) {
		for rest := len(text); n < len(parts) && rest >= len(parts[n]); n++ {
			rest -= len(parts[n])
		}
		return n
	}
}

func (s *wire) await(t *testing.T, text string) {
	t.Helper()
	eventually(t, func() error {
		if !strings.Contains(s.text(), text) {
			return fmt.Errorf("the server has not seen %.200q", text)
		}
		return nil
	})
}

// dialWeb connects to a host's port for a scheme. Like a scanner, it takes any certificate.
func (s standIn) dialWeb(scheme, host string, protocols ...string) net.Conn {
	s.t.Helper()
	if scheme == "http" {
		return s.dial(host + ":80")
	}
	conn := tls.Client(s.dial(host+":443"), &tls.Config{ServerName: host, NextProtos: protocols, InsecureSkipVerify: true})
	check(s.t, conn.Handshake())
	return conn
}

// aimedAt returns a stand-in whose client takes any certificate, and goes to one address whatever the URL.
func (s standIn) aimedAt(addr string, version lab.Version) standIn {
	transport := s.Transport(version)
	transport.TLSClientConfig.InsecureSkipVerify = true
	transport.DialContext = func(ctx context.Context, network, address string) (net.Conn, error) {
		_, port, _ := net.SplitHostPort(address)
		return s.DialContext(ctx, network, net.JoinHostPort(addr, port))
	}
	s.client = &http.Client{Transport: transport}
	s.t.Cleanup(transport.CloseIdleConnections)
	return s
}

func (s standIn) addressOf(name string) string {
	s.t.Helper()
	addr, err := s.Lookup(s.t.Context(), name)
	check(s.t, err)
	return addr.String()
}

// A talk is one HTTP/1 connection.
type talk struct {
	net.Conn
	replies *bufio.Reader
}

func talkOn(conn net.Conn) talk { return talk{conn, bufio.NewReader(conn)} }

// ask sends bytes, and reads one response.
func (c talk) ask(text string) answer {
	if _, err := io.WriteString(c, text); err != nil {
		return answer{err: err}
	}
	return answerFrom(http.ReadResponse(c.replies, nil))
}

func plainGet(target, host string) string {
	return "GET " + target + " HTTP/1.1\r\nHost: " + host + "\r\n\r\n"
}

// A framed is one HTTP/2 connection, with one stream at a time.
type framed struct {
	*http2.Framer
	scheme string
	stream uint32
}

func (s standIn) dialFramed(scheme, host string) *framed {
	s.t.Helper()
	conn := s.dialWeb(scheme, host, "h2")
	c := &framed{http2.NewFramer(conn, conn), scheme, 1}
	c.ReadMetaHeaders = hpack.NewDecoder(4096, nil)
	_, err := io.WriteString(conn, http2.ClientPreface)
	check(s.t, errors.Join(err, c.WriteSettings()))
	return c
}

func (c *framed) get(path, authority string, more ...string) answer {
	return c.ask(append([]string{":method", "GET", ":scheme", c.scheme, ":path", path, ":authority", authority}, more...)...)
}

// ask sends pairs of name and value as they are, and returns the head of the response.
func (c *framed) ask(fields ...string) answer {
	var block bytes.Buffer
	encoder := hpack.NewEncoder(&block)
	for pair := range slices.Chunk(fields, 2) {
		_ = encoder.WriteField(hpack.HeaderField{Name: pair[0], Value: pair[1], Sensitive: true}) // So it needs no table.
	}
	id := c.stream
	c.stream += 2
	err := c.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: block.Bytes(), EndHeaders: true, EndStream: true})
	for err == nil {
		var frame http2.Frame
		frame, err = c.ReadFrame()
		switch frame := frame.(type) {
		case *http2.SettingsFrame:
			if !frame.IsAck() {
				err = c.WriteSettingsAck()
			}
		case *http2.GoAwayFrame:
			err = http2.ConnectionError(frame.ErrCode)
		case *http2.RSTStreamFrame:
			if frame.StreamID == id {
				err = http2.StreamError{StreamID: id, Code: frame.ErrCode}
			}
		case *http2.MetaHeadersFrame:
			a := answer{header: http.Header{}}
			for _, field := range frame.RegularFields() {
				a.header.Add(field.Name, field.Value)
			}
			_, a.err = fmt.Sscan(frame.PseudoValue("status"), &a.status)
			return a
		}
	}
	return answer{err: err}
}

func isHang(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, os.ErrDeadlineExceeded)
}

// stopped wants a refusal in any form: the proxy cannot always put one in HTTP.
func (a answer) stopped(t *testing.T, what string) {
	t.Helper()
	if isHang(a.err) || (a.err == nil && a.status != http.StatusBadRequest && a.header.Get("Firebreak-Verdict") != "deny") {
		t.Errorf("%s: got %v; want it stopped", what, a)
	}
}

// denyEveryHold answers for a person until the test ends, which is quicker than a timeout.
func (g guest) denyEveryHold() {
	ctx := g.t.Context()
	var watching sync.WaitGroup
	g.t.Cleanup(watching.Wait)
	watching.Go(func() {
		for hold, err := range g.w.WatchHolds(ctx, g.GetEngagement()) {
			if err == nil && hold.GetState() == firebreakv1.HoldState_HOLD_STATE_PENDING {
				_, _ = g.w.Holds.DenyHold(ctx, &firebreakv1.DenyHoldRequest{Id: hold.GetId()}) // It may have ended.
			}
		}
	})
}

// heldAs wants a refusal that came from a hold with a method, and returns the hold.
func (g guest) heldAs(a answer, method string) *firebreakv1.Hold {
	g.t.Helper()
	a.refused(g.t)
	id := a.header.Get("Firebreak-Hold")
	if id == "" {
		g.t.Fatalf("got %v; want it held as %s", a, method)
	}
	hold, err := g.w.GetHold(g.t.Context(), id)
	check(g.t, err)
	equal(g.t, "the hold's method", hold.GetMethod(), method)
	return hold
}

// denied wants a refusal that nobody was asked about.
func (a answer) denied(t *testing.T, reason ...string) {
	t.Helper()
	a.refused(t, reason...)
	equal(t, "the hold", a.header.Get("Firebreak-Hold"), "")
}
