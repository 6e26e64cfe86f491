package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/token"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// The ports of a cluster's services.
const (
	etcdPort, etcdPeerPort, schedulerPort, monitorPort, nodeagentPort, proxyPort = 2379, 2380, 7443, 7444, 7445, 7446

	listenerPort = 7448
)

// ClusterOptions describe a cluster.
type ClusterOptions struct {
	Program, Dir, Driver string
	// Controls is the number of machines for the control plane. Each has a member of etcd, the first
	// two a scheduler, and the last the monitor and the listener.
	Controls, Hosts int
	// Env adds to every service's environment.
	Env []string
	// Configure, if set, may change each service's configuration.
	Configure func(*Service)
}

// A Cluster is Firebreak on several machines of the lab, set up as its documentation says and with
// the CLI alone. Each machine is a network namespace, with a directory that no other can see.
type Cluster struct {
	Access
	Machines []*Machine
	Services []*Service

	options    ClusterOptions
	resolvConf string
	caFile     string
	// shared is the part of the configuration that all services have in common.
	shared service.Config
	uid    int
	mu     sync.Mutex // For Services, while hosts start.
}

// A Machine is one of a cluster's.
type Machine struct {
	*Node
	Name, Addr, Addr6, Dir string
}

func (m *Machine) address(port int) string { return fmt.Sprint(m.Addr, ":", port) }

// StartCluster returns once every service is ready.
func (l *Lab) StartCluster(ctx context.Context, options ClusterOptions) (c *Cluster, err error) {
	proxyDir := func(host string) string { return filepath.Join(options.Dir, host, string(pki.Proxy)) }
	c = &Cluster{Access: Access{options.Program, filepath.Join(options.Dir, "client"), l, proxyDir}, options: options}
	defer func() {
		if err != nil {
			c.Close()
			c = nil
		}
	}()
	// Below the users of dev, and apart from those of other clusters.
	c.uid = 1_700_000_000 + int(crc32.ChecksumIEEE([]byte(options.Dir))%2000)<<16
	if c.resolvConf, err = writeResolvConf(options.Dir); err != nil {
		return c, err
	}
	if c.caFile, err = l.CA.WriteFile(options.Dir); err != nil {
		return c, err
	}
	var controls, hosts []*Machine
	for i := range options.Controls + options.Hosts {
		name, group := fmt.Sprint("control", i+1), &controls
		if i >= options.Controls {
			name, group = fmt.Sprint("host", i+1-options.Controls), &hosts
		}
		m, err := c.AddMachine(name)
		if err != nil {
			return c, err
		}
		*group = append(*group, m)
	}
	if err := c.startControlPlane(ctx, controls); err != nil {
		return c, err
	}
	var starting errgroup.Group
	for _, m := range hosts {
		proxy, nodeagent, err := c.AddHost(m)
		if err != nil {
			return c, errors.Join(err, starting.Wait())
		}
		starting.Go(func() error {
			secret, err := c.run(ctx, l.Host, "", "node", "token", m.Name)
			if err == nil {
				err = c.Join(ctx, m, secret)
			}
			if err != nil {
				return err
			}
			return errors.Join(proxy.Start(ctx), nodeagent.Start(ctx))
		})
	}
	return c, starting.Wait()
}

// AddMachine adds one that runs nothing yet.
func (c *Cluster) AddMachine(name string) (m *Machine, err error) {
	n := 11 + len(c.Machines)
	m = &Machine{Name: name, Addr: fmt.Sprint("192.0.2.", n), Addr6: fmt.Sprint("2001:db8:ffff::", n), Dir: filepath.Join(c.options.Dir, name)}
	if m.Node, err = c.lab.AddNode(m.Addr, m.Addr6); err != nil {
		return nil, err
	}
	c.Machines = append(c.Machines, m)
	return m, os.MkdirAll(m.Dir, 0o700)
}

func (c *Cluster) run(ctx context.Context, on *Node, stdin string, args ...string) (string, error) {
	cmd := c.Command(ctx, args...)
	cmd.Stdin = strings.NewReader(stdin)
	output, err := on.Output(cmd)
	return strings.TrimSpace(string(output)), err
}

func (c *Cluster) startControlPlane(ctx context.Context, controls []*Machine) error {
	if _, err := c.run(ctx, c.lab.Host, "", "cluster", "init", c.DataDir); err != nil {
		return err
	}
	schedulers, last := controls[:min(2, len(controls))], controls[len(controls)-1]
	peers := map[string]string{}
	c.shared.Monitor = last.address(monitorPort)
	for _, m := range controls {
		c.shared.Etcd, peers[m.Name] = append(c.shared.Etcd, m.address(etcdPort)), m.address(etcdPeerPort)
	}
	for _, m := range schedulers {
		c.shared.Schedulers = append(c.shared.Schedulers, m.address(schedulerPort))
	}

	for _, stage := range []struct {
		role      pki.Role
		port      int
		on        []*Machine
		configure func(*service.Config)
	}{
		{pki.Etcd, etcdPort, controls, func(config *service.Config) { config.EtcdMember.Peers = peers }},
		{pki.Monitor, monitorPort, []*Machine{last}, func(config *service.Config) {
			config.Outbound = service.OutboundConfig{ResolvConf: c.resolvConf, CAFile: c.caFile}
		}},
		{pki.Scheduler, schedulerPort, schedulers, func(config *service.Config) {
			config.Scheduler = service.SchedulerConfig{BootstrapTokenFile: token.BootstrapFile, AllowEmulation: true}
		}},
		{pki.Listener, listenerPort, []*Machine{last}, func(*service.Config) {}},
	} {
		var starting errgroup.Group // No member of etcd is ready before most are running.
		for _, m := range stage.on {
			s, err := c.addService(m, stage.role, stage.port, stage.configure)
			starting.Go(func() error {
				if err == nil {
					_, err = c.run(ctx, c.lab.Host, "", "cluster", "issue", string(stage.role), m.Name, "--from", c.DataDir, "--dir", s.Config.Dir, "--host", m.Addr)
				}
				if err != nil {
					return err
				}
				return s.Start(ctx)
			})
		}
		if err := starting.Wait(); err != nil {
			return err
		}
	}

	secret, err := os.ReadFile(filepath.Join(c.DataDir, token.BootstrapFile))
	if err != nil {
		return err
	}
	client, err := json.Marshal(firebreak.Config{Address: strings.Join(c.shared.Schedulers, ","), Token: string(secret), CA: filepath.Join(c.DataDir, pki.CAFile)})
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(c.DataDir, firebreak.ConfigFile), client, 0o600)
}

