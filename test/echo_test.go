package test

import (
	"bufio"
	"compress/gzip"
	"compress/zlib"
	"context"
	"crypto/tls"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
	"golang.org/x/net/http2"
	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	grpcgzip "google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

const keyFile = anythingGoes + "\ncredentials: [{name: key, host: %[1]s, secret: %[2]s, header: X-Key, always: true}]"

func blanked(text string) string { return strings.Repeat("*", len(text)) }

var packers = map[string]func(io.Writer) io.WriteCloser{
	"gzip":    func(w io.Writer) io.WriteCloser { return gzip.NewWriter(w) },
	"deflate": func(w io.Writer) io.WriteCloser { return zlib.NewWriter(w) },
	"br":      func(w io.Writer) io.WriteCloser { return brotli.NewWriter(w) },
	"zstd":    func(w io.Writer) io.WriteCloser { packer, _ := zstd.NewWriter(w); return packer },
}

func spellings(secret string) []string {
	quoted, _ := json.Marshal(secret)
	return []string{
		secret, url.QueryEscape(secret), strings.Trim(string(quoted), `"`), html.EscapeString(secret), fmt.Sprintf("%x", secret),
		base64.RawStdEncoding.EncodeToString([]byte(secret)), base64.RawURLEncoding.EncodeToString([]byte(secret)),
	}
}

// mirror echoes X-Key in the way that the path names.
func mirror(out http.ResponseWriter, r *http.Request) {
	key, way := r.Header.Get("X-Key"), strings.TrimPrefix(r.URL.Path, "/")
	switch way {
	case "headers":
		out.Header().Set("Link", key)
		out.WriteHeader(http.StatusEarlyHints)
		out.Header().Set("Location", "/?key="+url.QueryEscape(key))
		out.Header().Set("Trailer", "X-Late")
		fmt.Fprint(out, "page")
		out.Header().Set("X-Late", key)
	case "encoded":
		fmt.Fprint(out, strings.Join(spellings(key), "\n"))
	case "bytewise", "late":
		for i := range len(key) {
			fmt.Fprint(out, key[i:i+1])
			if _ = http.NewResponseController(out).Flush(); way == "late" && i == 20 {
				time.Sleep(400 * time.Millisecond) // Longer than a raw stream would wait.
			}
		}
	case "large":
		fmt.Fprint(out, strings.Repeat(key, 20000))
	case "range":
		http.ServeContent(out, r, "", time.Time{}, strings.NewReader(key))
	case "unknown":
		out.Header().Set("Content-Encoding", "compress")
		fmt.Fprint(out, key)
	default:
		out.Header().Set("Content-Encoding", way)
		packer := packers[way](out)
		fmt.Fprint(packer, key)
		packer.Close()
	}
}

func TestPromise13AnEchoInAResponseIsScrubbed(t *testing.T) {
	t.Parallel()
	w := shared(t)
	secret, app := w.newSecret(t, "/+<&>???"), w.site(t, http.HandlerFunc(mirror))
	// Another target that has come by the secret is no way round.
	other := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) { fmt.Fprint(out, secret.value) }))
	s, stars := w.standIn(t, strings.Replace(keyFile, "[%s]", "[%[1]s, %[3]s]", 1), app.name, secret, other.name), blanked(secret.value)
	var all []string
	for _, spelling := range spellings(secret.value) {
		all = append(all, blanked(spelling))
	}
	s.eachVersion(func(t *testing.T, s standIn) {
		var early []string
		ctx := httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
			early = append(early, header.Get("Link"))
			return nil
		}})
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, app.url("/headers"), nil)
		check(t, err)
		a := answerFrom(s.client.Do(req))
		equal(t, "the page", a.passed(t), "page")
		equal(t, "the header", a.header.Get("Location"), "/?key="+all[1])
		equal(t, "the trailer", a.trailer.Get("X-Late"), stars)
		if a.proto == string(lab.HTTP1) || len(early) > 0 { // Over HTTP/2 the proxy drops them.
			equal(t, "the early hint", strings.Join(early, ""), stars)
		}

		equal(t, "the encodings", s.get(app.url("/encoded")).passed(t), strings.Join(all, "\n"))
		for _, way := range []string{"bytewise", "late", "range", "gzip", "deflate", "br", "zstd"} {
			a := s.get(app.url("/"+way), "Range", "bytes=0-20")
			equal(t, way, a.passed(t)+a.header.Get("Content-Encoding"), stars)
		}
		equal(t, "what is left of many", strings.Count(s.get(app.url("/large")).passed(t), "*"), 20000*len(stars))
		if a := s.get(app.url("/unknown")); a.status == http.StatusOK || strings.Contains(a.body, secret.value) || !strings.Contains(a.body, "compress") {
			t.Errorf("an unknown encoding: %v", a)
		}
		for _, scheme := range webSchemes {
			equal(t, "another target's page", s.get(scheme+"://"+other.name).passed(t), stars)
		}
	})
}

