package firebreak

import (
	"context"
	"iter"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// CreateSandbox returns once the sandbox can run commands.
func (c *Client) CreateSandbox(ctx context.Context, req *firebreakv1.CreateSandboxRequest) (*firebreakv1.Sandbox, error) {
	reply, err := c.Sandboxes.CreateSandbox(ctx, req)
	return reply.GetSandbox(), err
}

// GetSandbox describes a sandbox.
func (c *Client) GetSandbox(ctx context.Context, id string) (*firebreakv1.Sandbox, error) {
	reply, err := c.Sandboxes.GetSandbox(ctx, &firebreakv1.GetSandboxRequest{Id: id})
	return reply.GetSandbox(), err
}

// ExtendSandbox gives a sandbox at least ttl from now.
func (c *Client) ExtendSandbox(ctx context.Context, id string, ttl time.Duration) (*firebreakv1.Sandbox, error) {
	reply, err := c.Sandboxes.ExtendSandbox(ctx, &firebreakv1.ExtendSandboxRequest{Id: id, Ttl: durationpb.New(ttl)})
	return reply.GetSandbox(), err
}

// DeleteSandbox returns once the sandbox is gone.
func (c *Client) DeleteSandbox(ctx context.Context, id string) error {
	_, err := c.Sandboxes.DeleteSandbox(ctx, &firebreakv1.DeleteSandboxRequest{Id: id})
	return err
}

// ListSandboxes yields the sandboxes that match.
func (c *Client) ListSandboxes(ctx context.Context, filter *firebreakv1.ListSandboxesRequest) iter.Seq2[*firebreakv1.Sandbox, error] {
	return pages(func(token string) ([]*firebreakv1.Sandbox, string, error) {
		req := &firebreakv1.ListSandboxesRequest{}
		proto.Merge(req, filter)
		req.PageToken = token
		reply, err := c.Sandboxes.ListSandboxes(ctx, req)
		return reply.GetSandboxes(), reply.GetNextPageToken(), err
	})
}

// ListSnapshots yields the snapshots that match.
func (c *Client) ListSnapshots(ctx context.Context, filter *firebreakv1.ListSnapshotsRequest) iter.Seq2[*firebreakv1.Snapshot, error] {
	return pages(func(token string) ([]*firebreakv1.Snapshot, string, error) {
		reply, err := c.Snapshots.ListSnapshots(ctx, &firebreakv1.ListSnapshotsRequest{Engagement: filter.GetEngagement(), Sandbox: filter.GetSandbox(), PageSize: filter.GetPageSize(), PageToken: token})
		return reply.GetSnapshots(), reply.GetNextPageToken(), err
	})
}

// ListNodes yields the cluster's hosts.
func (c *Client) ListNodes(ctx context.Context) iter.Seq2[*firebreakv1.Node, error] {
	return pages(func(token string) ([]*firebreakv1.Node, string, error) {
		reply, err := c.Cluster.ListNodes(ctx, &firebreakv1.ListNodesRequest{PageToken: token})
		return reply.GetNodes(), reply.GetNextPageToken(), err
	})
}

// ListEngagements yields the tenant's engagements.
func (c *Client) ListEngagements(ctx context.Context) iter.Seq2[*firebreakv1.Engagement, error] {
	return pages(func(token string) ([]*firebreakv1.Engagement, string, error) {
		reply, err := c.Engagements.ListEngagements(ctx, &firebreakv1.ListEngagementsRequest{PageToken: token})
		return reply.GetEngagements(), reply.GetNextPageToken(), err
	})
}

// ListTemplates yields the templates.
func (c *Client) ListTemplates(ctx context.Context) iter.Seq2[*firebreakv1.Template, error] {
	return pages(func(token string) ([]*firebreakv1.Template, string, error) {
		reply, err := c.Templates.ListTemplates(ctx, &firebreakv1.ListTemplatesRequest{PageToken: token})
		return reply.GetTemplates(), reply.GetNextPageToken(), err
	})
}

// ListTenants yields every tenant.
func (c *Client) ListTenants(ctx context.Context) iter.Seq2[*firebreakv1.Tenant, error] {
	return pages(func(token string) ([]*firebreakv1.Tenant, string, error) {
		reply, err := c.Tenants.ListTenants(ctx, &firebreakv1.ListTenantsRequest{PageToken: token})
		return reply.GetTenants(), reply.GetNextPageToken(), err
	})
}

// ListTokens yields the tenant's tokens, without their secrets.
func (c *Client) ListTokens(ctx context.Context) iter.Seq2[*firebreakv1.Token, error] {
	return pages(func(token string) ([]*firebreakv1.Token, string, error) {
		reply, err := c.Tenants.ListTokens(ctx, &firebreakv1.ListTokensRequest{PageToken: token})
		return reply.GetTokens(), reply.GetNextPageToken(), err
	})
}

// SetSecret stores the value behind a credential, or replaces it.
func (c *Client) SetSecret(ctx context.Context, name string, value []byte) (*firebreakv1.Secret, error) {
	reply, err := c.Secrets.SetSecret(ctx, &firebreakv1.SetSecretRequest{Name: name, Value: value})
	return reply.GetSecret(), err
}

// ListSecrets yields the tenant's secrets, without their values.
func (c *Client) ListSecrets(ctx context.Context) iter.Seq2[*firebreakv1.Secret, error] {
	return pages(func(token string) ([]*firebreakv1.Secret, string, error) {
		reply, err := c.Secrets.ListSecrets(ctx, &firebreakv1.ListSecretsRequest{PageToken: token})
		return reply.GetSecrets(), reply.GetNextPageToken(), err
	})
}

// DeleteSecret removes one. The credentials that use it stop working.
func (c *Client) DeleteSecret(ctx context.Context, name string) error {
	_, err := c.Secrets.DeleteSecret(ctx, &firebreakv1.DeleteSecretRequest{Name: name})
	return err
}

// Events yields an engagement's evidence in order. With req.Follow it goes on until ctx ends.
func (c *Client) Events(ctx context.Context, req *firebreakv1.StreamEventsRequest) iter.Seq2[*firebreakv1.Event, error] {
	return batches(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.StreamEventsResponse], error) {
		return c.Evidence.StreamEvents(ctx, req)
	}, (*firebreakv1.StreamEventsResponse).GetEvents)
}
