package test

import (
	"bufio"
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

const forwardProxy = lab.HostAddr + ":3128"

var forwardWorld = sync.OnceValues(func() (*world, error) {
	w, err := buildWorld()
	if err != nil {
		return nil, err
	}
	cleanUps, w.DevFlags = append(cleanUps, w.remove), []string{"--forward-proxy", forwardProxy}
	return w, w.start()
})

// forwarding returns a world that has the forward proxy.
func forwarding(t *testing.T) *world {
	t.Helper()
	testenv.NeedRoot(t)
	w, err := forwardWorld()
	check(t, err)
	w.logOnFailure(t)
	return w
}

// A stage is a lab host that plays a staging target. Of a stand-in it has only the engagement and the client.
type stage struct {
	standIn
	host  site
	proxy url.URL
	roots *x509.CertPool
}

// stage opens an engagement with no VM. The file, as for engagementFrom, lacks its staging.
func (w *world) stage(t *testing.T, format string, args ...any) stage {
	t.Helper()
	s := stage{host: w.bareSite(t), roots: w.CA.Pool()}
	secret := w.setSecret(t, uniqueName("stage"), rand.Text())
	name := w.engagementFrom(t, "%s\nstaging: {sources: [%s], proxy_secret: %s}", fmt.Sprintf(format, args...), s.host.addr, secret.name)
	s.guest, s.proxy = guest{&firebreakv1.Sandbox{Engagement: name}, t, w}, url.URL{Scheme: "http", Host: forwardProxy}
	if !s.roots.AppendCertsFromPEM([]byte(w.ok(t, "engagement", "ca", name))) {
		t.Fatal("`engagement ca` printed no certificate")
	}
	return s.as(name+".default", secret.value)
}

// as returns the same stage, with a new client that signs in so.
func (s stage) as(user, password string) stage {
	s.proxy.User = url.UserPassword(user, password)
	s.client = &http.Client{Transport: &http.Transport{
		Proxy: http.ProxyURL(&s.proxy), TLSClientConfig: &tls.Config{RootCAs: s.roots},
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return s.host.Dial(ctx, address) },
	}}
	s.t.Cleanup(s.client.CloseIdleConnections)
	return s
}

func (s stage) password() string {
	password, _ := s.proxy.User.Password()
	return password
}

func (s stage) secret() string {
	s.t.Helper()
	reply, err := s.w.Engagements.GetEngagement(s.t.Context(), &firebreakv1.GetEngagementRequest{Name: s.GetEngagement()})
	check(s.t, err)
	return reply.GetEngagement().GetStaging().GetProxySecret()
}

// ask signs in with a request line of any kind, sends more without waiting, and returns the response's head.
func (s stage) ask(line, more string) (*http.Response, *bufio.ReadWriter) {
	s.t.Helper()
	conn, err := s.host.Dial(s.t.Context(), s.proxy.Host)
	check(s.t, err)
	s.t.Cleanup(func() { conn.Close() })
	_, err = fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: any\r\nProxy-Authorization: Basic %s\r\n\r\n%s", line, base64.StdEncoding.EncodeToString([]byte(s.proxy.User.String())), more)
	check(s.t, errors.Join(err, conn.SetDeadline(time.Now().Add(patience))))
	both := bufio.NewReadWriter(bufio.NewReader(conn), bufio.NewWriter(conn))
	response, err := http.ReadResponse(both.Reader, nil)
	check(s.t, err)
	return response, both
}

// connecting returns a stand-in whose every connection is a CONNECT.
func (s stage) connecting() standIn {
	in := standIn{guest: s.guest, StandIn: &lab.StandIn{Caller: lab.Caller{Roots: s.roots}}}
	in.tunnel = func(ctx context.Context, _, address string) (net.Conn, error) {
		conn, err := s.host.Dial(ctx, s.proxy.Host)
		if err != nil {
			return nil, err
		}
		_ = conn.SetDeadline(time.Now().Add(patience))
		fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\nProxy-Authorization: Basic %s\r\n\r\n", address, base64.StdEncoding.EncodeToString([]byte(s.proxy.User.String())))
		// Byte by byte, so that nothing of the server's is taken.
		response, err := http.ReadResponse(bufio.NewReader(iotest.OneByteReader(conn)), nil) //nolint:bodyclose // Its body is the tunnel.
		if err == nil && response.StatusCode != http.StatusOK {
			err = fmt.Errorf("CONNECT %s: %s", address, response.Status)
		}
		if err != nil {
			conn.Close()
			return nil, err
		}
		return conn, conn.SetDeadline(time.Time{})
	}
	return in.over(s.t, lab.HTTP1)
}

