package api

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/token"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
)

const (
	defaultTokenTTL   = 90 * 24 * time.Hour
	defaultSessionTTL = 8 * time.Hour
	// maxTokens is for each tenant, with those that expired in the last day.
	maxTokens = 20_000
)

func (s *Server) CreateToken(ctx context.Context, req *firebreakv1.CreateTokenRequest) (*firebreakv1.CreateTokenResponse, error) {
	caller := auth.From(ctx)
	switch {
	case req.GetRole() == firebreakv1.Role_ROLE_PLATFORM && !caller.IsPlatform():
		return nil, status.Error(codes.PermissionDenied, "only the platform role may make a platform token")
	case req.GetRole() == firebreakv1.Role_ROLE_PLATFORM && caller.Tenant != token.DefaultTenant:
		return nil, status.Errorf(codes.InvalidArgument, "a platform token spans tenants, so it belongs to %q", token.DefaultTenant)
	}
	about := &firebreakv1.Token{Tenant: caller.Tenant, Role: req.GetRole(), Engagement: req.GetEngagement(), Description: req.GetDescription()}
	secret, err := s.issue(ctx, about, cmp.Or(req.GetTtl().AsDuration(), defaultTokenTTL))
	return &firebreakv1.CreateTokenResponse{Token: about, Secret: secret}, err
}

// issue makes and stores a token, fills in the rest of about, and returns the secret.
func (s *Server) issue(ctx context.Context, about *firebreakv1.Token, ttl time.Duration) (string, error) {
	if about.GetEngagement() != "" {
		e, err := s.Store.Engagements.Get(ctx, state.Key{about.GetTenant(), about.GetEngagement()})
		if err != nil {
			return "", err
		}
		if engagement.Closed(e) {
			return "", remit.ErrClosed(e)
		}
	}
	// A tenant at the limit must not keep the platform out, nor a workload that signs in again and again its people.
	most := maxTokens
	if about.GetRole() == firebreakv1.Role_ROLE_AGENT {
		most -= maxTokens / 10
	}
	if existing, err := s.Store.Tokens.Names(ctx, state.Key{about.GetTenant()}); err != nil {
		return "", err
	} else if len(existing) >= most && about.GetRole() != firebreakv1.Role_ROLE_PLATFORM {
		return "", status.Errorf(codes.ResourceExhausted, "the tenant has the limit of %d tokens; remove some with `firebreak token revoke`", most)
	}
	t := token.New(about.GetTenant())
	about.ExpireTime = timestamppb.New(time.Now().Add(ttl))
	return t.Reveal(), s.storeToken(ctx, t, about)
}

func (s *Server) storeToken(ctx context.Context, t token.Token, about *firebreakv1.Token) error {
	about.Id, about.Tenant, about.CreateTime = t.ID, t.Tenant, timestamppb.Now()
	key := state.Key{t.Tenant, t.ID}
	return s.Store.Transact(ctx, func(tx *state.Tx) error {
		if _, err := s.Store.ReadLiveTenant(tx, t.Tenant); err != nil {
			return err
		}
		if _, err := s.Store.Tokens.Read(tx, key); !state.IsNotFound(err) {
			return cmp.Or(err, status.Errorf(codes.AlreadyExists, "the token %q already exists", t.ID))
		}
		s.Store.Tokens.Write(tx, key, &meshv1.TokenRecord{Token: about, SecretSha256: t.Hash()})
		return nil
	})
}

// visibleToken hides platform and join tokens from the default tenant's admins.
func visibleToken(caller auth.Caller, record *meshv1.TokenRecord) bool {
	role := record.GetToken().GetRole()
	return record.GetToken() != nil && (caller.IsPlatform() || (role != firebreakv1.Role_ROLE_PLATFORM && role != firebreakv1.Role_ROLE_JOIN))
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
	ctx = context.WithoutCancel(ctx) // It may be the caller's own.
	if t := record.GetToken(); t.GetRole() == firebreakv1.Role_ROLE_PLATFORM && t.GetExpireTime() == nil {
		// An empty record keeps a scheduler that starts from registering it again.
		return &firebreakv1.RevokeTokenResponse{}, s.Store.Tokens.Put(ctx, key, &meshv1.TokenRecord{})
	}
	return &firebreakv1.RevokeTokenResponse{}, s.Store.Tokens.Delete(ctx, key)
}
