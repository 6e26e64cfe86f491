package console

import (
	"context"
	"path"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/token"
)

const ticketLifetime = 2 * time.Minute

// CreateConsoleLink puts its ticket in the fragment, which browsers send to no server and no log.
func (c *console) CreateConsoleLink(ctx context.Context, req *firebreakv1.CreateConsoleLinkRequest) (*firebreakv1.CreateConsoleLinkResponse, error) {
	_, text, _ := strings.Cut(rpc.Header(ctx, "authorization"), " ")
	t, ok := token.Parse(text)
	if !ok {
		return nil, status.Error(codes.InvalidArgument, "the call lacks the token that the link is to stand for")
	}
	ticket := newSecret()
	c.tickets.add(ticket, t)
	return &firebreakv1.CreateConsoleLinkResponse{
		Url:        c.site.url.String() + "/#" + path.Join("/", rpc.Tenant(ctx), req.GetEngagement()) + "?ticket=" + ticket,
		ExpireTime: timestamppb.New(time.Now().Add(ticketLifetime)),
	}, nil
}

// absent answers for a monitor that has no console.
type absent struct {
	firebreakv1.UnimplementedConsoleServiceServer
}

func (absent) CreateConsoleLink(context.Context, *firebreakv1.CreateConsoleLinkRequest) (*firebreakv1.CreateConsoleLinkResponse, error) {
	return nil, status.Error(codes.FailedPrecondition, "the monitor serves no console; set console.listen in its configuration")
}
