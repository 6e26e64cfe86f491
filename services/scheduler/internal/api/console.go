package api

import (
	"context"

	"google.golang.org/grpc/metadata"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// Console is the public ConsoleService. The monitor has the console, and makes the links to it.
type Console struct {
	firebreakv1.UnimplementedConsoleServiceServer

	Server  *Server
	Monitor firebreakv1.ConsoleServiceClient
}

func (Console) GetConsoleUser(ctx context.Context, _ *firebreakv1.GetConsoleUserRequest) (*firebreakv1.GetConsoleUserResponse, error) {
	return &firebreakv1.GetConsoleUserResponse{Token: auth.From(ctx).Token}, nil
}

func (c Console) CreateConsoleLink(ctx context.Context, req *firebreakv1.CreateConsoleLinkRequest) (*firebreakv1.CreateConsoleLinkResponse, error) {
	if req.GetEngagement() != "" {
		if _, err := c.Server.engagement(ctx, req.GetEngagement()); err != nil {
			return nil, err
		}
	}
	// The console has no authority but its users' tokens.
	onward := metadata.AppendToOutgoingContext(auth.From(ctx).Onward(ctx), "authorization", rpc.Header(ctx, "authorization"))
	return c.Monitor.CreateConsoleLink(onward, req)
}
