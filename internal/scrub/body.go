package scrub

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/flate"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zlib"
	"github.com/klauspost/compress/zstd"

	"github.com/firebreak-dev/firebreak/internal/http1"
)

const (
	maxCodings = 2
	// maxZstdWindow is RFC 9659's. Brotli's is 16 MiB by its format.
	maxZstdWindow = 8 << 20
	// maxMessage bounds a compressed gRPC or WebSocket message, which is taken whole.
	maxMessage = 16 << 20
)

var decoders = map[string]func(*bufio.Reader) (io.Reader, error){
	"gzip":   func(r *bufio.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"x-gzip": func(r *bufio.Reader) (io.Reader, error) { return gzip.NewReader(r) },
	"br":     func(r *bufio.Reader) (io.Reader, error) { return brotli.NewReader(r), nil },
	"zstd": func(r *bufio.Reader) (io.Reader, error) {
		// With a concurrency of 1 it starts no goroutine, and so needs no closing.
		return zstd.NewReader(r, zstd.WithDecoderConcurrency(1), zstd.WithDecoderMaxWindow(maxZstdWindow), zstd.WithDecoderLowmem(true))
	},
	"deflate": func(r *bufio.Reader) (io.Reader, error) {
		// Some servers leave out the zlib wrapper.
		if head, _ := r.Peek(2); len(head) == 2 && head[0]&0x0f == 8 && (int(head[0])<<8|int(head[1]))%31 == 0 {
			return zlib.NewReader(r)
		}
		return flate.NewReader(r), nil
	},
}

// Decodes reports whether Body can read a content coding, named in lower case.
func Decodes(coding string) bool { return coding == "identity" || decoders[coding] != nil }

// Body scrubs a response's content. It reads nothing until its result is read. If decoded, the result
// has no Content-Encoding and another length. An error means that the content cannot be read.
func (s *Scrubber) Body(fields http1.Fields, content io.Reader) (scrubbed io.Reader, decoded bool, err error) {
	if s == nil {
		return content, false, nil
	}
	if transfer := listed(fields, "Transfer-Encoding", "chunked"); len(transfer) > 0 {
		return nil, false, s.unreadable("Transfer-Encoding", transfer[0])
	}
	// The last two are mistakes that clients overlook.
	codings := listed(fields, "Content-Encoding", "none", "utf-8")
	if len(codings) > maxCodings {
		return nil, false, fmt.Errorf("the response has more than %d content codings, so it cannot be checked for secrets", maxCodings)
	}
	for _, coding := range slices.Backward(codings) {
		if !Decodes(strings.ToLower(coding)) {
			return nil, false, s.unreadable("Content-Encoding", coding)
		}
		content, decoded = &decoder{src: content, coding: strings.ToLower(coding)}, true
	}
	media, _, _ := strings.Cut(strings.ToLower(fields.Get("Content-Type")), ";")
	switch media = strings.TrimSpace(media); {
	case media == "text/event-stream":
		return s.patient(content, newline), decoded, nil
	case strings.HasPrefix(media, "application/grpc-web-text"): // Its messages are one long word.
		return s.Stream(content), decoded, nil
	case strings.HasPrefix(media, "application/grpc"), strings.HasPrefix(media, "application/connect+"):
		coding := cmp.Or(fields.Get("Grpc-Encoding"), fields.Get("Connect-Content-Encoding"), "identity")
		return s.messages(content, coding), decoded || coding != "identity", nil
	}
	return s.patient(content, 0), decoded, nil
}

func (s *Scrubber) unreadable(header, coding string) error {
	return fmt.Errorf("the response has the %s %.40q, so it cannot be checked for secrets", header, s.String(coding))
}

// listed returns the codings in a header, but for those that change nothing.
func listed(fields http1.Fields, header string, ignored ...string) (codings []string) {
	for _, value := range fields.All(header) {
		for coding := range strings.SplitSeq(value, ",") {
			coding = strings.TrimSpace(coding)
			if lower := strings.ToLower(coding); lower != "" && lower != "identity" && !slices.Contains(ignored, lower) {
				codings = append(codings, coding)
			}
		}
	}
	return codings
}

// A decoder starts at its first Read. No content decodes to none, as in the answer to a HEAD.
type decoder struct {
	src     io.Reader
	coding  string
	started bool
}

func (d *decoder) Read(p []byte) (int, error) {
	if !d.started {
		buffered := bufio.NewReader(d.src)
		if _, err := buffered.Peek(1); err != nil {
			return 0, err
		}
		decoded, err := decoders[d.coding](buffered)
		if err != nil {
			return 0, fmt.Errorf("reading the response as %s: %w", d.coding, err)
		}
		d.src, d.started = decoded, true
	}
	return d.src.Read(p)
}
