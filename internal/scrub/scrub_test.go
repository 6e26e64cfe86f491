package scrub

import (
	"bytes"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"math/rand/v2"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/firebreak-dev/firebreak/internal/http1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const secret = "tok_9fK2xQ7mZp4Lw8Rv"

var check = testenv.Check

func knowing(secrets ...string) *Scrubber {
	s := &Scrubber{}
	s.Add(secrets...)
	return s
}

func stars(text string) string { return strings.Repeat("*", len(text)) }

func inJSON(text string) string {
	quoted, _ := json.Marshal(text)
	return string(quoted[1 : len(quoted)-1])
}

var encodings = map[string]func(string) string{
	"raw":         func(s string) string { return s },
	"query":       url.QueryEscape,
	"path":        url.PathEscape,
	"query twice": func(s string) string { return url.QueryEscape(url.QueryEscape(s)) },
	"every byte":  func(s string) string { return "%" + strings.ReplaceAll(fmt.Sprintf("% X", s), " ", "%") },
	"JSON":        inJSON,
	"PHP's JSON":  func(s string) string { return strings.ReplaceAll(inJSON(s), "/", `\/`) },
	"ASCII JSON": func(s string) string {
		return strings.NewReplacer("é", `\u00e9`, "🔑", `\uD83D\uDD11`).Replace(inJSON(s))
	},
	"HTML":       html.EscapeString,
	"PHP's HTML": strings.NewReplacer("&", "&amp;", `"`, "&quot;", "'", "&#039;", "<", "&lt;", ">", "&gt;", "/", "&#x2F;").Replace,
	"hex":        func(s string) string { return hex.EncodeToString([]byte(s)) },
	"HEX":        func(s string) string { return fmt.Sprintf("%X", s) },
	"base64":     func(s string) string { return base64.RawStdEncoding.EncodeToString([]byte(s)) },
	"base64url":  func(s string) string { return base64.RawURLEncoding.EncodeToString([]byte(s)) },
}

func TestEachEncodingOfASecretIsScrubbed(t *testing.T) {
	for _, secret := range []string{secret, "abcd", `p@ss w/rd+"&'<é>\%25🔑`, "!@#$%^&*", "a-b.c_d~e", "two\nlines", "??>>>???~~~"} {
		s := knowing(secret, "another-secret-altogether")
		for name, encode := range encodings {
			if got, want := s.String("( "+encode(secret)+" )"), "( "+stars(encode(secret))+" )"; got != want {
				t.Errorf("%q as %s: got %s, want %s", secret, name, got, want)
			}
		}
	}
}

func TestNoBitOfASecretStaysInBase64(t *testing.T) {
	for _, user := range []string{"al:", "bob:", "carl:"} {
		for _, after := range []string{"", "x", "xy"} {
			for _, secret := range []string{secret, secret + "1", secret + "12"} {
				encoded := base64.StdEncoding.EncodeToString([]byte(user + secret + after))
				first, last := 8*len(user)/6, (8*len(user+secret)+5)/6
				want := encoded[:first] + stars(encoded[first:last]) + encoded[last:]
				if got := knowing(secret).String("Basic " + encoded); got != "Basic "+want {
					t.Errorf("got %s, want %s", got, want)
				}
			}
		}
	}
}

func TestWhatHoldsNoSecretIsNotTouched(t *testing.T) {
	data := []byte("nearly " + secret[:len(secret)-1] + " and " + secret[1:])
	for _, s := range []*Scrubber{nil, {}, knowing(secret)} {
		if got := s.Bytes(data); &got[0] != &data[0] || s.String("") != "" {
			t.Errorf("got a copy: %s", got)
		}
	}
	data = []byte(secret)
	if knowing(secret).Bytes(data); string(data) != secret {
		t.Error("Bytes changed its argument")
	}
	var none *Scrubber
	src := strings.NewReader(secret)
	body, decoded, err := none.Body(http1.Fields{{Name: "Content-Encoding", Value: "unknown"}}, src)
	if body != src || decoded || err != nil || none.Stream(src) != src || none.WebSocket(src) != src {
		t.Error("a nil Scrubber changed a stream")
	}
}

// pieces gives one to each Read.
type pieces []string

func (p *pieces) Read(into []byte) (int, error) {
	if len(*p) == 0 {
		return 0, io.EOF
	}
	n := copy(into, (*p)[0])
	if (*p)[0] = (*p)[0][n:]; (*p)[0] == "" {
		*p = (*p)[1:]
	}
	return n, nil
}

func body(t testing.TB, s *Scrubber, src io.Reader, headers ...string) io.Reader {
	t.Helper()
	var fields http1.Fields
	for i := 0; i < len(headers); i += 2 {
		fields = append(fields, http1.Field{Name: headers[i], Value: headers[i+1]})
	}
	scrubbed, _, err := s.Body(fields, src)
	check(t, err)
	return scrubbed
}

func all(t testing.TB, r io.Reader) string {
	t.Helper()
	data, err := io.ReadAll(r)
	check(t, err)
	return string(data)
}

func TestAStreamIsScrubbedAlikeHoweverItIsCut(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		secret := rapid.StringMatching(`[a-c]{4,8}|[a-zA-Z0-9_=-]{4,40}|[ -*,-~é\n]{4,20}`).Draw(r, "secret")
		var text string
		for range rapid.IntRange(1, 6).Draw(r, "echoes") {
			filler := strings.Repeat(rapid.StringMatching(`[a-c %\n"]{0,5}`).Draw(r, "filler"), rapid.SampledFrom([]int{1, 100}).Draw(r, "times"))
			text += filler + encodings[rapid.SampledFrom([]string{"raw", "query", "query twice", "JSON", "HTML", "hex", "base64"}).Draw(r, "as")](secret)
		}
		var cut pieces
		for rest, most := text, rapid.SampledFrom([]int{1, 7, 500}).Draw(r, "most"); rest != ""; {
			n := rapid.IntRange(1, min(most, len(rest))).Draw(r, "piece")
			cut, rest = append(cut, rest[:n]), rest[n:]
		}
		s := knowing(secret)
		if got, want := all(t, body(t, s, &cut)), s.String(text); got != want || strings.Contains(got, secret) && strings.Trim(secret, "*") != "" {
			r.Fatalf("got %q, want %q", got, want)
		}
	})
}

