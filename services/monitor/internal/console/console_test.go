package console

import (
	"context"
	"encoding/json"
	"io/fs"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/token"
)

// A willing scheduler is a fake that agrees to everything unless it has a refusal, so that whatever else is refused was refused here.
type willing struct {
	grpc.ClientConnInterface
	refusal error
	calls   int
	// last is the metadata of the last call.
	last metadata.MD
}

func (s *willing) Invoke(ctx context.Context, _ string, _, _ any, _ ...grpc.CallOption) error {
	s.calls++
	s.last, _ = metadata.FromOutgoingContext(ctx)
	return s.refusal
}

// A page has signed in.
type page struct {
	*console
	scheduler *willing
	token     token.Token
	cookie    *http.Cookie
	proof     string
}

func openPage(t *testing.T, config service.ConsoleConfig) *page {
	t.Helper()
	p := &page{scheduler: &willing{}, token: token.New("a"), cookie: &http.Cookie{}}
	p.console = newConsole(siteOf(config, config.Listen), &schedulers{conns: []grpc.ClientConnInterface{p.scheduler}}, nowhere, time.Hour)
	reply := p.send(http.MethodPost, "/session", `{"token": "`+p.token.Reveal()+`"}`, nil)
	var session struct{ Proof string }
	err := json.Unmarshal(reply.Body.Bytes(), &session)
	if err == nil {
		p.cookie, err = http.ParseSetCookie(reply.Header().Get("Set-Cookie"))
	}
	if err != nil {
		t.Fatal(err, reply.Body)
	}
	p.proof, p.scheduler.calls = session.Proof, 0
	return p
}

func (p *page) send(method, path, body string, headers map[string]string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(method, p.site.url.String()+path, strings.NewReader(body))
	r.Header = http.Header{"Content-Type": {"application/json"}, proofHeader: {p.proof}, "Cookie": {p.cookie.Name + "=" + p.cookie.Value}}
	for name, value := range headers {
		if r.Header.Set(name, value); name == "Host" {
			r.Host = value
		}
	}
	reply := httptest.NewRecorder()
	p.handler().ServeHTTP(reply, r)
	return reply
}

var (
	onLoopback = service.ConsoleConfig{Listen: "127.0.0.1:7480"}
	byName     = service.ConsoleConfig{Listen: "0.0.0.0:8443", Certificate: "c.pem", URL: "https://Console.test/"}
)

func TestOnlyItsOwnPageIsRelayed(t *testing.T) {
	for _, c := range []struct {
		config      service.ConsoleConfig
		name, value string
		want        int
	}{
		{onLoopback, "Sec-Fetch-Site", "same-origin", http.StatusOK},
		{onLoopback, "Origin", "http://127.0.0.1:7480", http.StatusOK},
		{onLoopback, "Host", "localhost:9000", http.StatusOK},
		{onLoopback, "Host", "[::1]:7480", http.StatusOK},
		{byName, "Host", "CONSOLE.test:443", http.StatusOK},
		{onLoopback, "Sec-Fetch-Site", "cross-site", http.StatusForbidden},
		{onLoopback, "Sec-Fetch-Site", "same-site", http.StatusForbidden},
		{onLoopback, "Origin", "http://127.0.0.1:8080", http.StatusForbidden},
		{onLoopback, "Origin", "null", http.StatusForbidden},
		{onLoopback, "Content-Type", "text/plain", http.StatusBadRequest},
		{onLoopback, "Host", "rebound.test:7480", http.StatusMisdirectedRequest},
		{onLoopback, "Host", "127.0.0.1.rebound.test:7480", http.StatusMisdirectedRequest},
		{byName, "Host", "localhost", http.StatusMisdirectedRequest},
		{byName, "Host", "console.test.rebound.test", http.StatusMisdirectedRequest},
		{onLoopback, proofHeader, "", http.StatusUnauthorized},
		{onLoopback, "Cookie", "", http.StatusUnauthorized},
	} {
		p := openPage(t, c.config)
		got := p.send(http.MethodPost, "/api/Kill", "{}", map[string]string{c.name: c.value})
		if got.Code != c.want || (p.scheduler.calls > 0) != (c.want == http.StatusOK) {
			t.Errorf("%s: %s: got %d after %d calls, want %d", c.name, c.value, got.Code, p.scheduler.calls, c.want)
		}
	}
}

func TestBadRequestsReachNoScheduler(t *testing.T) {
	p := openPage(t, onLoopback)
	for _, c := range []struct{ method, path, body, want string }{
		{http.MethodGet, "/api/Kill", "", "not found"},
		{http.MethodGet, "/views", "", "not found"},
		{http.MethodPost, "/api/Exec", "{}", "does not relay"},
		{http.MethodPost, "/api/Kill", `{"tagret": {}}`, "tagret"},
		{http.MethodPost, "/api/Kill", strings.Repeat(" ", maxBodyBytes) + "{}", "512 KiB"},
		{http.MethodPost, "/session", "token=x", "is JSON"},
		{http.MethodPost, "/session", `{"token": "x"}`, "not a token"},
		{http.MethodPost, "/session", `{"ticket": "x"}`, "has been used or has expired"},
	} {
		if got := p.send(c.method, c.path, c.body, nil); got.Code < 400 || !strings.Contains(got.Body.String(), c.want) || p.scheduler.calls > 0 {
			t.Errorf("%s %s: got %d %s, want %q", c.method, c.path, got.Code, got.Body, c.want)
		}
	}
}

