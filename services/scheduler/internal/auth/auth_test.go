package auth

import (
	"context"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"maps"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab/idp"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/token"
)

var check = testenv.Check

const (
	getSandbox = firebreakv1.SandboxService_GetSandbox_FullMethodName
	signIn     = firebreakv1.TenantService_SignIn_FullMethodName
)

func newGate(t *testing.T, store *state.Store) *Gate {
	t.Helper()
	g, err := NewGate(store, nil, nil)
	check(t, err)
	go g.Run(t.Context())
	return g
}

func newToken(t *testing.T, store *state.Store, tenant *firebreakv1.Tenant, role firebreakv1.Role, ttl time.Duration) token.Token {
	t.Helper()
	made := token.New(tenant.GetName())
	about := &firebreakv1.Token{Id: made.ID, Tenant: made.Tenant, Role: role, ExpireTime: timestamppb.New(time.Now().Add(ttl))}
	check(t, store.Tenants.Put(t.Context(), state.Key{made.Tenant}, tenant))
	check(t, store.Tokens.Put(t.Context(), state.Key{made.Tenant, made.ID}, &meshv1.TokenRecord{Token: about, SecretSha256: made.Hash()}))
	return made
}

func admit(t *testing.T, g *Gate, secret, method string) (context.Context, error) {
	return g.Authorize(metadata.NewIncomingContext(t.Context(), metadata.Pairs("authorization", "Bearer "+secret)), method)
}

// An endless stream always has a message. It is a fake, since only the interceptor is under test.
type endless struct {
	grpc.ServerStream
	context func() context.Context
}

func (e endless) Context() context.Context { return e.context() }
func (endless) RecvMsg(any) error          { time.Sleep(10 * time.Millisecond); return nil }

func TestCallsEndWithTheirToken(t *testing.T) {
	store := statetest.Store(t)
	g, acme := newGate(t, store), &firebreakv1.Tenant{Name: "acme"}
	open := func(made token.Token) <-chan error {
		ctx, err := admit(t, g, made.Reveal(), getSandbox)
		check(t, err)
		ended, stream := make(chan error, 3), endless{context: func() context.Context { return ctx }}
		go func() {
			_, err := g.Unary(ctx, nil, nil, func(ctx context.Context, _ any) (any, error) { <-ctx.Done(); return nil, ctx.Err() })
			ended <- err
		}()
		go func() {
			ended <- g.Stream(nil, stream, nil, func(_ any, s grpc.ServerStream) error { <-s.Context().Done(); return nil })
		}()
		go func() { // An upload, which never looks at its context.
			ended <- g.Stream(nil, stream, nil, func(_ any, s grpc.ServerStream) (err error) {
				for err == nil && t.Context().Err() == nil {
					err = s.RecvMsg(nil)
				}
				return err
			})
		}()
		return ended
	}
	admin := firebreakv1.Role_ROLE_ADMIN
	kept, revoked, emptied := newToken(t, store, acme, admin, time.Hour), newToken(t, store, acme, admin, time.Hour), newToken(t, store, acme, admin, time.Hour)
	goesOn, calls := open(kept), map[token.Token]<-chan error{revoked: open(revoked), emptied: open(emptied)}
	brief := newToken(t, store, acme, admin, 3*time.Second)
	calls[brief] = open(brief)
	check(t, store.Tokens.Delete(t.Context(), state.Key{"acme", revoked.ID}))
	check(t, store.Tokens.Put(t.Context(), state.Key{"acme", emptied.ID}, &meshv1.TokenRecord{}))
	for made, want := range map[token.Token]error{revoked: errBadToken, emptied: errBadToken, brief: errExpired} {
		for range 3 {
			select {
			case err := <-calls[made]:
				if !errors.Is(err, want) {
					t.Errorf("an open call ended with %v, want %v", err, want)
				}
			case <-time.After(time.Minute):
				t.Fatalf("an open call did not end with %v", want)
			}
		}
		if _, err := admit(t, g, made.Reveal(), getSandbox); !errors.Is(err, want) {
			t.Errorf("a later call: got %v, want %v", err, want)
		}
	}
	if len(goesOn) > 0 {
		t.Errorf("another token's call ended with %v", <-goesOn)
	}
}

