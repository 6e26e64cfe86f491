// Package auth checks the token on each call to the public API against the roles that its method lists, holds
// tenants to their rates, and ends the calls of tokens that expire or are revoked.
package auth

import (
	"cmp"
	"context"
	"crypto/subtle"
	"crypto/x509"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/internal/token"
)

// A Caller is who made a call, and in which tenant.
type Caller struct {
	Tenant string
	Token  *firebreakv1.Token
	// Rules, for an ID token, are those that it matches.
	Rules []service.OIDCRule
}

type callerKey struct{}

// From returns the caller of a call that was admitted.
func From(ctx context.Context) Caller {
	caller, _ := ctx.Value(callerKey{}).(Caller)
	return caller
}

// IsPlatform reports whether the caller spans tenants.
func (c Caller) IsPlatform() bool { return c.Token.GetRole() == firebreakv1.Role_ROLE_PLATFORM }

// Sees reports whether an engagement in the caller's tenant exists, as far as the caller may know.
func (c Caller) Sees(engagement string) bool {
	return c.Token.GetRole() != firebreakv1.Role_ROLE_AGENT || c.Token.GetEngagement() == engagement
}

// SeesTemplate is Sees for a template.
func (c Caller) SeesTemplate(name string) bool {
	return c.Token.GetRole() != firebreakv1.Role_ROLE_AGENT || !template.IsForReplicas(name)
}

// Onward marks the mesh calls made with the result as made for the caller.
func (c Caller) Onward(ctx context.Context) context.Context {
	return rpc.OnBehalfOf(ctx, c.Tenant, c.Token.GetId())
}

var (
	errBadToken = status.Error(codes.Unauthenticated, "the token is not valid; it may have been revoked, or be for another cluster")
	errExpired  = status.Error(codes.Unauthenticated, "the token has expired; get another with `firebreak token create` or `firebreak login`")
)

// A Gate admits calls. It is safe for concurrent use.
type Gate struct {
	store   *state.Store
	issuers []*issuer

	mu     sync.Mutex
	shares map[pool]*share
	paces  map[string]*rate.Limiter // By token.
	open   map[*call]bool
}

// NewGate returns one that takes ID tokens from the given issuers too. roots may be nil, for the host's.
func NewGate(store *state.Store, issuers []service.OIDCIssuer, roots *x509.CertPool) (*Gate, error) {
	g := &Gate{store: store, shares: map[pool]*share{}, paces: map[string]*rate.Limiter{}, open: map[*call]bool{}}
	for i, config := range issuers {
		from, err := newIssuer(config, roots)
		if err != nil {
			return nil, fmt.Errorf("scheduler.oidc[%d]: %w", i, err)
		}
		g.issuers = append(g.issuers, from)
	}
	return g, nil
}

// Authorize is an rpc.Authorizer. Health checks need no token, and the mesh's own methods need a certificate instead.
func (g *Gate) Authorize(ctx context.Context, method string) (context.Context, error) {
	if rpc.IsHealth(method) {
		return ctx, nil
	}
	if strings.HasPrefix(method, "/firebreak.mesh.") {
		return rpc.AuthorizeService(ctx, method)
	}
	scheme, text, _ := strings.Cut(rpc.Header(ctx, "authorization"), " ")
	if !strings.EqualFold(scheme, "bearer") {
		return nil, status.Error(codes.Unauthenticated, `a token is required, as "authorization: Bearer TOKEN"`)
	}
	roles := rpc.AccessOf(method).GetRoles()
	presented, ours := token.Parse(text)
	signsIn := slices.Contains(roles, firebreakv1.Role_ROLE_OIDC)
	if signsIn && !ours {
		caller, err := g.identify(ctx, text)
		if err == nil {
			err = g.paceUnmetered(token.Token{ID: caller.Token.GetIssuer() + " " + caller.Token.GetSubject()})
		}
		return context.WithValue(ctx, callerKey{}, caller), err
	}
	if !ours {
		return nil, errBadToken
	}
	if err := g.refuseEarly(ctx, presented, method); err != nil {
		return nil, err
	}
	caller, err := g.authenticate(ctx, presented)
	if err != nil {
		return nil, err
	}
	if err := g.charge(ctx, caller, presented, method); err != nil {
		return nil, err
	}
	if role := caller.Token.GetRole(); !rpc.IsReflection(method) && !slices.Contains(roles, role) && (!caller.IsPlatform() || len(roles) == 0 || signsIn) {
		return nil, status.Errorf(codes.PermissionDenied, "the %s role may not call %s", RoleName(role), method[strings.LastIndexByte(method, '/')+1:])
	}
	if caller.Tenant, err = g.tenantFor(ctx, caller); err != nil {
		return nil, err
	}
	return context.WithValue(ctx, callerKey{}, caller), nil
}

// RoleName is how users spell a role.
func RoleName(role firebreakv1.Role) string {
	return strings.ToLower(strings.TrimPrefix(role.String(), "ROLE_"))
}

func (g *Gate) authenticate(ctx context.Context, presented token.Token) (Caller, error) {
	record, err := g.store.Tokens.Get(ctx, state.Key{presented.Tenant, presented.ID})
	if err != nil && !state.IsNotFound(err) {
		return Caller{}, err
	}
	if subtle.ConstantTimeCompare(record.GetSecretSha256(), presented.Hash()) != 1 {
		return Caller{}, errBadToken
	}
	if expiry := record.GetToken().GetExpireTime(); expiry != nil && !time.Now().Before(expiry.AsTime()) {
		return Caller{}, errExpired
	}
	return Caller{Tenant: presented.Tenant, Token: record.GetToken()}, nil
}

// tenantFor returns the tenant that a call works in.
func (g *Gate) tenantFor(ctx context.Context, caller Caller) (string, error) {
	name := cmp.Or(rpc.Tenant(ctx), caller.Tenant)
	if name == caller.Tenant {
		return name, nil
	}
	if !caller.IsPlatform() {
		return "", g.store.Tenants.NotFound(name)
	}
	tenant, err := g.store.Tenants.Get(ctx, state.Key{name})
	if tenant.GetPurging() {
		err = state.ErrPurging(name)
	}
	return name, err
}
