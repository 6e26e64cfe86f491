package firebreak

import (
	"context"
	"iter"
	"time"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// QueryEvents yields the events that match, the newest first unless query says otherwise.
func (c *Client) QueryEvents(ctx context.Context, query *firebreakv1.QueryEventsRequest) iter.Seq2[*firebreakv1.Event, error] {
	return c.queryEvents(ctx, query, new(uint64))
}

// queryEvents also tells how long the log was for its last page.
func (c *Client) queryEvents(ctx context.Context, query *firebreakv1.QueryEventsRequest, lastID *uint64) iter.Seq2[*firebreakv1.Event, error] {
	return pages(func(token string) ([]*firebreakv1.Event, string, error) {
		req := copyOf(query)
		req.PageToken = token
		reply, err := c.Evidence.QueryEvents(ctx, req)
		*lastID = reply.GetLastId()
		return reply.GetEvents(), reply.GetNextPageToken(), err
	})
}

// FollowEvents yields the events that match, the oldest first, and then asks for new ones twice a second until ctx ends.
func (c *Client) FollowEvents(ctx context.Context, query *firebreakv1.QueryEventsRequest) iter.Seq2[*firebreakv1.Event, error] {
	return func(yield func(*firebreakv1.Event, error) bool) {
		req := copyOf(query)
		for req.OldestFirst = true; ; {
			var lastID uint64
			for e, err := range c.queryEvents(ctx, req, &lastID) {
				if !yield(e, err) || err != nil {
					return
				}
			}
			req.AfterId = max(req.GetAfterId(), lastID)
			select {
			case <-time.After(500 * time.Millisecond):
			case <-ctx.Done():
			}
		}
	}
}

// ListDestinations yields where an engagement's traffic went or was kept from going, with a total for each VM and verdict.
func (c *Client) ListDestinations(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.Destination, error] {
	return pages(func(token string) ([]*firebreakv1.Destination, string, error) {
		reply, err := c.Evidence.ListDestinations(ctx, &firebreakv1.ListDestinationsRequest{Engagement: engagement, PageSize: 1000, PageToken: token})
		return reply.GetDestinations(), reply.GetNextPageToken(), err
	})
}

// Events yields an engagement's evidence in order. With req.Follow it goes on until ctx ends.
func (c *Client) Events(ctx context.Context, req *firebreakv1.StreamEventsRequest) iter.Seq2[*firebreakv1.Event, error] {
	return batches(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.StreamEventsResponse], error) {
		return c.Evidence.StreamEvents(ctx, req)
	}, (*firebreakv1.StreamEventsResponse).GetEvents)
}
