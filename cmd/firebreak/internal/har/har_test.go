package har

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"math/rand/v2"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

type stream = iter.Seq2[*firebreakv1.Event, error]

func logOf(events ...*firebreakv1.Event) func(string, uint64) stream {
	return func(kind string, after uint64) stream {
		return func(yield func(*firebreakv1.Event, error) bool) {
			for i, e := range events {
				if e.Id = uint64(i + 1); e.GetId() > after && strings.HasPrefix(e.GetKind(), kind) && !yield(e, nil) {
					return
				}
			}
		}
	}
}

func body(name, data string) *firebreakv1.Body {
	return &firebreakv1.Body{Name: name, Size: uint64(len(data)), Sha256: "sum", Data: []byte(data[:min(len(data), 64<<10)])}
}

func event(kind, id string, bodies ...*firebreakv1.Body) *firebreakv1.Event {
	return &firebreakv1.Event{
		Kind: kind, Time: timestamppb.New(time.Date(2030, 1, 2, 3, 4, 5, 0, time.UTC)), Sandbox: "sb-1", Channel: "target", Verdict: "allow", Bodies: bodies,
		Detail: &firebreakv1.Event_Exchange{Exchange: &firebreakv1.ExchangeDetail{Id: id, Method: "POST", Url: "https://shop.test/" + id, Version: "HTTP/1.1"}},
	}
}

func entries(t *testing.T, events ...*firebreakv1.Event) []json.RawMessage {
	t.Helper()
	var out bytes.Buffer
	n, err := Write(&out, logOf(events...))
	var file struct {
		Log struct {
			Version string
			Entries []json.RawMessage
		}
	}
	testenv.Check(t, errors.Join(err, json.Unmarshal(out.Bytes(), &file)))
	if file.Log.Version != "1.2" || file.Log.Entries == nil || uint64(len(file.Log.Entries)) != n {
		t.Fatalf("%d entries in %s", n, &out)
	}
	return file.Log.Entries
}

func TestAnEntryHasEveryMemberOfTheFormat(t *testing.T) {
	e := event("http", "x", body("request_head", "POST /x HTTP/1.1\r\nCookie: a=1; b=2\r\nX-Odd:\xe9\r\n\r\n"), body("request_body", "\x00\xff"),
		body("response_head", "HTTP/1.1 302 Look There\r\nLocation: /y\r\nSet-Cookie: c=3; Secure\r\nContent-Type: text/plain\r\n\r\n"),
		body("response_body", "moved"), body("request_trailer", "End: 2\r\n"), body("response_trailer", "Sum: 1\r\n\r\n"))
	x := e.GetExchange()
	e.Destination, x.Url, x.Status, x.DurationMicros, x.Hold = "[2001:db8::1]:443", "https://shop.test/é?q=a+%22b&bad=%zz c", 302, 1_500_500, "hold-1"
	var want bytes.Buffer
	testenv.Check(t, json.Compact(&want, []byte(`{"startedDateTime": "2030-01-02T03:04:03.499Z", "time": 1500.5,
		"request": {"method": "POST", "url": "https://shop.test/%C3%A9?q=a+%22b\u0026bad=%25zz%20c", "httpVersion": "HTTP/1.1",
			"cookies": [{"name": "a", "value": "1"}, {"name": "b", "value": "2"}],
			"headers": [{"name": "Cookie", "value": "a=1; b=2"}, {"name": "X-Odd", "value": "é", "comment": "not UTF-8; each character stands for one byte"}],
			"headersSize": 47, "bodySize": 2, "_trailers": [{"name": "End", "value": "2"}],
			"queryString": [{"name": "q", "value": "a \"b"}, {"name": "bad", "value": "%zz c"}],
			"postData": {"mimeType": "", "text": "AP8=", "comment": "the body is binary, and text has it in base64", "_sha256": "sum", "_encoding": "base64"}},
		"response": {"status": 302, "statusText": "Look There", "httpVersion": "HTTP/1.1", "cookies": [{"name": "c", "value": "3"}],
			"headers": [{"name": "Location", "value": "/y"}, {"name": "Set-Cookie", "value": "c=3; Secure"}, {"name": "Content-Type", "value": "text/plain"}],
			"headersSize": 92, "bodySize": 5, "_trailers": [{"name": "Sum", "value": "1"}],
			"content": {"size": 5, "mimeType": "text/plain", "text": "moved", "_sha256": "sum"},
			"redirectURL": "/y"},
		"cache": {}, "timings": {"send": 0, "wait": 1500.5, "receive": 0}, "serverIPAddress": "2001:db8::1",
		"_firebreak": {"event": 1, "sandbox": "sb-1", "channel": "target", "verdict": "allow", "hold": "hold-1"}}`)))
	if got := string(entries(t, e)[0]); got != want.String() {
		t.Errorf("got\n%s\nwant\n%s", got, &want)
	}
	entries(t)
}

