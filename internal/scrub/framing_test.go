package scrub

import (
	"bytes"
	"compress/flate"
	"compress/gzip"
	"compress/zlib"
	"encoding/binary"
	"errors"
	"io"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"

	"github.com/firebreak-dev/firebreak/internal/http1"
)

type packer interface {
	io.WriteCloser
	Flush() error
}

var packers = map[string]func(io.Writer) packer{
	"gzip":    func(w io.Writer) packer { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) packer { return zlib.NewWriter(w) },
	"Deflate": func(w io.Writer) packer { p, _ := flate.NewWriter(w, flate.BestCompression); return p },
	"br":      func(w io.Writer) packer { return brotli.NewWriter(w) },
	"zstd":    func(w io.Writer) packer { p, _ := zstd.NewWriter(w, zstd.WithEncoderConcurrency(1)); return p },
}

func pack(t *testing.T, coding, text string) string {
	var packed strings.Builder
	p := packers[coding](&packed)
	_, err := io.WriteString(p, text)
	check(t, errors.Join(err, p.Close()))
	return packed.String()
}

func TestACompressedBodyIsDecodedAndStillStreams(t *testing.T) {
	s, page := knowing(secret), strings.Repeat("a page with "+secret+" in it\n", 5000)
	for coding, newPacker := range packers {
		t.Run(coding, func(t *testing.T) {
			scrubbed, decoded, err := s.Body(http1.Fields{{Name: "content-encoding", Value: coding}}, iotest.OneByteReader(strings.NewReader(pack(t, coding, page))))
			if err != nil || !decoded {
				t.Fatal(decoded, err)
			}
			want(t, all(t, scrubbed), strings.ReplaceAll(page, secret, stars(secret)))
			want(t, all(t, body(t, s, strings.NewReader(pack(t, "gzip", pack(t, coding, secret))), "Content-Encoding", coding+", identity", "Content-Encoding", "gzip")), stars(secret))
			want(t, all(t, body(t, s, strings.NewReader(""), "Content-Encoding", coding)), "")
			if got, err := io.ReadAll(body(t, s, strings.NewReader(secret), "Content-Encoding", coding)); err == nil || bytes.Contains(got, []byte(secret[8:])) {
				t.Errorf("what is not %s gave %q, %v", coding, got, err)
			}
			synctest.Test(t, func(t *testing.T) {
				send := listen(t, func(src io.Reader) io.Reader {
					return body(t, s, src, "Content-Encoding", coding, "Content-Type", "text/event-stream")
				})
				var packed bytes.Buffer
				p := newPacker(&packed)
				for range 2 {
					_, err := io.WriteString(p, "data: "+secret+"\n\n")
					check(t, errors.Join(err, p.Flush()))
					want(t, send(string(packed.Next(packed.Len()))), "data: "+stars(secret)+"\n\n")
				}
			})
		})
	}
}

func TestWhatCannotBeDecodedIsAnError(t *testing.T) {
	for _, f := range []http1.Field{
		{Name: "Content-Encoding", Value: "compress"}, {Name: "Content-Encoding", Value: "gzip, gzip, gzip"},
		{Name: "Content-Encoding", Value: secret}, {Name: "Transfer-Encoding", Value: "gzip, chunked"},
	} {
		if _, _, err := knowing(secret).Body(http1.Fields{f}, nil); err == nil || strings.Contains(err.Error(), secret) {
			t.Errorf("%v: %v", f, err)
		}
	}
	// A frame that asks for a window of 1 GiB.
	if _, err := io.ReadAll(body(t, knowing(secret), strings.NewReader("\x28\xb5\x2f\xfd\x00\xa0\x09\x00\x00a"), "Content-Encoding", "zstd")); !errors.Is(err, zstd.ErrWindowSizeExceeded) {
		t.Errorf("a huge window: %v", err)
	}
}

func message(flags byte, text string) string {
	return string(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(text)))) + text
}

