// Package proxy carries every frame of every VM on its host, and is the only thing that does: with
// no proxy, a guest has no network. It runs unprivileged, starts no VM and reads no evidence.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/forward"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/gateway"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/standing"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

type server struct {
	meshv1.UnimplementedProxyServiceServer
	meshv1.UnimplementedTunnelServiceServer

	spool       *spool.Spool
	engagements *standing.Registry
	upstream    gateway.Upstream
	forward     *forward.Proxy

	mu  sync.Mutex
	vms map[string][]*attached // By sandbox. One that is being rolled back has two.
}

type attached struct {
	who     *meshv1.Attachment
	gateway *gateway.Gateway
}

// Main runs the proxy.
func Main(ctx context.Context, env service.Env) error {
	go service.PaceCollector(ctx)
	config := env.Config.Proxy
	resolver, err := resolve.New(service.ResolvConfFile)
	if err != nil {
		return err
	}
	exit, err := upstream.NewProxy(config.Upstream, env.Roots)
	if err != nil {
		return err
	}
	pinger, err := upstream.NewPinger()
	if err != nil {
		return err
	}
	defer pinger.Close()
	mesh, err := env.Join(ctx)
	if err != nil {
		return err
	}
	defer mesh.Close()
	schedulers, err := dialSchedulers(env)
	if err != nil {
		return err
	}
	defer schedulers.Close()
	guard, err := halt.NewGuard(ctx, mesh.Store, mesh.Spool)
	if err != nil {
		return err
	}
	defer guard.WatchAbsences(ctx, config.EtcdTimeout)()
	s := &server{
		spool: mesh.Spool,
		engagements: &standing.Registry{
			Store: mesh.Store, Spool: mesh.Spool, Site: standing.WatchSite(ctx, mesh.Store, env.Credentials.Identity.Instance, exit.Hosts()...),
			Timeout: config.EtcdTimeout, Roots: env.Roots, Resolver: resolver, Exit: exit, Halts: guard.Mirror,
		},
		upstream: gateway.Upstream{Resolver: resolver, Pinger: pinger},
		vms:      map[string][]*attached{},
	}
	if config.AnyPrivateNetwork {
		s.engagements.Networks = policy.AllPrivateNetworks()
	}

	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	address := listener.Addr().String()
	s.upstream.Switchboard = &switchboard.Switchboard{Store: mesh.Store, Credentials: env.Credentials, Listener: mesh.Listener, Address: address}
	if err := s.upstream.Switchboard.Announce(ctx, &meshv1.ProxyRecord{Address: cmp.Or(config.Advertise, address), Forwards: config.Forward.Listen != ""}); err != nil {
		return errors.Join(err, listener.Close())
	}
	s.forward = &forward.Proxy{Host: env.Credentials.Identity.Instance, Store: mesh.Store, Engagements: s.engagements, Upstream: s.upstream, Schedulers: schedulers}
	s.engagements.Keys = s.forward
	stopForward, err := s.forward.Start(ctx, config.Forward)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	defer stopForward()
	defer guard.Start(ctx, s)()
	attachments, err := handoff.Listen(handoff.SocketFile)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	var serving sync.WaitGroup
	defer serving.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	context.AfterFunc(ctx, func() { attachments.Close() })
	serving.Go(func() {
		for ctx.Err() == nil {
			if conn, err := attachments.AcceptUnix(); err == nil {
				serving.Go(func() { s.serveVM(ctx, conn) })
			} else {
				wait.Sleep(ctx, 100*time.Millisecond) // Out of descriptors, or stopping.
			}
		}
	})

	api := rpc.NewTunnelServer(env.Credentials)
	meshv1.RegisterProxyServiceServer(api, s)
	meshv1.RegisterGuardServiceServer(api, guard)
	meshv1.RegisterTunnelServiceServer(api, s)
	env.Ready(address)
	return rpc.Serve(ctx, api, listener)
}

// serveVM gives one VM its network, for as long as the nodeagent keeps the connection.
func (s *server) serveVM(ctx context.Context, conn *net.UnixConn) {
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	link, who, files, err := handoff.Receive(conn)
	if err != nil {
		slog.Warn("refused an attachment", "error", err)
		link.Answer(err)
		return
	}
	if offer := link.Sockets(); offer != nil {
		s.engagements.Seals.Serve(who.GetTenant(), who.GetEngagement(), offer, func() { link.Answer(nil) })
		return
	}
	e, err := s.engagements.Acquire(ctx, who.GetTenant(), who.GetEngagement())
	if err != nil {
		files.Close()
		link.Answer(fmt.Errorf("loading the policy: %w", err))
		return
	}
	defer e.Release()
	e.Shared.Desk.Sweep(who.GetSandbox())
	g, err := gateway.Start(files, who, e.Shared, s.upstream)
	if err != nil {
		link.Answer(err)
		return
	}
	defer g.Close()

	fault.Point("create.attached")
	vm := &attached{who, g}
	s.mu.Lock()
	s.vms[who.GetSandbox()] = append(s.vms[who.GetSandbox()], vm)
	s.mu.Unlock()
	link.Answer(nil)
	link.Wait()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.vms[who.GetSandbox()] = slices.DeleteFunc(s.vms[who.GetSandbox()], func(other *attached) bool { return other == vm })
	if len(s.vms[who.GetSandbox()]) == 0 {
		delete(s.vms, who.GetSandbox())
	}
}

func (s *server) allVMs() []*attached {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Concat(slices.Collect(maps.Values(s.vms))...)
}

// gateway returns that of a sandbox's newest VM.
func (s *server) gateway(sandbox string) (*gateway.Gateway, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if vms := s.vms[sandbox]; len(vms) > 0 {
		return vms[len(vms)-1].gateway, nil
	}
	return nil, status.Errorf(codes.NotFound, "%q is not attached", sandbox)
}

func (s *server) OpenTunnel(stream meshv1.TunnelService_OpenTunnelServer) error {
	return gateway.ServeTunnel(stream, s.gateway)
}

func (s *server) OpenTally(_ context.Context, req *meshv1.OpenTallyRequest) (*meshv1.OpenTallyResponse, error) {
	g, err := s.gateway(req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &meshv1.OpenTallyResponse{}, g.OpenTally(req.GetCommand())
}

func (s *server) CloseTally(_ context.Context, req *meshv1.CloseTallyRequest) (*meshv1.CloseTallyResponse, error) {
	g, err := s.gateway(req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return g.CloseTally(req.GetCommand())
}

func (s *server) FlushProxy(ctx context.Context, req *meshv1.FlushProxyRequest) (*meshv1.FlushProxyResponse, error) {
	if err := s.engagements.Refresh(ctx, req.GetTenant(), req.GetEngagement()); err != nil {
		return nil, err
	}
	for _, vm := range s.allVMs() {
		if vm.who.GetTenant() == req.GetTenant() && vm.who.GetEngagement() == req.GetEngagement() {
			vm.gateway.Flush()
		}
	}
	if err := s.forward.Flush(ctx, req.GetTenant(), req.GetEngagement()); err != nil {
		return nil, err
	}
	return &meshv1.FlushProxyResponse{}, s.spool.Flush(ctx, req.GetTenant(), req.GetEngagement())
}
