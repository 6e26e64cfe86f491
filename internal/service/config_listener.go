package service

import "time"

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
