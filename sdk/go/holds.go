package firebreak

import (
	"context"
	"errors"
	"io"
	"iter"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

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
	return func(yield func(*firebreakv1.Hold, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := c.Holds.WatchHolds(ctx, &firebreakv1.WatchHoldsRequest{Engagement: engagement})
		for err == nil {
			var reply *firebreakv1.WatchHoldsResponse
			if reply, err = stream.Recv(); err == nil && !yield(reply.GetHold(), nil) {
				return
			}
		}
		if !errors.Is(err, io.EOF) {
			yield(nil, err)
		}
	}
}