func TestASessionIsHiddenFromScriptsAndEndsAtSignOut(t *testing.T) {
	for config, name := range map[service.ConsoleConfig]string{onLoopback: "firebreak-7480", byName: "__Host-firebreak-443"} {
		p := openPage(t, config)
		if c := p.cookie; c.Name != name || !c.HttpOnly || c.SameSite != http.SameSiteStrictMode || c.Secure != (config == byName) {
			t.Errorf("the cookie is %s", c)
		}
		p.send(http.MethodDelete, "/session", "", nil)
		if got := p.send(http.MethodPost, "/api/ListHalts", "{}", nil); got.Code != http.StatusUnauthorized {
			t.Errorf("after signing out: %d", got.Code)
		}
	}
}

func TestOnlyATokenThatTheSchedulerTakesSignsInOrStaysSignedIn(t *testing.T) {
	for code, want := range map[codes.Code]int{
		codes.Unauthenticated: http.StatusUnauthorized, codes.PermissionDenied: http.StatusForbidden, codes.Unavailable: http.StatusServiceUnavailable,
	} {
		p := openPage(t, onLoopback)
		p.scheduler.refusal = status.Error(code, "no")
		p.tickets.add("ticket", token.New("b"))
		for _, form := range []string{`{"token": "` + token.New("b").Reveal() + `"}`, `{"ticket": "ticket"}`} {
			if got := p.send(http.MethodPost, "/session", form, nil); got.Code != want || got.Header().Get("Set-Cookie") != "" || len(p.sessions.all) != 1 {
				t.Errorf("%s: got %d %v, and %d sessions", code, got.Code, got.Header(), len(p.sessions.all))
			}
		}
		if p.tickets.has("ticket") {
			t.Errorf("%s: a ticket works twice", code)
		}
		p.send(http.MethodPost, "/api/ListHalts", "{}", nil)
		if ended := len(p.sessions.all) == 0; ended != (code == codes.Unauthenticated) {
			t.Errorf("%s: whether the session ended: %v", code, ended)
		}
	}
}

func TestPromise17AnAnswerInTheConsoleHasOnlyItsSessionsToken(t *testing.T) {
	p := openPage(t, onLoopback)
	p.send(http.MethodPost, "/api/ApproveHold", "{}", map[string]string{"Authorization": "Bearer " + token.New("b").Reveal(), rpc.TenantHeader: "c"})
	if want := metadata.Pairs("authorization", "Bearer "+p.token.Reveal(), rpc.TenantHeader, "c"); !maps.EqualFunc(p.scheduler.last, want, slices.Equal) {
		t.Errorf("the scheduler was sent %v, want %v", p.scheduler.last, want)
	}
}

// A call that an auditor may not make changes something, and must not be cut short by a page that closes.
func TestEachRelayedCallIsOneThatOperatorsMayMake(t *testing.T) {
	for name, c := range calls {
		roles := rpc.AccessOf(c.method).GetRoles()
		if path.Base(c.method) != name || string(c.request.ProtoReflect().Descriptor().Name()) != name+"Request" || string(c.reply.ProtoReflect().Descriptor().Name()) != name+"Response" {
			t.Errorf("%s is relayed as %v", name, c)
		}
		if name != "ListTenants" && (!slices.Contains(roles, firebreakv1.Role_ROLE_OPERATOR) || c.outlasts == slices.Contains(roles, firebreakv1.Role_ROLE_AUDITOR)) {
			t.Errorf("%s is for %v, and outlasts its page: %v", name, roles, c.outlasts)
		}
	}
}

func TestEveryFileIsServedUnderThePolicyAndNamesOnlyOthers(t *testing.T) {
	p := openPage(t, onLoopback)
	references := regexp.MustCompile(`(?:from |href=|src=|@import |url\()"([^"\s]+)"`)
	err := fs.WalkDir(web, "web", func(file string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		got := p.send(http.MethodGet, strings.TrimPrefix(file, "web"), "", nil)
		if got.Code != http.StatusOK || got.Header().Get("Content-Type") == "" || !strings.Contains(got.Header().Get("Content-Security-Policy"), "default-src 'none'") {
			t.Errorf("%s: %d %v", file, got.Code, got.Header())
		}
		for _, match := range references.FindAllStringSubmatch(got.Body.String(), -1) {
			if _, err := web.ReadFile(path.Join(path.Dir(file), match[1])); err != nil {
				t.Errorf("%s names %s", file, match[1])
			}
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}