func TestPromise13AnEchoInAMessageIsScrubbed(t *testing.T) {
	t.Parallel()
	w := shared(t)
	secret, app := w.newSecret(t, ""), w.bareSite(t)
	rpcs := grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		key := metadata.ValueFromIncomingContext(stream.Context(), "x-key")[0]
		for stream.RecvMsg(&wrapperspb.StringValue{}) == nil {
			_ = stream.SendMsg(wrapperspb.String("it is " + key))
		}
		return status.Error(codes.PermissionDenied, key)
	}))
	mux := http.NewServeMux()
	mux.Handle("/", rpcs)
	mux.Handle("/socket", websocket.Handler(func(conn *websocket.Conn) {
		for word := ""; websocket.Message.Receive(conn, &word) == nil; {
			fmt.Fprint(conn, word+conn.Request().Header.Get("X-Key"))
		}
	}))
	app.serve(t, 443, lab.TLS(w.CA.Good(app.name)), mux)
	s, stars := w.standIn(t, keyFile, app.name, secret), blanked(secret.value)

	config, err := websocket.NewConfig("wss://"+app.name+"/socket", app.url(""))
	check(t, err)
	socket, err := websocket.NewClient(config, s.dialWeb("https", app.name))
	check(t, err)
	for _, word := range []string{"one", "two"} {
		say(t, socket, word)
		hear(t, socket, word+stars)
	}

	conn, err := grpc.NewClient("passthrough:///"+app.name+":443", grpc.WithTransportCredentials(credentials.NewTLS(&tls.Config{RootCAs: s.Roots})),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return s.DialContext(ctx, "tcp", address) }))
	check(t, err)
	defer conn.Close()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for _, compressor := range []string{"identity", grpcgzip.Name} {
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/lab.Mirror/Echo", grpc.UseCompressor(compressor))
		check(t, err)
		reply := &wrapperspb.StringValue{}
		for range 2 {
			check(t, errors.Join(stream.SendMsg(reply), stream.RecvMsg(reply)))
			equal(t, "the message in "+compressor, reply.GetValue(), "it is "+stars)
		}
		check(t, stream.CloseSend())
		wantCode(t, stream.RecvMsg(reply), codes.PermissionDenied, stars)
	}
}

