package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/remit"
)

// proposalsOf returns the prefix of the proposals that a caller sees: its tenant's, or for the platform with all, every tenant's.
func proposalsOf(ctx context.Context, all bool) state.Key {
	if caller := auth.From(ctx); !all || !caller.IsPlatform() {
		return state.Key{caller.Tenant}
	}
	return nil
}

func (s *Server) ListProposals(ctx context.Context, req *firebreakv1.ListProposalsRequest) (*firebreakv1.ListProposalsResponse, error) {
	list, next, err := page(ctx, s.Store.Proposals, proposalsOf(ctx, req.GetAllTenants()), req, func(p *firebreakv1.Proposal) bool {
		p.Terms = nil
		return true
	})
	return &firebreakv1.ListProposalsResponse{Proposals: list, NextPageToken: next}, err
}

func (s *Server) GetProposal(ctx context.Context, req *firebreakv1.GetProposalRequest) (*firebreakv1.GetProposalResponse, error) {
	p, err := s.Remit().Proposal(ctx, proposalsOf(ctx, true), req.GetId())
	if err != nil {
		return nil, err
	}
	s.notePlatform(ctx, p.GetTerms())
	return &firebreakv1.GetProposalResponse{Proposal: p}, nil
}

func (s *Server) ApproveProposal(ctx context.Context, req *firebreakv1.ApproveProposalRequest) (*firebreakv1.ApproveProposalResponse, error) {
	p, err := s.Remit().Proposal(ctx, proposalsOf(ctx, true), req.GetId())
	if err != nil {
		return nil, err
	}
	for _, replica := range p.GetTerms().GetReplicas() {
		// Other templates can be deleted under any engagement, and its replicas then say so.
		if name := replica.GetTemplate(); template.IsForReplicas(name) {
			if _, err := s.Store.Templates.Get(ctx, state.Key{p.GetTenant(), name}); state.IsNotFound(err) {
				return nil, status.Errorf(codes.FailedPrecondition, "the template of the replica %s is gone; have the tenant send its file again", replica.GetName())
			} else if err != nil {
				return nil, err
			}
		}
	}
	if err := s.checkNotKilled(ctx, halt.Scope{Tenant: p.GetTenant(), Engagement: p.GetEngagement()}); err != nil {
		return nil, err
	}
	c, err := s.recordChange(ctx, p.GetTerms(), func(ctx context.Context) (*remit.Change, error) {
		return s.Remit().Approve(ctx, p, auth.From(ctx).Token.GetId(), req.GetReason())
	})
	if err != nil {
		return nil, err
	}
	return &firebreakv1.ApproveProposalResponse{Engagement: s.enforce(ctx, c)}, nil
}

func (s *Server) RejectProposal(ctx context.Context, req *firebreakv1.RejectProposalRequest) (*firebreakv1.RejectProposalResponse, error) {
	p, err := s.Remit().Proposal(ctx, proposalsOf(ctx, true), req.GetId())
	if err != nil {
		return nil, err
	}
	c, err := s.recordChange(ctx, p.GetTerms(), func(ctx context.Context) (*remit.Change, error) {
		return s.Remit().Reject(ctx, p, auth.From(ctx).Token.GetId(), req.GetReason())
	})
	if err != nil {
		return nil, err
	}
	return &firebreakv1.RejectProposalResponse{Engagement: s.enforce(ctx, c)}, nil
}

// notePlatform adds to a reply what follows from the platform's networks, rules and approvals. An agent is told
// what it cannot reach by its denials.
func (s *Server) notePlatform(ctx context.Context, e *firebreakv1.Engagement) {
	if e == nil || isAgent(ctx) {
		return
	}
	e.Notices = append(e.Notices, engagement.PlatformNotices(e)...)
	rules, err := s.Remit().Rules(ctx)
	if e.SourceAddresses = engagement.SourceAddresses(e, rules); err != nil {
		e.Notices = append(e.Notices, "the platform's own source addresses could not be read, so the list may be short")
	}
}

// hidePlatform takes from an agent's copy of an engagement what tells of its tenant's other business.
func hidePlatform(ctx context.Context, engagements ...*firebreakv1.Engagement) {
	for _, e := range engagements {
		if e != nil && isAgent(ctx) {
			e.Networks, e.OtherNetworks, e.Forbidden, e.Approval = nil, nil, nil, nil
		}
	}
}
