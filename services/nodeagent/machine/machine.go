// Package machine assembles running guests from a driver, a snapshot and a network namespace, saves
// them, and bakes the snapshot of each template. It knows nothing of policy.
// Its types are safe for concurrent use.
package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// The files in a machine's directory.
const (
	imageFile = snapshot.ImageFile
	diskFile  = snapshot.DiskFile
	// originFile is a manifest with what the machine's next snapshot needs to know of its start.
	originFile = "origin"
	// originMemory is a link to the memory that it was restored from, which so outlives that snapshot.
	originMemory = "origin.memory"
)

// A Machine is one guest and all that it has on the host.
type Machine struct {
	// Guest is its agent. Every reply is hostile input.
	Guest guestv1.GuestServiceClient
	// Clock runs while the guest does.
	Clock wait.Clock

	host *Host
	// name is its id, unless it was a spare.
	name, dir string
	origin    *meshv1.Manifest
	base      *snapshot.Snapshot // Held, for its snapshots to differ from.
	uid       int
	network   *thread.Namespace
	vm        vmm.VM
	conn      *grpc.ClientConn

	// control is held to pause, save or resume it.
	control sync.Mutex
	mode    atomic.Int32
	// resetDue means that its connections must be ended when it next runs.
	resetDue bool
	// unreleased means that it is Running, but its agent has not said that its processes are.
	unreleased atomic.Bool
	interrupt  atomic.Pointer[func(context.Context) (context.Context, context.CancelFunc)]
	tally      tally
}

func (h *Host) newMachine(id string, size Size) *Machine {
	return &Machine{host: h, name: id, dir: h.Dir(id), origin: &meshv1.Manifest{
		Compatibility: h.compatibility, Cpus: uint32(size.CPUs), MemoryMib: uint32(size.MemoryMiB), DiskMib: uint32(size.DiskMiB),
	}}
}

// Dir is the machine's directory. Files that the caller adds to it go with the machine.
func (m *Machine) Dir() string { return m.dir }

func (m *Machine) path(name string) string { return filepath.Join(m.dir, name) }

// BindingsPath is a file that goes into the machine's snapshots, and comes out of them. It is the proxy's.
func (m *Machine) BindingsPath() string { return m.path(snapshot.BindingsFile) }

// Process is the VMM.
func (m *Machine) Process() *vmm.Process { return m.vm.Process() }

// linkImage gives the machine a link of its own, since its disk only makes sense over this very image.
func (m *Machine) linkImage(path, digest string) error {
	m.origin.Image = digest
	return disk.Share(m.path(imageFile), path)
}

// linkImageOf takes the image of a template, or a built image. nil stands for the host's own.
func (m *Machine) linkImageOf(from *snapshot.Snapshot) error {
	if from == nil || from.Manifest.GetImageTenant() == "" {
		return m.linkImage(m.host.ImagePath(), m.host.image.root)
	}
	return m.linkImage(from.Path(imageFile), from.Manifest.GetImage())
}

// assemble makes the machine's directory, has furnish put its image and disk there, and starts it.
func (m *Machine) assemble(ctx context.Context, who Start, memory *snapshot.Snapshot, furnish func() error) error {
	if err := os.Mkdir(m.dir, 0o700); err != nil {
		return err
	}
	err := furnish()
	if err == nil {
		err = m.start(ctx, who, memory)
	}
	if err != nil {
		return errors.Join(err, m.Destroy())
	}
	return nil
}

func (m *Machine) spec() vmm.Spec {
	limits := m.host.config.Limits
	return vmm.Spec{
		ID: m.name, Dir: m.dir, UID: m.uid, Network: m.network, CPUs: int(m.origin.GetCpus()), MemoryMiB: int(m.origin.GetMemoryMib()),
		Kernel: m.host.image.file(kernelFile), Initramfs: m.host.image.file(initramfsFile), Image: m.path(imageFile), Disk: m.path(diskFile),
		Rate: vmm.Rate{Bytes: int64(limits.DiskMiBPerSecond) << 20, Operations: int64(limits.DiskOpsPerSecond)}, Confine: m.confine,
	}
}

