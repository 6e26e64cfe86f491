package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/dev"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/etcd"
	"github.com/firebreak-dev/firebreak/services/listener"
	"github.com/firebreak-dev/firebreak/services/monitor"
	"github.com/firebreak-dev/firebreak/services/nodeagent"
	"github.com/firebreak-dev/firebreak/services/proxy"
	"github.com/firebreak-dev/firebreak/services/scheduler"
)

const devShutdownTimeout = 2 * time.Second

// startLog logs to standard error.
func (a *app) startLog(name string, config service.LogConfig) error {
	if a.json {
		config.Format = service.LogJSON
	}
	logger, err := config.Logger(a.stderr, name)
	if err == nil {
		slog.SetDefault(logger)
	}
	return err
}

func (a *app) serve() *cobra.Command {
	var configFile string
	var supervised bool
	cmd := command("serve scheduler|nodeagent|proxy|listener|monitor|etcd", "Run one service", 1, 1, func(ctx context.Context, args []string) error {
		role := pki.Role(args[0])
		main := map[pki.Role]service.Main{
			pki.Scheduler: scheduler.Main, pki.NodeAgent: nodeagent.Main, pki.Proxy: proxy.Main, pki.Monitor: monitor.Main, pki.Etcd: etcd.Main,
			pki.Listener: listener.Main,
		}[role]
		if main == nil {
			return fmt.Errorf("unknown service %q; use scheduler, nodeagent, proxy, listener, monitor or etcd", role)
		}
		var keep []int
		if role == pki.Proxy {
			keep = []int{unix.CAP_NET_RAW}
		}
		config, err := service.LoadConfig(configFile)
		if err != nil {
			return err
		}
		if role == pki.Listener && config.Listener.Network.NeedsLowPorts() {
			keep = []int{unix.CAP_NET_BIND_SERVICE}
		}
		if supervised {
			if ctx, err = dev.Supervised(ctx); err != nil {
				return err
			}
			// A person reads dev's log, and waits for it to stop. No other copy could take a call over.
			config.Log.Format, config.Shutdown.Timeout = service.LogText, devShutdownTimeout
		}
		if err := a.startLog(args[0], config.Log); err != nil {
			return err
		}
		err = service.Run(ctx, role, config, func(address string) {
			_ = a.result(object{{"id", role}, {"state", "ready"}, {"address", address}}, "ready "+address)
		}, main, keep...)
		if ctx.Err() != nil && errors.Is(err, context.Canceled) {
			return nil
		}
		if err != nil && config.Log.Format != service.LogText {
			slog.Error("failed", "error", err) // What the CLI prints of it is no line of the log.
		}
		return err
	})
	cmd.Flags().StringVar(&configFile, "config", "", "the service's configuration file")
	required(cmd, "config")
	cmd.Flags().BoolVar(&supervised, dev.SupervisedFlag, false, "")
	_ = cmd.Flags().MarkHidden(dev.SupervisedFlag)
	return cmd
}
