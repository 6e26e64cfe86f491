package api

import (
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
)

// Remit returns what keeps engagements within the platform's networks, rules and approvals.
func (s *Server) Remit() remit.Keeper { return remit.Keeper{Store: s.Store, Hosts: s.Fleet} }

func (s *Server) CreateNetwork(ctx context.Context, req *firebreakv1.CreateNetworkRequest) (*firebreakv1.CreateNetworkResponse, error) {
	caller := auth.From(ctx)
	n, spread, err := s.Remit().PutNetwork(ctx, caller.Tenant, req.GetNetwork(), false, caller.Token.GetId())
	return &firebreakv1.CreateNetworkResponse{Network: n, Spread: spread}, err
}

func (s *Server) UpdateNetwork(ctx context.Context, req *firebreakv1.UpdateNetworkRequest) (*firebreakv1.UpdateNetworkResponse, error) {
	caller := auth.From(ctx)
	n, spread, err := s.Remit().PutNetwork(ctx, caller.Tenant, req.GetNetwork(), true, caller.Token.GetId())
	return &firebreakv1.UpdateNetworkResponse{Network: n, Spread: spread}, err
}

func (s *Server) DeleteNetwork(ctx context.Context, req *firebreakv1.DeleteNetworkRequest) (*firebreakv1.DeleteNetworkResponse, error) {
	caller := auth.From(ctx)
	spread, err := s.Remit().DeleteNetwork(ctx, caller.Tenant, req.GetName(), caller.Token.GetId())
	return &firebreakv1.DeleteNetworkResponse{Spread: spread}, err
}

func (s *Server) GetNetwork(ctx context.Context, req *firebreakv1.GetNetworkRequest) (*firebreakv1.GetNetworkResponse, error) {
	n, err := s.Store.Networks.Get(ctx, state.Key{auth.From(ctx).Tenant, req.GetName()})
	return &firebreakv1.GetNetworkResponse{Network: n}, err
}

func (s *Server) ListNetworks(ctx context.Context, req *firebreakv1.ListNetworksRequest) (*firebreakv1.ListNetworksResponse, error) {
	networks, next, err := page(ctx, s.Store.Networks, state.Key{auth.From(ctx).Tenant}, req, nil)
	return &firebreakv1.ListNetworksResponse{Networks: networks, NextPageToken: next}, err
}

func (s *Server) GetPlatformRules(ctx context.Context, _ *firebreakv1.GetPlatformRulesRequest) (*firebreakv1.GetPlatformRulesResponse, error) {
	rules, err := s.Remit().Rules(ctx)
	return &firebreakv1.GetPlatformRulesResponse{Rules: rules}, err
}

func (s *Server) UpdatePlatformRules(ctx context.Context, req *firebreakv1.UpdatePlatformRulesRequest) (*firebreakv1.UpdatePlatformRulesResponse, error) {
	rules, spread, err := s.Remit().UpdateRules(ctx, req, auth.From(ctx).Token.GetId())
	return &firebreakv1.UpdatePlatformRulesResponse{Rules: rules, Spread: spread}, err
}
