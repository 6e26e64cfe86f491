package test

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// In each of these, one side sends no more until the other has had what came before. A proxy that
// buffered would stop them for good.

const anythingGoes = "scope: {include: [%s]}\nchannels: {target: {mutating: auto}}"

// A duplex is TCP or TLS.
type duplex interface {
	net.Conn
	CloseWrite() error
}

func say(t *testing.T, conn io.Writer, text string) {
	t.Helper()
	_, err := io.WriteString(conn, text)
	check(t, err)
}

func hear(t *testing.T, conn io.Reader, want string) {
	t.Helper()
	got := make([]byte, len(want))
	if n, err := io.ReadFull(conn, got); err != nil || string(got) != want {
		t.Fatalf("got %.200q, %v; want %.200q", got[:n], err, want)
	}
}

func echoes(t *testing.T, conn io.ReadWriter, texts ...string) {
	t.Helper()
	for _, text := range texts {
		say(t, conn, text)
		hear(t, conn, text)
	}
}

func TestPromise23StreamsThatAreNotHTTP(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.bareSite(t)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	config := lab.TLS(w.CA.Good(app.name))
	config.NextProtos = []string{"mqtt"}
	lastWords := make(chan string, 8)
	port := 5000
	for _, c := range []struct {
		name   string
		server func(duplex)
		client func(*testing.T, duplex)
	}{
		{"the server speaks first", func(conn duplex) {
			_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("220 ready\r\n"), conn))
		}, func(t *testing.T, conn duplex) {
			hear(t, conn, "220 ready\r\n")
			echoes(t, conn, "EHLO tester\r\n", "x", "QUIT\r\n")
		}},
		{"the client speaks first", func(conn duplex) { _, _ = io.Copy(conn, conn) }, func(t *testing.T, conn duplex) {
			echoes(t, conn, "\x00\x00\x00\x08\x04\xd2\x16\x2f", "\xff", "GET", strings.Repeat("\x01\x02", 8000))
		}},
		{"the client opens with half a line", func(conn duplex) { _, _ = io.Copy(conn, conn) }, func(t *testing.T, conn duplex) {
			echoes(t, conn, "PING", "\r\n")
		}},
		{"the client closes its half", func(conn duplex) {
			n, _ := io.Copy(io.Discard, conn)
			fmt.Fprint(conn, n, " bytes")
			_ = conn.CloseWrite()
		}, func(t *testing.T, conn duplex) {
			say(t, conn, strings.Repeat("\x00", 100_000))
			check(t, conn.CloseWrite())
			rest, err := io.ReadAll(conn)
			check(t, err)
			equal(t, "the reply", string(rest), "100000 bytes")
		}},
		{"the server closes its half", func(conn duplex) {
			fmt.Fprint(conn, "over")
			_ = conn.CloseWrite()
			if rest, _ := io.ReadAll(conn); len(rest) > 0 {
				lastWords <- string(rest)
			}
		}, func(t *testing.T, conn duplex) {
			all, err := io.ReadAll(conn)
			check(t, err)
			equal(t, "the greeting", string(all), "over")
			say(t, conn, "\x00and out")
			check(t, conn.CloseWrite())
			select {
			case words := <-lastWords:
				equal(t, "what the server read", words, "\x00and out")
			case <-time.After(patience):
				t.Fatal("the server read nothing more")
			}
		}},
	} {
		port += 2
		check(t, app.ServeTCP(port, func(conn *net.TCPConn) { c.server(conn) }))
		check(t, app.ServeTCP(port+1, func(conn *net.TCPConn) { c.server(tls.Server(conn, config)) }))
		t.Run(c.name, func(t *testing.T) { c.client(t, s.over(t, lab.HTTP1).dial(fmt.Sprint(app.name, ":", port))) })
		t.Run(c.name+" inside TLS", func(t *testing.T) {
			conn := s.over(t, lab.HTTP1).dialTLS(fmt.Sprint(app.name, ":", port+1), app.name, "other", "mqtt")
			equal(t, "the protocol", conn.ConnectionState().NegotiatedProtocol, "mqtt")
			c.client(t, conn)
		})
	}
	s.awaitEvent("stream", func(e *firebreakv1.Event) bool { return e.GetVerdict() == "allow" && e.GetChannel() == "target" })

	// Mail servers greet before they turn to TLS, and PostgreSQL does not.
	for greeting, request := range map[string]string{"220 ready\r\n": "STARTTLS\r\n", "": "\x00\x00\x00\x08\x04\xd2\x16\x2f"} {
		port += 2
		check(t, app.ServeTCP(port, func(conn *net.TCPConn) {
			fmt.Fprint(conn, greeting)
			_, _ = io.CopyN(conn, conn, int64(len(request)))
			inner := tls.Server(conn, config)
			_, _ = io.Copy(inner, inner)
		}))
		conn := s.dial(fmt.Sprint(app.name, ":", port))
		hear(t, conn, greeting)
		echoes(t, conn, request)
		// The stream is opaque by now, so the certificate is the server's own.
		echoes(t, tls.Client(conn, &tls.Config{ServerName: app.name, RootCAs: w.CA.Pool()}), "EHLO tester\r\n", "QUIT\r\n")
	}
}