func (s stage) status(line string) int {
	s.t.Helper()
	response, _ := s.ask(line, "") //nolint:bodyclose // It ends with the connection.
	return response.StatusCode
}

func TestAStagingTargetsEgressReachesAServiceOrWaits(t *testing.T) {
	w := forwarding(t)
	payments, decoy := w.site(t, nil), w.site(t, nil)
	key := w.setSecret(t, uniqueName("payments"), "sk-test-of-the-stage")
	s := w.stage(t, "scope: {include: [stage.test]}\nservices: [{host: %s}]\ncredentials: [{name: pay, host: %[1]s, header: X-Key, always: true, secret: %s}]", payments.name, key.name)
	shown := w.ok(t, "engagement", "show", s.GetEngagement())
	contains(t, shown, "sources "+s.host.addr, "only as far as it uses the forward proxy")
	equal(t, "whether it says unmediated", strings.Contains(shown, "unmediated"), false)
	contains(t, w.ok(t, "engagement", "show", w.engagement(t, "stage.test")), "egress is unmediated")

	s.get("http://"+payments.name+"/plain?a=1;b=%zz", "X-Forwarded-For", "192.0.2.9").passed(t)
	s.get(payments.url("/secure")).passed(t)
	ca := writeFile(t, "ca.pem", w.ok(t, "engagement", "ca", s.GetEngagement()))
	_, err := s.host.Output(exec.CommandContext(t.Context(), "curl", "-fsS", "--noproxy", "", "--proxy-anyauth", "--proxy", s.proxy.String(), "--cacert", ca, payments.url("/curl")))
	check(t, err)
	seen := payments.requests()
	equal(t, "the plain request", seen[0].URI+" "+seen[0].Header.Get("X-Forwarded-For"), "/plain?a=1;b=%zz 192.0.2.9")
	equal(t, "its headers", len(seen[0].Header), 4) // User-Agent, Accept-Encoding and Connection too: no key and no password.
	equal(t, "the injected key", seen[1].Header.Get("X-Key"), key.value)

	posted := s.begin("POST", payments.url("/charge"), "amount=1")
	hold := s.awaitHold()
	equal(t, "requests before the approval", len(payments.requests()), 3)
	s.approve(hold)
	(<-posted).passed(t)

	// The first goes over the connection that has just carried a request to the service.
	for _, url := range []string{"http://" + decoy.name + "/", decoy.url("/"), "http://" + decoy.addr + "/"} {
		fetched := s.begin("GET", url, "")
		hold = s.awaitHold()
		equal(t, "who waits", hold.GetSandbox()+" "+hold.GetChannel(), "staging-local target-egress")
		s.deny(hold)
		(<-fetched).refused(t)
	}
	untouched(t, decoy.Node)
	equal(t, "the decoy's name was resolved", strings.Contains(fmt.Sprint(w.Resolver.Asked()), decoy.name), false)
	fetched := s.begin("GET", "http://"+decoy.name+"/", "")
	s.approve(s.awaitHold())
	(<-fetched).passed(t)

	for line, want := range map[string]int{
		"CONNECT " + forwardProxy: 403, "GET http://" + forwardProxy + "/": 403, "GET http://board.firebreak.internal/": 403,
		"GET /": 400, "OPTIONS *": 400, "GET " + payments.url("/"): 400, "CONNECT " + payments.name: 400, "CONNECT *.test:80": 400,
	} {
		equal(t, line, s.status(line), want)
	}
	equal(t, "the sign-in", s.awaitEvent("staging.signin", nil).GetReason(), "from "+s.host.addr)
	s.awaitEvent("http", func(e *firebreakv1.Event) bool {
		return e.GetChannel() == "service" && e.GetSandbox() == "staging-local"
	})
	basic := base64.StdEncoding.EncodeToString([]byte(s.proxy.User.String()))
	if found := searchFiles(t, w.dir, append(traces(s.password()), basic)); len(found) > 0 {
		t.Errorf("the password is stored: %v", found)
	}
}

