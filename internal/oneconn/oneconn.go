// Package oneconn runs an HTTP server on one connection that has been made already.
package oneconn

import (
	"net"
	"net/http"
	"sync"
)

// Serve returns once the connection has been closed or hijacked. It takes over the server's ConnState, so
// each connection needs a server of its own. In HTTP/2 a handler may still be running afterwards.
func Serve(server *http.Server, conn net.Conn) {
	l := &listener{conn: conn, ended: make(chan struct{})}
	end := sync.OnceFunc(func() { close(l.ended) })
	server.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateClosed || state == http.StateHijacked {
			end()
		}
	}
	_ = server.Serve(l) // It fails only because the listener has ended.
}

// A listener has one connection, and fails once that has ended.
type listener struct {
	conn     net.Conn
	accepted bool
	ended    chan struct{}
}

func (l *listener) Accept() (net.Conn, error) {
	if l.accepted {
		<-l.ended
		return nil, net.ErrClosed
	}
	l.accepted = true
	return l.conn, nil
}

func (l *listener) Addr() net.Addr { return l.conn.LocalAddr() }
func (l *listener) Close() error   { return nil }
