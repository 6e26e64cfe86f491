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

// CreateNetwork gives one to the client's tenant. The reply says how far the change has spread.
func (c *Client) CreateNetwork(ctx context.Context, network *firebreakv1.Network) (*firebreakv1.CreateNetworkResponse, error) {
	return c.Networks.CreateNetwork(ctx, &firebreakv1.CreateNetworkRequest{Network: network})
}

// UpdateNetwork replaces one whole.
func (c *Client) UpdateNetwork(ctx context.Context, network *firebreakv1.Network) (*firebreakv1.UpdateNetworkResponse, error) {
	return c.Networks.UpdateNetwork(ctx, &firebreakv1.UpdateNetworkRequest{Network: network})
}

// DeleteNetwork takes one from the tenant.
func (c *Client) DeleteNetwork(ctx context.Context, name string) (*firebreakv1.Spread, error) {
	reply, err := c.Networks.DeleteNetwork(ctx, &firebreakv1.DeleteNetworkRequest{Name: name})
	return reply.GetSpread(), err
}

// GetNetwork describes one of the tenant's.
func (c *Client) GetNetwork(ctx context.Context, name string) (*firebreakv1.Network, error) {
	reply, err := c.Networks.GetNetwork(ctx, &firebreakv1.GetNetworkRequest{Name: name})
	return reply.GetNetwork(), err
}

// GetPlatformRules returns what holds for every tenant.
func (c *Client) GetPlatformRules(ctx context.Context) (*firebreakv1.PlatformRules, error) {
	reply, err := c.Networks.GetPlatformRules(ctx, &firebreakv1.GetPlatformRulesRequest{})
	return reply.GetRules(), err
}

// UpdatePlatformRules adds some and removes others.
func (c *Client) UpdatePlatformRules(ctx context.Context, req *firebreakv1.UpdatePlatformRulesRequest) (*firebreakv1.UpdatePlatformRulesResponse, error) {
	return c.Networks.UpdatePlatformRules(ctx, req)
}
