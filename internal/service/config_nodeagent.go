package service

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"time"
)

// NodeAgentConfig is the nodeagent's own part.
type NodeAgentConfig struct {
	Driver string `yaml:"driver,omitempty"`
	// FirstUID starts the range of users that VMMs run as.
	FirstUID int `yaml:"first_uid,omitempty"`
	// Proxy and ProxySocket are the gRPC address and the Unix socket of this host's proxy.
	Proxy       string `yaml:"proxy,omitempty"`
	ProxySocket string `yaml:"proxy_socket,omitempty"`
	// Advertise is where other machines reach it, if that is not Listen.
	Advertise string            `yaml:"advertise,omitempty"`
	Labels    map[string]string `yaml:"labels,omitempty"`
	// MaxSandboxes and MaxMemoryMiB are the host's capacity: by default 4,096, and four times its memory.
	MaxSandboxes uint32 `yaml:"max_sandboxes,omitempty"`
	MaxMemoryMiB uint64 `yaml:"max_memory_mib,omitempty"`
	// WarmPool is how many VMs it keeps restored and frozen, for each template that is in use.
	WarmPool int `yaml:"warm_pool,omitempty"`
	// LostAfter is how long the host may be cut off before its VMs freeze and its sandboxes are lost.
	LostAfter time.Duration `yaml:"lost_after,omitempty"`
	// StopVMs has them stop with the nodeagent, as under dev, rather than wait for the next.
	StopVMs bool `yaml:"stop_vms,omitempty"`
	// AssumeEmulationAllowed, as under dev, lets a host that has lost KVM emulate the sandboxes that it has.
	AssumeEmulationAllowed bool `yaml:"assume_emulation_allowed,omitempty"`

	VM VMConfig `yaml:"vm,omitempty"`
	// AllowUnlimitedVMs, as under dev, lets a host on KVM run though it can make no cgroups.
	AllowUnlimitedVMs bool `yaml:"allow_unlimited_vms,omitempty"`
}

// VMConfig is what a host holds each VM to, besides its template's CPUs and memory.
type VMConfig struct {
	// Cgroup has the VMs' groups: by default /firebreak. A relative path starts at the nodeagent's own
	// group on cgroup v1, and at the one above that on v2.
	Cgroup string `yaml:"cgroup,omitempty"`
	// OverheadMiB is the memory that a VMM may use for itself: by default 256.
	OverheadMiB int `yaml:"overhead_mib,omitempty"`
	// These are for reads and writes together, of its disk and again of its image: by default 500 and 10,000.
	DiskMiBPerSecond int `yaml:"disk_mib_per_second,omitempty"`
	DiskOpsPerSecond int `yaml:"disk_ops_per_second,omitempty"`
}

func (c VMConfig) check() error {
	for _, limit := range []struct {
		key              string
		value, low, high int
	}{
		{"overhead_mib", c.OverheadMiB, 64, 65_536}, {"disk_mib_per_second", c.DiskMiBPerSecond, 1, 1_000_000}, {"disk_ops_per_second", c.DiskOpsPerSecond, 10, 10_000_000},
	} {
		if limit.value != 0 && (limit.value < limit.low || limit.value > limit.high) {
			return fmt.Errorf("nodeagent.vm.%s is %d, and must be from %d to %d", limit.key, limit.value, limit.low, limit.high)
		}
	}
	// Empty groups in it are removed, so it must be the VMs' alone.
	if c.Cgroup != "" && (path.Clean(c.Cgroup) != c.Cgroup || !strings.HasPrefix(path.Base(c.Cgroup), "firebreak") || strings.HasPrefix(c.Cgroup, "..")) {
		return fmt.Errorf("nodeagent.vm.cgroup is %q, and must be a plain path whose last name starts with firebreak", c.Cgroup)
	}
	return nil
}

// Check names what a nodeagent cannot do without.
func (c NodeAgentConfig) Check() error {
	switch {
	case c.FirstUID <= 0:
		return errors.New("nodeagent.first_uid is required: it starts the range of 4,096 users that VMs run as")
	case c.Proxy == "" || c.ProxySocket == "":
		return errors.New("nodeagent.proxy and nodeagent.proxy_socket are required: a guest has no network but this host's proxy")
	case c.WarmPool < 0 || c.WarmPool > 256:
		return fmt.Errorf("nodeagent.warm_pool is %d, and must be from 0 to 256", c.WarmPool)
	case c.LostAfter < 5*time.Second:
		return errors.New("nodeagent.lost_after must be at least 5s")
	}
	return c.VM.check()
}
