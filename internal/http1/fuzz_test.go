package http1_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/firebreak-dev/firebreak/internal/http1"
)

// pieces gives a stream in reads of the sizes in cuts, over and over. A size of 0 is a timeout.
type pieces struct {
	rest string
	cuts []byte
	turn int
}

func (p *pieces) Read(b []byte) (int, error) {
	if p.rest == "" {
		return 0, io.EOF
	}
	if len(p.cuts) > 0 {
		size := int(p.cuts[p.turn%len(p.cuts)])
		if p.turn++; size == 0 && p.turn%(len(p.cuts)+1) != 0 {
			return 0, os.ErrDeadlineExceeded
		}
		b = b[:min(len(b), max(size, 1))]
	}
	n := copy(b, p.rest)
	p.rest = p.rest[n:]
	return n, nil
}

func patiently[T any](read func() (T, error)) (T, error) {
	for {
		if v, err := read(); !errors.Is(err, os.ErrDeadlineExceeded) {
			return v, err
		}
	}
}

// drain reads in steps of some size.
func drain(r io.Reader, step int) (string, error) {
	var all []byte
	for b := make([]byte, step); ; {
		n, err := patiently(func() (int, error) { return r.Read(b) })
		if all = append(all, b[:n]...); errors.Is(err, io.EOF) {
			return string(all), nil
		} else if err != nil {
			return string(all), err
		}
	}
}

type message struct{ head, framed, content string }

// A reading is the whole messages of a stream, and why there are no more.
type reading struct {
	messages []message
	end      error
}

func (r reading) String() string { return fmt.Sprintf("%q, then %v", r.messages, r.end) }

// readAll takes messages until it cannot, and checks that what it took and what is left are the stream.
func readAll(t *testing.T, stream string, cuts []byte, next func(*http1.Reader) (string, *http1.Body, error)) (got reading) {
	r, taken := http1.NewReader(&pieces{rest: stream, cuts: cuts}), ""
	step := 4096
	if len(cuts) > 0 {
		step = 1 + int(cuts[len(cuts)/2])
	}
	for got.end == nil {
		var m message
		var body *http1.Body
		if m.head, body, got.end = next(r); got.end != nil {
			break
		}
		var content strings.Builder
		body.Tap = &content
		m.framed, got.end = drain(body, step)
		if taken += m.head + m.framed; body.Done() != (got.end == nil) {
			t.Fatalf("%q: Done is %v after %v", stream, body.Done(), got.end)
		}
		if m.content = content.String(); got.end == nil {
			got.messages = append(got.messages, m)
		}
	}
	if rest, err := drain(r, step); err != nil || taken+rest != stream {
		t.Fatalf("%q came out as %q and %q (%v)", stream, taken, rest, err)
	}
	return got
}

func nextRequest(r *http1.Reader) (string, *http1.Body, error) {
	req, err := patiently(r.ReadRequest)
	if err != nil {
		return "", nil, err
	}
	return req.Head, r.RequestBody(req.Length), nil
}

func nextResponse(r *http1.Reader) (string, *http1.Body, error) {
	response, err := patiently(r.ReadResponse)
	if err != nil {
		return "", nil, err
	}
	return response.Head, r.ResponseBody(response.Length(http.MethodGet)), nil
}

// readInPieces reads a stream whole and in pieces, which must come to the same.
func readInPieces(t *testing.T, stream string, cuts []byte, next func(*http1.Reader) (string, *http1.Body, error)) reading {
	whole, split := readAll(t, stream, nil, next), readAll(t, stream, cuts, next)
	if !reflect.DeepEqual(whole, split) {
		t.Fatalf("%q is\n%v whole, and\n%v in pieces of %v", stream, whole, split, cuts)
	}
	return whole
}

// isFound reports whether a request is known for one: always by its first line's end, and by its start
// too unless its method is endless.
func isFound(stream []byte, method string) bool {
	return http1.RequestLines(stream) > 0 && (http1.Sniff(stream) == http1.Yes || len(method) >= 4096)
}

