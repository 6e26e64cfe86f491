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

	Storage StorageConfig `yaml:"storage,omitempty"`

	Metrics  MetricsConfig  `yaml:"metrics,omitempty"`
	Log      LogConfig      `yaml:"log,omitempty"`
	Shutdown ShutdownConfig `yaml:"shutdown,omitempty"`

	Scheduler  SchedulerConfig  `yaml:"scheduler,omitempty"`
	NodeAgent  NodeAgentConfig  `yaml:"nodeagent,omitempty"`
	Proxy      ProxyConfig      `yaml:"proxy,omitempty"`
	Listener   ListenerConfig   `yaml:"listener,omitempty"`
	EtcdMember EtcdMemberConfig `yaml:"etcd_member,omitempty"`
	Console    ConsoleConfig    `yaml:"console,omitempty"`
	Outbound   OutboundConfig   `yaml:"outbound,omitempty"`
}

// LoadConfig reads a file strictly, and fills in defaults.
func LoadConfig(path string) (Config, error) {
	config := Config{
		SpoolMiB: 32, MonitorTimeout: 30 * time.Second,
		Shutdown:  ShutdownConfig{Timeout: 10 * time.Second},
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
		if err = errors.Join(config.Listener.settleCallbacks(), config.Console.Check(), config.Metrics.check(), config.Log.check(), config.Shutdown.check()); err == nil {
			return config, nil
		}
	}
	return config, fmt.Errorf("%s: %w", path, err)
}
