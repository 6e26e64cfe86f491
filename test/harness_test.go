package test

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
)

// These helpers send web traffic through the proxy. A namespace stands in for the guest, whose
// programs are slow under emulation; the proxy cannot tell the two apart.

// patience catches hangs, not slowness.
const patience = 90 * time.Second

var (
	httpVersions = []lab.Version{lab.HTTP1, lab.HTTP2}
	siteSequence atomic.Int32
)

// A site is a lab host with a name and an address of its own, until the test ends.
type site struct {
	*lab.Node
	name, addr string
	// On ports 80 and 443.
	plain, secure *lab.Web
}

// bareSite serves nothing yet. Its name, and any more, resolve to it.
func (w *world) bareSite(t *testing.T, more ...string) site {
	t.Helper()
	n := siteSequence.Add(1)
	s := site{name: fmt.Sprintf("site%d.test", n), addr: fmt.Sprint("198.51.100.", 144+n%111)}
	var err error
	s.Node, err = w.AddNode(s.addr)
	check(t, err)
	t.Cleanup(func() { check(t, s.Unplug()) })
	for _, name := range append(more, s.name) {
		check(t, w.Resolver.Set(name, "A "+s.addr))
	}
	return s
}

// site serves a handler, or lab.Hello for nil, with a good certificate for its names and its address.
func (w *world) site(t *testing.T, handler http.Handler, more ...string) site {
	t.Helper()
	return w.siteOn(t, w.bareSite(t, more...), handler, more...)
}

// siteOn is site on a host that serves nothing yet.
func (w *world) siteOn(t *testing.T, s site, handler http.Handler, more ...string) site {
	t.Helper()
	s.plain = s.serve(t, 80, nil, handler)
	s.secure = s.serve(t, 443, lab.TLS(w.CA.Good(append([]string{s.name, s.addr}, more...)...)), handler)
	return s
}

func (s site) serve(t *testing.T, port int, config *tls.Config, handler http.Handler) *lab.Web {
	t.Helper()
	web, err := s.ServeWeb(port, config, handler)
	check(t, err)
	return web
}

func (s site) url(path string) string { return "https://" + s.name + path }

// requests returns what both of its servers have seen, the plain one's first.
func (s site) requests() []lab.Request { return append(s.plain.Requests(), s.secure.Requests()...) }

// fileFrom completes the text of an engagement file, in which a tab is two spaces.
func fileFrom(name, format string, args ...any) string {
	lines := strings.Split(strings.Trim(fmt.Sprintf(format, args...), "\n"), "\n")
	margin := lines[0][:len(lines[0])-len(strings.TrimLeft(lines[0], "\t"))]
	for i, line := range lines {
		lines[i] = strings.ReplaceAll(strings.TrimPrefix(line, margin), "\t", "  ")
	}
	return fmt.Sprintf("name: %s\nexpires: 2h\nallow_emulation: true\n%s\n", name, strings.Join(lines, "\n"))
}

// engagementFrom takes a file without its name and expiry, and returns the name.
func (w *world) engagementFrom(t *testing.T, format string, args ...any) string {
	t.Helper()
	name := uniqueName("test")
	_, err := w.CreateEngagement(t.Context(), "test.yaml", fileFrom(name, format, args...))
	check(t, err)
	return name
}

// guestFrom starts a sandbox in such an engagement.
func (w *world) guestFrom(t *testing.T, format string, args ...any) guest {
	t.Helper()
	return w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: w.engagementFrom(t, format, args...), Ttl: durationpb.New(time.Hour)})
}

// update replaces its engagement with such a file.
func (g guest) update(format string, args ...any) {
	g.t.Helper()
	_, err := g.w.UpdateEngagement(g.t.Context(), "test.yaml", fileFrom(g.GetEngagement(), format, args...))
	check(g.t, err)
}

// holds returns those of its engagement that are pending.
func (g guest) holds() (holds []*firebreakv1.Hold) {
	g.t.Helper()
	for hold, err := range g.w.ListHolds(g.t.Context(), &firebreakv1.ListHoldsRequest{Engagement: g.GetEngagement()}) {
		check(g.t, err)
		holds = append(holds, hold)
	}
	return holds
}

// awaitHold returns the oldest pending hold, once there is one.
func (g guest) awaitHold() *firebreakv1.Hold {
	g.t.Helper()
	ctx, cancel := context.WithTimeout(g.t.Context(), patience)
	defer cancel()
	for hold, err := range g.w.WatchHolds(ctx, g.GetEngagement()) {
		if err != nil {
			g.t.Fatalf("nothing was held: %v", err)
		}
		if hold.GetState() == firebreakv1.HoldState_HOLD_STATE_PENDING {
			return hold
		}
	}
	g.t.Fatal("nothing was held")
	return nil
}

func (g guest) approve(hold *firebreakv1.Hold) {
	g.t.Helper()
	_, err := g.w.Holds.ApproveHold(g.t.Context(), &firebreakv1.ApproveHoldRequest{Id: hold.GetId()})
	check(g.t, err)
}

func (g guest) deny(hold *firebreakv1.Hold) {
	g.t.Helper()
	_, err := g.w.Holds.DenyHold(g.t.Context(), &firebreakv1.DenyHoldRequest{Id: hold.GetId()})
	check(g.t, err)
}

