package listener

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/outside"
	"github.com/firebreak-dev/firebreak/services/listener/internal/poll"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

// startCallbacks opens the inbox, and faces the network if there is one.
func (s *server) startCallbacks(ctx context.Context, config service.ListenerConfig, store *state.Store, api *grpc.Server) (stop func(), err error) {
	in, err := inbox.Open(ctx, "callbacks.db", config)
	if err != nil {
		return nil, err
	}
	s.catcher, s.polls, s.keepers = &catch.Catcher{Inbox: in, Domain: config.Network.Domain}, poll.Handler(in), append(s.keepers, in)
	firebreakv1.RegisterCallbackServiceServer(api, inbox.API{Inbox: in, Engagements: s.engagements})
	stopNetwork := func() {}
	if config.Network.Domain != "" {
		network := &outside.Network{Config: config.Network, Catcher: s.catcher, Engagements: s.engagements, Store: store}
		if stopNetwork, err = network.Start(ctx); err != nil {
			in.Close()
			return nil, err
		}
	}
	return func() { stopNetwork(); in.Close() }, nil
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
