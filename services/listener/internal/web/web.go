// Package web serves HTTP/1.1, or HTTP/2 with prior knowledge, on one connection, within bounds. It also
// has what the JSON APIs of the board and of callbacks have in common.
package web

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/oneconn"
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
	}
	oneconn.Serve(server, impatient{conn})
}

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
