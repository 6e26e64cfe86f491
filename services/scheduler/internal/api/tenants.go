package api

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/token"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// Bootstrap makes the default tenant, and registers a platform token if one is given.
func (s *Server) Bootstrap(ctx context.Context, platformToken string) error {
	_, err := s.CreateTenant(ctx, &firebreakv1.CreateTenantRequest{Name: token.DefaultTenant})
	if err != nil && status.Code(err) != codes.AlreadyExists {
		return err
	}
	if platformToken == "" {
		return nil
	}
	t, ok := token.Parse(platformToken)
	if !ok || t.Tenant != token.DefaultTenant {
		return errors.New("the bootstrap token is not a token of the default tenant")
	}
	if _, err = s.storeToken(ctx, t, firebreakv1.Role_ROLE_PLATFORM, ""); status.Code(err) == codes.AlreadyExists {
		return nil
	}
	return err
}

func (s *Server) CreateTenant(ctx context.Context, req *firebreakv1.CreateTenantRequest) (*firebreakv1.CreateTenantResponse, error) {
	tenant := &firebreakv1.Tenant{Name: req.GetName(), CreateTime: timestamppb.Now()}
	return &firebreakv1.CreateTenantResponse{Tenant: tenant}, s.Store.Tenants.Create(ctx, state.Key{tenant.GetName()}, tenant)
}

func (s *Server) ListTenants(ctx context.Context, req *firebreakv1.ListTenantsRequest) (*firebreakv1.ListTenantsResponse, error) {
	tenants, next, err := page(ctx, s.Store.Tenants, nil, req, nil)
	return &firebreakv1.ListTenantsResponse{Tenants: tenants, NextPageToken: next}, err
}

func (s *Server) CreateToken(ctx context.Context, req *firebreakv1.CreateTokenRequest) (*firebreakv1.CreateTokenResponse, error) {
	caller := auth.From(ctx)
	switch {
	case req.GetRole() == firebreakv1.Role_ROLE_PLATFORM && !caller.IsPlatform():
		return nil, status.Error(codes.PermissionDenied, "only the platform role may make a platform token")
	case req.GetRole() == firebreakv1.Role_ROLE_PLATFORM && caller.Tenant != token.DefaultTenant:
		return nil, status.Errorf(codes.InvalidArgument, "a platform token spans tenants, so it belongs to %q", token.DefaultTenant)
	case req.GetEngagement() != "":
		e, err := s.engagement(ctx, req.GetEngagement())
		if err != nil {
			return nil, err
		}
		if engagement.Closed(e) {
			return nil, errClosed(e)
		}
	}
	t := token.New(caller.Tenant)
	stored, err := s.storeToken(ctx, t, req.GetRole(), req.GetEngagement())
	return &firebreakv1.CreateTokenResponse{Token: stored, Secret: t.Reveal()}, err
}

func (s *Server) storeToken(ctx context.Context, t token.Token, role firebreakv1.Role, engagement string) (*firebreakv1.Token, error) {
	described := &firebreakv1.Token{Id: t.ID, Tenant: t.Tenant, Role: role, Engagement: engagement, CreateTime: timestamppb.Now()}
	return described, s.Store.Tokens.Create(ctx, state.Key{t.Tenant, t.ID}, &meshv1.TokenRecord{Token: described, SecretSha256: t.Hash()})
}

// visibleToken hides platform and join tokens from the default tenant's admins.
func visibleToken(caller auth.Caller, record *meshv1.TokenRecord) bool {
	role := record.GetToken().GetRole()
	return caller.IsPlatform() || (role != firebreakv1.Role_ROLE_PLATFORM && role != firebreakv1.Role_ROLE_JOIN)
}

func (s *Server) ListTokens(ctx context.Context, req *firebreakv1.ListTokensRequest) (*firebreakv1.ListTokensResponse, error) {
	caller := auth.From(ctx)
	records, next, err := page(ctx, s.Store.Tokens, state.Key{caller.Tenant}, req, func(r *meshv1.TokenRecord) bool { return visibleToken(caller, r) })
	reply := &firebreakv1.ListTokensResponse{NextPageToken: next}
	for _, record := range records {
		reply.Tokens = append(reply.Tokens, record.GetToken())
	}
	return reply, err
}

func (s *Server) RevokeToken(ctx context.Context, req *firebreakv1.RevokeTokenRequest) (*firebreakv1.RevokeTokenResponse, error) {
	caller := auth.From(ctx)
	key := state.Key{caller.Tenant, req.GetId()}
	record, err := s.Store.Tokens.Get(ctx, key)
	if err != nil {
		return nil, err
	}
	if !visibleToken(caller, record) {
		return nil, s.Store.Tokens.NotFound(req.GetId())
	}
	return &firebreakv1.RevokeTokenResponse{}, s.Store.Tokens.Delete(ctx, key)
}
