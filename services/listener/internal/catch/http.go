package catch

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

const (
	maxHead = 64 << 10
	// maxStreams is how many of one connection's requests are in memory at a time.
	maxStreams = 8
)

// serveHTTP takes HTTP/1 requests, and keeps each as the bytes that were sent. What cannot be read as
// one is a raw callback.
func (c *Catcher) serveHTTP(ctx context.Context, call Call, in *tape) {
	for {
		_ = call.SetReadDeadline(time.Now().Add(patience))
		if _, err := in.Peek(1); err != nil {
			return
		}
		in.room = maxHead
		req, err := http.ReadRequest(in.Reader)
		if in.room = maxRead; err != nil {
			c.serveRaw(ctx, call, in)
			return
		}
		if strings.EqualFold(req.Header.Get("Expect"), "100-continue") && req.ProtoAtLeast(1, 1) {
			_ = send(call, []byte("HTTP/1.1 100 Continue\r\n\r\n"))
		}
		_, broken := io.Copy(io.Discard, req.Body)
		answer := c.answer(ctx, call, req, in.take(), broken)
		if send(call, answer.wire(req)) != nil || req.Close {
			return
		}
	}
}

// http2 keeps each request as HTTP/1 would show it, since its own bytes would mean nothing to a reader.
func (c *Catcher) http2(call Call) http.Handler {
	turns := make(chan struct{}, maxStreams)
	return http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		select {
		case turns <- struct{}{}:
			defer func() { <-turns }()
		case <-req.Context().Done():
			return
		}
		request := spool.NewBody("request", inbox.Kept)
		head, _ := httputil.DumpRequest(req, false)
		_, _ = request.Write(head)
		n, broken := io.Copy(request, io.LimitReader(req.Body, maxRead))
		if n == maxRead {
			broken = errTooLong
		}
		answer := c.answer(req.Context(), call, req, request.Proto(), broken)
		for name, values := range answer.header {
			w.Header()[name] = values
		}
		w.WriteHeader(answer.status)
		_, _ = w.Write(answer.body)
	})
}

// answer records a request, and returns its response or its refusal. broken is what cut its body short.
func (c *Catcher) answer(ctx context.Context, call Call, req *http.Request, request *firebreakv1.Body, broken error) (answer reply) {
	host, _, err := net.SplitHostPort(req.Host)
	if err != nil {
		host = req.Host
	}
	if domainOf(host, c.domains()) == "" {
		host = cmp.Or(call.Host, host)
	}
	callback := &firebreakv1.Callback{Protocol: "http", Host: host, Port: uint32(call.Port), Summary: req.Method + " " + req.RequestURI}
	if call.TLS {
		callback.Protocol = "https"
	}
	req.Close = req.Close || broken != nil
	err = call.Door(ctx, Claim{Texts: []string{startOf(host), call.Host, startOf(req.RequestURI)}}, func(ctx context.Context, v Visit) error {
		if answer = replyFor(v.Name, host, req.URL.Path); errors.Is(broken, errTooLong) {
			answer = refusal(http.StatusRequestEntityTooLarge, fmt.Sprintf("the listener reads %d MiB of a request", maxRead>>20))
		}
		if err := c.record(ctx, v, callback, request, answer.wire(req)); err != nil {
			return err
		}
		return v.delay(ctx)
	})
	if err != nil {
		return refusal(cmp.Or(web.StatusOf(err), http.StatusServiceUnavailable), reason(err))
	}
	return answer
}

type reply struct {
	status int
	header http.Header
	body   []byte
}

func refusal(status int, why string) reply {
	r := reply{status, http.Header{"Content-Type": {"text/plain; charset=utf-8"}}, []byte("firebreak: " + why + "\n")}
	if status == http.StatusTooManyRequests {
		r.header.Set("Firebreak-Verdict", "shed")
		r.header.Set("Firebreak-Reason", why)
	}
	return r
}

// An interactsh client's payloads have such a label.
var interactshLabel = regexp.MustCompile(`\b[a-z0-9]{33}\b`)

// replyFor returns a name's own response. Failing that it gives the name backwards, as an interactsh
// server does: whoever finds that in a target's page knows that the target fetched it.
func replyFor(name inbox.Name, host, urlPath string) reply {
	r, own := reply{http.StatusOK, http.Header{}, nil}, name.Response
	if own.GetStatus() != 0 || len(own.GetHeaders()) > 0 || len(own.GetBody()) > 0 {
		r.status, r.body = int(cmp.Or(own.GetStatus(), http.StatusOK)), own.GetBody()
		for _, header := range own.GetHeaders() {
			key, value, _ := strings.Cut(header, ":")
			r.header.Add(key, strings.TrimSpace(value))
		}
		return r
	}
	proof := []byte(cmp.Or(interactshLabel.FindString(strings.ToLower(host)), name.GetId()))
	slices.Reverse(proof)
	kind, format := "text/html; charset=utf-8", "<html><head></head><body>%s</body></html>"
	switch strings.ToLower(path.Ext(urlPath)) {
	case ".json":
		kind, format = "application/json", `{"data":"%s"}`
	case ".xml":
		kind, format = "application/xml", "<data>%s</data>"
	}
	r.header.Set("Content-Type", kind)
	r.header.Set("Access-Control-Allow-Origin", "*")
	r.body = fmt.Appendf(nil, format, proof)
	return r
}

// wire returns it in HTTP/1.1.
func (r reply) wire(req *http.Request) []byte {
	var out bytes.Buffer
	fmt.Fprintf(&out, "HTTP/1.1 %d %s\r\n", r.status, http.StatusText(r.status))
	_ = r.header.Write(&out)
	if r.status != http.StatusNoContent {
		out.WriteString("Content-Length: " + strconv.Itoa(len(r.body)) + "\r\n")
	}
	if req.Close {
		out.WriteString("Connection: close\r\n")
	} else if !req.ProtoAtLeast(1, 1) {
		out.WriteString("Connection: keep-alive\r\n")
	}
	if out.WriteString("\r\n"); req.Method != http.MethodHead {
		out.Write(r.body)
	}
	return out.Bytes()
}