func TestARateHoldsOnAllSchedulersTogether(t *testing.T) {
	const limit = 20
	store := statetest.Store(t)
	gates := []*Gate{newGate(t, store), newGate(t, store), newGate(t, store)}
	acme := &firebreakv1.Tenant{Name: "acme", Quota: &firebreakv1.Quota{CallsPerSecond: limit}}
	flooder, operator := newToken(t, store, acme, firebreakv1.Role_ROLE_AGENT, time.Hour), newToken(t, store, acme, firebreakv1.Role_ROLE_OPERATOR, time.Hour)
	other := newToken(t, store, &firebreakv1.Tenant{Name: "other"}, firebreakv1.Role_ROLE_ADMIN, time.Hour)

	var admitted, refused atomic.Int64
	var flood sync.WaitGroup
	began := time.Now()
	for i := range 12 {
		flood.Go(func() {
			for ; time.Since(began) < 2*time.Second || (refused.Load() == 0 && time.Since(began) < time.Minute); time.Sleep(time.Millisecond) {
				switch _, err := admit(t, gates[i%3], flooder.Reveal(), getSandbox); {
				case err == nil:
					admitted.Add(1)
				case status.Code(err) == codes.ResourceExhausted && len(status.Convert(err).Details()) == 1:
					if refused.Add(1) > limit/4 {
						continue
					}
					_, pauseErr := admit(t, gates[i%3], operator.Reveal(), firebreakv1.HaltService_Pause_FullMethodName)
					_, otherErr := admit(t, gates[i%3], other.Reveal(), getSandbox)
					_, personErr := admit(t, gates[i%3], operator.Reveal(), getSandbox)
					if pauseErr != nil || otherErr != nil || personErr != nil {
						t.Errorf("during a flood, a pause: %v; another tenant: %v; a person: %v", pauseErr, otherErr, personErr)
					}
				default:
					t.Error(err)
				}
			}
		})
	}
	flood.Wait()
	if seconds := time.Now().Unix() - began.Unix() + 1; admitted.Load() > limit*seconds || admitted.Load() < limit/2 || refused.Load() == 0 {
		t.Errorf("%d calls were admitted and %d refused in %d seconds", admitted.Load(), refused.Load(), seconds)
	}
	if most := 5 * 12 * int64(time.Since(began)/refusalDelay); refused.Load() > most {
		t.Errorf("callers that tried again at once were refused %d times, want at most %d", refused.Load(), most)
	}

	// Nobody can spend a tenant's rate, or learn of it, by naming it.
	guess := flooder.Reveal()[:len(flooder.Reveal())-26] + strings.Repeat("A", 26)
	for range 2 * limit {
		if _, err := admit(t, gates[0], guess, getSandbox); !errors.Is(err, errBadToken) {
			t.Fatalf("a wrong secret: %v", err)
		}
	}
}

func TestTheFreeCallsAreBoundedForEachToken(t *testing.T) {
	g, flooder := newGate(t, statetest.Store(t)), token.New("acme")
	operator, pause := Caller{Token: &firebreakv1.Token{Role: firebreakv1.Role_ROLE_OPERATOR}}, firebreakv1.HaltService_Pause_FullMethodName
	calls := 0
	for calls < 10*unmeteredBurst && g.charge(t.Context(), operator, flooder, pause) == nil {
		calls++
	}
	if calls < unmeteredBurst || calls == 10*unmeteredBurst {
		t.Errorf("%d were admitted", calls)
	}
	check(t, g.charge(t.Context(), operator, token.New("acme"), pause))
}

