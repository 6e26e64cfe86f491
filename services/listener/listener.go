// Package listener is what guests and targets may talk to: callbacks, the message board and virtual
// services. It runs unprivileged, reads no secret and no evidence, and connects to nothing but the mesh
// and its database.
//
// Listeners that share a database can each serve any call, since the database orders the changes. Callers
// keep each engagement at one of them only to save work.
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
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/outside"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const sweepInterval = time.Minute

type server struct {
	meshv1.UnimplementedListenerServiceServer
	meshv1.UnimplementedTunnelServiceServer

	engagements *standing.Registry
	// handlers serve the destinations that speak only HTTP.
	handlers map[meshv1.Destination]http.Handler
	*stores
	catcher *catch.Catcher
	polls   http.Handler
	// network is nil unless it faces one.
	network *outside.Network
	// flushed hints that an engagement may have closed.
	flushed chan struct{}
}

// Main runs the listener.
func Main(ctx context.Context, env service.Env) error {
	mesh, err := env.Join(ctx)
	if err != nil {
		return err
	}
	defer mesh.Close()
	return serve(ctx, env, mesh, env.Config.Storage.Databases(pki.Listener))
}

func serve(ctx context.Context, env service.Env, mesh *service.Mesh, place database.Place) error {
	config := env.Config.Listener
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

	if s.stores, err = openStores(ctx, place, config, s.engagements, mesh.Store); err != nil {
		return err
	}
	defer s.close()
	env.Require("storage", s.inbox.Shelf().Ping)
	meshv1.RegisterStoreServiceServer(api, s.stores)
	firebreakv1.RegisterBoardServiceServer(api, s.boards)
	s.handlers[meshv1.Destination_DESTINATION_BOARD] = s.boards.Handler()
	meshv1.RegisterRoutesServiceServer(api, s.virtual)
	s.handlers[meshv1.Destination_DESTINATION_SERVICE] = s.virtual

	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	address := cmp.Or(config.Advertise, listener.Addr().String())
	if parsed, err := netip.ParseAddrPort(address); err == nil && parsed.Addr().IsUnspecified() {
		return fmt.Errorf("no other machine can reach %s; set listener.advertise", address)
	}
	stopCallbacks, err := s.startCallbacks(ctx, config.Network, mesh, address, api)
	if err != nil {
		return err
	}
	defer stopCallbacks()
	here := presence{mesh.Store, env.Credentials.Identity.Instance, s.inbox.Shelf().ID(), &meshv1.ListenerRecord{Address: address, Domain: config.Network.Domain}}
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
	duties.Go(func() { s.boards.Hear(ctx) })
	duties.Go(func() { s.inbox.Hear(ctx, s.engagements) })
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
		for _, keeper := range []standing.Keeper{s.boards, s.inbox} {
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
