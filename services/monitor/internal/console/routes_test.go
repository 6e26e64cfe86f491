package console

import (
	"context"
	"maps"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/token"
)

// Roles and tenants are the scheduler's to enforce. So each route must refuse whoever has no session, or give nothing away,
// and each call must go with the user's own token and come back with the refusal. test/consoleroutes_test.go has a real scheduler.
func TestEveryRouteHasARule(t *testing.T) {
	withNoSession := map[string]struct {
		status int
		body   string
	}{
		"GET /": {http.StatusOK, "<html"}, "POST /session": {http.StatusUnauthorized, "not a token"},
		"DELETE /session": {http.StatusOK, "{}"}, "POST /api/{call}": {http.StatusUnauthorized, "sign in"},
	}
	for pattern := range openPage(t, onLoopback).routes() {
		rule, known := withNoSession[pattern]
		if !known {
			t.Errorf("%s has no rule", pattern)
			continue
		}
		for _, name := range slices.Sorted(maps.Keys(calls)) {
			p := openPage(t, onLoopback)
			method, path, _ := strings.Cut(strings.Replace(pattern, "{call}", name, 1), " ")
			got := p.send(method, path, "{}", map[string]string{"Cookie": "", "Authorization": "Bearer " + p.token.Reveal()})
			if got.Code != rule.status || !strings.Contains(got.Body.String(), rule.body) || p.scheduler.calls > 0 {
				t.Errorf("%s %s with no session: %d %.80s, after %d calls", method, path, got.Code, got.Body, p.scheduler.calls)
			}
		}
	}
	for name := range calls {
		for code, want := range map[codes.Code]int{codes.PermissionDenied: http.StatusForbidden, codes.NotFound: http.StatusNotFound, codes.Unauthenticated: http.StatusUnauthorized} {
			p := openPage(t, onLoopback)
			p.scheduler.refusal = status.Error(code, "no")
			got := p.send(http.MethodPost, "/api/"+name, "{}", map[string]string{rpc.TenantHeader: "other"})
			if sent := metadata.Pairs("authorization", "Bearer "+p.token.Reveal(), rpc.TenantHeader, "other"); got.Code != want || !maps.EqualFunc(p.scheduler.last, sent, slices.Equal) {
				t.Errorf("%s, refused with %s: got %d, and the scheduler %v", name, code, got.Code, p.scheduler.last)
			}
			if ended := len(p.sessions.all) == 0; ended != (code == codes.Unauthenticated) {
				t.Errorf("%s, refused with %s: whether the session ended: %v", name, code, ended)
			}
		}
	}
}

func TestASessionAndALinkWorkAtAnotherMonitor(t *testing.T) {
	home, away := openPage(t, onLoopback), openPage(t, onLoopback)
	away.cookie, away.proof = home.cookie, home.proof
	want := func(p *page, method, path, body string, code int) {
		t.Helper()
		if got := p.send(method, path, body, nil); got.Code != code {
			t.Errorf("%s %s: got %d %s, want %d", method, path, got.Code, got.Body, code)
		}
	}
	want(away, http.MethodPost, "/api/ListHalts", "{}", http.StatusUnauthorized)
	away.elsewhere = home.findHere
	want(away, http.MethodPost, "/api/ListHalts", "{}", http.StatusOK)
	if got := away.scheduler.last.Get("authorization")[0]; got != "Bearer "+home.token.Reveal() {
		t.Error("it went with another token")
	}
	away.scheduler.refusal = status.Error(codes.Unauthenticated, "revoked")
	want(away, http.MethodPost, "/api/ListHalts", "{}", http.StatusUnauthorized)
	want(home, http.MethodPost, "/api/ListHalts", "{}", http.StatusUnauthorized)

	away.scheduler.refusal = nil
	home.tickets.add("ticket", token.New("a"))
	want(away, http.MethodPost, "/session", `{"ticket": "ticket"}`, http.StatusOK)
	want(home, http.MethodPost, "/session", `{"ticket": "ticket"}`, http.StatusUnauthorized)
}

// A broken scheduler is a fake that is down, has lost etcd, or is silent.
type broken struct {
	grpc.ClientConnInterface
	how string
}

func (b broken) Invoke(ctx context.Context, _ string, _, _ any, options ...grpc.CallOption) error {
	if option, ok := options[0].(grpc.PeerCallOption); ok && b.how != "down" {
		option.PeerAddr.Addr = &net.TCPAddr{}
	}
	if b.how == "silent" {
		<-ctx.Done()
		return status.FromContextError(ctx.Err()).Err()
	}
	return status.Error(codes.Unavailable, b.how)
}

func TestCallsGoOnToASchedulerThatWorksAndNoAnswerIsGivenTwice(t *testing.T) {
	for _, c := range []struct {
		how, call string
		repeated  bool
	}{
		{"down", "ListHolds", true}, {"no etcd", "ListHolds", true}, {"silent", "ListHolds", true},
		{"down", "ApproveHold", true}, {"no etcd", "ApproveHold", false}, {"no etcd", "PostMessage", false}, {"no etcd", "Kill", true},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := openPage(t, onLoopback)
			p.schedulers = &schedulers{conns: []grpc.ClientConnInterface{broken{how: c.how}, p.scheduler}, patience: readPatience}
			if got := p.send(http.MethodPost, "/api/"+c.call, "{}", nil); (got.Code == http.StatusOK) != c.repeated || (p.scheduler.calls == 1) != c.repeated {
				t.Errorf("%+v: got %d, after %d calls to the second", c, got.Code, p.scheduler.calls)
			}
			if got := p.send(http.MethodPost, "/api/ApproveHold", "{}", nil); got.Code != http.StatusOK {
				t.Errorf("%+v: the next call got %d", c, got.Code)
			}
		})
	}
}
