package service

// EtcdMemberConfig is for an etcd of several members.
type EtcdMemberConfig struct {
	// Peers has the address at which each member, this one too, listens for the others, by the name
	// in its certificate.
	Peers map[string]string `yaml:"peers,omitempty"`
}
