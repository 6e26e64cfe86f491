package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ListProposals yields the versions of engagements that wait for the platform, without their terms. With
// allTenants, a platform token gets every tenant's.
func (c *Client) ListProposals(ctx context.Context, allTenants bool) iter.Seq2[*firebreakv1.Proposal, error] {
	return pages(func(token string) ([]*firebreakv1.Proposal, string, error) {
		reply, err := c.Engagements.ListProposals(ctx, &firebreakv1.ListProposalsRequest{AllTenants: allTenants, PageToken: token})
		return reply.GetProposals(), reply.GetNextPageToken(), err
	})
}

// GetProposal describes one, with its terms.
func (c *Client) GetProposal(ctx context.Context, id string) (*firebreakv1.Proposal, error) {
	reply, err := c.Engagements.GetProposal(ctx, &firebreakv1.GetProposalRequest{Id: id})
	return reply.GetProposal(), err
}

// ApproveProposal puts exactly that version in force. reason may be empty.
func (c *Client) ApproveProposal(ctx context.Context, id, reason string) (*firebreakv1.Engagement, error) {
	reply, err := c.Engagements.ApproveProposal(ctx, &firebreakv1.ApproveProposalRequest{Id: id, Reason: reason})
	return reply.GetEngagement(), err
}

// RejectProposal leaves the engagement as it is. Its tenant is shown the reason.
func (c *Client) RejectProposal(ctx context.Context, id, reason string) (*firebreakv1.Engagement, error) {
	reply, err := c.Engagements.RejectProposal(ctx, &firebreakv1.RejectProposalRequest{Id: id, Reason: reason})
	return reply.GetEngagement(), err
}