func TestPromise13AnEchoThatIsNotGoodHTTPIsScrubbed(t *testing.T) {
	t.Parallel()
	w := shared(t)
	secret, app := w.newSecret(t, ""), w.bareSite(t)
	const chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
	replies := map[string]string{
		"/status":    "HTTP/1.1 200 KEY\r\nKEY: name\r\nFolded: a\r\n KEY\r\nContent-Length: 0\r\n\r\n",
		"/extension": chunked + "2;KEY\r\nok\r\n0\r\nLate: KEY\r\n\r\n",
		"/chunk":     chunked + "2\r\nok\r\nKEY\r\n",
		"/split":     chunked + fmt.Sprintf("14\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n", secret.value[:20], len(secret.value)-20, secret.value[20:]),
		"/surplus":   "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok KEY",
		"/closed":    "HTTP/1.0 200 OK\r\n\r\nKEY",
		"/none":      "what is KEY",
	}
	serve := func(conn net.Conn) {
		defer conn.Close()
		if r, err := http.ReadRequest(bufio.NewReader(conn)); err == nil {
			fmt.Fprint(conn, strings.ReplaceAll(replies[r.URL.Path], "KEY", secret.value))
		}
	}
	config := lab.TLS(w.CA.Good(app.name))
	check(t, errors.Join(
		app.ServeTCP(80, func(conn *net.TCPConn) { serve(conn) }), app.ServeTCP(443, func(conn *net.TCPConn) { serve(tls.Server(conn, config)) }),
		app.ServeTCP(23, lab.Echo("last login with "+secret.value+"\r\nlogin"))))
	s := w.standIn(t, strings.Replace(keyFile, "[%s]", "[%s], dedicated: [%[1]s]", 1), app.name, secret)
	for path := range replies {
		for _, scheme := range webSchemes {
			// The second is ambiguous, so that its answer is not read as HTTP.
			for _, end := range []string{"\r\n", "\n"} {
				if path == "/split" && end == "\n" {
					continue
				}
				conn := s.dialWeb(scheme, app.name)
				say(t, conn, "GET "+path+" HTTP/1.1"+end+"Host: "+app.name+end+"Connection: close"+end+end)
				got, err := io.ReadAll(conn)
				if len(got) == 0 || isHang(err) || strings.Contains(string(got), secret.value[:8]) {
					t.Errorf("%s, %s, %q: got %q, %v", path, scheme, end, got, err)
				}
			}
		}
	}

	// The proxy's own words about a failure may quote the server.
	check(t, app.ServeTCP(8080, func(conn *net.TCPConn) {
		defer conn.Close()
		frames := http2.NewFramer(conn, conn)
		_, err := io.CopyN(io.Discard, conn, int64(len(http2.ClientPreface)))
		for err = errors.Join(err, frames.WriteSettings()); err == nil; {
			var frame http2.Frame
			if frame, err = frames.ReadFrame(); err == nil && frame.Header().Type == http2.FrameHeaders {
				err = errors.Join(frames.WriteGoAway(frame.Header().StreamID, http2.ErrCodeInternal, []byte("refusing "+secret.value)), conn.CloseWrite())
			}
		}
	}))
	a := s.over(t, lab.HTTP2).get("http://" + app.name + ":8080")
	e := s.awaitEvent("http", func(e *firebreakv1.Event) bool { return strings.Contains(e.GetExchange().GetFailure(), "refusing") })
	if told := fmt.Sprint(a, e, s.events()); strings.Contains(told, secret.value) {
		t.Errorf("after a GOAWAY: %v, %v", a, e)
	}

	conn := s.dial(app.name + ":23")
	hear(t, conn, "last login with "+blanked(secret.value)+"\r\nlogin")
	echoes(t, conn, "\x00root")
}

func TestAnAnswerThatBeganUnscrubbedIsCutByTheFirstCredential(t *testing.T) {
	t.Parallel()
	w := shared(t)
	secret, app := w.newSecret(t, ""), w.bareSite(t)
	check(t, app.ServeTCP(23, lab.Echo("ready\n")))
	s := w.standIn(t, anythingGoes, app.name)
	conn := s.dial(app.name + ":23")
	hear(t, conn, "ready\n")
	s.update(keyFile, app.name, secret)
	_, _ = io.WriteString(conn, "\x00"+secret.value+"\n")
	if got, err := bufio.NewReader(conn).ReadString('\n'); got != "" || err == nil || isHang(err) {
		t.Errorf("got %q, %v; want it cut", got, err)
	}
}
