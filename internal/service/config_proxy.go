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
	// AnyPrivateNetwork lets engagements list any private address, as under dev, and not only those of their tenant's networks.
	AnyPrivateNetwork bool `yaml:"any_private_network,omitempty"`
	// EtcdTimeout is how long a policy may go unconfirmed before its traffic stalls.
	EtcdTimeout time.Duration  `yaml:"etcd_timeout,omitempty"`
	Forward     ForwardConfig  `yaml:"forward,omitempty"`
	Upstream    UpstreamConfig `yaml:"upstream,omitempty"`
}

// UpstreamConfig is for an HTTP proxy that some channels leave through. Without URL there is none.
type UpstreamConfig struct {
	// URL is http://HOST:PORT, or https://HOST:PORT for TLS to it.
	URL string `yaml:"url,omitempty"`
	// CredentialsFile, in Dir, holds USER:PASSWORD.
	CredentialsFile string `yaml:"credentials_file,omitempty"`
	// CAFile, in Dir, has the CAs by which it is verified, instead of the host's.
	CAFile string `yaml:"ca_file,omitempty"`
	// Channels are some of tooling, model and internet. By default they are all three.
	Channels []string `yaml:"channels,omitempty"`
	// Connect is what it is asked for: the "address" that was judged, which is the default; the "name", once its
	// address has been judged; or the name "unresolved".
	Connect string `yaml:"connect,omitempty"`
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
	// Labels say which tenants' networks this host reaches, as a nodeagent's do.
	Labels map[string]string `yaml:"labels,omitempty"`
}
