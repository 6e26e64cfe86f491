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

	// SpoolMiB is each engagement's quota for evidence that the monitor has not taken yet.
	SpoolMiB int `yaml:"spool_mib,omitempty"`
	// MonitorTimeout is how long evidence may wait before its engagement stalls.
	MonitorTimeout time.Duration `yaml:"monitor_timeout,omitempty"`

	Scheduler SchedulerConfig `yaml:"scheduler,omitempty"`
	NodeAgent NodeAgentConfig `yaml:"nodeagent,omitempty"`
	Proxy     ProxyConfig     `yaml:"proxy,omitempty"`
}

// SchedulerConfig is the scheduler's own part.
type SchedulerConfig struct {
	// BootstrapTokenFile, in Dir, holds a platform token to register if it is not known yet.
	BootstrapTokenFile string `yaml:"bootstrap_token_file,omitempty"`
	// AllowEmulation lets sandboxes be placed on hosts that emulate.
	AllowEmulation bool `yaml:"allow_emulation,omitempty"`
}

// NodeAgentConfig is the nodeagent's own part.
type NodeAgentConfig struct {
	Driver string `yaml:"driver,omitempty"`
	// FirstUID starts the range of users that VMMs run as.
	FirstUID int `yaml:"first_uid,omitempty"`
	// Proxy and ProxySocket are the gRPC address and the Unix socket of this host's proxy.
	Proxy       string `yaml:"proxy,omitempty"`
	ProxySocket string `yaml:"proxy_socket,omitempty"`
}

// ProxyConfig is the proxy's own part.
type ProxyConfig struct {
	// ResolvConf names the resolvers for in-scope names. It is relative to Dir.
	ResolvConf string `yaml:"resolv_conf,omitempty"`
	// AnyPrivateNetwork lets engagements list any private address.
	AnyPrivateNetwork bool `yaml:"any_private_network,omitempty"`
	// EtcdTimeout is how long a policy may go unconfirmed before its traffic stalls.
	EtcdTimeout time.Duration `yaml:"etcd_timeout,omitempty"`
}

// LoadConfig reads a file strictly, and fills in defaults.
func LoadConfig(path string) (Config, error) {
	config := Config{SpoolMiB: 32, MonitorTimeout: 30 * time.Second, Proxy: ProxyConfig{EtcdTimeout: 5 * time.Second}}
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
	default:
		return config, nil
	}
	return config, fmt.Errorf("%s: %w", path, err)
}
