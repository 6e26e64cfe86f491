package api

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
)

func (s *Server) GetKeys(ctx context.Context, req *meshv1.GetKeysRequest) (*meshv1.GetKeysResponse, error) {
	proxy, err := rpc.Peer(ctx)
	if err != nil {
		return nil, err
	}
	if keys, err := s.keysForStaging(ctx, req); err != nil || keys.GetSignedIn() {
		return keys, err
	}
	claims, err := s.Store.Claims.All(ctx, state.Key{proxy.Instance})
	if err != nil {
		return nil, err
	}
	for _, claim := range claims {
		if claim.GetTenant() != req.GetTenant() {
			continue
		}
		sandbox, err := s.Store.Sandboxes.Get(ctx, state.Key{claim.GetTenant(), claim.GetSandbox()})
		if state.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if sandbox.GetEngagement() == req.GetEngagement() {
			return s.unseal(ctx, req)
		}
	}
	builds, err := s.Store.Builds.Names(ctx, state.Key{proxy.Instance, req.GetTenant(), req.GetEngagement()})
	if len(builds) > 0 {
		return s.unseal(ctx, req)
	}
	return nil, cmp.Or(err, status.Errorf(codes.FailedPrecondition, "the host %q has no sandbox of that engagement", proxy.Instance))
}

func (s *Server) unseal(ctx context.Context, req *meshv1.GetKeysRequest) (*meshv1.GetKeysResponse, error) {
	e, err := s.Store.Engagements.Get(ctx, state.Key{req.GetTenant(), req.GetEngagement()})
	if err != nil {
		return nil, err
	}
	return s.Fleet.Keys.Unseal(ctx, e)
}