// listen returns a way to send to a reader, which tells what has come out once nothing more will. It needs synctest.
func listen(t *testing.T, wrap func(io.Reader) io.Reader) (send func(string) string) {
	src, in := io.Pipe()
	t.Cleanup(func() { in.Close() })
	out := make(chan string, 1024)
	go func() {
		for r, buffer := wrap(src), make([]byte, 1<<16); ; {
			n, err := r.Read(buffer)
			if out <- string(buffer[:n]); err != nil {
				return
			}
		}
	}()
	return func(text string) (got string) {
		if text != "" {
			_, err := io.WriteString(in, text)
			check(t, err)
		}
		for synctest.Wait(); len(out) > 0; {
			got += <-out
		}
		return got
	}
}

func want(t *testing.T, got, want string) {
	t.Helper()
	if got != want {
		t.Errorf("got %.300q, want %.300q", got, want)
	}
}

func TestWhatIsHeldBackSaysNothingOfASecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for _, guess := range []string{secret[:1], secret[:12], "x", "tok_00000000"} {
			send := listen(t, func(src io.Reader) io.Reader { return body(t, knowing(secret), src) })
			want(t, send("you said "+guess), "you said ")
			want(t, send(`"}`), guess+`"}`)
		}
	})
}

func TestABodyWaitsForTheRestOfASecret(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send := listen(t, func(src io.Reader) io.Reader { return body(t, knowing(secret), src) })
		want(t, send("is "+secret[:15]), "is ")
		time.Sleep(time.Hour)
		want(t, send(secret[15:]+"\n"), stars(secret)+"\n")
		long := strings.Repeat("a", 1000)
		want(t, send(long), long[expansion*(len(secret)+1):])
	})
	failure := errors.New("cut")
	got, err := io.ReadAll(body(t, knowing(secret), io.MultiReader(strings.NewReader("is "+secret[:15]), iotest.ErrReader(failure))))
	if string(got) != "is " || !errors.Is(err, failure) {
		t.Errorf("a broken body gave %q, %v", got, err)
	}
}

func TestAnEventIsNeverHeldBack(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := knowing("has a space,\nand a line's end")
		send := listen(t, func(src io.Reader) io.Reader {
			return body(t, s, src, "Content-Type", "text/event-stream; charset=utf-8")
		})
		want(t, send("data: one\n\n"), "data: one\n\n")
		s.Add(secret)
		want(t, send("data: "+secret[:5])+send(secret[5:]+"\r\n\r\n"), "data: "+stars(secret)+"\r\n\r\n")
		s.Forget(secret)
		want(t, send(secret+"\n"), secret+"\n")
	})
}

func TestARawStreamWaitsOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		send := listen(t, knowing(secret).Stream)
		want(t, send("220 ready\r\n"), "220 ready\r\n")
		want(t, send("is "+secret[:4]), "is ")
		time.Sleep(idle - 1)
		want(t, send(secret[4:]+" prompt"), stars(secret)+" ")
		time.Sleep(idle)
		want(t, send(""), "prompt")
		// What a longer silence lets out is only the start.
		want(t, send(" "+secret[:4]), " ")
		time.Sleep(idle)
		want(t, send(secret[4:]+"\n"), secret[:4]+stars(secret[4:])+"\n")
	})
}

func BenchmarkBody(b *testing.B) {
	random := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(random)
	for name, data := range map[string][]byte{"binary": random, "text": bytes.Repeat([]byte(`{"name": "a token", "path": "/a/b%20c"},`), 1<<15), "one word": bytes.Repeat([]byte("a"), 1<<20)} {
		for kind, secret := range map[string]string{"token": secret, "password": "P@ss w0rd!"} {
			s := knowing(secret)
			b.Run(name+"/"+kind, func(b *testing.B) {
				b.SetBytes(int64(len(data)))
				for b.Loop() {
					_, _ = io.Copy(io.Discard, body(b, s, bytes.NewReader(data)))
				}
			})
		}
	}
}
