// Package listener is what guests and targets may talk to: callbacks, the message board and virtual
// services. It runs unprivileged, reads no secret and no evidence, and connects to nothing but the mesh.
package listener

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"sync"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/board"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
	"github.com/firebreak-dev/firebreak/services/listener/internal/virtual"
)

const sweepInterval = time.Minute

type server struct {
	meshv1.UnimplementedListenerServiceServer
	meshv1.UnimplementedTunnelServiceServer

	engagements *standing.Registry
	// handlers serve the destinations that speak only HTTP.
	handlers map[meshv1.Destination]http.Handler
	keepers  []standing.Keeper
	virtual  *virtual.Service
	catcher  *catch.Catcher
	polls    http.Handler
	// flushed hints that an engagement may have closed.
	flushed chan struct{}
}

// Main runs the listener.
func Main(ctx context.Context, env service.Env) error {
	config := env.Config.Listener
	mesh, err := env.Join(ctx)
	if err != nil {
		return err
	}
	defer mesh.Close()
	guard, err := halt.NewGuard(ctx, mesh.Store, mesh.Spool)
	if err != nil {
		return err
	}
	defer guard.WatchAbsences(ctx, config.EtcdTimeout)()
	s := &server{
		engagements: standing.NewRegistry(mesh.Store, mesh.Spool, guard.Mirror, config.EtcdTimeout),
		handlers:    map[meshv1.Destination]http.Handler{}, flushed: make(chan struct{}, 1),
	}
	defer s.engagements.Close()
	defer guard.Start(ctx, s.engagements)()
	api := rpc.NewTunnelServer(env.Credentials)
	meshv1.RegisterGuardServiceServer(api, guard)
	meshv1.RegisterListenerServiceServer(api, s)
	meshv1.RegisterTunnelServiceServer(api, s)

	boards, err := board.Open(ctx, "board.db", s.engagements, mesh.Store, config.Board)
	if err != nil {
		return err
	}
	defer boards.Close()
	firebreakv1.RegisterBoardServiceServer(api, boards)
	s.handlers[meshv1.Destination_DESTINATION_BOARD], s.keepers = boards.Handler(), append(s.keepers, boards)

	s.virtual = virtual.New("routes", mesh.Store)
	meshv1.RegisterRoutesServiceServer(api, s.virtual)
	s.handlers[meshv1.Destination_DESTINATION_SERVICE] = s.virtual

	stopCallbacks, err := s.startCallbacks(ctx, config, mesh.Store, api)
	if err != nil {
		return err
	}
	defer stopCallbacks()

	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	address := cmp.Or(config.Advertise, listener.Addr().String())
	if parsed, err := netip.ParseAddrPort(address); err == nil && parsed.Addr().IsUnspecified() {
		return fmt.Errorf("no other machine can reach %s; set listener.advertise", address)
	}
	here := presence{mesh.Store, env.Credentials.Identity.Instance, &meshv1.ListenerRecord{Address: address, Domain: config.Network.Domain}}
	session, err := here.register(ctx)
	if err != nil {
		return err
	}
	var duties sync.WaitGroup
	defer duties.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	duties.Go(func() { here.keep(ctx, session) })
	duties.Go(func() { s.sweep(ctx) })
	env.Ready(listener.Addr().String())
	return rpc.Serve(ctx, api, listener)
}

func (s *server) FlushListener(ctx context.Context, req *meshv1.FlushListenerRequest) (*meshv1.FlushListenerResponse, error) {
	defer wait.Nudge(s.flushed)
	return &meshv1.FlushListenerResponse{}, s.engagements.Flush(ctx, standing.Key{Tenant: req.GetTenant(), Engagement: req.GetEngagement()})
}

// sweep removes what is kept for closed engagements, until ctx ends.
func (s *server) sweep(ctx context.Context) {
	for wait.Sleep(ctx, 2*time.Second) {
		for _, keeper := range s.keepers {
			bounded, cancel := context.WithTimeout(ctx, sweepInterval)
			if err := s.engagements.Sweep(bounded, keeper); err != nil && ctx.Err() == nil {
				slog.Warn("cannot clear up after closed engagements", "error", err)
			}
			cancel()
		}
		if err := s.virtual.Sweep(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("cannot clear up virtual services", "error", err)
		}
		select {
		case <-ctx.Done():
		case <-s.flushed:
		case <-time.After(sweepInterval):
		}
	}
}
