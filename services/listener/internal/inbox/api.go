package inbox

import (
	"cmp"
	"context"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// An API serves CallbackService to the scheduler, which has checked each caller.
type API struct {
	firebreakv1.UnimplementedCallbackServiceServer

	Inbox       *Inbox
	Engagements *standing.Registry
}

type request interface{ GetEngagement() string }

// call runs f for a call's author. Reading is possible until the engagement closes, and all else while it runs.
func call[Reply any](ctx context.Context, a API, req request, reading bool, f func(context.Context, Author) (*Reply, error)) (*Reply, error) {
	e, err := a.Engagements.Acquire(ctx, standing.Key{Tenant: rpc.Tenant(ctx), Engagement: req.GetEngagement()})
	if err != nil {
		return nil, err
	}
	defer e.Release()
	who := Author{caller.Caller{Engagement: e}, rpc.Actor(ctx)}
	switch begun, end, err := e.Begin(ctx); {
	case err == nil:
		defer end()
		return f(begun, who)
	case reading && !engagement.Closed(e.Record()):
		return f(ctx, who)
	default:
		return nil, Refuse(who, err)
	}
}

// CreateCallbackName implements CallbackService.
func (a API) CreateCallbackName(ctx context.Context, req *firebreakv1.CreateCallbackNameRequest) (*firebreakv1.CreateCallbackNameResponse, error) {
	return call(ctx, a, req, false, func(ctx context.Context, who Author) (*firebreakv1.CreateCallbackNameResponse, error) {
		name, err := a.Inbox.Mint(ctx, who, req)
		return &firebreakv1.CreateCallbackNameResponse{Name: name}, err
	})
}

// ListCallbackNames implements CallbackService.
func (a API) ListCallbackNames(ctx context.Context, req *firebreakv1.ListCallbackNamesRequest) (*firebreakv1.ListCallbackNamesResponse, error) {
	return call(ctx, a, req, true, func(ctx context.Context, who Author) (*firebreakv1.ListCallbackNamesResponse, error) {
		limit := int(cmp.Or(req.GetPageSize(), defaultPage))
		names, err := a.Inbox.List(ctx, who, req.GetPageToken(), limit+1)
		if len(names) > limit {
			return &firebreakv1.ListCallbackNamesResponse{Names: names[:limit], NextPageToken: names[limit-1].GetId()}, err
		}
		return &firebreakv1.ListCallbackNamesResponse{Names: names}, err
	})
}

// SetCallbackResponse implements CallbackService.
func (a API) SetCallbackResponse(ctx context.Context, req *firebreakv1.SetCallbackResponseRequest) (*firebreakv1.SetCallbackResponseResponse, error) {
	return call(ctx, a, req, false, func(ctx context.Context, who Author) (*firebreakv1.SetCallbackResponseResponse, error) {
		name, err := a.Inbox.SetResponse(ctx, who, req.GetName(), req.GetResponse())
		return &firebreakv1.SetCallbackResponseResponse{Name: name}, err
	})
}

// DeleteCallbackName implements CallbackService.
func (a API) DeleteCallbackName(ctx context.Context, req *firebreakv1.DeleteCallbackNameRequest) (*firebreakv1.DeleteCallbackNameResponse, error) {
	return call(ctx, a, req, false, func(ctx context.Context, who Author) (*firebreakv1.DeleteCallbackNameResponse, error) {
		return &firebreakv1.DeleteCallbackNameResponse{}, a.Inbox.Delete(ctx, who, req.GetName())
	})
}

// ReadCallbacks implements CallbackService.
func (a API) ReadCallbacks(ctx context.Context, req *firebreakv1.ReadCallbacksRequest) (*Page, error) {
	return call(ctx, a, req, true, func(ctx context.Context, who Author) (*Page, error) {
		return a.Inbox.Read(ctx, who, Query{Name: req.GetName(), After: req.GetAfterId(), Limit: req.GetPageSize(), Wait: req.GetWait().AsDuration()})
	})
}

// StreamCallbacks implements CallbackService.
func (a API) StreamCallbacks(req *firebreakv1.StreamCallbacksRequest, stream firebreakv1.CallbackService_StreamCallbacksServer) error {
	_, err := call(stream.Context(), a, req, false, func(ctx context.Context, who Author) (*Page, error) {
		return nil, a.Inbox.Follow(ctx, who, Query{Name: req.GetName(), After: req.GetAfterId(), Limit: maxPage}, func(page *Page) error {
			return stream.Send(&firebreakv1.StreamCallbacksResponse{Callbacks: page.GetCallbacks()})
		})
	})
	return err
}
