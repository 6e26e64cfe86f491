package service

// EtcdMemberConfig is the own part of a member of etcd.
type EtcdMemberConfig struct {
	// Peers has the address at which each member, this one too, listens for the others, by the name
	// in its certificate. If its own is a host name, it listens on that port at the address of Listen.
	Peers map[string]string `yaml:"peers,omitempty"`
	// QuotaMiB is the size of its database at which etcd refuses writes: 16 to 8,192, or 0 for 2,048.
	QuotaMiB int `yaml:"quota_mib,omitempty"`
}
