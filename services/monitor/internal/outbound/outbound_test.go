package outbound

import (
	"bufio"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/miekg/dns"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// The only sockets here are to servers that a test has started on loopback. Pipes stand in for endpoints that misbehave.

// resolverWith answers from records on loopback, and returns its address and what it has been asked.
func resolverWith(t *testing.T, records ...string) (string, *sync.Map) {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	testenv.Check(t, err)
	t.Cleanup(func() { conn.Close() })
	asked := &sync.Map{}
	server := &dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		asked.Store(query.Question[0].Name, true)
		reply := new(dns.Msg).SetReply(query)
		for _, text := range records {
			if record, err := dns.NewRR(text); err == nil && query.Question[0].Qtype == dns.TypeA {
				reply.Answer = append(reply.Answer, record)
			}
		}
		_ = w.WriteMsg(reply)
	})}
	go server.ActivateAndServe() //nolint:errcheck // It ends with its socket.
	return conn.LocalAddr().String(), asked
}

// It stops short of any dial, so nothing is sent to these addresses.
func TestPromise26AnEndpointIsJudgedByItsNameItsAliasesAndItsAddress(t *testing.T) {
	resolver, asked := resolverWith(t, "hooks.corp.test. A 203.0.113.5", "moved.corp.test. A 203.0.113.200", "ours.corp.test. A 192.0.2.11",
		"alias.corp.test. CNAME a.prod.corp.test.", "a.prod.corp.test. CNAME hooks.corp.test.")
	bounds := &meshv1.Bounds{Forbidden: []string{"203.0.113.128/25", "*.prod.corp.test"}, Networks: []*firebreakv1.Network{
		{Name: "near", Ranges: []string{"203.0.113.0/24"}, Domains: []string{"corp.test"}, Resolvers: []string{resolver}, NodeLabels: map[string]string{"zone": "a"}},
		{Name: "far", Ranges: []string{"198.51.100.0/24"}, NodeLabels: map[string]string{"zone": "b"}},
	}}
	c := &Client{Resolver: &resolve.Resolver{}, Labels: map[string]string{"zone": "a"}}
	site, err := c.site(Request{Members: []string{"192.0.2.11"}, Bounds: bounds})
	testenv.Check(t, err)
	const closed = "is refused: forbidden: the platform closes it"
	for host, want := range map[string]string{
		"hooks.corp.test": "[203.0.113.5] <nil>", "[2001:db8::5]": "[2001:db8::5] <nil>", "none.corp.test": "its name has no address", "other.test": "did not answer",
		"203.0.113.200": closed, "moved.corp.test": closed, "alias.corp.test": closed, "b.prod.corp.test": "its name " + closed,
		"ours.corp.test": "a Firebreak host", "198.51.100.1": "does not serve the network far",
	} {
		endpoint, err := engagement.ParseEndpoint("https://"+host, nil)
		testenv.Check(t, err)
		if got := fmt.Sprint(c.admit(t.Context(), site, endpoint)); !strings.Contains(got, want) {
			t.Errorf("%s: got %s; want %q", host, got, want)
		}
	}
	if _, ok := asked.Load("b.prod.corp.test."); ok {
		t.Error("a forbidden name was resolved")
	}
	if _, err := c.site(Request{}); err == nil {
		t.Error("it goes on without the platform's rules")
	}
}

func TestAPostGoesOnlyPastTheGuardAndToAVerifiedServer(t *testing.T) {
	var connections, requests atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { requests.Add(1) }))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.Config.ConnState = func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			connections.Add(1)
		}
	}
	server.StartTLS()
	defer server.Close()
	trusted := x509.NewCertPool()
	trusted.AddCert(server.Certificate())
	to := func(url string, members ...string) Request {
		endpoint, err := engagement.ParseEndpoint(url, nil)
		testenv.Check(t, err)
		return Request{Endpoint: endpoint, Members: members, Bounds: &meshv1.Bounds{}, Timeout: time.Minute}
	}

	for want, req := range map[string]Request{"is refused: forbidden": to(server.URL), "cannot tell which addresses": to(server.URL, "no address")} {
		if _, err := (&Client{Roots: trusted}).Post(t.Context(), req); !strings.Contains(fmt.Sprint(err), want) || connections.Load() > 0 {
			t.Errorf("got %v after %d connections; want %q", err, connections.Load(), want)
		}
	}

	for _, c := range []struct {
		url      string
		roots    *x509.CertPool
		want     string
		requests int32
		way      policy.Way
	}{
		{server.URL, x509.NewCertPool(), "from no CA", 0, policy.Way{}},
		{"https://hooks.test", trusted, "for another name", 0, policy.Way{}},
		{server.URL, trusted, "it answered 200", 1, policy.Way{}},
		{server.URL, x509.NewCertPool(), "it answered 200", 2, policy.Way{CA: string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}))}},
	} {
		unguarded := func(ctx context.Context) (net.Conn, policy.Way, error) {
			conn, err := new(net.Dialer).DialContext(ctx, "tcp", server.Listener.Addr().String())
			return conn, c.way, err
		}
		if reply, err := post(t.Context(), to(c.url), c.roots, unguarded); !strings.Contains(fmt.Sprint(reply, err), c.want) || requests.Load() != c.requests {
			t.Errorf("got %v, %v after %d requests; want %q", reply, err, requests.Load(), c.want)
		}
	}
}

