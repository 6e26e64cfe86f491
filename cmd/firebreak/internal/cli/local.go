package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/internal/demo"
	"github.com/firebreak-dev/firebreak/internal/dev"
	"github.com/firebreak-dev/firebreak/internal/install"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/nodeagent"
	"github.com/firebreak-dev/firebreak/services/nodeagent/machine"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm/firecracker"
)

// becomeRoot runs this command line again under sudo, unless we are root already.
func (a *app) becomeRoot() error {
	if os.Geteuid() == 0 {
		return nil
	}
	sudo, err := exec.LookPath("sudo")
	if err != nil {
		return errors.New("this needs root to make network namespaces, and sudo is not installed")
	}
	executable, err := os.Executable()
	if err != nil {
		return err
	}
	a.tell("asking for sudo, to make network namespaces")
	argv := []string{"sudo", "env", "FIREBREAK_DATA_DIR=" + a.dataDir}
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); name == "PATH" || name == service.LogVariable || strings.HasPrefix(name, "OTEL_") || strings.HasPrefix(name, "SSL_CERT_") {
			argv = append(argv, variable)
		}
	}
	return syscall.Exec(sudo, append(append(argv, executable), os.Args[1:]...), os.Environ())
}

func driverFlag(cmd *cobra.Command, to *string) {
	cmd.Flags().StringVar(to, "driver", "auto", "auto, "+machine.Firecracker+", "+machine.QEMUOnKVM+" or "+machine.QEMUEmulated)
	cmd.PreRunE = func(*cobra.Command, []string) error {
		_, err := machine.Candidates(*to, "")
		return err
	}
}

func (a *app) dev() *cobra.Command {
	var options dev.Options
	cmd := command("dev", "Run every service on this machine, until Ctrl-C", 0, 0, func(ctx context.Context, _ []string) (err error) {
		if a.dataDir, err = filepath.Abs(a.dataDir); err != nil {
			return err
		}
		// Before sudo, so that it belongs to its user.
		if err := os.MkdirAll(a.dataDir, 0o700); err != nil {
			return err
		}
		if err := a.becomeRoot(); err != nil {
			return err
		}
		if err := a.startLog("dev", service.LogConfig{Format: service.LogText}); err != nil {
			return err
		}
		options.DataDir = a.dataDir
		slog.Info("starting; the first start boots a guest", "data_dir", a.dataDir)
		return dev.Run(ctx, options, func(address string) {
			slog.Info("serving the API", "address", address)
			_ = a.result(object{{"id", "dev"}, {"state", "ready"}, {"address", address}, {"data_dir", a.dataDir}}, "ready")
		})
	})
	driverFlag(cmd, &options.Driver)
	cmd.Flags().StringVar(&options.Listen, "listen", "", "the API's address on loopback (default: the last one used, or a free port)")
	cmd.Flags().StringVar(&options.Console, "console", "", "the web console's address on loopback (default: the last one used, or a free port)")
	cmd.Flags().StringVar(&options.Forward, "forward-proxy", "", "an `ADDRESS:PORT` at which staging targets can use the forward proxy")
	cmd.Flags().IntVar(&options.WarmPool, "warm-pool", 0, "how many VMs to keep ready for each template that is in use")
	cmd.Flags().StringVar(&options.ResolvConf, "resolv-conf", "/etc/resolv.conf", "names the resolvers for in-scope names")
	return cmd
}

func (a *app) doctor() *cobra.Command {
	var driver string
	var installFirecracker bool
	cmd := command("doctor", "Boot a guest with each driver, and say what works and how to fix the rest", 0, 0, func(ctx context.Context, _ []string) error {
		prefix, err := install.Find()
		if err == nil {
			err = a.becomeRoot()
		}
		if err != nil {
			return err
		}
		report := func(f nodeagent.Finding) {
			lines := []string{fmt.Sprintf("%-12s %-14s %s", f.Status, f.ID, f.Detail)}
			if f.Fix != "" {
				lines = append(lines, fmt.Sprintf("%27s fix: %s", "", f.Fix))
			}
			_ = a.result(f, lines...)
		}
		if !installFirecracker {
			return nodeagent.Doctor(ctx, prefix, driver, report)
		}
		finding, err := nodeagent.InstallFirecracker(ctx, prefix, firecracker.Pinned)
		if err == nil {
			report(finding)
		}
		return err
	})
	driverFlag(cmd, &driver)
	cmd.Flags().BoolVar(&installFirecracker, "install-firecracker", false, "instead, install Firecracker "+firecracker.Pinned.Version+" if KVM works here")
	return cmd
}

func (a *app) demo() *cobra.Command {
	var driver, keep string
	var cluster bool
	cmd := command("demo", "Run a scoped scan from a microVM, in a lab with no uplink", 0, 0, func(ctx context.Context, _ []string) error {
		executable, err := os.Executable()
		if err == nil {
			err = a.becomeRoot()
		}
		if err != nil {
			return err
		}
		story := a.stdout
		if a.json {
			story = io.Discard
		}
		var result any
		if cluster {
			result, err = demo.RunCluster(ctx, story, executable, driver)
		} else {
			result, err = demo.Run(ctx, story, executable, driver, keep)
		}
		if err != nil {
			return err
		}
		return a.result(result)
	})
	cmd.Flags().BoolVar(&cluster, "cluster", false, "instead, start three hosts and fork a sandbox across them")
	cmd.Flags().StringVar(&keep, "keep", "", "a directory in which to leave the evidence bundle and its report")
	cmd.MarkFlagsMutuallyExclusive("cluster", "keep")
	driverFlag(cmd, &driver)
	return cmd
}