func TestTheForwardProxyAdmitsOnlyAListedSourceWithItsPassword(t *testing.T) {
	w := forwarding(t)
	api := w.site(t, nil)
	s, other := w.stage(t, "services: [%s]", api.name), w.stage(t, "services: [%s]", api.name)
	name, get := s.GetEngagement(), "GET http://"+api.name+"/"
	// With a sandbox there, the host is given the engagement's keys whatever the password.
	agent := w.create(t, &firebreakv1.CreateSandboxRequest{Engagement: name, Ttl: durationpb.New(time.Hour)}).standIn()
	debug := w.site(t, http.HandlerFunc(func(out http.ResponseWriter, _ *http.Request) { fmt.Fprint(out, "http_proxy=", &s.proxy, "\n") }))
	s.update("scope: {include: [%s]}\nservices: [%s]\nstaging: {sources: [%s], proxy_secret: %s}", debug.name, api.name, s.host.addr, s.secret())
	contains(t, agent.get(debug.url("/environ")).passed(t), blanked(s.password()))
	unset := w.engagementFrom(t, "services: [%s]\nstaging: {sources: [%s], proxy_secret: unset}", api.name, s.host.addr)
	contains(t, w.ok(t, "engagement", "show", unset), "needs `firebreak secret set unset`")
	stranger := s
	stranger.host = other.host
	refusals := func() {
		t.Helper()
		for what, bad := range map[string]stage{
			"a wrong password": s.as(name, s.password()+"x"), "no password": s.as(name, ""), "another's password": s.as(name, other.password()),
			"another tenant": s.as(name+".other", s.password()), "a secret that is not set": s.as(unset, ""), "no name": s.as("a b", s.password()),
			"another source": stranger,
		} {
			equal(t, what, bad.status(get), http.StatusProxyAuthRequired)
		}
	}
	refusals()
	untouched(t, api.Node)
	equal(t, "the right password", s.as(name, s.password()).status(get), http.StatusOK)
	refusals() // Now that the proxy knows the password.
	equal(t, "requests", len(api.requests()), 1)

	guesser := other.as(other.GetEngagement(), "guess")
	eventually(t, func() error {
		for range 30 {
			guesser.status(get)
		}
		if status := other.status(get); status != http.StatusTooManyRequests {
			return fmt.Errorf("after many guesses, the right one got %d", status)
		}
		return nil
	})
	equal(t, "another source meanwhile", s.status(get), http.StatusOK)
}

func TestAStagingTargetIsCutOffWithItsTerms(t *testing.T) {
	w := forwarding(t)
	queue := w.bareSite(t)
	check(t, queue.ServeTCP(7, lab.Echo("")))
	services := fmt.Sprintf("services: [{host: '%s:7', opaque: auto}]", queue.name)
	const staging = "%s\nstaging: {sources: [%s], proxy_secret: %s}"
	for what, c := range map[string]struct {
		change func(stage)
		after  int
	}{
		"the service is removed": {func(s stage) { s.update(staging, "channels: {target-egress: deny}", s.host.addr, s.secret()) }, 403},
		"the source is removed":  {func(s stage) { s.update(staging, services, queue.addr, s.secret()) }, 407},
		"staging is removed":     {func(s stage) { s.update("%s", services) }, 407},
		"the secret is replaced": {func(s stage) { w.setSecret(s.t, s.secret(), "another password") }, 407},
		"the secret is deleted":  {func(s stage) { w.ok(s.t, "secret", "delete", s.secret()) }, 407},
		"it expires": {func(s stage) {
			_, err := w.UpdateEngagement(s.t.Context(), "e.yaml", engagementFile(s.GetEngagement(), "2s")+fmt.Sprintf(staging, services, s.host.addr, s.secret()))
			check(s.t, err)
			s.awaitEvent("flow.end", nil)
		}, 403},
		"it is closed": {func(s stage) { w.ok(s.t, "engagement", "close", s.GetEngagement()) }, 407},
	} {
		t.Run(what, func(t *testing.T) {
			s, connect := w.stage(t, "%s", services), "CONNECT "+queue.name+":7"
			_, conn := s.ask(connect, "\x00early\n") //nolint:bodyclose // It ends with the connection.
			echo := func(text string) string {
				_, _ = conn.WriteString(text)
				_ = conn.Flush()
				line, _ := conn.ReadString('\n')
				return line
			}
			equal(t, "what came with the request", echo(""), "\x00early\n")
			s.update(staging, services+"\nhold_timeout: 1h", s.host.addr, s.secret())
			equal(t, "after a change to something else", echo("still\n"), "still\n")
			c.change(s)
			equal(t, "afterwards", echo("late\n"), "")
			equal(t, "a new connection", s.status(connect), c.after)
			equal(t, "its end is recorded", slices.ContainsFunc(s.events("flow.end"), func(e *firebreakv1.Event) bool { return e.GetFlow().GetBytesSent() == 13 }), true)
		})
	}
}

