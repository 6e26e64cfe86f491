package lab

import (
	"context"
	"slices"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// AddListener gives a machine that has no listener the certificate and configuration for one, and does not
// start it. remove kills it, and takes it out of the cluster's Services.
func (c *Cluster) AddListener(ctx context.Context, m *Machine) (s *Service, remove func(), err error) {
	if s, err = c.addService(m, pki.Listener, listenerPort, func(*service.Config) {}); err == nil {
		_, err = c.run(ctx, c.lab.Host, "", "cluster", "issue", string(pki.Listener), m.Name, "--from", c.DataDir, "--dir", s.Config.Dir, "--host", m.Addr)
	}
	return s, func() {
		s.Kill()
		c.mu.Lock()
		defer c.mu.Unlock()
		c.Services = slices.DeleteFunc(c.Services, func(other *Service) bool { return other == s })
	}, err
}
