// Package auth checks the token on each call to the public API against the roles that its method lists.
package auth

import (
	"context"
	"crypto/subtle"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/internal/token"
)

// A Caller is who made a call, and in which tenant.
type Caller struct {
	Tenant string
	Token  *firebreakv1.Token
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

var errBadToken = status.Error(codes.Unauthenticated, "the token is not valid; it may have been revoked, or be for another cluster")

// Authorizer admits calls by their tokens. Health checks need none, and the mesh's own methods need a
// certificate instead.
func Authorizer(store *state.Store) rpc.Authorizer {
	return func(ctx context.Context, method string) (context.Context, error) {
		if rpc.IsHealth(method) {
			return ctx, nil
		}
		if strings.HasPrefix(method, "/firebreak.mesh.") {
			return rpc.AuthorizeService(ctx, method)
		}
		caller, err := authenticate(ctx, store)
		if err != nil {
			return nil, err
		}
		roles, role := rpc.AccessOf(method).GetRoles(), caller.Token.GetRole()
		if !rpc.IsReflection(method) && !slices.Contains(roles, role) && (!caller.IsPlatform() || len(roles) == 0) {
			name := strings.ToLower(strings.TrimPrefix(role.String(), "ROLE_"))
			return nil, status.Errorf(codes.PermissionDenied, "the %s role may not call %s", name, method[strings.LastIndexByte(method, '/')+1:])
		}
		if tenant := rpc.Tenant(ctx); tenant != "" && tenant != caller.Tenant {
			if !caller.IsPlatform() {
				return nil, store.Tenants.NotFound(tenant)
			}
			if _, err := store.Tenants.Get(ctx, state.Key{tenant}); err != nil {
				return nil, err
			}
			caller.Tenant = tenant
		}
		return context.WithValue(ctx, callerKey{}, caller), nil
	}
}

func authenticate(ctx context.Context, store *state.Store) (Caller, error) {
	scheme, text, _ := strings.Cut(rpc.Header(ctx, "authorization"), " ")
	if !strings.EqualFold(scheme, "bearer") {
		return Caller{}, status.Error(codes.Unauthenticated, `a token is required, as "authorization: Bearer TOKEN"`)
	}
	presented, ok := token.Parse(text)
	if !ok {
		return Caller{}, errBadToken
	}
	record, err := store.Tokens.Get(ctx, state.Key{presented.Tenant, presented.ID})
	if err != nil && !state.IsNotFound(err) {
		return Caller{}, err
	}
	if subtle.ConstantTimeCompare(record.GetSecretSha256(), presented.Hash()) != 1 {
		return Caller{}, errBadToken
	}
	return Caller{Tenant: presented.Tenant, Token: record.GetToken()}, nil
}
