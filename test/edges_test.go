package test

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

// Requests whose two sides do not end in the usual order.

// converse starts a request whose body stays open, and returns its response.
func (s standIn) converse(t *testing.T, url string) *http.Response {
	t.Helper()
	body, open := io.Pipe()
	t.Cleanup(func() { open.Close() })
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url, body)
	check(t, err)
	response, err := s.client.Do(req)
	check(t, err)
	return response
}

// drain reads a body to its end in the background.
func drain(body io.Reader) (ended func(*testing.T) error) {
	result := make(chan error, 1)
	go func() {
		_, err := io.Copy(io.Discard, body)
		result <- err
	}()
	return func(t *testing.T) error {
		t.Helper()
		select {
		case err := <-result:
			return err
		case <-time.After(patience):
			t.Fatal("it has not ended")
			return nil
		}
	}
}

func TestPromise23AServerCanEndAConversationFirst(t *testing.T) {
	t.Parallel()
	w := shared(t)
	next := make(ticker)
	app := w.site(t, next)
	response := w.standIn(t, anythingGoes, app.name).over(t, lab.HTTP2).converse(t, app.url("/chat"))
	defer response.Body.Close()
	ended := drain(response.Body)
	next <- ""
	check(t, ended(t))
	equal(t, "its trailer", response.Trailer.Get("X-Ended"), "well")
}

func TestAnUpdateCutsAConversationWhoseClientIsSilent(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, make(ticker))
	s := w.standIn(t, anythingGoes, app.name).over(t, lab.HTTP2)
	response := s.converse(t, app.url("/chat"))
	defer response.Body.Close()
	ended := drain(response.Body)
	s.update("scope: {include: [%s], exclude: ['%s']}\nchannels: {target: {mutating: auto}}", app.name, app.url("/chat"))
	if ended(t) == nil {
		t.Error("it ended well")
	}
}

func TestAnUpdateCutsWhatWasApprovedAsSomethingElse(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	const terms = "scope: {include: [%[1]s], exclude: [%[2]s]}\ntls: {passthrough: [%[1]s]}\nchannels: {target: {opaque: manual}}"
	s := w.standIn(t, terms, app.name, "")
	conn, shaken := tls.Client(s.dial(app.name+":443"), &tls.Config{ServerName: app.name, RootCAs: w.CA.Pool()}), make(chan error, 1)
	go func() { shaken <- conn.HandshakeContext(t.Context()) }()
	s.approve(s.awaitHold())
	check(t, <-shaken)
	check(t, conn.SetDeadline(time.Time{}))
	ended := drain(conn)
	s.update(terms, app.name, "'"+app.url("/admin/*")+"'")
	if ended(t) == nil {
		t.Error("it ended well")
	}
}

func TestAHeldRequestOutlivesAnImpatientServer(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.bareSite(t)
	w.standIn(t, "scope: {include: [%s]}", app.name).eachVersion(func(t *testing.T, s standIn) {
		listener, err := app.Listen(":443")
		check(t, err)
		accepted := make(chan net.Conn, 8)
		server := &http.Server{Handler: http.HandlerFunc(lab.Hello), TLSConfig: lab.TLS(w.CA.Good(app.name)), ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateNew {
				accepted <- conn
			}
		}}
		defer server.Close()
		go server.ServeTLS(listener, "", "") //nolint:errcheck // It ends with Close.
		done := s.begin("POST", app.url("/buy"), "one")
		hold := s.awaitHold()
		(<-accepted).Close()
		s.approve(hold)
		(<-done).passed(t)
		equal(t, "new connections", len(accepted), 1)
	})
}

func TestNoRequestIsLostWhenAServerRetiresItsConnections(t *testing.T) {
	t.Parallel()
	w := shared(t)
	// Over HTTP/2 that header makes the server send GOAWAY.
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.URL.Path, "0") {
			w.Header().Set("Connection", "close")
		}
		lab.Hello(w, r)
	}))
	s := w.standIn(t, anythingGoes, app.name).over(t, lab.HTTP2)
	var answers []<-chan answer
	for i := range 40 {
		if answers = append(answers, s.begin("POST", app.url(fmt.Sprint("/", i)), "body")); i%10 == 9 {
			for _, done := range answers {
				(<-done).passed(t)
			}
			answers = nil
		}
	}
	equal(t, "requests, and whether they took several connections", fmt.Sprint(app.secure.Count(), app.secure.Connections() > 3), "40 true")
}

func TestAHeldUploadStopsNoOtherOnItsConnection(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\ngrants: [{match: 'POST %s'}]", app.name, app.url("/granted")).over(t, lab.HTTP2)
	large := strings.Repeat("x", 5<<20)
	done := s.begin("POST", app.url("/held"), large)
	hold := s.awaitHold()
	s.send("POST", app.url("/granted"), large).passed(t)
	s.deny(hold)
	(<-done).refused(t, "denied")
	equal(t, "connections", app.secure.Connections(), 1)
}

func TestTheHeadsThatWaitAreBounded(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}", app.name)
	for range 6 {
		connection := s.over(t, lab.HTTP2)
		connection.get(app.url("/")).passed(t)
		for range 100 {
			connection.begin("POST", app.url("/held"), "", "X-Long", strings.Repeat("x", 60<<10))
		}
	}
	s.awaitEvent("flow", func(e *firebreakv1.Event) bool { return strings.Contains(e.GetReason(), "32 MiB of HTTP/2 heads") })
}

