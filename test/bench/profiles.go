package main

import (
	"errors"
	"os"
	"path/filepath"
	"slices"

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
func keepProfiles(dev *lab.Dev, dir string) (err error) {
	for _, role := range []pki.Role{pki.Proxy, pki.Monitor, pki.Scheduler, pki.NodeAgent} {
		err = errors.Join(err, copyProfiles(filepath.Join(dev.DataDir, string(role)), dir, string(role)))
	}
	return err
}

// keepClusterProfiles stops the services, if their profiles are wanted.
func keepClusterProfiles(cluster *lab.Cluster, dir string) (err error) {
	for _, s := range slices.Backward(cluster.Services) {
		if dir != "" {
			s.Stop()
			err = errors.Join(err, copyProfiles(s.Config.Dir, dir, s.Machine.Name+"-"+string(s.Role)))
		}
	}
	return err
}

func copyProfiles(from, dir, prefix string) error {
	if dir == "" {
		return nil
	}
	errs := []error{os.MkdirAll(dir, 0o755)}
	for _, name := range []string{service.CPUProfileFile, service.AllocProfileFile} {
		profile, err := os.ReadFile(filepath.Join(from, name))
		errs = append(errs, err, os.WriteFile(filepath.Join(dir, prefix+"-"+name), profile, 0o644))
	}
	return errors.Join(errs...)
}