func TestEachGRPCMessageIsScrubbedAndGoesAtOnce(t *testing.T) {
	grpc := func(src io.Reader, coding string) io.Reader {
		return body(t, knowing(secret), src, "Content-Type", "application/grpc+proto", "Grpc-Encoding", coding)
	}
	synctest.Test(t, func(t *testing.T) {
		send := listen(t, func(src io.Reader) io.Reader { return grpc(src, "gzip") })
		want(t, send(message(0, "word")), message(0, "word"))
		want(t, send(message(0, "")), message(0, ""))
		whole := message(0, "is "+secret)
		want(t, send(whole[:3])+send(whole[3:14])+send(whole[14:]), message(0, "is "+stars(secret)))
		want(t, send(message(1, pack(t, "gzip", secret))), message(0, stars(secret)))
		want(t, send(message(0x80, "grpc-message: "+secret)), message(0x80, "grpc-message: "+stars(secret)))
	})
	for _, text := range []string{secret + " is no gRPC", "no"} {
		want(t, all(t, grpc(strings.NewReader(text), "")), knowing(secret).String(text))
	}
	for coding, text := range map[string]string{"snappy": secret, "gzip": pack(t, "gzip", strings.Repeat("a", maxMessage+1))} {
		if got, err := io.ReadAll(grpc(strings.NewReader(message(1, text)), coding)); len(got) > 0 || err == nil {
			t.Errorf("%s gave %.40q, %v", coding, got, err)
		}
	}
}

func frame(first byte, text string) string {
	switch n := len(text); {
	case n < 126:
		return string([]byte{first, byte(n)}) + text
	case n < 1<<16:
		return string(binary.BigEndian.AppendUint16([]byte{first, 126}, uint16(n))) + text
	}
	return string(binary.BigEndian.AppendUint64([]byte{first, 127}, uint64(len(text)))) + text
}

func TestWebSocketMessagesAreScrubbedAndGoAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send := listen(t, knowing(secret).WebSocket)
		for _, size := range []int{0, 200, 70000} {
			filler := strings.Repeat("a", size)
			want(t, send(frame(0x82, filler)), frame(0x82, filler))
			whole := frame(0x81, filler+secret)
			want(t, send(whole[:1])+send(whole[1:len(whole)-5])+send(whole[len(whole)-5:]), frame(0x81, filler+stars(secret)))
		}
		want(t, send(frame(0x01, "is "+secret[:9])), frame(0x01, "is "))
		want(t, send(frame(0x89, secret)), frame(0x89, stars(secret)))
		want(t, send(frame(0x00, secret[9:]))+send(frame(0x80, "")), frame(0x80, stars(secret)))

		// The second refers back to the first.
		var packed bytes.Buffer
		p := packers["Deflate"](&packed)
		text := strings.Repeat("it is "+secret+" ", 4)
		for range 2 {
			_, err := io.WriteString(p, text)
			check(t, errors.Join(err, p.Flush()))
			payload := strings.TrimSuffix(string(packed.Next(packed.Len())), "\x00\x00\xff\xff")
			got := send(frame(0x41, payload[:2])) + send(frame(0x80, payload[2:]))
			if plain := knowing(secret).String(text); got != frame(0x81, plain) {
				want(t, got, frame(0x01, plain)+frame(0x80, ""))
			}
		}
	})
	for _, bad := range []string{frame(0xa1, secret), frame(0x80, secret), "\x81\x94mask" + secret, frame(0x89, strings.Repeat(secret, 9)), secret} {
		if got, err := io.ReadAll(knowing(secret).WebSocket(strings.NewReader(bad))); len(got) > 0 || !errors.Is(err, errFrame) {
			t.Errorf("%q gave %q, %v", bad, got, err)
		}
	}
}

func FuzzFraming(f *testing.F) {
	f.Add([]byte(frame(0x01, secret[:4]) + frame(0x80, secret[4:])))
	f.Add([]byte(frame(0xc1, "\x01\x14\x00\xeb\xff"+secret)))
	f.Add([]byte(message(0, secret) + message(1, "\x01\x14\x00\xeb\xff"+secret)))
	s := knowing(secret)
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, r := range []io.Reader{s.WebSocket(bytes.NewReader(data)), body(t, s, bytes.NewReader(data), "Content-Type", "application/grpc", "Grpc-Encoding", "deflate")} {
			if got, _ := io.ReadAll(r); bytes.Contains(got, []byte(secret)) {
				t.Errorf("got %q", got)
			}
		}
	})
}
