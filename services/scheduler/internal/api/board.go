package api

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// The listener has the board. The scheduler checks the caller, says who that is, and passes each call on.

func toBoard[Request interface{ GetEngagement() string }, Reply any](ctx context.Context, s *Server, req Request,
	method func(firebreakv1.BoardServiceClient, context.Context, Request, ...grpc.CallOption) (Reply, error),
) (none Reply, _ error) {
	if _, err := s.engagement(ctx, req.GetEngagement()); err != nil {
		return none, err
	}
	caller := auth.From(ctx)
	role := auth.RoleName(caller.Token.GetRole())
	return method(firebreakv1.NewBoardServiceClient(s.Fleet.Listener), metadata.AppendToOutgoingContext(caller.Onward(ctx), rpc.RoleHeader, role), req)
}

func (s *Server) PostMessage(ctx context.Context, req *firebreakv1.PostMessageRequest) (*firebreakv1.PostMessageResponse, error) {
	return toBoard(ctx, s, req, firebreakv1.BoardServiceClient.PostMessage)
}

func (s *Server) ReadMessages(ctx context.Context, req *firebreakv1.ReadMessagesRequest) (*firebreakv1.ReadMessagesResponse, error) {
	return toBoard(ctx, s, req, firebreakv1.BoardServiceClient.ReadMessages)
}

func (s *Server) ListTopics(ctx context.Context, req *firebreakv1.ListTopicsRequest) (*firebreakv1.ListTopicsResponse, error) {
	return toBoard(ctx, s, req, firebreakv1.BoardServiceClient.ListTopics)
}

func (s *Server) ReadAttachment(req *firebreakv1.ReadAttachmentRequest, stream firebreakv1.BoardService_ReadAttachmentServer) error {
	pieces, err := toBoard(stream.Context(), s, req, firebreakv1.BoardServiceClient.ReadAttachment)
	if err != nil {
		return err
	}
	return rpc.Relay(pieces.Recv, stream.Send)
}