func TestOnlyAGoodIDTokenThatARuleMatchesSignsIn(t *testing.T) {
	provider := idp.New("")
	server := httptest.NewUnstartedServer(provider)
	provider.URL = "https://" + server.Listener.Addr().String()
	server.StartTLS()
	defer server.Close()
	roots := x509.NewCertPool()
	roots.AddCert(server.Certificate())
	store := statetest.Store(t)
	config := []service.OIDCIssuer{{Issuer: provider.URL, Audience: "firebreak", Rules: []service.OIDCRule{
		{Claims: map[string]string{"groups": "ops", "team": "red"}, Tenant: "acme", Role: "operator"},
		{Claims: map[string]string{"email": "owner@acme.test"}, Tenant: "acme", Role: "admin"},
	}}}
	g, err := NewGate(store, config, roots)
	check(t, err)

	type claims = map[string]any
	good := claims{"groups": []string{"all", "ops"}, "team": "red"}
	with := func(name string, value any) string {
		changed := maps.Clone(good)
		changed[name] = value
		return provider.Token(changed)
	}
	parts := strings.Split(provider.Token(good), ".")
	platform := newToken(t, store, &firebreakv1.Tenant{Name: token.DefaultTenant}, firebreakv1.Role_ROLE_PLATFORM, time.Hour)
	for name, c := range map[string]struct {
		token string
		code  codes.Code
		role  string
	}{
		"a group":             {provider.Token(good), codes.OK, "operator"},
		"a verified address":  {provider.Token(claims{"email": "owner@acme.test", "email_verified": true}), codes.OK, "admin"},
		"an unverified one":   {provider.Token(claims{"email": "owner@acme.test"}), codes.PermissionDenied, ""},
		"one claim of two":    {with("team", "blue"), codes.PermissionDenied, ""},
		"a longer group":      {with("groups", "devops"), codes.PermissionDenied, ""},
		"no subject":          {with("sub", ""), codes.PermissionDenied, ""},
		"another audience":    {with("aud", "wiki"), codes.Unauthenticated, ""},
		"another issuer":      {with("iss", "https://other.test"), codes.Unauthenticated, ""},
		"expired":             {with("exp", time.Now().Add(-time.Minute).Unix()), codes.Unauthenticated, ""},
		"not valid yet":       {with("nbf", time.Now().Add(time.Hour).Unix()), codes.Unauthenticated, ""},
		"another key":         {idp.New(provider.URL).Token(good), codes.Unauthenticated, ""},
		"no signature":        {base64.RawURLEncoding.EncodeToString([]byte(`{"alg":"none"}`)) + "." + parts[1] + ".", codes.Unauthenticated, ""},
		"not a token":         {"x", codes.Unauthenticated, ""},
		"one of the platform": {platform.Reveal(), codes.PermissionDenied, ""},
	} {
		ctx, err := admit(t, g, c.token, signIn)
		if status.Code(err) != c.code || (err == nil && (len(From(ctx).Rules) != 1 || From(ctx).Rules[0].Role != c.role)) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := admit(t, g, provider.Token(good), getSandbox); !errors.Is(err, errBadToken) {
		t.Errorf("an ID token on another method: %v", err)
	}
	provider.Rotate()
	_, err = admit(t, g, provider.Token(good), signIn)
	check(t, err)

	untrusting, err := NewGate(store, config, x509.NewCertPool())
	check(t, err)
	if _, err := admit(t, untrusting, provider.Token(good), signIn); status.Code(err) != codes.Unavailable {
		t.Errorf("with an issuer whose certificate is not trusted: %v", err)
	}
}

func TestMistakesInAnIssuerAreNamed(t *testing.T) {
	for want, change := range map[string]func(*service.OIDCIssuer){
		"https URL":           func(i *service.OIDCIssuer) { i.Issuer = "http://id.test" },
		"audience":            func(i *service.OIDCIssuer) { i.Audience = "" },
		"rules[0]: claims":    func(i *service.OIDCIssuer) { i.Rules[0].Claims = nil },
		"rules[0]: role":      func(i *service.OIDCIssuer) { i.Rules[0].Role = "join" },
		"rules[0]: tenant":    func(i *service.OIDCIssuer) { i.Rules[0].Tenant = "a/b" },
		"spans tenants":       func(i *service.OIDCIssuer) { i.Rules[0].Role = "platform" },
		"needs an engagement": func(i *service.OIDCIssuer) { i.Rules[0].Role = "agent" },
		"ttl":                 func(i *service.OIDCIssuer) { i.Rules[0].TTL = 1000 * time.Hour },
		"missing.pem":         func(i *service.OIDCIssuer) { i.CAFile = "missing.pem" },
	} {
		config := service.OIDCIssuer{Issuer: "https://id.test", Audience: "a", Rules: []service.OIDCRule{{Claims: map[string]string{"sub": "x"}, Tenant: "acme", Role: "admin"}}}
		change(&config)
		if _, err := NewGate(nil, []service.OIDCIssuer{config}, nil); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "scheduler.oidc[0]") {
			t.Errorf("got %v, want an error about %s", err, want)
		}
	}
}
