package api

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

func (s *Server) ReadDecoys(ctx context.Context, req *firebreakv1.ReadDecoysRequest) (*firebreakv1.ReadDecoysResponse, error) {
	e, err := s.engagement(ctx, req.GetEngagement())
	if err != nil {
		return nil, err
	} else if e.GetSealedOn() == "" {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement %q is not sealed, so it has no decoys", e.GetName())
	}
	conn, err := s.Fleet.Node(ctx, e.GetSealedOn())
	if err != nil {
		return nil, err
	}
	return firebreakv1.NewDecoyServiceClient(conn).ReadDecoys(auth.From(ctx).Onward(ctx), req)
}
