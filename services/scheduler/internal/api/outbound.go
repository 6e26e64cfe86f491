package api

import (
	"context"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/estate"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// GetOutbound answers for a closed engagement too, whose last messages may still be on their way.
func (s *Server) GetOutbound(ctx context.Context, req *meshv1.GetOutboundRequest) (*meshv1.GetOutboundResponse, error) {
	e, err := s.Store.Engagements.Get(ctx, state.Key{req.GetTenant(), req.GetEngagement()})
	if err != nil {
		return nil, err
	}
	members, err := estate.Members(ctx, s.Store)
	if err != nil {
		return nil, err
	}
	reply := &meshv1.GetOutboundResponse{Reviewer: e.GetReviewer(), Webhooks: e.GetWebhooks()}
	for _, member := range members {
		reply.Members = append(reply.Members, member.Addr().String())
	}
	if reply.Bounds, err = s.Remit().Bounds(ctx, req.GetTenant()); err != nil {
		return nil, err
	}
	reply.Secrets, err = s.Fleet.Keys.UnsealForMonitor(ctx, e)
	return reply, err
}

func (s *Server) noteUnusableSecrets(ctx context.Context, e *firebreakv1.Engagement) {
	if e == nil || isAgent(ctx) {
		return
	}
	if secrets, err := s.Fleet.Keys.UnsealForMonitor(ctx, e); err == nil {
		e.Notices = append(e.Notices, engagement.OutboundNotices(e, secrets)...)
	}
}
