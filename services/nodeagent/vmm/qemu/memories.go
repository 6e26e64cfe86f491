package qemu

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// idleMemories are kept though no VM uses them, so that the next restore need not copy them again.
const idleMemories = 2

// memories are snapshots' memory, each in a file that nobody can write to. Before 8.2, QEMU opens
// even a private mapping's file for writing, and a compromised one must not be able to change the
// memory of every other guest. The VMs of one snapshot share one copy, as they would its page cache.
type memories struct {
	mu   sync.Mutex
	list []*memory // The last to be let go of is last.
}

type memory struct {
	snapshot string
	users    int
	file     func() (*os.File, error)
}

// open returns a handle of the caller's own, and what to call once its VM has ended.
func (m *memories) open(snapshot string) (handle *os.File, release func(), err error) {
	m.mu.Lock()
	i := slices.IndexFunc(m.list, func(x *memory) bool { return x.snapshot == snapshot })
	if i < 0 {
		i, m.list = len(m.list), append(m.list, &memory{snapshot: snapshot, file: sync.OnceValues(func() (*os.File, error) { return seal(snapshot) })})
	}
	shared := m.list[i]
	shared.users++
	m.mu.Unlock()

	file, err := shared.file()
	if err == nil {
		handle, err = os.Open(fdPath(file))
	}
	if err != nil {
		m.forget(snapshot)
		return nil, nil, err
	}
	return handle, func() { m.release(shared) }, nil
}

func (m *memories) release(used *memory) {
	m.mu.Lock()
	defer m.mu.Unlock()
	used.users--
	if i := slices.Index(m.list, used); i >= 0 {
		m.list = append(slices.Delete(m.list, i, i+1), used)
	}
	idle := 0
	for i, x := range slices.Backward(m.list) {
		if x.users == 0 {
			if idle++; idle > idleMemories {
				m.drop(i)
			}
		}
	}
}

func (m *memories) forget(snapshot string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if i := slices.IndexFunc(m.list, func(x *memory) bool { return x.snapshot == snapshot }); i >= 0 {
		m.drop(i)
	}
}

// drop needs the lock.
func (m *memories) drop(i int) {
	file, _ := m.list[i].file()
	file.Close()
	m.list = slices.Delete(m.list, i, i+1)
}

func seal(snapshot string) (*os.File, error) {
	saved, err := os.Open(filepath.Join(snapshot, vmm.MemoryFile))
	if err != nil {
		return nil, err
	}
	defer saved.Close()
	file, err := memoryFile("snapshot")
	if err != nil {
		return nil, err
	}
	if err = disk.CopySparse(file, saved); err == nil {
		_, err = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		file.Close()
		return nil, fmt.Errorf("loading the memory of %s: %w", snapshot, err)
	}
	return file, nil
}

func memoryFile(name string) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), name), nil
}

func fdPath(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }
