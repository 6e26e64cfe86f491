package firebreak

import (
	"context"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// ListNetworks yields those that the platform has given the tenant.
func (c *Client) ListNetworks(ctx context.Context) iter.Seq2[*firebreakv1.Network, error] {
	return pages(func(token string) ([]*firebreakv1.Network, string, error) {
		reply, err := c.Networks.ListNetworks(ctx, &firebreakv1.ListNetworksRequest{PageToken: token})
		return reply.GetNetworks(), reply.GetNextPageToken(), err
	})
}

// ListProposals yields the versions of engagements that wait for the platform, without their terms. With
// allTenants, a platform token gets every tenant's.
func (c *Client) ListProposals(ctx context.Context, allTenants bool) iter.Seq2[*firebreakv1.Proposal, error] {
	return pages(func(token string) ([]*firebreakv1.Proposal, string, error) {
		reply, err := c.Engagements.ListProposals(ctx, &firebreakv1.ListProposalsRequest{AllTenants: allTenants, PageToken: token})
		return reply.GetProposals(), reply.GetNextPageToken(), err
	})
}
