package mediate

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

// fieldOverhead is about what a header costs in memory beside its text.
const fieldOverhead = 64

var errHeads = fmt.Errorf("the sandbox has %d MiB of HTTP/2 heads waiting already", maxHeads>>20)

func (m *multiplex) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if !m.handlers.TryRLock() {
		panic(http.ErrAbortHandler)
	}
	defer m.handlers.RUnlock()
	// Not the request's own context, since a held request outlives its client.
	ctx, cancel := context.WithCancelCause(m.ctx)
	defer cancel(nil)
	// Before anything that could wait, the evidence too.
	size := int64(len(r.RequestURI) + len(r.Method) + len(r.Host))
	for name, values := range r.Header {
		for _, value := range values {
			size += int64(len(name) + len(value) + fieldOverhead)
		}
	}
	defer m.sandbox.heads.Add(-size)
	if m.sandbox.heads.Add(size) > maxHeads {
		m.sandbox.Shed(m.endpoint, errHeads)
		panic(http.ErrAbortHandler)
	}
	// The library heeds no context while it waits for more of a body.
	defer context.AfterFunc(ctx, func() { r.Body.Close() })()
	announced := r.Trailer.Clone() // Reading the body writes to the original.
	x := m.readExchange(r, cancel)
	defer m.finish(x)

	var response *http.Response
	if x.failure = m.admit(ctx, x); x.failure == nil {
		grace := time.Duration(0)
		if x.answer.Shown {
			grace = orphanTimeout
			m.holding.Add(1)
			defer m.holding.Add(-1)
		}
		defer context.AfterFunc(r.Context(), func() { time.AfterFunc(grace, func() { cancel(errors.New("the client had gone")) }) })()
		if x.failure = m.sandbox.windows.Acquire(ctx, 1); x.failure == nil {
			defer m.sandbox.windows.Release(1)
			response, x.failure = m.roundTrip(ctx, x, r, announced)
		}
	}
	if x.failure == nil {
		defer response.Body.Close()
		x.failure = m.relayResponse(w, x, response)
	}
	_, ours := errors.AsType[*refusal](x.failure)
	if x.failure != nil && !ours { // The library quotes the server.
		x.failure = errors.New(x.keys.Scrubber().String(x.failure.Error()))
	}
	switch {
	case x.failure == nil:
	case ctx.Err() != nil:
		if !ours {
			x.failure = context.Cause(ctx)
		}
		panic(http.ErrAbortHandler)
	case x.head != "":
		panic(http.ErrAbortHandler)
	default:
		status, fields, body := m.refusalTo(&x.passage, x.failure)
		maps.Copy(w.Header(), headerOf(fields))
		w.WriteHeader(status)
		_, _ = io.WriteString(w, body)
	}
}

// readExchange describes a request as HTTP/1 would. What that could not say in one way is raw.
func (m *multiplex) readExchange(r *http.Request, cut func(error)) *exchange {
	if slices.Equal(r.Header["Host"], []string{r.Host}) {
		delete(r.Header, "Host")
	}
	req := &http1.Request{Method: r.Method, Target: r.RequestURI, Version: "HTTP/1.1", Length: r.ContentLength}
	req.Fields = append(http1.Fields{{Name: "host", Value: r.Host}}, fieldsOf(r.Header)...)
	parsed, err := http1.ParseRequest(string(req.Encode()))
	if err == nil && (parsed.Method != req.Method || parsed.Target != req.Target) {
		err = errors.New("its method or its path has a space")
	}
	req.Version = versionHTTP2
	req.Head = string(req.Encode())
	x := m.newExchange(req, cut)
	if err != nil {
		x.flow.Content, x.flow.Request, x.flow.Why, x.flow.Bytes = policy.Raw, nil, err.Error(), []byte(req.Head)
	}
	x.body.src, x.invite = io.TeeReader(r.Body, &x.sent), func() {}
	x.watch = func() (<-chan struct{}, func()) { return r.Context().Done(), func() {} }
	return x
}

func (m *multiplex) roundTrip(ctx context.Context, x *exchange, r *http.Request, announced http.Header) (*http.Response, error) {
	if x.request.Length > 0 && x.request.Length <= maxShown {
		_ = x.gather(maxShown) // So that it can be sent again, and is in the evidence first.
	}
	for try := 1; ; try++ {
		l, client, err := m.connection(ctx, x)
		if err != nil {
			return nil, err
		}
		out, err := m.prepare(ctx, x, l)
		if err != nil {
			client.Release()
			return nil, err
		}
		req := m.requestOf(x, out).WithContext(ctx)
		if req.Body != nil {
			if x.cleared == "" { // A hold does not show them.
				req.Trailer = announced.Clone()
			}
			req.Body = &upload{Reader: req.Body, from: r, trailer: req.Trailer, record: &x.sentTrailer}
		}
		x.sending(true)
		response, err := client.RoundTrip(req)
		if err == nil {
			return response, nil
		}
		x.sending(!untaken(err))
		if try == maxTries || !x.body.whole() || !untaken(err) {
			return nil, fmt.Errorf("%s gave no response: %w", m.destination(), cause(err))
		}
	}
}

