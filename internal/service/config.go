package service

import (
	"errors"
	"fmt"
	"os"
	"time"

	"go.yaml.in/yaml/v3"
)

// Config is a service's configuration file.
type Config struct {
	// Dir holds all that the service stores, and its certificates.
	Dir    string `yaml:"dir"`
	Listen string `yaml:"listen"`
	// UID, if set, is the user that a service started as root becomes, with Dir as its root directory.
	UID int `yaml:"uid,omitempty"`

	Etcd    []string `yaml:"etcd,omitempty"`
	Monitor string   `yaml:"monitor,omitempty"`
	// Schedulers renew the service's certificate. With none, it is not renewed. A proxy and the
	// monitor need them for their engagements' keys too.
	Schedulers []string `yaml:"schedulers,omitempty"`

	// SpoolMiB is each engagement's quota for evidence that the monitor has not taken yet.
	SpoolMiB int `yaml:"spool_mib,omitempty"`
	// MonitorTimeout is how long evidence may wait before its engagement stalls.
	MonitorTimeout time.Duration `yaml:"monitor_timeout,omitempty"`

	Scheduler  SchedulerConfig  `yaml:"scheduler,omitempty"`
	NodeAgent  NodeAgentConfig  `yaml:"nodeagent,omitempty"`
	Proxy      ProxyConfig      `yaml:"proxy,omitempty"`
	Listener   ListenerConfig   `yaml:"listener,omitempty"`
	EtcdMember EtcdMemberConfig `yaml:"etcd_member,omitempty"`
	Console    ConsoleConfig    `yaml:"console,omitempty"`
	Outbound   OutboundConfig   `yaml:"outbound,omitempty"`
}

// OutboundConfig is for the monitor's calls to webhooks and reviewers. Its keys are as for the proxy.
type OutboundConfig struct {
	ResolvConf        string `yaml:"resolv_conf,omitempty"`
	CAFile            string `yaml:"ca_file,omitempty"`
	AnyPrivateNetwork bool   `yaml:"any_private_network,omitempty"`
}

// EtcdMemberConfig is for an etcd of several members.
type EtcdMemberConfig struct {
	// Peers has the address at which each member, this one too, listens for the others, by the name
	// in its certificate.
	Peers map[string]string `yaml:"peers,omitempty"`
}

// SchedulerConfig is the scheduler's own part.
type SchedulerConfig struct {
	// BootstrapTokenFile, in Dir, holds a platform token to register if it is not known yet.
	BootstrapTokenFile string `yaml:"bootstrap_token_file,omitempty"`
	// AllowEmulation lets engagements that ask for it use hosts that emulate. With
	// AssumeEmulationAllowed, as under dev, they need not ask.
	AllowEmulation         bool `yaml:"allow_emulation,omitempty"`
	AssumeEmulationAllowed bool `yaml:"assume_emulation_allowed,omitempty"`
	// CertificateLifetime is that of the certificates that it signs. Services renew them half way.
	CertificateLifetime time.Duration `yaml:"certificate_lifetime,omitempty"`
	// CloseAfter is how long after its expiry an engagement closes.
	CloseAfter time.Duration `yaml:"close_after,omitempty"`
}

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

// ProxyConfig is the proxy's own part.
type ProxyConfig struct {
	// Advertise is where other hosts' proxies reach it, if that is not Listen.
	Advertise string `yaml:"advertise,omitempty"`
	// ResolvConf names the resolvers for in-scope names. It is read at start.
	ResolvConf string `yaml:"resolv_conf,omitempty"`
	// CAFile adds to the host's own CAs, by which servers are verified. It is read at start.
	CAFile string `yaml:"ca_file,omitempty"`
	// AnyPrivateNetwork lets engagements list any private address.
	AnyPrivateNetwork bool `yaml:"any_private_network,omitempty"`
	// EtcdTimeout is how long a policy may go unconfirmed before its traffic stalls.
	EtcdTimeout time.Duration `yaml:"etcd_timeout,omitempty"`
	Forward     ForwardConfig `yaml:"forward,omitempty"`
}

// ForwardConfig is for the forward proxy, which staging targets use. Without Listen there is none.
type ForwardConfig struct {
	Listen string `yaml:"listen,omitempty"`
	// Certificate, in Dir, has a certificate and its key in PEM. With it, clients reach the proxy by TLS.
	Certificate string `yaml:"certificate,omitempty"`
}

// ListenerConfig is the listener's own part.
type ListenerConfig struct {
	Callbacks CallbackQuotas  `yaml:"callbacks,omitempty"`
	Network   ListenerNetwork `yaml:"network,omitempty"`
	// Advertise is where other machines reach it, if that is not Listen.
	Advertise string `yaml:"advertise,omitempty"`
	// EtcdTimeout is as for the proxy.
	EtcdTimeout time.Duration `yaml:"etcd_timeout,omitempty"`
	Board       BoardQuotas   `yaml:"board,omitempty"`
}

// BoardQuotas are for each engagement's message board.
type BoardQuotas struct {
	MessagesPerSecond int   `yaml:"messages_per_second,omitempty"`
	Messages          int64 `yaml:"messages,omitempty"`
	MiB               int64 `yaml:"mib,omitempty"`
	Topics            int64 `yaml:"topics,omitempty"`
}

func (q BoardQuotas) areSound() bool {
	return min(int64(q.MessagesPerSecond), q.Messages, q.MiB, q.Topics) > 0 && max(int64(q.MessagesPerSecond), q.Messages, q.MiB) <= 1e9 && q.Topics <= 10_000
}

// LoadConfig reads a file strictly, and fills in defaults.
func LoadConfig(path string) (Config, error) {
	config := Config{
		SpoolMiB: 32, MonitorTimeout: 30 * time.Second,
		Scheduler: SchedulerConfig{CertificateLifetime: 30 * 24 * time.Hour, CloseAfter: 24 * time.Hour},
		NodeAgent: NodeAgentConfig{LostAfter: time.Minute},
		Proxy:     ProxyConfig{ResolvConf: hostResolvConf, EtcdTimeout: 5 * time.Second},
		Outbound:  OutboundConfig{ResolvConf: hostResolvConf},
		Listener:  ListenerConfig{Callbacks: DefaultCallbackQuotas, EtcdTimeout: 5 * time.Second},
	}
	config.Listener.Board = BoardQuotas{MessagesPerSecond: 1000, Messages: 500_000, MiB: 512, Topics: 1000}
	file, err := os.Open(path)
	if err != nil {
		return config, err
	}
	defer file.Close()
	decoder := yaml.NewDecoder(file)
	decoder.KnownFields(true)
	switch err = decoder.Decode(&config); {
	case err != nil:
	case config.Dir == "" || config.Listen == "":
		err = errors.New("dir and listen are required")
	case config.SpoolMiB < 16:
		err = errors.New("spool_mib must be at least 16, to hold the largest event")
	case config.Scheduler.CertificateLifetime < 10*time.Second:
		err = errors.New("scheduler.certificate_lifetime must be at least 10s")
	case config.Scheduler.CloseAfter <= 0 || config.Proxy.EtcdTimeout <= 0 || config.Listener.EtcdTimeout <= 0 || config.MonitorTimeout <= 0:
		err = errors.New("close_after, etcd_timeout and monitor_timeout must be above 0")
	case !config.Listener.Board.areSound():
		err = errors.New("each quota in listener.board must be from 1 to a billion, and topics at most 10000")
	default:
		if err = errors.Join(config.Listener.settleCallbacks(), config.Console.Check()); err == nil {
			return config, nil
		}
	}
	return config, fmt.Errorf("%s: %w", path, err)
}