const secretPart = "t0ps3cret"

// exchange posts to a pipe, whose far end reads the request, writes text, and then hangs up or stays silent.
func exchange(t *testing.T, text string, hangUp bool) (reply Reply, dials int32, err error) {
	endpoint, err := engagement.ParseEndpoint("http://"+secretPart+".test/"+secretPart, nil)
	testenv.Check(t, err)
	var count atomic.Int32
	req := Request{Endpoint: endpoint, Body: []byte("{}"), Timeout: time.Minute, MaxReply: 100}
	reply, err = post(t.Context(), req, x509.NewCertPool(), func(context.Context) (net.Conn, policy.Way, error) {
		count.Add(1)
		near, far := net.Pipe()
		go func() {
			defer far.Close()
			r, err := http.ReadRequest(bufio.NewReader(far))
			if err != nil || r.RequestURI != "/"+secretPart { // Through a proxy it would be the whole URL.
				t.Errorf("got %v, %v", r, err)
				return
			}
			_, _ = io.Copy(io.Discard, r.Body)
			if _, _ = io.WriteString(far, text); !hangUp {
				_, _ = io.Copy(io.Discard, far)
			}
		}()
		return near, policy.Way{}, nil
	})
	return reply, count.Load(), err
}

func TestAPostIsBoundedAndItsErrorsRepeatNothing(t *testing.T) {
	t.Setenv("HTTP_PROXY", "http://proxy.test:3128")
	const head = "HTTP/1.1 200 OK\r\n"
	for _, c := range []struct {
		text   string
		hangUp bool
		want   string
	}{
		{head + "Content-Length: 2\r\n\r\nok", false, "it answered 200 ok 0s"},
		{"HTTP/1.1 307 Go\r\nLocation: http://other.test/\r\nContent-Length: 0\r\n\r\n", false, "no redirect is followed"},
		{"HTTP/1.1 429 Slow\r\nRetry-After: 30\r\n\r\n", true, "429  30s"},
		{"HTTP/1.1 503 Slow\r\nRetry-After: Fri, 01 Jan 2100 00:00:00 GMT\r\n\r\n", true, "503  10m0s"},
		{"", false, "did not answer within 1m0s"},
		{head + "Content-Length: 50\r\n\r\nhalf", false, "did not answer within 1m0s"},
		{"HTTP/1.1 101 Up\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\n", false, "did not answer within 1m0s"},
		{head + "Content-Length: 50\r\n\r\nhalf", true, "closed the connection"},
		{head + "\r\n" + strings.Repeat("x", 101), false, "longer than 100 bytes"},
		{head + "X: " + strings.Repeat("x", 2*maxHeaderBytes) + "\r\n\r\n", true, "is not TLS"},
		{"no such page " + secretPart + "\r\n\r\n", true, "is not TLS"},
	} {
		synctest.Test(t, func(t *testing.T) {
			reply, dials, err := exchange(t, c.text, c.hangUp)
			got := fmt.Sprint(reply, " ", string(reply.Body), " ", reply.RetryAfter)
			if failure, ok := errors.AsType[*Failure](err); ok && failure.Sent {
				got = failure.Reason
			}
			if !strings.Contains(got, c.want) || strings.Contains(got, secretPart) || dials != 1 {
				t.Errorf("%.60q: got %q and %v after %d dials; want %q", c.text, got, err, dials, c.want)
			}
		})
	}
}

// fakeScheduler can be down.
type fakeScheduler struct {
	reply atomic.Pointer[meshv1.GetOutboundResponse]
}

func (s *fakeScheduler) GetOutbound(ctx context.Context, _ *meshv1.GetOutboundRequest, _ ...grpc.CallOption) (*meshv1.GetOutboundResponse, error) {
	if reply := s.reply.Load(); reply != nil {
		return reply, nil
	}
	<-ctx.Done()
	return nil, status.Error(codes.Unavailable, "down")
}

func TestTermsOutlastTheSchedulersOnlyWhileTheyAreKept(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		scheduler, log := &fakeScheduler{}, evidence.LogName{Tenant: "t", Engagement: "e"}
		c := &Client{Schedulers: []meshv1.OutboundServiceClient{&fakeScheduler{}, scheduler}}
		want := func(want string) {
			t.Helper()
			terms, err := c.Terms(t.Context(), log)
			if got := fmt.Sprint(terms.GetMembers(), terms.Stale, err != nil); got != want {
				t.Errorf("got %s, want %s", got, want)
			}
		}
		ctx, stop := context.WithCancel(t.Context())
		go c.Keep(ctx, log)
		scheduler.reply.Store(&meshv1.GetOutboundResponse{Members: []string{"first"}})
		time.Sleep(2 * keepRetry)
		scheduler.reply.Store(nil)
		want("[first] true false")
		scheduler.reply.Store(&meshv1.GetOutboundResponse{Members: []string{"second"}})
		want("[second] false false")
		scheduler.reply.Store(nil)
		stop()
		synctest.Wait()
		want("[] false true")
	})
}