// AddHost writes the configuration of a host's two services. It neither joins nor starts them.
func (c *Cluster) AddHost(m *Machine) (proxy, nodeagent *Service, err error) {
	proxy, err = c.addService(m, pki.Proxy, proxyPort, func(config *service.Config) {
		config.Proxy.ResolvConf, config.Proxy.CAFile = c.resolvConf, c.caFile
	})
	if err != nil {
		return nil, nil, err
	}
	nodeagent, err = c.addService(m, pki.NodeAgent, nodeagentPort, func(config *service.Config) {
		config.UID, config.NodeAgent = 0, service.NodeAgentConfig{
			Driver: c.options.Driver, FirstUID: c.uid + 4096*(1+slices.Index(c.Machines, m)), Labels: map[string]string{"name": m.Name},
			Proxy: proxy.Config.Listen, ProxySocket: filepath.Join(proxy.Config.Dir, handoff.SocketFile),
		}
	})
	return proxy, nodeagent, err
}

// Join gets a host its certificates.
func (c *Cluster) Join(ctx context.Context, m *Machine, secret string) error {
	_, err := c.run(ctx, m.Node, secret, "node", "join",
		"--nodeagent", c.Service(pki.NodeAgent, m.Name).ConfigFile(), "--proxy", c.Service(pki.Proxy, m.Name).ConfigFile())
	return err
}

func (c *Cluster) addService(m *Machine, role pki.Role, port int, configure func(*service.Config)) (*Service, error) {
	s := &Service{Role: role, Machine: m, Config: c.shared, cluster: c}
	c.mu.Lock()
	c.Services = append(c.Services, s)
	s.Config.Dir, s.Config.Listen, s.Config.UID = filepath.Join(m.Dir, string(role)), m.address(port), c.uid+len(c.Services)
	c.mu.Unlock()
	if configure(&s.Config); c.options.Configure != nil {
		c.options.Configure(s)
	}
	return s, s.writeConfig()
}

// Service finds the one with a role on a machine, or returns nil.
func (c *Cluster) Service(role pki.Role, machine string) *Service {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.Services {
		if s.Role == role && s.Machine.Name == machine {
			return s
		}
	}
	return nil
}

// Partition has the router drop all that passes between a machine and the cluster's others, until
// Heal. It can still reach the rest of the lab.
func (c *Cluster) Partition(m *Machine) error {
	var rules []string
	for _, other := range c.Machines {
		rules = append(rules, fmt.Sprintf("ip saddr %s ip daddr %s drop\nip saddr %[2]s ip daddr %[1]s drop", m.Addr, other.Addr))
	}
	return c.lab.Router.Firewall(rules...)
}

// Heal ends every partition.
func (c *Cluster) Heal() error { return c.lab.Router.nft("flush ruleset") }

// VMMs returns the processes of the VMs that the nodeagent in a machine's or dev's directory has
// started, by the VM's name. Each has a file in its VM's directory as its standard input.
func VMMs(dir string) map[string]int {
	found := map[string]int{}
	files, _ := filepath.Glob(filepath.Join(dir, string(pki.NodeAgent), "vms", "*", "input"))
	inputs, _ := filepath.Glob("/proc/[0-9]*/fd/0")
	for _, input := range inputs {
		open, err := os.Stat(input)
		if err != nil || !open.Mode().IsRegular() {
			continue
		}
		for _, file := range files {
			if info, err := os.Stat(file); err == nil && os.SameFile(info, open) {
				found[filepath.Base(filepath.Dir(file))], _ = strconv.Atoi(strings.Split(input, "/")[2])
			}
		}
	}
	return found
}

// Spares returns the directories of the warm VMs that are ready, below a nodeagent's.
func Spares(dir string) (found []string) {
	names, _ := filepath.Glob(filepath.Join(dir, "vms", "bake-spare-*", "name"))
	for _, name := range names {
		found = append(found, filepath.Dir(name))
	}
	return found
}

// Close ends the services, and the VMs that would outlive them.
func (c *Cluster) Close() {
	for _, s := range slices.Backward(c.Services) {
		s.Kill()
	}
	for _, m := range c.Machines {
		for vm, pid := range VMMs(m.Dir) {
			_ = syscall.Kill(pid, syscall.SIGKILL)
			removeCgroups(vm)
		}
	}
}

// removeCgroups does for a VM what its nodeagent would have.
func removeCgroups(vm string) {
	v1, _ := filepath.Glob("/sys/fs/cgroup/*/firebreak/*-" + vm)
	v2, _ := filepath.Glob("/sys/fs/cgroup/firebreak/*-" + vm)
	for _, dir := range append(v1, v2...) {
		for try := 0; try < 100 && errors.Is(syscall.Rmdir(dir), syscall.EBUSY); try++ {
			time.Sleep(50 * time.Millisecond)
		}
	}
}
