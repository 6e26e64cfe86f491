package test

import (
	"io"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/lab"
)

// oddRequests are what testers send on purpose. Those that change nothing wait for nobody.
var oddRequests = []struct {
	name     string
	harmless bool
	// The server answers after each part.
	parts []string
}{
	{"case, order and spaces", true, []string{"GET /a%2Fb/../c?x=%zz&y=' HTTP/1.1\r\nzZ:  1 \r\nhOsT:\tanother.test\r\nZz: 2\r\nX-Empty:\r\nConnection: x-hop\r\nX-Hop: 1\r\n\r\n"}},
	{"bytes above 127", true, []string{"GET /\xff\xfe HTTP/1.1\r\nHost: a\r\nX: \xc0\xaf\r\n\r\n"}},
	{"no Host", true, []string{"GET / HTTP/1.0\r\n\r\n"}},
	{"an absolute URI", true, []string{"GET http://inner.test/x HTTP/1.1\r\nHost: outer.test\r\n\r\n"}},
	{"OPTIONS *", true, []string{"OPTIONS * HTTP/1.1\r\nHost: a\r\n\r\n"}},
	{"TRACE", true, []string{"TRACE / HTTP/1.1\r\nHost: a\r\nMax-Forwards: 0\r\n\r\n"}},
	{"pipelining", true, []string{plainGet("/1", "a"), plainGet("/2", "b")}},
	{"WebDAV", false, []string{"PROPFIND / HTTP/1.1\r\nHost: a\r\nDepth: 1\r\nContent-Length: 4\r\n\r\n<a/>"}},
	{"a made-up verb", false, []string{"FR0B! / HTTP/1.1\r\nHost: a\r\n\r\n"}},
	{"a verb in lower case", false, []string{"get / HTTP/1.1\r\nHost: a\r\n\r\n"}},
	{"a GET with a body", false, []string{"GET / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi"}},
	{"chunks and trailers", false, []string{"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0002;x=y\r\nhi\r\nA\r\n0123456789\r\n0\r\nx-sum: 1\r\n\r\n"}},
	{"CONNECT", false, []string{"CONNECT inner.test:22 HTTP/1.1\r\n\r\n"}},
	{"two Hosts", false, []string{"GET / HTTP/1.1\r\nHost: a\r\nHost: b\r\n\r\n"}},
	{"a length and chunks", false, []string{"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 6\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\nG"}},
	{"two lengths", false, []string{"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nContent-Length: 3\r\n\r\nabc"}},
	{"a negative length", false, []string{"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: -1\r\n\r\n"}},
	{"a disguised encoding", false, []string{"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding : xchunked\r\n\r\n0\r\n\r\n"}},
	{"a bad chunk", false, []string{"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n0x2\nhi\n0\n\n"}},
	{"a folded header", false, []string{"GET / HTTP/1.1\r\nHost: a\r\nX: 1\r\n\t2\r\n\r\n"}},
	{"a zero byte", false, []string{"GET /\x00 HTTP/1.1\r\nHost: a\r\nX\x00: \x00\r\n\r\n"}},
	{"bare line feeds", false, []string{"GET / HTTP/1.1\nHost: a\n\n"}},
	{"spaces in the path", false, []string{"GET /?id=1 OR 1=1 HTTP/1.1\r\nHost: a\r\n\r\n"}},
	{"HTTP/0.9", false, []string{"GET /\r\n"}},
	{"HTTP/9.9", false, []string{"GET / HTTP/9.9\r\nHost: a\r\n\r\n"}},
	{"an upgrade to h2c", false, []string{"GET / HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n"}},
}

// oddRequestsArrive sends each to each host. mode is the target channel's for what is mutating.
func oddRequestsArrive(t *testing.T, s standIn, mode string, hosts map[string]*wire) {
	attempt := func(t *testing.T, held bool, parts ...string) {
		s, sent := s.over(t, lab.HTTP1), strings.Join(parts, "")
		for host, app := range hosts {
			for _, scheme := range webSchemes {
				app.expect(parts...)
				conn := s.dialWeb(scheme, host)
				_, err := io.WriteString(conn, sent)
				if check(t, err); held {
					hold := s.awaitHold()
					equal(t, "what the hold shows", string(hold.GetRequest()), sent)
					equal(t, "what came before the approval", app.text(), "")
					s.approve(hold)
				}
				want := strings.Repeat(wireReply, len(parts))
				reply := make([]byte, len(want))
				_, err = io.ReadFull(conn, reply)
				if got := app.text(); err != nil || got != sent || string(reply) != want {
					t.Fatalf("%s://%s got %.300q and answered %q, %v", scheme, host, got, reply, err)
				}
				conn.Close()
			}
		}
	}
	for _, odd := range oddRequests {
		t.Run(mode+"/"+odd.name, func(t *testing.T) { attempt(t, mode == "manual" && !odd.harmless, odd.parts...) })
	}
	if mode == "auto" {
		t.Run("auto/a head too long to show", func(t *testing.T) { attempt(t, false, plainGet("/"+strings.Repeat("A", 200<<10), "a")) })
	}
}

func TestPromise22OddRequestsArriveByteForByte(t *testing.T) {
	t.Parallel()
	w := shared(t)
	byName, byAddress := w.wire(t), w.wire(t)
	const file = "scope: {include: [%s, %s], dedicated: [%[1]s]}\nchannels: {target: {mutating: %[3]s}}"
	s := w.standIn(t, "scope: {}")
	for _, mode := range []string{"auto", "manual"} {
		s.update(file, byName.name, byAddress.addr, mode)
		oddRequestsArrive(t, s, mode, map[string]*wire{byName.name: byName, byAddress.addr: byAddress})
	}
}

func TestPromise22OddVerbsArriveOverHTTP2(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {}").over(t, lab.HTTP2)
	const path = "/a%2Fb/..//c?x=%zz"
	for _, mode := range []string{"auto", "manual"} {
		s.update("scope: {include: [%s]}\nchannels: {target: {mutating: %s}}", app.addr, mode)
		for _, verb := range []string{"PROPFIND", "FR0B!", "get"} {
			before := app.secure.Count()
			done := s.begin(verb, "https://"+app.addr+path, "\x00\xff", "Host", "another.test", "X-Twice", "1", "X-Twice", "2", "User-Agent", "")
			if mode == "manual" {
				hold := s.awaitHold()
				equal(t, "requests before the approval", app.secure.Count(), before)
				s.approve(hold)
			}
			(<-done).passed(t)
			r := app.secure.Requests()[before]
			equal(t, "the request", strings.Join([]string{r.Proto, r.Method, r.Host, r.URI, string(r.Body)}, " "), "HTTP/2.0 "+verb+" another.test "+path+" \x00\xff")
			r.Header.Del("Content-Length")
			var headers strings.Builder
			check(t, r.Header.Write(&headers))
			equal(t, "its headers", headers.String(), "X-Twice: 1\r\nX-Twice: 2\r\n")
		}
	}
}