func TestABodyThatTheForwardProxyCutsDoesNotPassForWhole(t *testing.T) {
	w := forwarding(t)
	feed := w.bareSite(t)
	check(t, feed.ServeTCP(80, func(conn *net.TCPConn) {
		_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\n\r\n")
		_, _ = io.Copy(io.Discard, conn)
	}))
	s := w.stage(t, "services: [%s]", feed.name)
	response, _ := s.ask("GET http://"+feed.name+"/", "")
	equal(t, "its status", response.StatusCode, http.StatusOK)
	s.update("")
	if err := answerFrom(response, nil).err; !errors.Is(err, io.ErrUnexpectedEOF) {
		t.Errorf("the body ended with %v", err)
	}
}

func TestAClustersForwardProxySpeaksTLSAndKeepsTenantsApart(t *testing.T) {
	w := twoHosts(t)
	proxy := w.cluster.Service(pki.Proxy, "host2")
	address := proxy.Machine.Addr + ":3128"
	check(t, os.WriteFile(filepath.Join(proxy.Config.Dir, "forward.pem"), slices.Concat(lab.PEM(w.CA.Good(proxy.Machine.Addr))), 0o600))
	contains(t, w.ok(t, "engagement", "show", w.stage(t, "").GetEngagement()), "no host offers the forward proxy")
	w.reconfigure(t, func(c *service.Config) {
		c.Proxy.Forward = service.ForwardConfig{Listen: address, Certificate: "forward.pem"}
	}, proxy)
	api := w.site(t, nil)
	s := w.stage(t, "services: [%s]", api.name)
	s.proxy.Scheme, s.proxy.Host = "https", address
	s = s.as(s.GetEngagement(), s.password())
	s.get(api.url("/")).passed(t)
	s.get("http://" + api.name).passed(t)

	// Another tenant has an engagement and a secret of the same names.
	tenant := uniqueName("tenant")
	w.ok(t, "tenant", "create", tenant)
	theirs := w.as(t, w.token(t, tenant, "admin"), "")
	theirs.setSecret(t, s.secret(), "their password")
	_, err := theirs.CreateEngagement(t.Context(), "e.yaml", fileFrom(s.GetEngagement(), "channels: {target-egress: deny}\nstaging: {sources: [%s], proxy_secret: %s}", s.host.addr, s.secret()))
	check(t, err)
	equal(t, "our password for theirs", s.as(s.GetEngagement()+"."+tenant, s.password()).get("http://"+api.name).status, http.StatusProxyAuthRequired)
	s.as(s.GetEngagement()+"."+tenant, "their password").get("http://"+api.name).refused(t, "set to deny")
}

func TestAStagingTargetReachesVirtualServicesAndTheListener(t *testing.T) {
	w := forwarding(t)
	s := w.stage(t, "services: [{host: mail.test, routes: [{path: /send, body: queued}]}]")
	equal(t, "the virtual service", s.send("POST", "https://mail.test/send", "hello").passed(t), "queued")
	name, err := w.MintCallbackName(t.Context(), &firebreakv1.CreateCallbackNameRequest{Engagement: s.GetEngagement()})
	check(t, err)
	s.get("http://" + name.GetHost() + "/from-the-stage").passed(t)
	reply, err := w.ReadCallbacks(t.Context(), &firebreakv1.ReadCallbacksRequest{Engagement: s.GetEngagement(), Wait: durationpb.New(patience)})
	check(t, err)
	if text := fmt.Sprint(reply.GetCallbacks()); !strings.Contains(text, "GET /from-the-stage") || strings.Contains(text, "Proxy-") {
		t.Errorf("the callbacks: %s", text)
	}
}
