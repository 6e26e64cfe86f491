package mediate

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/oneconn"
)

const (
	versionHTTP2 = "HTTP/2.0"
	// maxMultiplexed bounds a VM's HTTP/2 connections, and maxStreams the requests on each.
	maxMultiplexed = 256
	maxStreams     = 128
	// streamWindow is how much of a response the server may send ahead of the guest, and maxWindows how
	// many of a VM's requests are at their servers at once. The rest wait.
	streamWindow = 512 << 10
	maxWindows   = 512
	// uploadWindow is how much of a body the guest may send ahead. It is a small part of its connection's,
	// so that a held upload does not stop the others.
	uploadWindow, uploadWindows = 128 << 10, 16
	// maxHeads bounds the bytes of a VM's requests' heads, which cost it little to repeat.
	maxHeads = 32 << 20
	// maxTries is for a request that a server which is closing its connection did not take.
	maxTries = 3
)

// A multiplex is a session that speaks HTTP/2. Each stream is judged as a request of its own.
type multiplex struct {
	*Session
	handlers sync.RWMutex // Read-locked by each that is running.

	connecting sync.Mutex
	current    *link
	client     *http.ClientConn
}

// onlyHTTP2 is for both sides. Any TLS is ours, so the library sees none.
func onlyHTTP2() *http.Protocols {
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	return protocols
}

func (s *Session) serveHTTP2() error {
	defer s.sandbox.multiplexed.Add(-1)
	if s.sandbox.multiplexed.Add(1) > maxMultiplexed {
		err := fmt.Errorf("the sandbox has %d HTTP/2 connections already", maxMultiplexed)
		s.sandbox.Shed(s.endpoint, err)
		return err
	}
	m := &multiplex{Session: s}
	if s.link != nil {
		_ = m.use(s.link) // If it fails, the first request makes another.
		s.link = nil
	}
	server := &http.Server{
		Handler: m, Protocols: onlyHTTP2(), HTTP2: &http.HTTP2Config{
			MaxConcurrentStreams: maxStreams, CountError: m.recordMalformed,
			MaxReceiveBufferPerStream: uploadWindow, MaxReceiveBufferPerConnection: uploadWindow * uploadWindows,
		},
		MaxHeaderBytes: http1.MaxHead, DisableGeneralOptionsHandler: true, ErrorLog: log.New(io.Discard, "", 0),
	}
	oneconn.Serve(server, resumed{s.guest, s.in})
	m.handlers.Lock() // For good, so that none starts late.
	if m.client != nil {
		m.client.Close()
	}
	return nil
}

// recordMalformed takes the name of what the library has refused by itself.
func (m *multiplex) recordMalformed(name string) {
	if strings.Contains(name, "PROTOCOL_ERROR") {
		p, err := &passage{version: m.sandbox.Policy().Version}, denial("it is malformed HTTP/2 ("+name+")")
		e := m.event("stream", p, err)
		p.detail(e, err).Version = protocolHTTP2
		m.sandbox.AppendPaced(m.lifetime, e)
	}
}

func (m *multiplex) use(l *link) (err error) {
	transport := &http.Transport{
		Protocols: onlyHTTP2(), HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: streamWindow},
		DisableCompression: true, MaxResponseHeaderBytes: 4 * http1.MaxHead,
		DialContext: func(context.Context, string, string) (net.Conn, error) { return resumed{l.conn, l.in}, nil },
	}
	if m.client, err = transport.NewClientConn(m.ctx, "http", m.destination()); err != nil {
		l.drop()
	}
	m.current = l
	return err
}

// connection returns one on which a stream has been reserved.
func (m *multiplex) connection(ctx context.Context, x *exchange) (*link, *http.ClientConn, error) {
	m.connecting.Lock()
	defer m.connecting.Unlock()
	if m.client != nil && !m.stale(ctx, m.current) && m.client.Reserve() == nil {
		return m.current, m.client, nil
	}
	if old := m.client; old != nil {
		retire := func(*http.ClientConn) {
			if old.InFlight() == 0 {
				old.Close()
			}
		}
		old.SetStateHook(retire)
		retire(old)
		m.client = nil
	}
	l, err := m.connect(ctx, &x.passage)
	if err == nil {
		err = m.use(l)
	}
	if err == nil {
		err = m.client.Reserve()
	}
	return l, m.client, err
}
