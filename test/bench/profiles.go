package main

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// profiling returns the variables for services whose profiles go to dir, if that is set.
func profiling(dir string) []string {
	if dir == "" {
		return nil
	}
	return []string{service.ProfileVariable + "=1"}
}

// keepProfiles copies those of the services that load keeps busy, once they have stopped.
func keepProfiles(dev *lab.Dev, dir string) error {
	if dir == "" {
		return nil
	}
	errs := []error{os.MkdirAll(dir, 0o755)}
	for _, role := range []pki.Role{pki.Proxy, pki.Monitor, pki.Scheduler} {
		for _, name := range []string{service.CPUProfileFile, service.AllocProfileFile} {
			profile, err := os.ReadFile(filepath.Join(dev.DataDir, string(role), name))
			errs = append(errs, err, os.WriteFile(filepath.Join(dir, string(role)+"-"+name), profile, 0o644))
		}
	}
	return errors.Join(errs...)
}
