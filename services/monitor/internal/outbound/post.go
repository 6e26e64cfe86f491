package outbound

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
)

const (
	maxHeaderBytes = 64 << 10
	maxRetryAfter  = 10 * time.Minute
)

// A Request is a POST of JSON.
type Request struct {
	Endpoint engagement.Endpoint
	// Members and Bounds are those of the Terms that Endpoint is from. Without Bounds nothing is sent.
	Members []string
	Bounds  *meshv1.Bounds
	Header  http.Header
	Body    []byte
	// Timeout is for all of it, from the look-up to the end of the reply.
	Timeout time.Duration
	// MaxReply is the most that the reply's body may be. With 0 it is not read.
	MaxReply int64
}

// A Reply has whatever status the endpoint gave. Its Body may echo a secret.
type Reply struct {
	Status int
	Body   []byte
	// RetryAfter is how long the endpoint asks to be left alone.
	RetryAfter time.Duration
}

// OK reports whether the endpoint took the request.
func (r Reply) OK() bool { return r.Status/100 == 2 }

// String describes the status in words of our own.
func (r Reply) String() string {
	if r.Status/100 == 3 {
		return fmt.Sprintf("it answered %d, and no redirect is followed", r.Status)
	}
	return fmt.Sprintf("it answered %d", r.Status)
}

// A Failure is why there is no reply. It repeats nothing of the URL, the request or what came back.
type Failure struct {
	Reason string
	// Sent means that the endpoint may have got the request.
	Sent bool
}

func (f *Failure) Error() string { return f.Reason }

// Post has a connection of its own each time, so each request's address is resolved and judged anew.
func (c *Client) Post(ctx context.Context, req Request) (Reply, error) {
	return post(ctx, req, c.Roots, func(ctx context.Context) (net.Conn, policy.Way, error) { return c.dial(ctx, req) })
}

func post(ctx context.Context, req Request, roots *x509.CertPool, dial func(context.Context) (net.Conn, policy.Way, error)) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, req.Timeout)
	defer cancel()
	var connected atomic.Bool
	fail := func(err error) (Reply, error) {
		if ctx.Err() != nil {
			return Reply{}, &Failure{fmt.Sprintf("it did not answer within %s", req.Timeout), connected.Load()}
		}
		return Reply{}, &Failure{explain(err), connected.Load()}
	}
	traced := httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: func(httptrace.GotConnInfo) { connected.Store(true) }})
	request, err := http.NewRequestWithContext(traced, http.MethodPost, req.Endpoint.URL.String(), bytes.NewReader(req.Body))
	if err != nil {
		return fail(err)
	}
	maps.Copy(request.Header, req.Header)
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("User-Agent", "firebreak")

	conn, way, err := dial(ctx)
	if err != nil {
		return fail(err)
	}
	defer conn.Close()
	// A bare Transport follows no redirect, and with no Proxy it reads no variable.
	transport := &http.Transport{
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return conn, nil },
		TLSClientConfig: &tls.Config{RootCAs: way.Roots(roots), MinVersion: tls.VersionTLS12}, TLSHandshakeTimeout: dialTimeout,
		DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes,
	}
	defer transport.CloseIdleConnections()
	response, err := transport.RoundTrip(request)
	if err != nil {
		return fail(err)
	}
	defer response.Body.Close()
	reply := Reply{Status: response.StatusCode, RetryAfter: retryAfter(response.Header.Get("Retry-After"))}
	if req.MaxReply == 0 {
		return reply, nil
	}
	// The body of an upgrade is the connection, which no longer ends with ctx.
	defer context.AfterFunc(ctx, func() { response.Body.Close() })()
	if reply.Body, err = io.ReadAll(io.LimitReader(response.Body, req.MaxReply+1)); err != nil {
		return fail(err)
	} else if int64(len(reply.Body)) > req.MaxReply {
		return Reply{}, &Failure{fmt.Sprintf("its answer is longer than %d bytes", req.MaxReply), true}
	}
	return reply, nil
}

func retryAfter(text string) time.Duration {
	if seconds, err := strconv.ParseUint(text, 10, 32); err == nil {
		return min(time.Duration(seconds)*time.Second, maxRetryAfter)
	}
	at, _ := http.ParseTime(text)
	return min(max(time.Until(at), 0), maxRetryAfter)
}

// explain never passes an error's text on. Those of the libraries quote the host, the URL and the server's
// bytes, and any of these can be a secret.
func explain(err error) string {
	if failure, ok := errors.AsType[*Failure](err); ok {
		return failure.Reason
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return "it cannot be reached: " + errno.Error()
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return fmt.Sprintf("it took no connection within %s", dialTimeout)
	}
	switch {
	case errors.As(err, new(x509.UnknownAuthorityError)):
		return "its certificate is from no CA that the monitor trusts"
	case errors.As(err, new(x509.HostnameError)):
		return "its certificate is for another name"
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return "its certificate has expired, or is not valid"
	case errors.As(err, new(tls.RecordHeaderError)):
		return "it does not speak TLS"
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return "it closed the connection before it had answered"
	}
	return "its handshake or its answer is not TLS 1.2 or later with HTTP/1.1"
}