func TestAModelGetsNoKeyOfTheGuestsOwn(t *testing.T) {
	t.Parallel()
	w := shared(t)
	api := w.site(t, nil)
	s := w.standIn(t, "channels: {model: {hosts: [%s], paths: [/v1/files]}}\ncredentials: [{name: model, host: %[1]s, secret: %s, header: X-Api-Key, always: true}]",
		api.name, w.newSecret(t, ""))
	s.send("POST", api.url("/v1/messages"), "{}", "X-Api-Key", "mine").passed(t)
	s.send("POST", api.url("/v1/messages"), "{}", "X-Api-Key", "mine", "Host", api.name+":1").refused(t, "every request")
	s.send("POST", api.url("/v1/files"), "{}", "X-Api-Key", "mine", "X-HTTP-Method-Override", "TRACE").refused(t, "every request")
	equal(t, "requests", api.secure.Count(), 1)
}

func TestPromise17AGrantForAMethodReleasesNoFormThatWasNotRead(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\nhold_timeout: 1s\ngrants: [{match: 'POST %s'}]", app.name, app.url("/*"))
	form := []string{"Content-Type", "application/x-www-form-urlencoded"}
	s.eachVersion(func(t *testing.T, s standIn) {
		s.send("POST", app.url("/"), "a=1", form...).passed(t)
		s.send("POST", app.url("/"), "a=1&_method=DELETE", form...).refused(t, "overrides its method")
		s.send("POST", app.url("/"), "a="+strings.Repeat("1", 200<<10)+"&_method=DELETE", form...).refused(t, "may override its method")
	})
	equal(t, "requests", len(app.requests()), 2)
}

func TestARequestThatIsCutShortIsRecordedAsItWasJudged(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%[1]s], exclude: ['%[1]s/admin']}", app.name)
	for path, verdict := range map[string]string{"/admin": "deny", "/buy": "hold"} {
		conn := s.dial(app.name + ":80")
		fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: %s\r\nContent-Type: application/x-www-form-urlencoded\r\nContent-Length: 9\r\n\r\na=", path, app.name)
		conn.Close()
		e := s.awaitEvent("http", func(e *firebreakv1.Event) bool { return strings.HasSuffix(e.GetExchange().GetUrl(), path) })
		equal(t, "its verdict and policy", fmt.Sprint(e.GetVerdict(), e.GetPolicyVersion()), verdict+"1")
	}
	equal(t, "requests", len(app.requests()), 0)
}

func TestPromise08AClientHelloCarriesNoRequest(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, nil)
	s := w.standIn(t, "scope: {include: [%s]}\nhold_timeout: 1s", app.name)
	shake := func(protocol string) error {
		config := &tls.Config{ServerName: app.name, RootCAs: s.Roots, NextProtos: []string{protocol, "http/1.1"}}
		return tls.Client(s.dial(app.name+":443"), config).HandshakeContext(t.Context())
	}
	check(t, shake("harmless"))
	if shake("\r\nDELETE /admin HTTP/1.1\r\n\r\n") == nil {
		t.Error("it passed")
	}
	e := s.awaitEvent("stream", func(e *firebreakv1.Event) bool { return e.GetVerdict() == "deny" })
	contains(t, e.GetReason(), "has a request in it")
	equal(t, "its only body", fmt.Sprint(len(e.GetBodies()), e.GetBodies()[0].GetName()), "1refused")
}

func TestHTTP2TrailersAreRelayedAndRecorded(t *testing.T) {
	t.Parallel()
	w := shared(t)
	app := w.site(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		fmt.Fprint(w, r.Trailer.Get("X-Sum"))
	}))
	s := w.standIn(t, anythingGoes, app.name).over(t, lab.HTTP2)
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, app.url("/"), strings.NewReader("body"))
	check(t, err)
	req.Trailer = http.Header{"X-Sum": {"42"}}
	equal(t, "what the server saw", answerFrom(s.client.Do(req)).passed(t), "42")
	testenv.Eventually(t, func() error {
		for _, e := range s.events("http") {
			for _, body := range e.GetBodies() {
				if body.GetName() == "request_trailer" && body.GetSize() == uint64(len("X-Sum: 42\r\n")) {
					return nil
				}
			}
		}
		return errors.New("the evidence lacks the trailer")
	})
}

// Otherwise a guest could have the proxy keep any number of such answers, and get them after a cut.
func TestAConnectionIsOpenUntilItsGuestHasTakenWhatItWasSent(t *testing.T) {
	t.Parallel()
	w := shared(t)
	const size = 200 << 10
	h, ended := w.target(t), make(chan bool, 2)
	check(t, h.ServeTCP(9000, func(conn *net.TCPConn) {
		_, _ = io.Copy(io.Discard, conn)
		_, err := conn.Write(make([]byte, size))
		ended <- errors.Join(err, conn.Close()) == nil
	}))
	s := w.standIn(t, anythingGoes, h.v4)
	check(t, s.Do(func() error { return thread.Sysctl("net/ipv4/tcp_rmem", "4096 16384 16384") }))
	var conns []*net.TCPConn
	for range 2 {
		conn := s.dial(h.v4 + ":9000")
		check(t, conn.CloseWrite())
		equal(t, "the server has sent it all", <-ended, true)
		conns = append(conns, conn)
	}
	time.Sleep(time.Second)
	equal(t, "flows that have ended", len(s.events("flow.end")), 0)

	taken, err := io.Copy(io.Discard, conns[0])
	check(t, err)
	equal(t, "what a late reader gets", taken, size)
	s.awaitEvent("flow.end", func(e *firebreakv1.Event) bool { return e.GetFlow().GetOutcome() == "closed" })
	s.update(anythingGoes, w.target(t).v4)
	s.awaitEvent("flow.end", func(e *firebreakv1.Event) bool { return e.GetFlow().GetOutcome() == "cut" })
	if taken, _ := io.Copy(io.Discard, conns[1]); taken == size {
		t.Error("all of it came after the cut")
	}
}
