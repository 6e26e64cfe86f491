package api

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/ids"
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
	first := &firebreakv1.Token{Role: firebreakv1.Role_ROLE_PLATFORM, Description: "the cluster's first token"}
	if err = s.storeToken(ctx, t, first); status.Code(err) == codes.AlreadyExists {
		return nil
	}
	return err
}

func (s *Server) CreateTenant(ctx context.Context, req *firebreakv1.CreateTenantRequest) (*firebreakv1.CreateTenantResponse, error) {
	tenant, key := &firebreakv1.Tenant{Name: req.GetName(), CreateTime: timestamppb.Now()}, state.Key{req.GetName()}
	return &firebreakv1.CreateTenantResponse{Tenant: tenant}, s.Store.Transact(ctx, func(tx *state.Tx) error {
		if _, err := s.Store.Tenants.Read(tx, key); !state.IsNotFound(err) {
			return cmp.Or(err, status.Errorf(codes.AlreadyExists, "the tenant %q already exists", req.GetName()))
		}
		// A host that has been away may still have the old one's events.
		if _, err := s.Store.Purged.Read(tx, key); !state.IsNotFound(err) {
			return cmp.Or(err, status.Errorf(codes.AlreadyExists, "a tenant named %q has been purged, and its name cannot be used again", req.GetName()))
		}
		s.Store.Tenants.Write(tx, key, tenant)
		return nil
	})
}

func (s *Server) ListTenants(ctx context.Context, req *firebreakv1.ListTenantsRequest) (*firebreakv1.ListTenantsResponse, error) {
	tenants, next, err := page(ctx, s.Store.Tenants, nil, req, nil)
	return &firebreakv1.ListTenantsResponse{Tenants: tenants, NextPageToken: next}, err
}

func (s *Server) GetTenant(ctx context.Context, _ *firebreakv1.GetTenantRequest) (*firebreakv1.GetTenantResponse, error) {
	tenant, err := s.Store.Tenants.Get(ctx, state.Key{auth.From(ctx).Tenant})
	return &firebreakv1.GetTenantResponse{Tenant: tenant}, err
}

func (s *Server) UpdateTenant(ctx context.Context, req *firebreakv1.UpdateTenantRequest) (*firebreakv1.UpdateTenantResponse, error) {
	from := req.GetTenant()
	if !ids.IsName(from.GetName()) {
		return nil, status.Errorf(codes.InvalidArgument, "tenant.name: %.80q is not a tenant's name", from.GetName())
	}
	tenant, err := s.Store.Tenants.Update(ctx, state.Key{from.GetName()}, func(to *firebreakv1.Tenant) error {
		if to.GetPurging() {
			return state.ErrPurging(to.GetName())
		}
		for _, path := range req.GetUpdateMask().GetPaths() {
			if err := copyTerm(to, from, path); err != nil {
				return err
			}
		}
		return nil
	})
	return &firebreakv1.UpdateTenantResponse{Tenant: tenant}, err
}

func copyTerm(to, from *firebreakv1.Tenant, path string) error {
	quota := from.GetQuota().ProtoReflect()
	name, ofQuota := strings.CutPrefix(path, "quota.")
	switch field := quota.Descriptor().Fields().ByName(protoreflect.Name(name)); {
	case path == "node_labels":
		to.NodeLabels = from.GetNodeLabels()
	case path == "scope_approval":
		to.ScopeApproval = from.GetScopeApproval()
	case path == "quota":
		to.Quota = from.GetQuota()
	case ofQuota && field != nil:
		to.Quota = cmp.Or(to.GetQuota(), &firebreakv1.Quota{})
		to.GetQuota().ProtoReflect().Set(field, quota.Get(field))
	default:
		return status.Errorf(codes.InvalidArgument, "update_mask: %.80q is not node_labels, scope_approval, quota or a field of that", path)
	}
	return nil
}

func (s *Server) PurgeTenant(ctx context.Context, req *firebreakv1.PurgeTenantRequest) (*firebreakv1.PurgeTenantResponse, error) {
	if req.GetName() == token.DefaultTenant {
		return nil, status.Errorf(codes.InvalidArgument, "the tenant %q has the platform's own tokens, and cannot be purged", token.DefaultTenant)
	}
	return &firebreakv1.PurgeTenantResponse{}, s.Fleet.Purge(ctx, req.GetName(), auth.From(ctx).Token.GetId())
}

func (s *Server) GetUsage(ctx context.Context, req *firebreakv1.GetUsageRequest) (*firebreakv1.GetUsageResponse, error) {
	total, each, err := s.Fleet.Usage(ctx, auth.From(ctx).Tenant)
	each = slices.DeleteFunc(each, func(u *firebreakv1.Usage) bool { return u.GetEngagement() <= req.GetPageToken() })
	reply := &firebreakv1.GetUsageResponse{Total: total, Engagements: each}
	if size := int(cmp.Or(req.GetPageSize(), defaultPageSize)); len(each) > size {
		reply.Engagements, reply.NextPageToken = each[:size], each[size-1].GetEngagement()
	}
	return reply, err
}
