package api

import (
	"context"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// toListener checks the caller, and passes a call about callbacks on.
func toListener[Request interface{ GetEngagement() string }, Reply any](ctx context.Context, s *Server, req Request,
	method func(firebreakv1.CallbackServiceClient, context.Context, Request, ...grpc.CallOption) (Reply, error),
) (none Reply, _ error) {
	if _, err := s.engagement(ctx, req.GetEngagement()); err != nil {
		return none, err
	}
	return method(firebreakv1.NewCallbackServiceClient(s.Fleet.Listener), auth.From(ctx).Onward(ctx), req)
}

func (s *Server) CreateCallbackName(ctx context.Context, req *firebreakv1.CreateCallbackNameRequest) (*firebreakv1.CreateCallbackNameResponse, error) {
	return toListener(ctx, s, req, firebreakv1.CallbackServiceClient.CreateCallbackName)
}

func (s *Server) ListCallbackNames(ctx context.Context, req *firebreakv1.ListCallbackNamesRequest) (*firebreakv1.ListCallbackNamesResponse, error) {
	return toListener(ctx, s, req, firebreakv1.CallbackServiceClient.ListCallbackNames)
}

func (s *Server) SetCallbackResponse(ctx context.Context, req *firebreakv1.SetCallbackResponseRequest) (*firebreakv1.SetCallbackResponseResponse, error) {
	return toListener(ctx, s, req, firebreakv1.CallbackServiceClient.SetCallbackResponse)
}

func (s *Server) DeleteCallbackName(ctx context.Context, req *firebreakv1.DeleteCallbackNameRequest) (*firebreakv1.DeleteCallbackNameResponse, error) {
	return toListener(ctx, s, req, firebreakv1.CallbackServiceClient.DeleteCallbackName)
}

func (s *Server) ReadCallbacks(ctx context.Context, req *firebreakv1.ReadCallbacksRequest) (*firebreakv1.ReadCallbacksResponse, error) {
	return toListener(ctx, s, req, firebreakv1.CallbackServiceClient.ReadCallbacks)
}

func (s *Server) StreamCallbacks(req *firebreakv1.StreamCallbacksRequest, stream firebreakv1.CallbackService_StreamCallbacksServer) error {
	pages, err := toListener(stream.Context(), s, req, firebreakv1.CallbackServiceClient.StreamCallbacks)
	if err != nil {
		return err
	}
	return rpc.Relay(pages.Recv, stream.Send)
}
