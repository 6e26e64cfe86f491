// Package web serves HTTP/1.1, or HTTP/2 with prior knowledge, on one connection, within bounds.
package web

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"
)

const (
	maxHeaderBytes = 64 << 10
	maxStreams     = 100
	headerTimeout  = 30 * time.Second
	requestTimeout = 5 * time.Minute
	idleTimeout    = 2 * time.Minute
	// writeTimeout is for each write, so that a response may stream for as long as it is read.
	writeTimeout = time.Minute
)

// Serve returns when the connection has ended, and its last request has been handled. Requests
// inherit ctx, whose end closes the connection.
func Serve(ctx context.Context, conn net.Conn, handler http.Handler) {
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	one := &single{conn: impatient{conn}, ended: make(chan struct{})}
	end := sync.OnceFunc(func() { close(one.ended) })
	// In HTTP/2 a handler may outlast its connection.
	var handling sync.RWMutex
	defer handling.Lock()
	counted := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if handling.TryRLock() {
			defer handling.RUnlock()
			handler.ServeHTTP(w, r)
		}
	})
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetUnencryptedHTTP2(true)
	server := &http.Server{
		Protocols: &protocols, HTTP2: &http.HTTP2Config{MaxConcurrentStreams: maxStreams, MaxReadFrameSize: 16 << 10},
		Handler: counted, MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: headerTimeout, ReadTimeout: requestTimeout, IdleTimeout: idleTimeout,
		BaseContext: func(net.Listener) context.Context { return ctx },
		ErrorLog:    slog.NewLogLogger(slog.Default().Handler(), slog.LevelWarn),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				end()
			}
		},
	}
	_ = server.Serve(one)
}

// A single is a net.Listener that has one connection, and fails when that has ended.
type single struct {
	conn  net.Conn
	taken bool
	ended chan struct{}
}

func (s *single) Accept() (net.Conn, error) {
	if !s.taken {
		s.taken = true
		return s.conn, nil
	}
	<-s.ended
	return nil, net.ErrClosed
}

func (s *single) Close() error   { return nil }
func (s *single) Addr() net.Addr { return s.conn.LocalAddr() }

type impatient struct{ net.Conn }

func (c impatient) Write(p []byte) (int, error) {
	_ = c.SetWriteDeadline(time.Now().Add(writeTimeout))
	return c.Conn.Write(p)
}

// CloseWrite lets net/http deliver its refusal of a body that is still coming.
func (c impatient) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return nil
}
