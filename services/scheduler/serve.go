package scheduler

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/api"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/audit"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/auth"
)

// serve takes calls, and reconciles when it is elected, until ctx ends.
func serve(ctx context.Context, env service.Env, mesh *service.Mesh, handlers *api.Server, halts *halt.Switch) error {
	gate, err := auth.NewGate(mesh.Store, env.Config.Scheduler.OIDC, env.Roots)
	if err != nil {
		return err
	}
	listener, err := env.Listen(ctx)
	if err != nil {
		return err
	}

	var duties sync.WaitGroup
	defer duties.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	duties.Go(func() { handlers.Fleet.Reconcile(ctx) })
	duties.Go(func() { gate.Run(ctx) })
	duties.Go(func() { handlers.Remit().Tend(ctx) })

	authorize, recorder := api.WithSpans(gate.Authorize), audit.Recorder{Spool: mesh.Spool}
	server := rpc.NewPublicServer(env.Credentials, authorize, handlers.ServeSpans(ctx, authorize),
		grpc.ChainUnaryInterceptor(recorder.Unary, gate.Unary), grpc.ChainStreamInterceptor(recorder.Stream, gate.Stream))
	handlers.Register(server)
	firebreakv1.RegisterHaltServiceServer(server, api.Halts{Server: handlers, Switch: halts})
	firebreakv1.RegisterConsoleServiceServer(server, api.Console{Server: handlers, Monitor: firebreakv1.NewConsoleServiceClient(mesh.Monitor)})
	env.Ready(listener.Addr().String())
	return rpc.Serve(ctx, server, listener)
}
