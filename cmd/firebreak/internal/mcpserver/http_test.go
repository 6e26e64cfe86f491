package mcpserver

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"testing"
)

const (
	secret    = "0123456789abcdef"
	listTools = `{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}`
)

var gate = Gate{Secret: secret, Hosts: []string{"tools.test"}}

// post sends a good request but for the headers, which are pairs of name and value. It reaches no network.
func post(h http.Handler, path string, body io.Reader, headers ...string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(http.MethodPost, "http://127.0.0.1:8340"+path, body)
	for pair := range slices.Chunk(append([]string{"Authorization", "Bearer " + secret, "Content-Type", "application/json", "Accept", "*/*"}, headers...), 2) {
		if r.Header.Set(pair[0], pair[1]); pair[0] == "Host" {
			r.Host = pair[1]
		}
	}
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	return w
}

func want(t *testing.T, w *httptest.ResponseRecorder, code int, text string) {
	t.Helper()
	if w.Code != code || !strings.Contains(w.Body.String(), text) {
		t.Errorf("got %d %.300s; want %d and %q", w.Code, w.Body, code, text)
	}
}

func call(tool, arguments string) io.Reader {
	return strings.NewReader(`{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "` + tool + `", "arguments": ` + arguments + `}}`)
}

func TestTheGateAdmitsOnlyItsOwnClients(t *testing.T) {
	h := New(t.Context(), &Agent{}, "test").handler(gate)
	for _, c := range []struct {
		header, value string
		code          int
		text          string
	}{
		{"Host", "127.0.0.1:8340", http.StatusOK, "fork_sandbox"},
		{"Host", "[::1]:8340", http.StatusOK, "fork_sandbox"},
		{"Host", "localhost", http.StatusOK, "fork_sandbox"},
		{"Host", "Tools.test:443", http.StatusOK, "fork_sandbox"},
		{"Host", "rebound.test:8340", http.StatusForbidden, "--allow-host"},
		{"Host", "localhost.rebound.test", http.StatusForbidden, "--allow-host"},
		{"Host", "127.0.0.1.rebound.test", http.StatusForbidden, "--allow-host"},
		{"Host", "", http.StatusForbidden, "--allow-host"},
		{"Origin", "https://page.test", http.StatusForbidden, "Origin"},
		{"Origin", "http://localhost:3000", http.StatusForbidden, "Origin"},
		{"Origin", "null", http.StatusForbidden, "Origin"},
		{"Authorization", "", http.StatusUnauthorized, "secret"},
		{"Authorization", "Bearer " + secret[1:], http.StatusUnauthorized, "secret"},
		{"Authorization", "Basic " + secret, http.StatusUnauthorized, "secret"},
	} {
		t.Run(c.header+" "+c.value, func(t *testing.T) {
			want(t, post(h, Path, strings.NewReader(listTools), c.header, c.value), c.code, c.text)
		})
	}
	want(t, post(h, "/", strings.NewReader(listTools)), http.StatusNotFound, Path)
	want(t, post(h, Path, strings.NewReader(listTools+strings.Repeat(" ", maxMessageBytes))), http.StatusRequestEntityTooLarge, "exceeds")
}

func TestAWeakSecretIsNeverServed(t *testing.T) {
	s := New(t.Context(), &Agent{}, "test")
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for _, weak := range []string{"", secret[1:], secret + " " + secret} {
		listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
		if err != nil {
			t.Fatal(err)
		}
		if err := s.Serve(ended, listener, Gate{Secret: weak}); err == nil || !strings.Contains(err.Error(), "at least 16") {
			t.Errorf("%q: %v", weak, err)
		}
	}
}

func TestNoSessionOutlivesItsRequest(t *testing.T) {
	s := New(t.Context(), &Agent{}, "test")
	w := post(s.handler(gate), Path, strings.NewReader(`{"jsonrpc": "2.0", "id": 1, "method": "initialize",
		"params": {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}}`))
	want(t, w, http.StatusOK, "never report one as a finding")
	if kept := slices.Collect(s.protocol.Sessions()); len(kept) > 0 || w.Header().Get("Mcp-Session-Id") != "" {
		t.Errorf("%d sessions are kept: %v", len(kept), w.Header())
	}
}

func TestBadArgumentsAreNamedBeforeAnyCall(t *testing.T) {
	h := New(t.Context(), &Agent{}, "test").handler(gate) // With no client, a call of the API would crash.
	for _, c := range [][3]string{
		{"exec", `{"command": "id"}`, "sandbox"},
		{"exec", `{"sandbox": "sb-1"}`, "either command or argv"},
		{"exec", `{"sandbox": "sb-1", "command": "id", "argv": ["id"]}`, "either command or argv"},
		{"exec", `{"sandbox": "sb-1", "command": "id", "wait_seconds": 301}`, "wait_seconds"},
		{"read_file", `{"sandbox": "sb-1", "path": "/a", "max_bytes": 262145}`, "max_bytes"},
		{"read_file", `{"sandbox": "sb-1", "path": "/a", "max_bytes": 0}`, "max_bytes"},
		{"write_file", `{"sandbox": "sb-1", "path": "/a", "content": "?", "base64": true}`, "content: illegal base64"},
		{"fork_sandbox", `{"sandbox": "sb-1", "count": 65}`, "count"},
		{"create_sandbox", `{"engagement": "another"}`, "engagement"},
		{"check_scope", `{"destinations": [` + strings.Repeat(`"a.test", `, maxChecked) + `"a.test"]}`, "the limit is 100"},
	} {
		w := post(h, Path, call(c[0], c[1]))
		want(t, w, http.StatusOK, `"isError":true`)
		want(t, w, http.StatusOK, c[2])
	}
}

// A stalled body says when it is first read, and ends when told to.
type stalled struct {
	read func()
	end  <-chan struct{}
}

func (s stalled) Read([]byte) (int, error) {
	s.read()
	<-s.end
	return 0, io.ErrUnexpectedEOF
}

func TestOpenCallsAndRequestsAreBoundedAndEndWithTheServer(t *testing.T) {
	life, stop := context.WithCancel(t.Context())
	defer stop()
	s := New(life, &Agent{}, "test")
	var begun, ended sync.WaitGroup
	type input struct {
		Long bool `json:"long"`
	}
	add(s, "wait", reads, "A fake, for scale.", func(ctx context.Context, in input) (done, error) {
		if in.Long {
			begun.Done()
			<-ctx.Done()
		}
		return done{true}, nil
	})
	h := s.handler(gate)

	begun.Add(maxCalls)
	for range maxCalls {
		ended.Go(func() { post(h, Path, call("wait", `{"long": true}`)) })
	}
	begun.Wait()
	want(t, post(h, Path, call("wait", `{"long": false}`)), http.StatusOK, "64 calls are open already")

	begun.Add(maxRequests - maxCalls)
	for range maxRequests - maxCalls {
		ended.Go(func() { post(h, Path, stalled{sync.OnceFunc(begun.Done), life.Done()}) })
	}
	begun.Wait()
	want(t, post(h, Path, strings.NewReader(listTools)), http.StatusServiceUnavailable, "96 requests are open already")

	stop()
	ended.Wait()
	want(t, post(h, Path, call("wait", `{"long": false}`)), http.StatusOK, `"done":true`)
}
