package listener

import (
	"context"
	"net"
	"net/netip"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/inbox"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	// passTimeout is how long a listener has to take a connection, before another takes its place.
	passTimeout = 10 * time.Second
	// maxMoves bounds how often one connection follows a lobby that others are moving.
	maxMoves = 4
)

// An usher implements catch.Usher. The first listener to get a connection has the engagement's lobby, until
// one that cannot reach it takes it over. The database says who has it.
type usher struct {
	inbox  *inbox.Inbox
	others *service.ListenerConn
	self   string
}

func (u usher) Pass(ctx context.Context, v catch.Visit) (net.Conn, bool, error) {
	key := v.Who.Engagement.Key
	for range maxMoves {
		address, err := u.inbox.Lobby(ctx, key)
		if err != nil || address == u.self {
			return nil, false, err
		}
		far, err := u.dial(ctx, address, v)
		if err == nil {
			return far, true, nil
		}
		if status.Code(err) != codes.Unavailable || ctx.Err() != nil {
			return nil, false, err
		}
		if err := u.inbox.MoveLobby(ctx, key, address, u.self); err != nil {
			return nil, false, err
		}
	}
	return nil, false, status.Error(codes.Unavailable, "the listeners cannot reach each other")
}

func (u usher) dial(ctx context.Context, address string, v catch.Visit) (*tunnel.Conn, error) {
	conn, err := u.others.At(ctx, address)
	if err != nil {
		return nil, err
	}
	header, client := v.Who.TunnelHeader, passClient{client: meshv1.NewListenerServiceClient(conn)}
	if header == nil {
		e := v.Who.Engagement
		header, client.source = &meshv1.TunnelHeader{From: &meshv1.Attachment{Tenant: e.Tenant, Engagement: e.Engagement}, Port: v.Name.GetLease().GetPort()}, v.Source
	}
	ctx, cancel := context.WithTimeoutCause(ctx, passTimeout, status.Error(codes.Unavailable, "the other listener does not answer"))
	defer cancel()
	return tunnel.Dial(ctx, client, header)
}

func (u usher) Moved(ctx context.Context, key standing.Key) bool {
	address, err := u.inbox.Lobby(ctx, key)
	return err == nil && address != u.self
}

// PassLease trusts another listener for where a connection came from, and judges it again.
func (s *server) PassLease(stream meshv1.ListenerService_PassLeaseServer) error {
	passed := &passedTunnel{ListenerService_PassLeaseServer: stream}
	return s.serveTunnel(passed, func(ctx context.Context, who caller.Caller) (func(*tunnel.Conn), error) {
		if passed.source == "" {
			return s.routeCallback(ctx, who)
		}
		source, err := netip.ParseAddr(passed.source)
		if err != nil || s.network == nil {
			return nil, status.Errorf(codes.InvalidArgument, "this listener takes nothing from %.80q", passed.source)
		}
		return func(conn *tunnel.Conn) { s.network.ServePassed(ctx, conn, source, uint16(who.GetPort())) }, nil
	})
}

// The rest make PassLease look like OpenTunnel, at each end.

type passClient struct {
	client meshv1.ListenerServiceClient
	source string
}

func (c passClient) OpenTunnel(ctx context.Context, options ...grpc.CallOption) (meshv1.TunnelService_OpenTunnelClient, error) {
	stream, err := c.client.PassLease(ctx, options...)
	return passingTunnel{stream, c.source}, err
}

type passingTunnel struct {
	meshv1.ListenerService_PassLeaseClient
	source string
}

func (t passingTunnel) Send(req *meshv1.OpenTunnelRequest) error {
	wrapped := &meshv1.PassLeaseRequest{Tunnel: req}
	if req.GetHeader() != nil {
		wrapped.Source = t.source
	}
	return t.ListenerService_PassLeaseClient.Send(wrapped)
}

func (t passingTunnel) Recv() (*meshv1.OpenTunnelResponse, error) {
	reply, err := t.ListenerService_PassLeaseClient.Recv()
	return reply.GetTunnel(), err
}

type passedTunnel struct {
	meshv1.ListenerService_PassLeaseServer
	source string
}

func (t *passedTunnel) Send(reply *meshv1.OpenTunnelResponse) error {
	return t.ListenerService_PassLeaseServer.Send(&meshv1.PassLeaseResponse{Tunnel: reply})
}

func (t *passedTunnel) Recv() (*meshv1.OpenTunnelRequest, error) {
	req, err := t.ListenerService_PassLeaseServer.Recv()
	if req.GetTunnel().GetHeader() != nil {
		t.source = req.GetSource()
	}
	return req.GetTunnel(), err
}