// awaitEvent returns the first event of a kind that matches, or any of the kind for nil.
func (g guest) awaitEvent(kind string, match func(*firebreakv1.Event) bool) (found *firebreakv1.Event) {
	g.t.Helper()
	eventually(g.t, func() error {
		events := g.events(kind)
		i := slices.IndexFunc(events, func(e *firebreakv1.Event) bool { return match == nil || match(e) })
		if i < 0 {
			return fmt.Errorf("no such %q event among %.4000s", kind, fmt.Sprint(events))
		}
		found = events[i]
		return nil
	})
	return found
}

// A standIn is a guest, and a namespace that the proxy takes for it.
type standIn struct {
	guest
	*lab.StandIn
	// client speaks version, which is HTTP/1.1 unless this is from over.
	client  *http.Client
	version lab.Version
	// tunnel, if it is set, makes the connections in place of a namespace.
	tunnel dialer
}

func (s standIn) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if s.tunnel != nil {
		return s.tunnel(ctx, network, address)
	}
	return s.StandIn.DialContext(ctx, network, address)
}

// standIn stands in for a sandbox in a new engagement, given as for engagementFrom.
func (w *world) standIn(t *testing.T, format string, args ...any) standIn {
	t.Helper()
	return w.guestFrom(t, format, args...).standIn()
}

func (g guest) standIn() standIn {
	g.t.Helper()
	s, err := g.w.access.StandIn(g.t.Context(), g.w.Client, g.Sandbox)
	check(g.t, err)
	g.t.Cleanup(s.Close)
	return standIn{guest: g, StandIn: s}.over(g.t, lab.HTTP1)
}

// over returns the same stand-in with a new client, for a test or a subtest.
func (s standIn) over(t *testing.T, version lab.Version) standIn {
	s.t, s.client, s.version = t, s.Client(version), version
	transport := s.Transport(version)
	transport.DialContext, s.client.Transport = s.DialContext, transport
	t.Cleanup(s.client.CloseIdleConnections)
	return s
}

// eachVersion runs a subtest for each version of HTTP.
func (s standIn) eachVersion(f func(*testing.T, standIn)) {
	for _, version := range httpVersions {
		s.t.Run(strings.ReplaceAll(string(version), "/", ""), func(t *testing.T) { f(t, s.over(t, version)) })
	}
}

// run runs a script of the host's programs, which must succeed.
func (s standIn) run(format string, args ...any) string {
	s.t.Helper()
	output, err := s.Output(s.Command(s.t.Context(), "bash", "-c", fmt.Sprintf(format, args...)))
	if err != nil {
		s.t.Fatalf("%s\n%v\n%s", fmt.Sprintf(format, args...), err, output)
	}
	return strings.TrimSpace(string(output))
}

// dial returns a connection that is closed when the test ends.
func (s standIn) dial(address string) *net.TCPConn {
	s.t.Helper()
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	conn, err := s.DialContext(ctx, "tcp", address)
	check(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	check(s.t, conn.SetDeadline(time.Now().Add(patience)))
	return conn.(*net.TCPConn) //nolint:forcetypeassert // It asked for TCP.
}

// dialTLS verifies the server as a guest would.
func (s standIn) dialTLS(address, serverName string, protocols ...string) *tls.Conn {
	s.t.Helper()
	conn := tls.Client(s.dial(address), &tls.Config{RootCAs: s.Roots, ServerName: serverName, NextProtos: protocols})
	check(s.t, conn.Handshake())
	return conn
}

// An answer is a whole response, or else an error.
type answer struct {
	status          int
	proto, body     string
	header, trailer http.Header
	err             error
}

func answerFrom(response *http.Response, err error) answer {
	if err != nil {
		return answer{err: err}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return answer{response.StatusCode, response.Proto, string(body), response.Header, response.Trailer, err}
}

func (a answer) String() string {
	return fmt.Sprintf("%d %v %.500q (error: %v)", a.status, a.header, a.body, a.err)
}

// send makes a request, with headers as pairs of name and value. Any goroutine may call it.
func (s standIn) send(method, url, body string, headers ...string) answer {
	ctx, cancel := context.WithTimeout(s.t.Context(), patience)
	defer cancel()
	req, err := http.NewRequestWithContext(ctx, method, url, strings.NewReader(body))
	if err != nil {
		return answer{err: err}
	}
	for pair := range slices.Chunk(headers, 2) {
		if pair[0] == "Host" {
			req.Host = pair[1]
		} else {
			req.Header.Add(pair[0], pair[1])
		}
	}
	return answerFrom(s.client.Do(req))
}

func (s standIn) get(url string, headers ...string) answer {
	return s.send(http.MethodGet, url, "", headers...)
}

// begin is send for a request that will be held.
func (s standIn) begin(method, url, body string, headers ...string) <-chan answer {
	done := make(chan answer, 1)
	go func() { done <- s.send(method, url, body, headers...) }()
	return done
}

// passed wants a 200 from the server itself, and returns the body.
func (a answer) passed(t *testing.T) string {
	t.Helper()
	if a.err != nil || a.status != http.StatusOK || a.header.Get("Firebreak-Verdict") != "" {
		t.Fatalf("got %v; want it to pass", a)
	}
	return a.body
}

// refused wants the proxy's 403, with a reason that holds each text.
func (a answer) refused(t *testing.T, reason ...string) {
	t.Helper()
	if a.err != nil || a.status != http.StatusForbidden || a.header.Get("Firebreak-Verdict") != "deny" || a.header.Get("Firebreak-Reason") == "" {
		t.Fatalf("got %v; want it refused", a)
	}
	contains(t, a.header.Get("Firebreak-Reason"), reason...)
}
