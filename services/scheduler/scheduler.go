// Package scheduler serves the public API, which is the one address that clients need. Any copy
// serves; one elected copy reconciles. It touches no VM and no packet.
package scheduler

import (
	"context"
	"os"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/api"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/fleet"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/keys"
)

// Main runs the scheduler.
func Main(ctx context.Context, env service.Env) error {
	config := env.Config.Scheduler
	var bootstrapToken []byte
	if config.BootstrapTokenFile != "" {
		var err error
		if bootstrapToken, err = os.ReadFile(config.BootstrapTokenFile); err != nil {
			return err
		}
	}
	mesh, err := env.Join(ctx)
	if err != nil {
		return err
	}
	defer mesh.Close()
	mesh.Store.StartCache()
	sealed, err := keys.Open(mesh.Store, env.Credentials)
	if err != nil {
		return err
	}
	stopKeeping, err := sealed.Keep(ctx)
	if err != nil {
		return err
	}
	defer stopKeeping()
	hosts := &fleet.Fleet{
		Store: mesh.Store, Spool: mesh.Spool, Keys: sealed, Hosts: rpc.NewPool(env.Credentials, pki.NodeAgent),
		Config: config, Name: env.Credentials.Identity.Instance, Stopping: ctx.Done(), Listener: mesh.Listener,
		Monitor: mesh.Monitor, Storage: env.Config.Storage,
	}
	defer hosts.Hosts.Close()
	halts, err := halt.New(mesh.Store, env.Credentials, hosts.RecordHalt)
	if err != nil {
		return err
	}
	defer halts.Close()
	hosts.Halts = halts.Mirror
	handlers := &api.Server{Store: mesh.Store, Spool: mesh.Spool, Fleet: hosts, Monitor: firebreakv1.NewEventServiceClient(mesh.Monitor)}
	handlers.Archive = firebreakv1.NewEvidenceServiceClient(mesh.Monitor)
	if err := handlers.Bootstrap(ctx, strings.TrimSpace(string(bootstrapToken))); err != nil {
		return err
	}
	// So that the first client does not see sandboxes that ended while no scheduler ran.
	if err := hosts.ApplyExits(ctx); err != nil {
		return err
	}
	return serve(ctx, env, mesh, handlers, halts)
}
