// Package dev runs the whole mesh on one machine, for one user: each service as a process of its
// own, on loopback, with its own etcd, CA and token.
package dev

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"

	"go.yaml.in/yaml/v3"

	"github.com/firebreak-dev/firebreak/internal/confine"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/seal"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/token"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// Options are dev's flags.
type Options struct {
	DataDir string
	// Listen is the API's address, on loopback. Empty means the last one if it is free, or else any.
	Listen string
	// Console is the same for the web console.
	Console    string
	Driver     string
	WarmPool   int
	ResolvConf string
	// Forward is the forward proxy's address, if there is to be one.
	Forward string
}

const (
	anyPort   = "127.0.0.1:0"
	instance  = "local"
	tokenFile = token.BootstrapFile
)

// In the order that they start. Each stops before those that it needs.
var roles = []pki.Role{pki.Etcd, pki.Monitor, pki.Proxy, pki.NodeAgent, pki.Scheduler, pki.Listener}

type supervisor struct {
	options   Options
	dir       *dataDir
	ca        *pki.Authority
	token     []byte
	addresses map[pki.Role]string
	console   string
}

// Run needs root, and gives it up before it calls ready. It returns when ctx ends, or when any
// service does: a mesh with a part missing is not left running.
func Run(ctx context.Context, options Options, ready func(address string)) error {
	for flag, given := range map[string]string{"listen": options.Listen, "console": options.Console} {
		if address, err := netip.ParseAddrPort(given); given != "" && (err != nil || !address.Addr().IsLoopback()) {
			return fmt.Errorf("--%s %s: dev listens on loopback only; use an address such as 127.0.0.1:7443", flag, given)
		}
	}
	s, err := newSupervisor(ctx, options)
	if err != nil {
		return err
	}
	defer s.dir.own.Close()
	defer s.dir.services.Close()

	// The proxy starts first, and must know where the scheduler will be.
	reserved, err := s.reserve(ctx, options.Listen, "address")
	if err != nil {
		return err
	}
	defer reserved.Close()
	s.addresses[pki.Scheduler] = reserved.Addr().String()
	console, err := s.reserve(ctx, options.Console, "console")
	if err != nil {
		return err
	}
	defer console.Close()
	s.console = console.Addr().String()

	ended := make(chan *child, len(roles))
	for _, role := range roles {
		configFile, err := s.prepare(ctx, role)
		if err != nil {
			return fmt.Errorf("setting up the %s: %w", role, err)
		}
		if role == pki.Scheduler {
			reserved.Close()
		}
		if role == pki.Monitor {
			console.Close()
		}
		c, err := startChild(ctx, role, configFile, s.dir.services)
		if c != nil {
			defer c.stop()
		}
		if ctx.Err() != nil {
			return nil // Asked to stop while starting.
		} else if err != nil {
			return err
		}
		s.addresses[role] = c.address
		go func() {
			<-c.done
			ended <- c
		}()
	}

	if err := s.publish(); err != nil {
		return err
	}
	uid, ok := sudoUser()
	if !ok {
		uid = s.dir.firstUID + len(roles)
	}
	if err := confine.ToUser(uid); err != nil {
		return err
	}
	ready(s.addresses[pki.Scheduler])
	select {
	case <-ctx.Done():
		return nil
	case c := <-ended:
		return fmt.Errorf("the %s ended, so everything was stopped: %w", c.role, c.failure())
	}
}

func newSupervisor(ctx context.Context, options Options) (s *supervisor, err error) {
	// The proxy and the monitor read it from their own directories.
	if options.ResolvConf, err = filepath.Abs(options.ResolvConf); err != nil {
		return nil, err
	}
	s = &supervisor{options: options, addresses: map[pki.Role]string{}}
	if s.dir, err = openDataDir(ctx, options.DataDir); err != nil {
		return nil, err
	}
	if s.ca, err = pki.OpenAuthority(s.dir.private(pki.AuthorityFile)); err != nil {
		return nil, err
	}
	if s.token, err = os.ReadFile(s.dir.private(tokenFile)); errors.Is(err, fs.ErrNotExist) {
		s.token = []byte(token.New(token.DefaultTenant).Reveal())
		err = disk.WriteFile(s.dir.private(tokenFile), s.token)
	}
	return s, err
}

