package firebreak

import (
	"context"
	"iter"
	"time"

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
		req := copyOf(filter)
		req.PageToken = token
		reply, err := c.Sandboxes.ListSandboxes(ctx, req)
		return reply.GetSandboxes(), reply.GetNextPageToken(), err
	})
}