func TestWhatDidNotEndWellSaysSo(t *testing.T) {
	refused, failed := event("http", "refused"), event("http", "failed")
	refused.Verdict, refused.Reason, failed.GetExchange().Failure = "deny", "excluded", "reset"
	got := entries(t, event("http.request", "lost"), event("http.request", "failed"), refused, failed)
	for i, want := range [][2]string{{"refused", "no response is the target's: excluded"}, {"failed", "failed: reset"}, {"lost", "may have been sent"}} {
		if text := string(got[i]); len(got) != 3 || !strings.Contains(text, "shop.test/"+want[0]) || !strings.Contains(text, want[1]) || strings.Contains(text, "null") {
			t.Errorf("entry %d of %d: %s", i, len(got), text)
		}
	}
}

func compress(coding, text string) string {
	var out bytes.Buffer
	var w io.WriteCloser
	switch coding {
	case "gzip":
		w = gzip.NewWriter(&out)
	case "zlib":
		w = zlib.NewWriter(&out)
	case "flate":
		w, _ = flate.NewWriter(&out, flate.BestSpeed)
	case "br":
		w = brotli.NewWriterLevel(&out, brotli.BestSpeed)
	case "zstd":
		w, _ = zstd.NewWriter(&out)
	}
	_, _ = io.WriteString(w, text)
	w.Close()
	return out.String()
}

func TestBodiesAreDecodedAsFarAsTheyGo(t *testing.T) {
	page, wide := strings.Repeat("a page ", 100), "a"+strings.Repeat("世", 30_000)
	noise := make([]byte, 100_000)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise)
	for _, c := range []struct{ coding, sent, want, comment string }{
		{"identity", page, page, ""},
		{"", "\x89PNG\x00", "\x89PNG\x00", ""},
		{"", "a" + wide, ("a" + wide)[:64<<10-2], "the first 65536 of 90002 bytes"},
		{"", string(noise), string(noise[:64<<10]), "the first 65536 of 100000 bytes"},
		{"GZIP", compress("gzip", page), page, "decoded from gzip"},
		{"deflate", compress("zlib", page), page, "decoded from deflate"},
		{"deflate", compress("flate", page), page, "decoded from deflate"},
		{"br", compress("br", page), page, "decoded from br"},
		{"zstd", compress("zstd", page), page, "decoded from zstd"},
		{"gzip, br", compress("br", compress("gzip", page)), page, "decoded from gzip, br"},
		{"gzip", compress("gzip", strings.Repeat("a", 8<<20)), strings.Repeat("a", 1<<20), "only the first 1048576 bytes"},
		{"gzip", page, page, "cannot be decoded: gzip: invalid header"},
		{"rot13", page, page, `"rot13" is not a known encoding`},
		{"br,br,br,br", page, page, "more than 3 encodings"},
		{"gzip", compress("gzip", string(noise)), "", "bytes; only the first"},
	} {
		got := contentOf(readHead(body("", "HTTP/1.1 200 OK\r\ncontent-encoding: "+c.coding+"\r\n\r\n")), body("", c.sent))
		data := []byte(got.Text)
		if got.Encoding == "base64" {
			data, _ = base64.StdEncoding.DecodeString(got.Text)
		}
		if c.want == "" { // Where a decoder stops is its own matter.
			c.want = string(noise[:max(len(data), 32<<10)])
		}
		if string(data) != c.want || !strings.Contains(got.Comment, c.comment) || got.Truncated != strings.Contains(got.Comment, "the first") ||
			(c.want == page && (got.Encoding != "" || got.Size != int64(len(page)) || got.Compression != int64(len(page)-len(c.sent)))) {
			t.Errorf("%q, %.20q: %d bytes of %.200v", c.coding, c.sent, len(data), got)
		}
	}
}

func TestMemoryDoesNotGrowWithTheLog(t *testing.T) {
	count := testenv.Size(20_000, 500_000)
	var heap []int64
	n, err := Write(io.Discard, func(string, uint64) stream {
		return func(yield func(*firebreakv1.Event, error) bool) {
			for i := range count {
				if i == 100 || i == count-1 {
					var stats runtime.MemStats
					runtime.GC()
					runtime.GC() // Pools are emptied by the second.
					runtime.ReadMemStats(&stats)
					heap = append(heap, int64(stats.HeapAlloc))
				}
				if id := fmt.Sprint(i); !yield(event("http.request", id), nil) || !yield(event("http", id, body("request_body", id)), nil) {
					return
				}
			}
		}
	})
	if testenv.Check(t, err); n != uint64(count) || heap[1]-heap[0] > 128<<10 {
		t.Errorf("%d entries, and a heap of %d", n, heap)
	}
}

func TestAFailedReadFailsTheExport(t *testing.T) {
	broken := errors.New("broken")
	_, err := Write(io.Discard, func(string, uint64) stream {
		return func(yield func(*firebreakv1.Event, error) bool) { yield(nil, broken) }
	})
	if !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
}
