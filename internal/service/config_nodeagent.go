package service

import (
	"errors"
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
	// LostAfter is how long the host may be cut off before its VMs freeze and its sandboxes are lost.
	LostAfter time.Duration `yaml:"lost_after,omitempty"`
	// StopVMs has them stop with the nodeagent, as under dev, rather than wait for the next.
	StopVMs bool `yaml:"stop_vms,omitempty"`
	// AssumeEmulationAllowed, as under dev, lets a host that has lost KVM emulate the sandboxes that it has.
	AssumeEmulationAllowed bool `yaml:"assume_emulation_allowed,omitempty"`
}

// Check names what a nodeagent cannot do without.
func (c NodeAgentConfig) Check() error {
	switch {
	case c.FirstUID <= 0:
		return errors.New("nodeagent.first_uid is required: it starts the range of 4,096 users that VMs run as")
	case c.Proxy == "" || c.ProxySocket == "":
		return errors.New("nodeagent.proxy and nodeagent.proxy_socket are required: a guest has no network but this host's proxy")
	case c.LostAfter < 5*time.Second:
		return errors.New("nodeagent.lost_after must be at least 5s")
	}
	return nil
}
