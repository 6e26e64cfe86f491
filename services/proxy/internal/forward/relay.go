package forward

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
)

// tunnel answers CONNECT. Nothing has been dialled yet, since it takes what follows to decide.
func tunnel(w http.ResponseWriter, from *client, admit func() (func(mediate.Conn), error)) error {
	serve, err := admit()
	if err != nil {
		return err
	}
	defer from.Close()
	if _, buffered, err := http.NewResponseController(w).Hijack(); err == nil {
		from.early, _ = buffered.Peek(buffered.Reader.Buffered())
		_, _ = io.WriteString(from, "HTTP/1.1 200 Connection established\r\n\r\n")
	} else {
		from.Abort()
	}
	serve(from)
	return nil
}

// relay sends one plain request through a session of its own, since the client's next may be for another
// host. The session sees nothing that was meant for the proxy, such as its password.
func relay(w http.ResponseWriter, r *http.Request, admit func() (func(mediate.Conn), error)) error {
	near, far, err := newPipe()
	if err != nil {
		return err
	}
	defer near.Close()
	serve, err := admit()
	if err != nil {
		far.Close()
		return err
	}
	go func() { // A held request outlives its client. The outpost ends it.
		defer far.Close()
		serve(far)
	}()
	proxy := httputil.ReverseProxy{
		Transport: &http.Transport{
			DisableKeepAlives: true, DisableCompression: true,
			DialContext: func(context.Context, string, string) (net.Conn, error) { return near, nil },
		},
		Rewrite: func(pr *httputil.ProxyRequest) {
			pr.Out.URL.RawQuery = pr.In.URL.RawQuery
			pr.Out.Header.Del("Expect") // Our own server answers that.
			for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
				pr.Out.Header[name] = pr.In.Header[name]
			}
		},
		FlushInterval: -1, ErrorLog: quiet,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, _ error) {
			explain(w, http.StatusBadGateway, "failed", "the connection was cut, or ended with no answer; the evidence says which")
		},
	}
	proxy.ServeHTTP(w, r)
	return nil
}

// A pipeEnd is half of a connection within this process, which can be half closed and reset.
type pipeEnd struct {
	*net.UnixConn
	aborted *atomic.Bool
}

func newPipe() (near, far *pipeEnd, err error) {
	a, b, err := mediate.SocketPair()
	if err != nil {
		return nil, nil, err
	}
	aborted := new(atomic.Bool)
	return &pipeEnd{a, aborted}, &pipeEnd{b, aborted}, nil
}

// Read keeps a body that was cut from passing for a whole one.
func (e *pipeEnd) Read(p []byte) (int, error) {
	n, err := e.UnixConn.Read(p)
	if errors.Is(err, io.EOF) && e.aborted.Load() {
		err = unix.ECONNRESET
	}
	return n, err
}

func (e *pipeEnd) Abort() {
	e.aborted.Store(true)
	e.Close()
}