// prepare gives a service its directory, a new certificate and its configuration file.
func (s *supervisor) prepare(ctx context.Context, role pki.Role) (string, error) {
	config := service.Config{
		Dir: filepath.Join(s.dir.path, string(role)), Listen: anyPort, UID: s.dir.firstUID + slices.Index(roles, role),
		Monitor: s.addresses[pki.Monitor],
	}
	if role != pki.Etcd {
		config.Etcd = []string{s.addresses[pki.Etcd]}
	}
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return "", err
	}
	var hosts []string
	switch role {
	case pki.Proxy:
		config.Schedulers = []string{s.addresses[pki.Scheduler]}
		config.Proxy = service.ProxyConfig{ResolvConf: s.options.ResolvConf, AnyPrivateNetwork: true, Forward: service.ForwardConfig{Listen: s.options.Forward}}
	case pki.NodeAgent:
		config.UID = 0
		config.NodeAgent = service.NodeAgentConfig{
			Driver: s.options.Driver, WarmPool: s.options.WarmPool, FirstUID: s.dir.firstUID + firstVMUser, StopVMs: true, AssumeEmulationAllowed: true, AllowUnlimitedVMs: true,
			Proxy: s.addresses[pki.Proxy], ProxySocket: filepath.Join(s.dir.path, string(pki.Proxy), handoff.SocketFile),
		}
	case pki.Scheduler:
		config.Listen = s.addresses[pki.Scheduler]
		host, _, _ := net.SplitHostPort(config.Listen)
		hosts = []string{"localhost", host}
		config.Scheduler = service.SchedulerConfig{BootstrapTokenFile: tokenFile, AllowEmulation: true, AssumeEmulationAllowed: true}
		if err := errors.Join(disk.WriteFile(filepath.Join(config.Dir, tokenFile), s.token), seal.Ensure(config.Dir)); err != nil {
			return "", err
		}
	case pki.Monitor:
		config.Schedulers, config.Console.Listen = []string{s.addresses[pki.Scheduler]}, s.console
		config.Outbound = service.OutboundConfig{ResolvConf: s.options.ResolvConf, AnyPrivateNetwork: true}
	case pki.Etcd, pki.Listener:
	}
	if err := s.ca.Issue(config.Dir, pki.Identity{Role: role, Instance: instance}, hosts...); err != nil {
		return "", err
	}
	text, err := yaml.Marshal(config)
	if err != nil {
		return "", err
	}
	path := s.dir.private(string(role) + ".yaml")
	return path, os.WriteFile(path, text, 0o600)
}

// reserve keeps the last run's address, which is in a file, if it can, so that running clients find the new one.
func (s *supervisor) reserve(ctx context.Context, given, file string) (net.Listener, error) {
	listen := new(net.ListenConfig).Listen
	if given != "" {
		return listen(ctx, "tcp", given)
	}
	if last, err := os.ReadFile(s.dir.private(file)); err == nil {
		if listener, err := listen(ctx, "tcp", string(last)); err == nil {
			return listener, nil
		}
	}
	return listen(ctx, "tcp", anyPort)
}

func (s *supervisor) publish() error {
	address := s.addresses[pki.Scheduler]
	client, err := json.MarshalIndent(firebreak.Config{Address: address, Token: string(s.token), CA: string(s.ca.PEM())}, "", "  ")
	if err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(s.dir.private("address"), []byte(address), 0o600),
		os.WriteFile(s.dir.private("console"), []byte(s.console), 0o600),
		s.dir.publish(pki.CAFile, s.ca.PEM()),
		s.dir.publish(firebreak.ConfigFile, client),
	)
}