// start runs the VMM, from a snapshot's memory or else from the kernel, and returns once the guest
// is distinct from every other and ready for commands. On an error the caller must Stop it.
func (m *Machine) start(ctx context.Context, who Start, memory *snapshot.Snapshot) (err error) {
	if m.uid, err = m.host.users.take(); err != nil {
		return err
	}
	if err := errors.Join(os.Chown(m.path(diskFile), m.uid, m.uid), os.Chmod(m.path(diskFile), 0o600), m.writeOrigin(memory)); err != nil {
		return err
	}
	if m.network, err = newNetwork(m.uid); err != nil {
		return err
	}
	if memory == nil {
		m.vm, err = m.host.driver.Boot(ctx, m.spec())
	} else {
		m.vm, err = m.host.driver.Restore(ctx, m.spec(), memory.Dir())
	}
	if err != nil {
		return err
	}
	if err := errors.Join(m.pinNeighbour(), m.connect()); err != nil {
		return err
	}
	return m.greet(ctx, who, memory != nil && !memory.IsTemplate())
}

// greet gives a running guest its network, entropy, the time and its name.
func (m *Machine) greet(ctx context.Context, who Start, resetConnections bool) error {
	ctx, cancel := m.Process().Bound(ctx)
	defer cancel()
	m.conn.Connect() // Meanwhile.
	if who.Attach != nil {
		if err := who.Attach(m); err != nil {
			return err
		}
	}
	req := &guestv1.PrepareRequest{
		Entropy: entropy(), Hostname: who.Hostname, Authority: who.Authority, NewIdentity: who.New, ResetConnections: resetConnections, StayFrozen: who.Hold,
	}
	err := m.prepare(ctx, req)
	if status.Code(err) == codes.Unavailable && m.wasSpare() { // As after any long pause, its connection may have died.
		err = m.prepare(ctx, req)
	}
	if err != nil {
		return m.Process().Abandon(fmt.Errorf("the guest's agent did not answer: %w", err))
	}
	if who.Hold {
		m.note(Held)
		m.tally.note(ctx, 0)
	}
	return nil
}

// Stop ends the VM and keeps its directory. Call it, or Destroy, once.
func (m *Machine) Stop() error {
	if m.conn != nil {
		m.conn.Close()
	}
	if m.vm != nil {
		m.Process().Kill()
	}
	m.control.Lock()
	defer m.control.Unlock()
	if m.network != nil {
		m.network.Close()
	}
	m.host.users.release(m.uid)
	m.base.Release()
	m.base = nil
	// A disk that is kept must not name a user that another machine may now be given.
	_ = os.Chown(m.path(diskFile), 0, 0)
	return errors.Join(m.host.cgroups.Remove(m.name), os.RemoveAll(m.path(originMemory)))
}

// Destroy ends the VM and removes all that it had.
func (m *Machine) Destroy() error { return errors.Join(m.Stop(), os.RemoveAll(m.dir)) }

// SyncFiles puts the machine's disk and image on the host's disk.
func (m *Machine) SyncFiles() error {
	return disk.Sync(filepath.Join(m.dir, diskFile), filepath.Join(m.dir, imageFile), m.dir, filepath.Dir(m.dir))
}

// DiskBytes is the space that the machine's sparse disk takes on the host.
func (m *Machine) DiskBytes() int64 { return disk.Used(m.path(diskFile)) }

// WrittenBytes is how much its VMM has written to the host's disks. Over blocks that it shared, that
// takes space though its own disk has not grown.
func (m *Machine) WrittenBytes() (written int64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/io", m.Process().PID()))
	_, rest, _ := strings.Cut(string(text), "\nwrite_bytes: ")
	_, _ = fmt.Sscan(rest, &written)
	return written
}

// ImageBytes is the size of the machine's read-only image.
func (m *Machine) ImageBytes() uint64 {
	info, err := os.Stat(filepath.Join(m.dir, imageFile))
	if err != nil {
		return 0
	}
	return uint64(info.Size())
}
