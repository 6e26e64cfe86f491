package machine

import (
	"github.com/firebreak-dev/firebreak/services/nodeagent/cgroup"
)

// The limits of a host that is given none.
const (
	DefaultOverheadMiB      = 256
	DefaultDiskMiBPerSecond = 500
	DefaultDiskOpsPerSecond = 10_000
)

const (
	// tableShare is how many times larger a guest's memory is than the kernel's tables for it, with room to spare.
	tableShare = 64
	// spareThreads is more than any VMM has besides those of its CPUs.
	spareThreads = 128
)

// Limits are what a host holds each machine to, besides its size. Zero values stand for the defaults.
type Limits struct {
	// Cgroup is the parent of the machines' groups, as for cgroup.Open.
	Cgroup string
	// OverheadMiB is what a VMM may use for itself.
	OverheadMiB int
	// These are for each of a machine's two drives.
	DiskMiBPerSecond, DiskOpsPerSecond int
}

// Enforcement says where machines are held to their CPU time and memory, or else why they are not.
// Their drives are limited either way.
func (h *Host) Enforcement() (string, error) {
	if h.unenforced != nil {
		return "", h.unenforced
	}
	return h.cgroups.String(), nil
}

// confine applies this host's limits, whichever host or release the machine comes from.
func (m *Machine) confine(pid int) error {
	h, cpus, memory := m.host, int(m.origin.GetCpus()), int(m.origin.GetMemoryMib())
	return h.cgroups.Confine(m.name, pid, cgroup.Limits{
		CPUs: cpus, MemoryMiB: h.driver.ChargeMiB(memory) + memory/tableShare + h.config.Limits.OverheadMiB, Threads: cpus + spareThreads,
	})
}

// LastWords explains why its VMM has ended.
func (m *Machine) LastWords() string {
	if m.host.cgroups.OutOfMemory(m.name) {
		return "when its VMM was killed for want of memory; see nodeagent.vm.overhead_mib"
	}
	return m.Process().LastWords()
}