// An upload is a request's body on its way to the server.
type upload struct {
	io.Reader
	from *http.Request
	// trailer is filled in once the body has ended.
	trailer http.Header
	record  io.Writer
}

func (u *upload) Read(p []byte) (int, error) {
	n, err := u.Reader.Read(p)
	if errors.Is(err, io.EOF) && u.trailer != nil {
		maps.Copy(u.trailer, u.from.Trailer)
		_ = u.trailer.Write(u.record)
		u.trailer = nil
	}
	return n, err
}

// Close ends a Read, for a server that has finished before its client.
func (u *upload) Close() error { return u.from.Body.Close() }

// untaken reports whether the server is sure not to have acted. The library exports none of these errors.
func untaken(err error) bool {
	if strings.HasPrefix(err.Error(), "stream error") {
		return strings.Contains(err.Error(), "; REFUSED_STREAM")
	}
	return slices.Contains([]string{
		"http2: client conn not usable", "http2: client conn could not be established", "http2: Transport received Server's graceful shutdown GOAWAY",
	}, err.Error())
}

func (m *multiplex) requestOf(x *exchange, out vault.Injected) *http.Request {
	host, target := out.Request.Fields.Get("Host"), &url.URL{Scheme: "http", Host: m.destination(), Opaque: out.Request.Target}
	if m.flow.TLS {
		target.Scheme = "https"
	}
	if strings.HasPrefix(target.Opaque, "//") { // The library takes that for a host, and strips this one.
		target.Opaque = "//" + host + target.Opaque
	}
	req := &http.Request{Method: out.Request.Method, URL: target, Host: host, Header: headerOf(out.Request.Fields), ContentLength: out.Request.Length}
	if req.Header["User-Agent"] == nil {
		req.Header["User-Agent"] = nil // Or the library adds its own.
	}
	if out.Body == nil {
		out.Body = x.body.held
	}
	if req.ContentLength != 0 {
		req.Body = io.NopCloser(io.MultiReader(bytes.NewReader(out.Body), x.body.rest()))
	}
	return req
}

// relayResponse sets x.head once the guest has been sent anything.
func (m *multiplex) relayResponse(w http.ResponseWriter, x *exchange, response *http.Response) error {
	scrubber, done, err := m.scrubberFor(x)
	if err != nil {
		return err
	}
	defer done()
	fields := fieldsOf(response.Header)
	var content io.Reader = response.Body
	empty := response.ContentLength == 0 || x.request.Method == http.MethodHead
	if scrubber != nil && !empty {
		var decoded bool
		if content, decoded, err = m.scrubbed(x, scrubber, fields, content); err != nil {
			return fmt.Errorf("%w: %w", errEncoding, err)
		} else if decoded {
			fields = fields.Without("Content-Encoding", "Content-Length")
		}
	}
	clean := func(fields http1.Fields) http1.Fields {
		for i, f := range fields {
			fields[i] = http1.Field{Name: scrubber.String(f.Name), Value: scrubber.String(f.Value)}
		}
		return fields
	}
	head := http1.Response{Line: versionHTTP2 + " " + strconv.Itoa(response.StatusCode), Fields: clean(fields)}
	x.heard(response.StatusCode, string(head.Encode()))
	w.Header()["Date"], w.Header()["Content-Type"] = nil, nil // Or the library adds its own.
	maps.Copy(w.Header(), headerOf(head.Fields))
	w.WriteHeader(response.StatusCode)

	// A response that is only headers must end with them, as gRPC tells its errors so.
	flush := http.NewResponseController(w).Flush
	if response.ContentLength < 0 && !empty {
		_ = flush()
	}
	written := int64(0)
	err = relay(x.toClient(writerFunc(func(p []byte) (int, error) {
		n, err := w.Write(p)
		if written += int64(n); err == nil && written != response.ContentLength {
			err = flush()
		}
		return n, err
	})), nil, m.tap(x, content), false)
	if err != nil {
		return err
	}
	for _, f := range clean(fieldsOf(response.Trailer)) {
		w.Header().Add(http.TrailerPrefix+f.Name, f.Value)
		x.trailer += f.Name + ": " + f.Value + "\r\n"
	}
	return nil
}

func fieldsOf(header http.Header) (fields http1.Fields) {
	for _, name := range slices.Sorted(maps.Keys(header)) {
		for _, value := range header[name] {
			fields = append(fields, http1.Field{Name: strings.ToLower(name), Value: value})
		}
	}
	return fields
}

func headerOf(fields http1.Fields) http.Header {
	header := make(http.Header, len(fields))
	for _, f := range fields {
		header.Add(f.Name, f.Value)
	}
	return header
}
