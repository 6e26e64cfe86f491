package firebreak

import (
	"context"
	"iter"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// CordonNode keeps new sandboxes off a host, or with false lets them on again.
func (c *Client) CordonNode(ctx context.Context, name string, cordoned bool) (*firebreakv1.Node, error) {
	reply, err := c.Cluster.CordonNode(ctx, &firebreakv1.CordonNodeRequest{Name: name, Cordoned: cordoned})
	return reply.GetNode(), err
}

// DrainNode cordons a host, and yields where each of its persistent sandboxes and snapshots has gone. One that
// could not go has a Failure, and is no error. Nothing happens until the loop starts.
func (c *Client) DrainNode(ctx context.Context, req *firebreakv1.DrainNodeRequest) iter.Seq2[*firebreakv1.DrainNodeResponse, error] {
	return replies(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.DrainNodeResponse], error) {
		return c.Cluster.DrainNode(ctx, req)
	})
}

// RemoveNode forgets a host that is down for good.
func (c *Client) RemoveNode(ctx context.Context, name string) error {
	_, err := c.Cluster.RemoveNode(ctx, &firebreakv1.RemoveNodeRequest{Name: name})
	return err
}

// CreateJoinToken returns the secret with which one host can join, once.
func (c *Client) CreateJoinToken(ctx context.Context, req *firebreakv1.CreateJoinTokenRequest) (*firebreakv1.CreateJoinTokenResponse, error) {
	return c.Cluster.CreateJoinToken(ctx, req)
}

// JoinNode spends a join token on a host's certificates. Connect with the part of the secret before its last dot.
func (c *Client) JoinNode(ctx context.Context, req *firebreakv1.JoinNodeRequest) (*firebreakv1.JoinNodeResponse, error) {
	return c.Cluster.JoinNode(ctx, req)
}

// ReadDecoys says what has reached the decoys of a self-test's sealed engagement.
func (c *Client) ReadDecoys(ctx context.Context, req *firebreakv1.ReadDecoysRequest) (*firebreakv1.ReadDecoysResponse, error) {
	return c.Decoys.ReadDecoys(ctx, req)
}

// ListNodes yields the cluster's hosts.
func (c *Client) ListNodes(ctx context.Context) iter.Seq2[*firebreakv1.Node, error] {
	return pages(func(token string) ([]*firebreakv1.Node, string, error) {
		reply, err := c.Cluster.ListNodes(ctx, &firebreakv1.ListNodesRequest{PageToken: token})
		return reply.GetNodes(), reply.GetNextPageToken(), err
	})
}
