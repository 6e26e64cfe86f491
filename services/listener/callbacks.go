package listener

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/outside"
	"github.com/firebreak-dev/firebreak/services/listener/internal/poll"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

// startCallbacks serves the inbox, and faces the network if there is one.
func (s *server) startCallbacks(ctx context.Context, config service.ListenerNetwork, mesh *service.Mesh, address string, api *grpc.Server) (stop func(), err error) {
	s.catcher, s.polls = &catch.Catcher{Inbox: s.inbox, Domain: config.Domain}, poll.Handler(s.inbox)
	if s.inbox.Shelf().Shared() {
		s.catcher.Usher = usher{s.inbox, mesh.Listener, address}
	}
	firebreakv1.RegisterCallbackServiceServer(api, inbox.API{Inbox: s.inbox, Engagements: s.engagements})
	if config.Domain == "" {
		return func() {}, nil
	}
	s.network = &outside.Network{Config: config, Catcher: s.catcher, Engagements: s.engagements, Store: mesh.Store}
	return s.network.Start(ctx)
}

// routeCallback tells the two sides apart. All that a target sends is a callback, so it can read none.
// Nothing that a sandbox sends is one, so it can forge none, and can reach no other sandbox here.
func (s *server) routeCallback(ctx context.Context, who caller.Caller) (func(*tunnel.Conn), error) {
	switch from, port := who.GetFrom(), who.GetPort(); {
	case who.GetStaging() || from.GetReplica() != "":
		return func(conn *tunnel.Conn) { s.catcher.Inside(ctx, who, conn) }, nil
	case who.GetUdp() || from.GetBuild() || from.GetSandbox() == "":
		return nil, status.Error(codes.PermissionDenied, "the listener takes only TCP from sandboxes")
	case port == 80 || port == 443:
		return func(conn *tunnel.Conn) { web.Serve(ctx, conn, s.polls) }, nil
	}
	return func(conn *tunnel.Conn) { s.catcher.Attach(ctx, who, conn) }, nil
}
