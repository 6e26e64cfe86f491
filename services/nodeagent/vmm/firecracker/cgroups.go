package firecracker

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

const (
	cgroupRoot   = "/sys/fs/cgroup"
	parentCgroup = "firebreak"
	// overheadMiB is what the VMM and the kernel's tables for it may use beyond the guest's memory.
	overheadMiB = 256
)

// cgroups knows the host's layout. The jailer makes a VM's cgroup, and leaves its removal to us.
type cgroups struct{ v2 bool }

func findCgroups() cgroups {
	var stat unix.Statfs_t
	return cgroups{v2: unix.Statfs(cgroupRoot, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC}
}

func (c cgroups) jailerArgs(spec vmm.Spec) []string {
	version, memory := "1", "memory.limit_in_bytes"
	if c.v2 {
		version, memory = "2", "memory.max"
	}
	return []string{
		"--cgroup-version", version, "--parent-cgroup", parentCgroup,
		"--cgroup", fmt.Sprintf("%s=%d", memory, (spec.MemoryMiB+overheadMiB)<<20),
		"--cgroup", fmt.Sprintf("pids.max=%d", spec.CPUs+32),
	}
}

func (c cgroups) remove(id string) error {
	hierarchies := []string{"memory", "pids"}
	if c.v2 {
		hierarchies = []string{""}
	}
	for _, hierarchy := range hierarchies {
		if err := os.Remove(filepath.Join(cgroupRoot, hierarchy, parentCgroup, id)); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}
