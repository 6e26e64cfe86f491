// Package nodeagent runs one host's VMs: their namespaces, disks, templates and commands. It is the
// only privileged service. It decides no policy and reads no secret.
package nodeagent

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
)

// Main runs the nodeagent. Its VMs stop with it.
func Main(ctx context.Context, env service.Env) error {
	config := env.Config.NodeAgent
	if config.FirstUID <= 0 {
		return errors.New("nodeagent.first_uid is required: it starts the range of users that VMs run as")
	}
	host, err := chooseDriver(ctx, config)
	if err != nil {
		return err
	}
	defer host.Close()
	mesh, err := env.Join(ctx)
	if err != nil {
		return err
	}
	defer mesh.Close()
	proxy, err := rpc.Dial(env.Credentials, pki.Proxy, config.Proxy)
	if err != nil {
		return err
	}
	defer proxy.Close()
	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()

	node := &meshv1.NodeRecord{
		Name: env.Credentials.Identity.Instance, Address: listener.Addr().String(),
		Driver: host.Info().Name, Isolation: firebreakv1.Isolation_ISOLATION_KVM,
	}
	if host.Info().Emulated {
		node.Isolation = firebreakv1.Isolation_ISOLATION_EMULATED
	}
	member := newMembership(mesh.Store, node)
	sandboxes := &sandbox.Set{
		Host: host, Spool: mesh.Spool, Report: member.report,
		Proxy: meshv1.NewProxyServiceClient(proxy), ProxySocket: config.ProxySocket,
	}
	// Membership outlasts the sandboxes, to report their ends.
	var staying sync.WaitGroup
	defer staying.Wait()
	memberCtx, leave := context.WithCancel(context.WithoutCancel(ctx))
	defer leave()
	defer sandboxes.Shutdown()
	if err := member.recover(ctx, sandboxes); err != nil {
		return err
	}
	session, err := member.register(memberCtx)
	if err != nil {
		return err
	}
	staying.Go(func() { member.stay(memberCtx, session) })
	staying.Go(func() { sandboxes.GuardDisk(memberCtx) })

	server, handlers := rpc.NewMeshServer(env.Credentials), &api{sandboxes: sandboxes}
	meshv1.RegisterNodeServiceServer(server, handlers)
	firebreakv1.RegisterCommandServiceServer(server, handlers)
	firebreakv1.RegisterFileServiceServer(server, handlers)
	// At once, so that calls in progress learn why they end.
	context.AfterFunc(ctx, sandboxes.Shutdown)
	env.Ready(node.GetAddress())
	return rpc.Serve(ctx, server, listener)
}

func chooseDriver(ctx context.Context, config service.NodeAgentConfig) (*machine.Host, error) {
	prefix, err := install.Find()
	if err != nil {
		return nil, err
	}
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	candidates, err := machine.Candidates(config.Driver, prefix)
	if err != nil {
		return nil, err
	}
	host, attempts, err := machine.Choose(ctx, machine.Config{
		Dir: dir, Image: prefix.Image(template.BaseName), FirstUID: config.FirstUID, BootTimeout: machine.DefaultBootTimeout,
	}, candidates, machine.SizeOf(template.Base()))
	if err != nil {
		return nil, err
	}
	for _, attempt := range attempts[:len(attempts)-1] {
		slog.Info("not using a driver", "driver", attempt.Name, "why", attempt.Err)
	}
	slog.Info("running guests", "driver", attempts[len(attempts)-1].Name, "version", host.Info().Version)
	if host.Info().Emulated {
		slog.Warn("guests are emulated, which is slow and no security boundary; see `firebreak doctor`")
	}
	return host, nil
}
