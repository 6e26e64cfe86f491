package http1_test

import (
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const (
	get     = "GET / HTTP/1.1\r\nHost: a.test\r\n\r\n"
	post    = "POST / HTTP/1.1\r\nHost: a.test\r\n"
	chunked = post + "Transfer-Encoding: chunked\r\n\r\n"
)

var splits = [][]byte{{1}, {2, 0}, {7, 3, 255}}

// stalls gives some bytes, and then times out as a quiet connection would.
func stalls(sent string) *http1.Reader {
	return http1.NewReader(io.MultiReader(strings.NewReader(sent), iotest.ErrReader(os.ErrDeadlineExceeded)))
}

var plainRequests = []struct{ head, body, content string }{
	{head: get},
	{head: "\r\n\r\n" + get},
	{head: "GET / HTTP/1.0\r\n\r\n"},
	{head: "OPTIONS * HTTP/1.1\r\nHost: a.test\r\n\r\n"},
	{head: "GET HTTP://a.test:81?x HTTP/1.1\r\nHost: b.test\r\n\r\n"},
	{head: "pRoPfInD /%zz/../<'\">?é HTTP/1.1\r\nhOST:a.test \r\nX:\r\nX: \t\xff\r\nX_y: 1\r\n\r\n"},
	{head: "GET / HTTP/1.1\r\nHost: a.test\r\nConnection: Upgrade\r\nUpgrade: WebSocket\r\n\r\n"},
	{head: post + "Content-Length: 0\r\n\r\n"},
	{post + "Expect: 100-Continue\r\nContent-Length: 32\r\n\r\n", get, get},
	{chunked, "0\r\n\r\n", ""},
	{chunked, "2\r\nab\r\n00A\r\n0\r\n\r\n12345\r\n000\r\n\r\n", "ab0\r\n\r\n12345"},
}

func TestPlainRequestsKeepTheirBytes(t *testing.T) {
	for _, c := range plainRequests {
		for _, cuts := range splits {
			got := readInPieces(t, c.head+c.body+get, cuts, nextRequest)
			if !slices.Equal(got.messages, []message{{c.head, c.body, c.content}, {head: get}}) || !errors.Is(got.end, io.EOF) {
				t.Errorf("%q was read as %v", c.head+c.body, got)
			}
		}
	}
}

func withFields(fields ...string) (streams []string) {
	for _, field := range fields {
		streams = append(streams, post+field+"\r\n\r\n")
	}
	return streams
}

func withLines(lines ...string) (streams []string) {
	for _, line := range lines {
		streams = append(streams, line+"\r\nHost: a.test\r\n\r\n")
	}
	return streams
}

// ambiguousRequests are listed under a part of their reason.
var ambiguousRequests = map[string][]string{
	"control character":  withLines("GET\t/ HTTP/1.1", "GET /\x00 HTTP/1.1", "GET /\rx HTTP/1.1", "GET / HTTP/1.1\r", "GET /\x7f HTTP/1.1"),
	"no carriage return": {"GET / HTTP/1.1\n\n", post + "\n", post + "X: 1\nY: 2\r\n\r\n", "\n" + get},
	"first line is not": withLines("GET /", "GET / HTTP/1.2", "GET / http/1.1", "GET / HTTP/1.1 ", "GET /a b HTTP/1.1", "GET  / HTTP/1.1",
		" GET / HTTP/1.1", "G(T / HTTP/1.1", "PRI * HTTP/2.0", "GET HTTP/1.1"),
	"blank lines":         {"\r\n\r\n\r\n" + get},
	"cut short":           {"GET / HT", post},
	"longer than 64 KiB":  {post + "X: " + strings.Repeat("x", http1.MaxHead), "GET /" + strings.Repeat("x", http1.MaxHead)},
	"CONNECT":             withLines("CONNECT a.test:443 HTTP/1.1", "connect / HTTP/1.1"),
	"Latin-1":             withLines("GET /admin\xa0 HTTP/1.1", "GET /admin\x85 HTTP/1.1"),
	"host in its target":  withLines("GET http://a.test@b.test/ HTTP/1.1", `GET http://a.test\b/ HTTP/1.1`, "GET http://%61.test/ HTTP/1.1", "GET http:///x HTTP/1.1"),
	"neither a path":      withLines("GET admin HTTP/1.1", "GET * HTTP/1.1", "GET ftp://a.test/ HTTP/1.1", "GET http:/admin HTTP/1.1", "GET  HTTP/1.1"),
	"folded or malformed": withFields("X: 1\r\n 2", "X: 1\r\n\tY: 2", "X : 1", "X", ": 1", "X: 1\rY: 2", "X: \x00", "Transfer-Encoding:\vchunked", "É: 1"),
	"repeated, misspelt or named": withFields("Host: a.test", "Content-Length: 0\r\ncontent-length: 0", "Content_Length: 0", "Transfer_Encoding: chunked",
		"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", "Content-Length: 0\r\nConnection: close, content-length", "Connection: Host"),
	"Content-Length is not": withFields("Content-Length:", "Content-Length: +1", "Content-Length: -1", "Content-Length: 01", "Content-Length: 1, 1",
		"Content-Length: 0x1", "Content-Length: 18446744073709551617"),
	"Transfer-Encoding is not": append(withFields("Transfer-Encoding: identity", "Transfer-Encoding: gzip, chunked", "Transfer-Encoding: Chunked"),
		"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n"),
	"Upgrade is not": {post + "Upgrade: websocket\r\n\r\n", "GET / HTTP/1.1\r\nUpgrade: h2c\r\n\r\n", "GET / HTTP/1.1\r\nUpgrade: websocket, h2c\r\n\r\n"},
	"Expect is not":  withFields("Expect: y 100-continue"),
	"in two ways": append(withFields("Content-Length: 0\r\nTransfer-Encoding: chunked", "Transfer-Encoding: chunked\r\nContent-Length: 5"),
		"GET / HTTP/1.1\r\nUpgrade: websocket\r\nContent-Length: 1\r\n\r\nx"),
	"a chunk is malformed": {
		chunked + "1;x\r\na\r\n0\r\n\r\n", chunked + "1\na\r\n0\r\n\r\n", chunked + "1\r\na\n0\r\n\r\n", chunked + "1\r\nabc\r\n0\r\n\r\n",
		chunked + "1 \r\na\r\n", chunked + "0x1\r\n", chunked + "+1\r\n", chunked + "1_0\r\n", chunked + "\r\n", chunked + "100000000\r\n",
		chunked + "00000000000000001\r\n", chunked + "0\r\nX: 1\r\n\r\n", chunked + "0\r\n\n", chunked + strings.Repeat("0", 5000),
	},
}

func TestAmbiguousRequestsAreNamedAndLeftWhole(t *testing.T) {
	for why, streams := range ambiguousRequests {
		for _, stream := range streams {
			for _, cuts := range splits {
				got := readInPieces(t, get+stream, cuts, nextRequest)
				var ambiguous http1.Ambiguous
				if len(got.messages) != 1 || !errors.As(got.end, &ambiguous) || !strings.Contains(ambiguous.Error(), why) {
					t.Errorf("%.100q: %d requests and %v; want %q", stream, len(got.messages)-1, got.end, why)
				}
			}
			r := http1.NewReader(strings.NewReader(stream))
			if _, err := r.ReadRequest(); len(stream) < 4096 && (err == nil || string(r.Buffered()) != stream) {
				t.Errorf("%q: some of it was taken (%v)", stream, err)
			}
		}
	}
}

// A client that has sent such a start may be waiting for an answer.
func TestABadStartIsReportedWithoutWaiting(t *testing.T) {
	var ambiguous http1.Ambiguous
	for _, start := range []string{"GET /\r\n", "GET /\x00", "GET / HTTP/1.1\n", "OPTIONS / RTSP/1.0\r\n"} {
		if _, err := stalls(start).ReadRequest(); !errors.As(err, &ambiguous) {
			t.Errorf("%q: %v", start, err)
		}
	}
	if _, err := stalls("S").ReadResponse(); !errors.As(err, &ambiguous) {
		t.Error(err)
	}
}

func TestAHeadMayBe64KiB(t *testing.T) {
	for extra, want := range []int{3, 1} {
		head := post + "X: " + strings.Repeat("x", http1.MaxHead-len(post)-len("X: \r\n\r\n")+extra) + "\r\n\r\n"
		if got := readInPieces(t, get+head+get, []byte{1}, nextRequest); len(got.messages) != want {
			t.Errorf("with a head of %d bytes: %d requests and %v", len(head), len(got.messages), got.end)
		}
	}
}

func TestABodyIsGivenAsItArrives(t *testing.T) {
	for sent, length := range map[string]int64{"abc": 10, "a\r\nabc": http1.Chunked, "3\r\nabc\r\n": http1.Chunked, "abcd": http1.UntilClose} {
		r, writer := io.Pipe()
		go func() { _, _ = io.WriteString(writer, sent) }()
		// With the pipe still open, a Read that waited for more would never return.
		body, b := http1.NewReader(r).RequestBody(length), make([]byte, 100)
		if n, err := body.Read(b); err != nil || string(b[:n]) != sent || body.Done() || body.Ready() {
			t.Errorf("%q was read as %q (%v)", sent, b[:n], err)
		}
		writer.Close()
		want := io.ErrUnexpectedEOF
		if length == http1.UntilClose {
			want = io.EOF
		}
		if _, err := body.Read(b); !errors.Is(err, want) {
			t.Errorf("%q ended with %v", sent, err)
		}
	}
}

func TestFramingSurvivesAFill(t *testing.T) {
	r := http1.NewReader(&pieces{rest: "0003\r\nabc\r\n0\r\n\r\n", cuts: []byte{6}})
	body, first := r.RequestBody(http1.Chunked), make([]byte, 1)
	_, err := body.Read(first)
	testenv.Check(t, errors.Join(err, r.Await()))
	if rest, err := io.ReadAll(body); err != nil || string(rest) != "003\r\nabc\r\n0\r\n\r\n" {
		t.Errorf("%q, %v", rest, err)
	}
}

func TestHostsAndPaths(t *testing.T) {
	for target, want := range map[string]string{
		"/a/b?c=d?e": "h /a/b c=d?e", "//b.test/x": "h //b.test/x ", "/x?http://b.test/": "h /x http://b.test/",
		"http://b.test": "b.test,h / ", "HTTPS://b.test:1?q": "b.test:1,h / q", "http://[::1]/x#y": "[::1],h /x#y ",
	} {
		req, err := http1.ParseRequest("GET " + target + " HTTP/1.1\r\nhost: h\r\n\r\n")
		testenv.Check(t, err)
		path, query := req.PathAndQuery()
		if got := strings.Join(req.Hosts(), ",") + " " + path + " " + query; got != want {
			t.Errorf("%s: %q, want %q", target, got, want)
		}
	}
}

func TestEncodingChangesOnlyWhatWasChanged(t *testing.T) {
	req, err := http1.ParseRequest("GET /a HTTP/1.1\r\nhOsT:a.test\t\r\nkey: 1\r\nB:  x, Y\r\nKEY: 2\r\nC: 3\r\n\r\n")
	testenv.Check(t, err)
	fields := req.Fields
	req.Fields = fields.With("Key", "4").Without("c")
	if got := string(req.Encode()); got != "GET /a HTTP/1.1\r\nhOsT:a.test\t\r\nB:  x, Y\r\nKey: 4\r\n\r\n" {
		t.Errorf("%q", got)
	}
	if !slices.Equal(fields.All("Key"), []string{"1", "2"}) || fields.Get("host") != "a.test" || !fields.Lists("b", "y") || fields.Lists("b", "z") {
		t.Errorf("the first fields are now %q", fields)
	}
}

const ok = "HTTP/1.1 200 OK\r\n"

var responses = []struct{ head, body, content string }{
	{ok + "Content-Length: 3\r\n\r\n", "abc", "abc"},
	{"HTTP/1.0  404\ncontent-length : 03\nnonsense\n folded\nContent-Length: 03\n\n", "abc", "abc"},
	{head: "HTTP/1.1 100 Continue\r\n\r\n"},
	{head: "HTTP/1.1 304 Not Modified\r\nContent-Length: 3\r\n\r\n"},
	{ok + "Content-Length: 1\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n", "2 ;x=y\r\nab\n1\nc\r\n0\r\nGrpc-Status: 0\r\n\r\n", "abc"},
}

func TestResponsesAreReadForgivingly(t *testing.T) {
	const last = "HTTP/1.1 204 No Content\r\n\r\n"
	for _, c := range responses {
		for _, cuts := range splits {
			got := readInPieces(t, c.head+c.body+last, cuts, nextResponse)
			if !slices.Equal(got.messages, []message{{c.head, c.body, c.content}, {head: last}}) || !errors.Is(got.end, io.EOF) {
				t.Errorf("%q was read as %v", c.head+c.body, got)
			}
		}
	}
	body := stalls("1\r\na\r\n0\r\nA: 1\r\nB: 2\r\n\r\n").ResponseBody(http1.Chunked)
	if content, err := io.ReadAll(body.Content()); err != nil || string(content) != "a" || string(body.Trailer) != "A: 1\r\nB: 2\r\n" {
		t.Errorf("%q with the trailer %q (%v)", content, body.Trailer, err)
	}
	var ambiguous http1.Ambiguous
	for _, stream := range []string{
		"<html>", "HTTP/1.1 OK\r\n\r\n", "HTTP/1.1 99\r\n\r\n", ok, ok + strings.Repeat("X: 1\r\n", http1.MaxHead/6),
		ok + "Transfer-Encoding: chunked\r\n\r\n0\r\n" + strings.Repeat("X: 1\r\n", http1.MaxHead/5) + "\r\n",
	} {
		if got := readInPieces(t, stream, []byte{200}, nextResponse); len(got.messages) > 0 || !errors.As(got.end, &ambiguous) {
			t.Errorf("%.100q: %v", stream, got.end)
		}
	}
}

func TestTheLengthOfAResponse(t *testing.T) {
	for _, c := range []struct {
		method, head string
		want         int64
	}{
		{http.MethodHead, ok + "Content-Length: 3\r\n", 0},
		{http.MethodGet, ok + "Content-Length: 4294967296\r\n", 4 << 30},
		{http.MethodGet, ok, http1.UntilClose},
		{http.MethodGet, ok + "Content-Length: 3\r\nContent-Length: 4\r\n", http1.UntilClose},
		{http.MethodGet, ok + "Content-Length: -1\r\n", http1.UntilClose},
		{http.MethodGet, "HTTP/1.1 101 Switching Protocols\r\nContent-Length: 0\r\n", http1.UntilClose},
	} {
		response, err := http1.ParseResponse(c.head + "\r\n")
		testenv.Check(t, err)
		if got := response.Length(c.method); got != c.want || response.Interim() || string(response.Encode()) != response.Head {
			t.Errorf("%s, %q: %d, want %d", c.method, c.head, got, c.want)
		}
	}
}

var guesses = map[http1.Guess][]string{
	http1.Yes: {
		"GET /", "\r\n\n \tpost\t\t/", "M-SEARCH * HTTP/1", "POST x http / 1", "GET  gopher://", "PRI * HTTP/2.0\r\n", "G(T /",
		"POST \x00 HTTP/1.1", "\x1cPOST\xa0x\x85HTTP/1.0", strings.Repeat("\n", 4096), "POST " + strings.Repeat("x", 5000),
	},
	http1.Maybe: {"", "\r\n\r\n", "PO", "POST ", "POST x", "POST \x01", "GET http:/"},
	http1.No: {
		"SSH-2.0-x\r\n", "EHLO a.test\r\n", "*1\r\n$4\r\nPING\r\n", "\x00\x00\x00\x08", "\x16\x03\x01", "{", "JRMI\x00", "0\x0c\x02\x01",
		"HELP\r\nGET / HTTP/1.1\r\n", "x\x00 / HTTP/1.1", strings.Repeat("x", 4096),
	},
}

func TestSniff(t *testing.T) {
	for want, starts := range guesses {
		for _, start := range starts {
			if got := http1.Sniff([]byte(start)); got != want {
				t.Errorf("Sniff(%q) = %d, want %d", start, got, want)
			}
		}
	}
	for data, want := range map[string]int{get + "\x00" + get: 2, "x http/1.1 \n": 1, "GET / HTTP/1.1": 0, ok: 0, "\n\n": 0} {
		if got := http1.RequestLines([]byte(data)); got != want {
			t.Errorf("RequestLines(%q) = %d, want %d", data, got, want)
		}
	}
}

func TestATailKeepsAPaddedFirstLine(t *testing.T) {
	for _, padding := range []string{"", "1.1", strings.Repeat(" ", 5000), strings.Repeat("0", 5000) + "1.1\r"} {
		var tail []byte
		for _, c := range []byte(strings.Repeat("A", 100) + " / HTTP/" + padding) {
			tail = http1.Tail(append(tail, c), 16)
		}
		if len(tail) > 32 || http1.RequestLines(append(tail, '\n')) != 1 {
			t.Errorf("with %.10q: the tail is %q", padding, tail)
		}
	}
}

func TestRequestLinesAreFoundHoweverAStreamIsCut(t *testing.T) {
	stream := []byte("\x00\n" + get + "junk HTTP/" + strings.Repeat(" ", 100) + "1.1\r\n\n" + ok + get + "GET / HTTP/1.1")
	for size := 1; size <= len(stream); size++ {
		var tail []byte
		var found, total int
		for piece := range slices.Chunk(stream, size) {
			found, tail = http1.Across(tail, piece, 16)
			total += found
		}
		if total != 3 || len(tail) > 32 {
			t.Errorf("in pieces of %d, there are %d, and the tail is %q", size, total, tail)
		}
	}
}

func TestRestHasAllThatWasNotTaken(t *testing.T) {
	sent := strings.Repeat("0123456789", 1000)
	in := http1.NewReader(strings.NewReader(sent))
	testenv.Check(t, in.Await())
	in.Take(3)
	testenv.Check(t, iotest.TestReader(in.Rest(), []byte(sent[3:])))
}
