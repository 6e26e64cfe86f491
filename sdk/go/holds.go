package firebreak

import (
	"context"
	"iter"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// responsePoll is how often AwaitResponse looks.
const responsePoll = 100 * time.Millisecond

// ListHolds yields an engagement's pending holds, oldest first, and with filter.All the others too.
func (c *Client) ListHolds(ctx context.Context, filter *firebreakv1.ListHoldsRequest) iter.Seq2[*firebreakv1.Hold, error] {
	return pages(func(token string) ([]*firebreakv1.Hold, string, error) {
		reply, err := c.Holds.ListHolds(ctx, &firebreakv1.ListHoldsRequest{Engagement: filter.GetEngagement(), All: filter.GetAll(), PageSize: filter.GetPageSize(), PageToken: token})
		return reply.GetHolds(), reply.GetNextPageToken(), err
	})
}

// GetHold describes a hold, with its request and any response.
func (c *Client) GetHold(ctx context.Context, id string) (*firebreakv1.Hold, error) {
	reply, err := c.Holds.GetHold(ctx, &firebreakv1.GetHoldRequest{Id: id})
	return reply.GetHold(), err
}

// WatchHolds yields each pending hold of an engagement, and then each hold whenever it changes, until
// ctx ends. An error is the last thing that it yields.
func (c *Client) WatchHolds(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.Hold, error] {
	return batches(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.WatchHoldsResponse], error) {
		return c.Holds.WatchHolds(ctx, &firebreakv1.WatchHoldsRequest{Engagement: engagement})
	}, func(reply *firebreakv1.WatchHoldsResponse) []*firebreakv1.Hold {
		return []*firebreakv1.Hold{reply.GetHold()}
	})
}

// ApproveHold releases the request that a hold shows. A match, a count or a duration makes a grant too.
func (c *Client) ApproveHold(ctx context.Context, req *firebreakv1.ApproveHoldRequest) (*firebreakv1.Hold, error) {
	reply, err := c.Holds.ApproveHold(ctx, req)
	return reply.GetHold(), err
}

// DenyHold refuses every request that waits in a hold. The sandbox is told the note.
func (c *Client) DenyHold(ctx context.Context, id, note string) (*firebreakv1.Hold, error) {
	reply, err := c.Holds.DenyHold(ctx, &firebreakv1.DenyHoldRequest{Id: id, Note: note})
	return reply.GetHold(), err
}

// AwaitResponse returns an approved hold once it has a response or a failure, and any other at once.
// Give ctx a deadline: a proxy that dies leaves neither.
func (c *Client) AwaitResponse(ctx context.Context, id string) (*firebreakv1.Hold, error) {
	for {
		h, err := c.GetHold(ctx, id)
		if h.GetState() != firebreakv1.HoldState_HOLD_STATE_APPROVED || h.GetStatus() != 0 || len(h.GetResponse()) > 0 || h.GetFailure() != "" {
			return h, err
		}
		if !wait.Sleep(ctx, responsePoll) {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

// ListGrants yields an engagement's grants whose time is not over: those in its file, then those from approvals.
func (c *Client) ListGrants(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.Grant, error] {
	return pages(func(string) ([]*firebreakv1.Grant, string, error) {
		reply, err := c.Holds.ListGrants(ctx, &firebreakv1.ListGrantsRequest{Engagement: engagement})
		return reply.GetGrants(), "", err
	})
}

// RevokeGrant ends a grant that came with an approval.
func (c *Client) RevokeGrant(ctx context.Context, engagement, id string) error {
	_, err := c.Holds.RevokeGrant(ctx, &firebreakv1.RevokeGrantRequest{Engagement: engagement, Id: id})
	return err
}
