package listener

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
	"github.com/firebreak-dev/firebreak/services/listener/internal/web"
)

// OpenTunnel serves a tunnel for as long as its engagement runs.
func (s *server) OpenTunnel(stream meshv1.TunnelService_OpenTunnelServer) error {
	return s.serveTunnel(stream, s.route)
}

func (s *server) serveTunnel(stream meshv1.TunnelService_OpenTunnelServer, route func(context.Context, caller.Caller) (func(*tunnel.Conn), error)) error {
	release, end := func() {}, func() {}
	defer func() { end(); release() }()
	return tunnel.Serve(stream, func(ctx context.Context, header *meshv1.TunnelHeader) (func(*tunnel.Conn), error) {
		e, err := s.engagements.Acquire(ctx, standing.Key{Tenant: header.GetFrom().GetTenant(), Engagement: header.GetFrom().GetEngagement()})
		if err != nil {
			return nil, err
		}
		release = e.Release
		who := caller.Caller{TunnelHeader: header, Engagement: e}
		ctx, ended, err := e.BeginFor(caller.With(ctx, who), header.GetFrom().GetSandbox())
		if status.Code(err) == codes.ResourceExhausted {
			refusal := who.Event("listener.refused")
			refusal.Verdict, refusal.Reason = "shed", status.Convert(err).Message()
			e.Count(refusal)
		}
		if err != nil {
			return nil, err
		}
		end = ended
		return route(ctx, who)
	})
}

func (s *server) route(ctx context.Context, who caller.Caller) (func(*tunnel.Conn), error) {
	if who.GetDestination() == meshv1.Destination_DESTINATION_LISTENER {
		return s.routeCallback(ctx, who)
	}
	handler := s.handlers[who.GetDestination()]
	if handler == nil || who.GetUdp() {
		return nil, status.Errorf(codes.InvalidArgument, "the listener does not serve %s in that way", who.GetDestination())
	}
	return func(conn *tunnel.Conn) { web.Serve(ctx, conn, handler) }, nil
}
