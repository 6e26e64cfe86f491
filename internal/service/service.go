// Package service is how every service starts: configuration, certificates, its listener, giving up
// root, tracing, metrics, readiness, its connections to etcd and the monitor, and how it stops.
package service

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"github.com/firebreak-dev/firebreak/internal/confine"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// An Env is what a service is given. The working directory is Config.Dir.
type Env struct {
	Config      Config
	Credentials *pki.Credentials
	// Roots are the CAs by which it verifies servers outside the mesh. The proxy, the monitor, the
	// scheduler and any service with storage have them.
	Roots *x509.CertPool
	// Ready announces that the service takes calls at an address.
	Ready func(address string)

	health *health
}

// A Main runs a service until ctx ends. That is only after the calls in progress have had their time.
type Main func(ctx context.Context, env Env) error

// Run sets the process up for a service and runs it. keep are the capabilities that it keeps if it
// gives up root.
func Run(ctx context.Context, role pki.Role, config Config, ready func(string), main Main, keep ...int) error {
	if err := config.Storage.Check(); err != nil {
		return err
	}
	var roots *x509.CertPool
	callsOut := role == pki.Proxy || role == pki.Scheduler || config.Storage.HasPostgres() || config.Storage.HasS3()
	caFile, resolvConf := config.Proxy.CAFile, config.Proxy.ResolvConf
	if role == pki.Monitor {
		callsOut, caFile, resolvConf = true, config.Outbound.CAFile, config.Outbound.ResolvConf
	}
	if callsOut { // While it can still see its host's files.
		var err error
		if roots, err = loadRoots(caFile); err != nil {
			return err
		}
	}
	if err := os.Chdir(config.Dir); err != nil {
		return err
	}
	home, err := lockHome()
	if err != nil {
		return fmt.Errorf("%s: %w", config.Dir, err)
	}
	defer home.Close()
	creds, err := pki.Load(".")
	if err != nil {
		return err
	}
	if creds.Identity.Role != role {
		return fmt.Errorf("the certificate in %s is for the %s, not the %s", config.Dir, creds.Identity.Role, role)
	}
	if time.Now().After(creds.Expiry()) {
		return fmt.Errorf("the certificate in %s expired at %s; get another with `firebreak node join` or `firebreak cluster issue`", config.Dir, creds.Expiry().Format(time.RFC3339))
	}
	slog.SetDefault(slog.Default().With("instance", creds.Identity.Instance))
	probes, err := config.Metrics.listen(ctx)
	if err != nil {
		return err
	} else if probes != nil {
		defer probes.Close()
	}
	stopTracing, err := startTracing(ctx, creds.Identity)
	if err != nil {
		return err
	}
	defer stopTracing()
	if config.UID != 0 && role == pki.NodeAgent {
		return errors.New("the nodeagent must stay root; remove uid from its configuration")
	}
	if config.UID != 0 || callsOut {
		if err := copyResolverFiles(resolvConf); err != nil {
			return err
		}
	}
	if config.UID != 0 {
		if err := errors.Join(giveHomeTo(config.UID), confine.ToWorkingDirectory(), confine.ToUser(config.UID, keep...)); err != nil {
			return err
		}
	}

	stopProfile, err := startProfile()
	if err != nil {
		return err
	}
	defer stopProfile()

	return Env{Config: config, Credentials: creds, Roots: roots, Ready: ready}.run(ctx, probes, main)
}

// run runs main, and stops it in good order when asked ends. probes may be nil.
func (e Env) run(asked context.Context, probes net.Listener, main Main) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(asked))
	defer stop()
	e.health = newHealth(ctx)
	announce := e.Ready
	e.Ready = func(address string) {
		e.health.start()
		announce(address)
	}
	defer e.serveProbes(probes)()
	defer e.requireBasics()()

	var duties sync.WaitGroup
	defer duties.Wait()
	defer e.health.wait()
	defer stop()
	duties.Go(func() { e.keepRenewed(ctx) })
	duties.Go(func() { e.keepAnnounced(ctx) })
	duties.Go(func() {
		select {
		case <-asked.Done():
			e.drain(ctx)
			stop()
		case <-ctx.Done():
		}
	})
	return main(e.health.servers.In(ctx), e)
}

// drain turns work away, and lets what has begun finish. ctx is the service's.
func (e Env) drain(ctx context.Context) {
	if !e.health.stop() {
		return // It has not begun any.
	}
	config := e.Config.Shutdown
	slog.Info("stopping", "delay", config.Delay.String(), "timeout", config.Timeout.String())
	wait.Sleep(ctx, config.Delay)
	ctx, cancel := context.WithTimeout(ctx, config.Timeout)
	defer cancel()
	if left := e.health.servers.Drain(ctx); left > 0 {
		slog.Warn("cutting short the calls that have not finished", "calls", left)
	}
}

// Listen opens the service's address.
func (e Env) Listen(ctx context.Context) (net.Listener, error) {
	return new(net.ListenConfig).Listen(ctx, "tcp", e.Config.Listen)
}