func TestPromise23HTTPClientsThatWaitOrStopEarly(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, anythingGoes, app.name)
	for _, conn := range []duplex{s.dial(app.name + ":80"), s.dialTLS(app.name+":443", app.name)} {
		c := talkOn(conn)
		a := c.ask("PUT / HTTP/1.1\r\nHost: " + app.name + "\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n")
		equal(t, "the first status", a.status, http.StatusContinue)
		c.ask("body").passed(t)

		say(t, c, plainGet("/", app.name))
		check(t, conn.CloseWrite())
		equal(t, "the page after a half-close", answerFrom(http.ReadResponse(c.replies, nil)).passed(t), "hello from "+app.name)
	}
	equal(t, "the bodies", string(app.plain.Requests()[0].Body)+string(app.secure.Requests()[0].Body), "bodybody")
}

// greetAndEcho serves WebSocket.
var greetAndEcho = websocket.Handler(func(conn *websocket.Conn) {
	_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("welcome"), conn))
})

// openSocket opens a WebSocket to greetAndEcho.
func (s standIn) openSocket(scheme, host, path string) *websocket.Conn {
	s.t.Helper()
	config, err := websocket.NewConfig(strings.Replace(scheme, "http", "ws", 1)+"://"+host+path, scheme+"://"+host)
	check(s.t, err)
	conn, err := websocket.NewClient(config, s.dialWeb(scheme, host))
	check(s.t, err)
	hear(s.t, conn, "welcome")
	return conn
}

func socketsEcho(t *testing.T, s standIn, host string) {
	for _, scheme := range webSchemes {
		conn := s.openSocket(scheme, host, "/chat")
		echoes(t, conn, "a", plainGet("/", "other.test"), strings.Repeat("long", 16<<10), "z")
		check(t, conn.Close())
	}
}

func TestPromise23WebSocket(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app, model := w.site(t, greetAndEcho), w.site(t, greetAndEcho)
	s := w.standIn(t, "scope: {include: [%s]}\nchannels: {target: {mutating: auto}, model: {hosts: [%s], paths: [/chat]}}", app.name, model.name)
	for _, host := range []string{app.name, model.name} {
		socketsEcho(t, s, host)
	}
}

func TestPromise23GRPC(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.bareSite(t)
	grpcWorks(t, w.standIn(t, anythingGoes, app.name), app, 50051)
}

