package catch

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/netip"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"pgregory.net/rapid"
)

func TestATapeKeepsExactlyWhatWasRead(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		lines := rapid.SliceOfN(rapid.IntRange(0, 9000), 1, 7).Draw(t, "lengths")
		var text []string
		for i, n := range lines {
			text = append(text, strings.Repeat(string(rune('a'+i)), n)+"\n")
		}
		pieces := rapid.SampledFrom([]func(io.Reader) io.Reader{iotest.HalfReader, iotest.DataErrReader}).Draw(t, "pieces")
		in := newTape(pieces(strings.NewReader(strings.Join(text, ""))))
		for _, want := range text[:len(text)-1] {
			if rapid.Bool().Draw(t, "as a line") {
				_, _ = in.ReadString('\n')
			} else {
				_, _ = io.ReadFull(in, make([]byte, len(want)))
			}
			if got := in.take(); string(got.GetData()) != want {
				t.Fatalf("it kept %d bytes of %d", got.GetSize(), len(want))
			}
		}
		if rest, _ := io.ReadAll(in.release()); string(rest) != text[len(text)-1] {
			t.Fatalf("%d bytes were left", len(rest))
		}
	})
}

// A script is a fake client that sends its bytes and then closes its half.
type script struct {
	net.Conn
	sends io.Reader
	got   bytes.Buffer
}

func (s *script) Read(p []byte) (int, error)     { return s.sends.Read(p) }
func (s *script) Write(p []byte) (int, error)    { return s.got.Write(p) }
func (*script) SetDeadline(time.Time) error      { return nil }
func (*script) SetReadDeadline(time.Time) error  { return nil }
func (*script) SetWriteDeadline(time.Time) error { return nil }

// nobody is a door that knows no name.
func nobody(context.Context, Claim, func(context.Context, Visit) error) error { return ErrUnknown }

type endless string

func (e endless) Read(p []byte) (int, error) {
	return copy(p, strings.Repeat(string(e), len(p)/len(e))), nil
}

func TestAClientThatNeverStopsIsLeft(t *testing.T) {
	for _, c := range []struct {
		start, repeated string
		smtp            bool
	}{
		{"GET /", "a", false}, {"GET / HTTP/1.1\r\n", "A: b\r\n", false}, {"PUT / HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", "a", false},
		{"", "\x00", false}, {"", "NOOP\r\n", true}, {"HELO ", "a", true},
	} {
		sent := &io.LimitedReader{R: io.MultiReader(strings.NewReader(c.start), endless(c.repeated)), N: 4 * maxRead}
		new(Catcher).Serve(t.Context(), Call{Conn: &script{sends: sent}, Door: nobody, SMTP: c.smtp})
		if read := 4*maxRead - sent.N; read > maxRead+2*maxHead {
			t.Errorf("%q and then %q for ever: it read %d bytes", c.start, c.repeated, read)
		}
	}
}

// FuzzCallbacks wants any bytes to end in each protocol, and a stranger never to be accepted.
func FuzzCallbacks(f *testing.F) {
	for _, seed := range []string{
		"GET /a HTTP/1.1\r\nHost: a.oast.test\r\nExpect: 100-continue\r\n\r\nCONNECT a:1 HTTP/1.0\r\n\r\n", "POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
		"EHLO a\r\nMAIL FROM:<>\r\nRCPT TO:<a@b.oast.test>\r\nRCPT\r\nDATA\r\n.\r\nQUIT\r\n", "\x00\x1d\x00\x01\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x01a\x04oast\x04test\x00\x00\x01\x00\x01",
	} {
		f.Add([]byte(seed))
	}
	catcher, zone := &Catcher{Domain: "oast.test"}, Zone{[]string{"oast.test"}, []netip.Addr{netip.MustParseAddr("192.0.2.1")}}
	f.Fuzz(func(t *testing.T, data []byte) {
		if bytes.HasPrefix(data, []byte("PRI * ")) {
			return // HTTP/2 is the standard library's, and needs a whole connection.
		}
		web, mail := &script{sends: bytes.NewReader(data)}, &script{sends: bytes.NewReader(data)}
		catcher.Serve(t.Context(), Call{Conn: web, Door: nobody})
		catcher.Serve(t.Context(), Call{Conn: mail, Door: nobody, SMTP: true})
		catcher.ServeDNS(t.Context(), Call{Conn: &script{sends: bytes.NewReader(data)}, Door: nobody}, zone, false)
		if strings.Contains(web.got.String(), "HTTP/1.1 2") || strings.Contains(mail.got.String(), "\n354") {
			t.Errorf("it answered %q and %q", &web.got, &mail.got)
		}
	})
}