func FuzzRequests(f *testing.F) {
	for _, c := range plainRequests {
		f.Add(c.head+c.body+get, []byte{1, 0, 7})
	}
	for _, streams := range ambiguousRequests {
		for _, stream := range streams {
			f.Add(get+stream[:min(len(stream), 500)], []byte{1})
		}
	}
	f.Add("GET /"+strings.Repeat("\x96", 4000), make([]byte, 6))
	f.Fuzz(func(t *testing.T, stream string, cuts []byte) {
		for _, m := range readInPieces(t, stream, cuts, nextRequest).messages {
			head := strings.TrimLeft(m.head, "\r\n")
			req, err := http1.ParseRequest(m.head)
			if err != nil || string(req.Encode()) != head || !isFound([]byte(m.head), req.Method) {
				t.Fatalf("%q: %v, or it is encoded or sniffed as something else", m.head, err)
			}
			// net/http is stricter about some things, but must never read a request differently.
			rest := bufio.NewReader(strings.NewReader(head + m.framed))
			theirs, err := http.ReadRequest(rest)
			if err != nil {
				continue
			}
			content, err := io.ReadAll(theirs.Body)
			if err != nil && strings.Contains(err.Error(), "too much non-data") {
				continue
			}
			if _, end := rest.ReadByte(); err != nil || end == nil || theirs.Method != req.Method || theirs.RequestURI != req.Target || string(content) != m.content {
				t.Fatalf("to net/http, %q is %+v with %q (%v, %v)", head+m.framed, theirs, content, err, end)
			}
		}
	})
}

func FuzzResponsesAndBodies(f *testing.F) {
	for _, c := range responses {
		f.Add(c.head+c.body+"HTTP/1.1 204 No Content\r\n\r\n", []byte{1, 0, 7})
		f.Add(c.body, []byte{2})
	}
	f.Fuzz(func(t *testing.T, stream string, cuts []byte) {
		for _, m := range readInPieces(t, stream, cuts, nextResponse).messages {
			first, err := http1.ParseResponse(m.head)
			if err != nil {
				t.Fatal(err)
			}
			if again, err := http1.ParseResponse(string(first.Encode())); err != nil || again.Status != first.Status || !reflect.DeepEqual(again.Fields, first.Fields) {
				t.Fatalf("%q was encoded as %q (%v)", m.head, first.Encode(), err)
			}
		}
		// The same bytes as chunks, with no head to get past.
		for _, bodyOf := range []func(*http1.Reader, int64) *http1.Body{(*http1.Reader).RequestBody, (*http1.Reader).ResponseBody} {
			got := readInPieces(t, stream, cuts, func(r *http1.Reader) (string, *http1.Body, error) { return "", bodyOf(r, http1.Chunked), nil })
			content, err := drain(bodyOf(http1.NewReader(&pieces{rest: stream, cuts: cuts}), http1.Chunked).Content(), 3)
			if (err == nil) != (len(got.messages) > 0) || (err == nil && content != got.messages[0].content) {
				t.Fatalf("%q has the content %q (%v), but was read as %v", stream, content, err, got)
			}
		}
		// And as the content of chunks.
		var framed bytes.Buffer
		for rest, i := stream, 0; rest != "" && len(cuts) > 0; i++ {
			n := min(len(rest), 1+int(cuts[i%len(cuts)]))
			fmt.Fprintf(&framed, "%x\r\n%s\r\n", n, rest[:n])
			rest = rest[n:]
		}
		framed.WriteString("0\r\n\r\n")
		if content, err := drain(http1.NewReader(&framed).RequestBody(http1.Chunked).Content(), 5); err != nil || (len(cuts) > 0 && content != stream) {
			t.Fatalf("%q came out of its chunks as %q (%v)", stream, content, err)
		}
	})
}

func FuzzSniff(f *testing.F) {
	for _, starts := range guesses {
		for _, start := range starts {
			f.Add([]byte(start), uint16(4))
		}
	}
	f.Add([]byte(get+get), uint16(20))
	f.Fuzz(func(t *testing.T, stream []byte, cut uint16) {
		before, start := string(stream), stream[:int(cut)%(len(stream)+1)]
		guess := http1.Sniff(stream)
		if early := http1.Sniff(start); early != http1.Maybe && early != guess {
			t.Fatalf("%q is %d, but %q is %d", stream, guess, start, early)
		}
		lines := http1.RequestLines(stream)
		if http1.RequestLines(start) > lines || string(stream) != before {
			t.Fatalf("%q lost a request line, or was changed", before)
		}
		if req, err := http.ReadRequest(bufio.NewReader(bytes.NewReader(stream))); err == nil && !isFound(stream, req.Method) {
			t.Fatalf("%q is a request to net/http, but is %d with %d request lines", stream, guess, lines)
		}
	})
}