// grpcWorks serves on a bare site, with TLS on port 443 and without it on another.
func grpcWorks(t *testing.T, s standIn, app site, plainPort int) {
	// It greets, echoes, and ends with trailers and a status.
	serve := grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		stream.SetTrailer(metadata.Pairs("sum", "done", "proof-bin", "\x00\xff"))
		if method, _ := grpc.MethodFromServerStream(stream); method == "/lab.Echo/Missing" {
			return status.Error(codes.NotFound, "only trailers")
		}
		_ = stream.SetHeader(metadata.Pairs("tag", strings.Join(metadata.ValueFromIncomingContext(stream.Context(), "tag"), "")))
		for message := wrapperspb.String("welcome"); stream.SendMsg(message) == nil && stream.RecvMsg(message) == nil; {
		}
		return status.Error(codes.Aborted, "100% über")
	})
	for port, sides := range map[int][2]credentials.TransportCredentials{
		443:       {credentials.NewTLS(lab.TLS(s.w.CA.Good(app.name))), credentials.NewTLS(&tls.Config{RootCAs: s.Roots})},
		plainPort: {insecure.NewCredentials(), insecure.NewCredentials()},
	} {
		t.Run(strconv.Itoa(port), func(t *testing.T) {
			listener, err := app.Listen(fmt.Sprint(":", port))
			check(t, err)
			server := grpc.NewServer(serve, grpc.Creds(sides[0]))
			defer server.Stop()
			go server.Serve(listener) //nolint:errcheck // It ends with Stop.
			conn, err := grpc.NewClient(fmt.Sprint("passthrough:///", app.name, ":", port), grpc.WithTransportCredentials(sides[1]),
				grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) { return s.DialContext(ctx, "tcp", address) }))
			check(t, err)
			defer conn.Close()
			ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "tag", "mine"), patience)
			defer cancel()

			stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, "/lab.Echo/Chat")
			check(t, err)
			var message wrapperspb.StringValue
			for i, text := range []string{"welcome", "a", strings.Repeat("long", 256<<10), "z"} {
				if i > 0 {
					check(t, stream.SendMsg(wrapperspb.String(text)))
				}
				check(t, stream.RecvMsg(&message))
				equal(t, "the same message", message.GetValue() == text, true)
			}
			check(t, stream.CloseSend())
			wantCode(t, stream.RecvMsg(&message), codes.Aborted, "100% über")
			header, err := stream.Header()
			check(t, err)
			equal(t, "the metadata", fmt.Sprintf("%q", [][]string{header["tag"], stream.Trailer()["sum"], stream.Trailer()["proof-bin"]}), `[["mine"] ["done"] ["\x00\xff"]]`)

			var trailer metadata.MD
			wantCode(t, conn.Invoke(ctx, "/lab.Echo/Missing", &message, &message, grpc.Trailer(&trailer)), codes.NotFound, "only trailers")
			equal(t, "its trailer", fmt.Sprint(trailer["sum"]), "[done]")
		})
	}
}

// A ticker serves events, each when it is told to.
type ticker chan string

func (next ticker) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/event-stream")
	w.Header().Set("Trailer", "X-Ended")
	for http.NewResponseController(w).Flush() == nil {
		select {
		case text := <-next:
			if text == "" {
				w.Header().Set("X-Ended", "well")
				return
			}
			fmt.Fprint(w, text)
		case <-r.Context().Done():
			return
		}
	}
}

// subscribe returns a response whose body may go on.
func (s standIn) subscribe(url string) *http.Response {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	s.t.Cleanup(cancel)
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	check(s.t, err)
	response, err := s.client.Do(req)
	check(s.t, err)
	equal(s.t, "the status", response.StatusCode, http.StatusOK)
	return response
}

func TestPromise23ServerSentEvents(t *testing.T) {
	t.Parallel()
	w := shared(t)
	next := make(ticker, 1)
	app, model := w.site(t, next), w.site(t, next)
	s := w.standIn(t, "scope: {include: [%s]}\nchannels: {model: {hosts: [%s]}}", app.name, model.name)
	next.eventsArrive(s, "http://"+app.name, app.url("/"), model.url("/"))
}

// eventsArrive takes URLs that the ticker serves.
func (next ticker) eventsArrive(s standIn, urls ...string) {
	s.eachVersion(func(t *testing.T, s standIn) {
		for _, url := range urls {
			response := s.subscribe(url)
			defer response.Body.Close()
			for _, event := range []string{"data: 1\n\n", ":", "\n\n", "data: 2\n\n"} {
				next <- event
				hear(t, response.Body, event)
			}
			next <- ""
			a := answerFrom(response, nil)
			equal(t, "the rest", a.passed(t), "")
			equal(t, "the trailer", a.trailer.Get("X-Ended"), "well")
		}
	})
}

