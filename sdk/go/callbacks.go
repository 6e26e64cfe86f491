package firebreak

import (
	"context"
	"iter"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// MintCallbackName makes a name at which the listener records whatever a target sends.
func (c *Client) MintCallbackName(ctx context.Context, req *firebreakv1.CreateCallbackNameRequest) (*firebreakv1.CallbackName, error) {
	reply, err := c.Listener.CreateCallbackName(ctx, req)
	return reply.GetName(), err
}

// ListCallbackNames yields an engagement's, by id.
func (c *Client) ListCallbackNames(ctx context.Context, engagement string) iter.Seq2[*firebreakv1.CallbackName, error] {
	return pages(func(token string) ([]*firebreakv1.CallbackName, string, error) {
		reply, err := c.Listener.ListCallbackNames(ctx, &firebreakv1.ListCallbackNamesRequest{Engagement: engagement, PageToken: token})
		return reply.GetNames(), reply.GetNextPageToken(), err
	})
}

// SetCallbackResponse replaces what a name answers. A nil response is the default one.
func (c *Client) SetCallbackResponse(ctx context.Context, engagement, name string, response *firebreakv1.CallbackResponse) (*firebreakv1.CallbackName, error) {
	reply, err := c.Listener.SetCallbackResponse(ctx, &firebreakv1.SetCallbackResponseRequest{Engagement: engagement, Name: name, Response: response})
	return reply.GetName(), err
}

// DeleteCallbackName frees its port too. Its callbacks stay.
func (c *Client) DeleteCallbackName(ctx context.Context, engagement, name string) error {
	_, err := c.Listener.DeleteCallbackName(ctx, &firebreakv1.DeleteCallbackNameRequest{Engagement: engagement, Name: name})
	return err
}

// ReadCallbacks returns one page of those after req.AfterId. With req.Wait it waits so long for the first.
func (c *Client) ReadCallbacks(ctx context.Context, req *firebreakv1.ReadCallbacksRequest) (*firebreakv1.ReadCallbacksResponse, error) {
	return c.Listener.ReadCallbacks(ctx, req)
}

// Callbacks yields every page of them. With req.Wait it waits so long for the first.
func (c *Client) Callbacks(ctx context.Context, req *firebreakv1.ReadCallbacksRequest) iter.Seq2[*firebreakv1.Callback, error] {
	return func(yield func(*firebreakv1.Callback, error) bool) {
		for req := copyOf(req); ; {
			page, err := c.ReadCallbacks(ctx, req)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, callback := range page.GetCallbacks() {
				if !yield(callback, nil) {
					return
				}
			}
			if !page.GetMore() {
				return
			}
			req.AfterId, req.Wait = page.GetCursor(), nil
		}
	}
}

// FollowCallbacks yields those after req.AfterId and then each new one, until ctx ends or the
// engagement stops. An error is the last thing that it yields: go on from the last id to miss none.
func (c *Client) FollowCallbacks(ctx context.Context, req *firebreakv1.StreamCallbacksRequest) iter.Seq2[*firebreakv1.Callback, error] {
	return batches(ctx, func(ctx context.Context) (grpc.ServerStreamingClient[firebreakv1.StreamCallbacksResponse], error) {
		return c.Listener.StreamCallbacks(ctx, req)
	}, (*firebreakv1.StreamCallbacksResponse).GetCallbacks)
}
