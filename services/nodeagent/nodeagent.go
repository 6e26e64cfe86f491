// Package nodeagent runs one host's VMs: their namespaces, disks, templates and commands. It is the
// only privileged service. It decides no policy and reads no secret.
package nodeagent

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/durationpb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/build"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sealed"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
)

// memoryOvercommit is how many times the host's memory its guests may have between them, by default.
// Most of a guest's memory is never touched, or is shared with its template.
const memoryOvercommit = 4

// Main runs the nodeagent.
func Main(ctx context.Context, env service.Env) (err error) {
	config := env.Config.NodeAgent
	if err := config.Check(); err != nil {
		return err
	}
	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}
	defer listener.Close()
	storage, err := openStorage(ctx, env.Config.Storage)
	if err != nil {
		return err
	} else if storage != nil {
		defer storage.Close()
	}
	host, err := chooseDriver(ctx, config, storage)
	if err != nil {
		return err
	}
	defer host.Close()
	defer func() {
		if err != nil && ctx.Err() == nil {
			err = errors.Join(err, sandbox.Contain(ctx, host))
		}
	}()
	if err := checkLimits(config, host); err != nil {
		return err
	}
	node, err := describe(env, host, listener.Addr())
	if err != nil {
		return err
	}
	mesh, err := env.Join(ctx)
	if err != nil {
		return err
	}
	defer mesh.Close()
	guard, err := halt.NewGuard(ctx, mesh.Store, mesh.Spool)
	if err != nil {
		return err
	}
	proxy, err := rpc.Dial(env.Credentials, pki.Proxy, config.Proxy)
	if err != nil {
		return err
	}
	defer proxy.Close()
	others := peers{self: node.GetName(), conns: rpc.NewPool(env.Credentials, pki.NodeAgent)}
	defer others.conns.Close()

	member := newMembership(mesh.Store, node)
	defer member.leave(ctx) // After the sandboxes, to report their ends.
	built := newImages(mesh.Store, host, others)
	shared := &templates{store: mesh.Store, host: host, peers: others, images: built}
	sandboxes := sandbox.NewSet(sandbox.Options{
		Node: node.GetName(), Host: host, Spool: mesh.Spool, Store: mesh.Store, Halts: guard.Mirror, Proxy: proxy, ProxySocket: config.ProxySocket,
		LostAfter: config.LostAfter, AssumeEmulationAllowed: config.AssumeEmulationAllowed, Template: shared.get, Report: member.report,
	})
	letGo := sandboxes.Leave
	if config.StopVMs {
		letGo = sandboxes.Shutdown
	}
	defer letGo()
	count := &census{store: mesh.Store, member: member, sandboxes: sandboxes, images: built, revisions: map[sandbox.Engagement]int64{}}
	if err := count.recover(ctx); err != nil {
		return err
	}

	server, handlers := rpc.NewMeshServer(env.Credentials), &api{sandboxes: sandboxes, peers: others, census: count}
	defer guard.Start(ctx, sandboxes)()
	meshv1.RegisterGuardServiceServer(server, guard)
	firebreakv1.RegisterHaltServiceServer(server, exporter{store: host.Snapshots})
	meshv1.RegisterNodeServiceServer(server, handlers)
	meshv1.RegisterImageServiceServer(server, &build.Server{Sandboxes: sandboxes, Images: built})
	meshv1.RegisterPeerServiceServer(server, snapshot.Server{Store: host.Snapshots})
	firebreakv1.RegisterCommandServiceServer(server, handlers)
	firebreakv1.RegisterFileServiceServer(server, handlers)
	firebreakv1.RegisterPortServiceServer(server, handlers)
	firebreakv1.RegisterDecoyServiceServer(server, &sealed.Server{ProxySocket: config.ProxySocket})

	var duties sync.WaitGroup
	defer duties.Wait()
	serving, stop := context.WithCancel(ctx)
	defer stop()
	duties.Go(func() { count.keep(serving) })
	duties.Go(func() { sandboxes.GuardDisk(serving) })
	duties.Go(func() {
		// While it serves, since the host that it pulls from may be starting too.
		base, _ := shared.get(serving, "", template.Base())
		if base != nil {
			host.KeepWarm(base)
		}
		if base.Release(); serving.Err() == nil {
			env.Ready(node.GetAddress())
		}
	})
	// At once, so that calls in progress learn why they end.
	context.AfterFunc(ctx, letGo)
	return rpc.Serve(ctx, server, listener)
}

func describe(env service.Env, host *machine.Host, listening net.Addr) (*meshv1.NodeRecord, error) {
	config := env.Config.NodeAgent
	if address, ok := listening.(*net.TCPAddr); ok && address.IP.IsUnspecified() && config.Advertise == "" {
		return nil, errors.New("listen names no one address, so nodeagent.advertise must say where other machines reach this one")
	}
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return nil, err
	}
	memory := info.Totalram * uint64(info.Unit) >> 20
	node := &meshv1.NodeRecord{
		Name: env.Credentials.Identity.Instance, Address: cmp.Or(config.Advertise, listening.String()), Labels: config.Labels,
		Driver: host.Info().Name, Isolation: firebreakv1.Isolation_ISOLATION_KVM, Compatibility: host.Compatibility(),
		MaxSandboxes: min(cmp.Or(config.MaxSandboxes, machine.MaxMachines), uint32(machine.MaxMachines-machine.MaxPools*config.WarmPool)),
		MaxMemoryMib: cmp.Or(config.MaxMemoryMiB, memory*memoryOvercommit), LostAfter: durationpb.New(config.LostAfter),
	}
	node.LargestMemoryMib = min(memory, node.GetMaxMemoryMib())
	if host.Info().Emulated {
		node.Isolation = firebreakv1.Isolation_ISOLATION_EMULATED
	}
	return node, nil
}

func chooseDriver(ctx context.Context, config service.NodeAgentConfig, storage *blob.Store) (*machine.Host, error) {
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
		Dir: dir, Image: prefix.Image(template.BaseName), FirstUID: config.FirstUID, BootTimeout: machine.DefaultBootTimeout, Limits: limitsOf(config.VM), Storage: storage,
		WarmPool: config.WarmPool,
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
