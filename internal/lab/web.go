package lab

import (
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// What a Web keeps.
const (
	MaxRequests  = 1 << 15
	MaxBodyBytes = 64 << 10
)

// A Web is a web server on a node that remembers what reaches it. It is safe for concurrent use.
type Web struct {
	connections, count atomic.Int64

	mu       sync.Mutex
	requests []Request
}

// A Request is one that a Web has seen.
type Request struct {
	Method, Host, URI, Proto string
	Header                   http.Header
	// From TLS: the SNI, and the common name in the client's certificate.
	ServerName, Client string
	// Body is the start of what the handler has read so far.
	Body []byte
}

// ServeWeb serves HTTP/1.1 and HTTP/2 on a port until the lab is closed, inside TLS unless config is
// nil. NextProtos without "h2" turns HTTP/2 off. A nil handler is Hello.
func (n *Node) ServeWeb(port int, config *tls.Config, handler http.Handler) (*Web, error) {
	listener, err := n.Listen(fmt.Sprint(":", port))
	if err != nil {
		return nil, err
	}
	if handler == nil {
		handler = http.HandlerFunc(Hello)
	}
	web := &Web{}
	server := &http.Server{
		ReadHeaderTimeout: time.Minute, DisableGeneralOptionsHandler: true, ErrorLog: log.New(io.Discard, "", 0),
		TLSConfig: config.Clone(), Protocols: new(http.Protocols),
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handler.ServeHTTP(w, web.note(r)) }),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				web.connections.Add(1)
			}
		},
	}
	n.lab.own(server)
	server.Protocols.SetHTTP1(true)
	if config == nil {
		server.Protocols.SetUnencryptedHTTP2(true)
		go server.Serve(listener) //nolint:errcheck // It ends when the lab does.
	} else {
		server.Protocols.SetHTTP2(len(config.NextProtos) == 0 || slices.Contains(config.NextProtos, "h2"))
		go server.ServeTLS(listener, "", "") //nolint:errcheck // So does this.
	}
	return web, nil
}

// Hello reads a request to its end, and answers "hello from HOST".
func Hello(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	fmt.Fprint(w, "hello from ", r.Host)
}

// Connections counts those accepted.
func (w *Web) Connections() int { return int(w.connections.Load()) }

// Count counts the requests whose head has arrived.
func (w *Web) Count() int { return int(w.count.Load()) }

// Requests returns the first MaxRequests of them.
func (w *Web) Requests() []Request {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Clone(w.requests)
}

func (w *Web) note(r *http.Request) *http.Request {
	if w.count.Add(1) > MaxRequests {
		return r
	}
	seen := Request{Method: r.Method, Host: r.Host, URI: r.RequestURI, Proto: r.Proto, Header: r.Header.Clone()}
	if r.TLS != nil {
		if seen.ServerName = r.TLS.ServerName; len(r.TLS.PeerCertificates) > 0 {
			seen.Client = r.TLS.PeerCertificates[0].Subject.CommonName
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	// The server goes by the body of its own copy.
	r = r.WithContext(r.Context())
	r.Body, w.requests = &notedBody{r.Body, w, len(w.requests)}, append(w.requests, seen)
	return r
}

type notedBody struct {
	io.ReadCloser
	web   *Web
	index int
}

func (b *notedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.web.mu.Lock()
	defer b.web.mu.Unlock()
	body := &b.web.requests[b.index].Body
	*body = append(*body, p[:min(n, MaxBodyBytes-len(*body))]...)
	return n, err
}
