package service

import "time"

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

// OutboundConfig is for the monitor's calls to webhooks and reviewers. Its keys are as for the proxy.
type OutboundConfig struct {
	ResolvConf        string `yaml:"resolv_conf,omitempty"`
	CAFile            string `yaml:"ca_file,omitempty"`
	AnyPrivateNetwork bool   `yaml:"any_private_network,omitempty"`
}