// A transfer is a large body, whose two ends can see each other.
type transfer struct {
	size int64
	// lead is how far the sender may get ahead.
	lead        int64
	sent, taken atomic.Int64
	sums        [2]atomic.Uint32
	// start is closed when the receiver may begin.
	start chan struct{}
}

func (b *transfer) send(ctx context.Context, to io.Writer) error {
	piece, random := make([]byte, 64<<10), rand.NewChaCha8([32]byte{})
	for b.sent.Load() < b.size {
		for b.sent.Load()-b.taken.Load() > b.lead {
			if time.Sleep(100 * time.Microsecond); ctx.Err() != nil {
				return fmt.Errorf("%d bytes were sent and only %d arrived", b.sent.Load(), b.taken.Load())
			}
		}
		_, _ = random.Read(piece)
		b.sums[0].Store(crc32.Update(b.sums[0].Load(), crc32.IEEETable, piece))
		if _, err := to.Write(piece); err != nil {
			return err
		}
		b.sent.Add(int64(len(piece)))
	}
	return nil
}

func (b *transfer) Write(piece []byte) (int, error) {
	<-b.start
	b.sums[1].Store(crc32.Update(b.sums[1].Load(), crc32.IEEETable, piece))
	b.taken.Add(int64(len(piece)))
	return len(piece), nil
}

// run uploads it or downloads it.
func (b *transfer) run(ctx context.Context, client *http.Client, method, url string) error {
	req, err := http.NewRequestWithContext(ctx, method, url, nil)
	if err != nil {
		return err
	}
	if method == http.MethodPut {
		body, feed := io.Pipe()
		go func() { feed.CloseWithError(b.send(ctx, feed)) }()
		req.Body, req.ContentLength = body, b.size
	}
	response, err := client.Do(req)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if _, err = io.Copy(b, bufio.NewReaderSize(response.Body, 64<<10)); err != nil || b.taken.Load() != b.size || b.sums[0].Load() != b.sums[1].Load() {
		return errors.Join(err, fmt.Errorf("%s: %d of %d bytes arrived, or not the same ones", response.Status, b.taken.Load(), b.size))
	}
	return nil
}

func TestPromise23LargeBodies(t *testing.T) {
	t.Parallel()
	w := shared(t)
	var current atomic.Pointer[transfer]
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			_, _ = io.Copy(current.Load(), r.Body)
		} else {
			_ = current.Load().send(r.Context(), w)
		}
	}))
	size := testenv.Size[int64](64<<20, 1100<<20)
	w.standIn(t, anythingGoes, app.name).eachVersion(func(t *testing.T, s standIn) {
		for _, method := range []string{http.MethodPut, http.MethodGet} {
			ctx, cancel := context.WithTimeout(t.Context(), testenv.Size(patience, 10*patience))
			defer cancel()
			// Bytes arrive while the body has hardly begun.
			b := &transfer{size: size, lead: 1 << 20, start: make(chan struct{})}
			current.Store(b)
			close(b.start)
			check(t, b.run(ctx, s.client, method, app.url("/")))

			// And a receiver that stands still stops the sender, once the sockets are full.
			b = &transfer{size: 64 << 20, lead: 64 << 20, start: make(chan struct{})}
			current.Store(b)
			done := make(chan error, 1)
			go func() { done <- b.run(ctx, s.client, method, "http://"+app.name) }()
			for last := int64(0); ctx.Err() == nil && (last == 0 || last != b.sent.Load()); time.Sleep(200 * time.Millisecond) {
				last = b.sent.Load()
			}
			if b.sent.Load() == b.size {
				t.Errorf("%s: the proxy took in the whole body", method)
			}
			close(b.start)
			check(t, <-done)
		}
	})
}
