package machine

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// MaxMachines is how many users a host has for its VMMs, starting at Config.FirstUID.
const MaxMachines = 4096

// A Size is a template's parameters.
type Size struct{ CPUs, MemoryMiB, DiskMiB int }

// SizeOf returns a template's size.
func SizeOf(t *firebreakv1.Template) Size {
	return Size{CPUs: int(t.GetCpus()), MemoryMiB: int(t.GetMemoryMib()), DiskMiB: int(t.GetDiskMib())}
}

// Config says where a host keeps and finds things.
type Config struct {
	// Dir is for root alone.
	Dir string
	// Image is the installed guest image.
	Image    string
	FirstUID int
	// BootTimeout bounds one cold boot.
	BootTimeout time.Duration
	// Bare leaves restored guests with their snapshot's entropy, clock and name. It is only for the
	// baseline of benchmarks.
	Bare bool
}

// A Host makes machines with one driver.
type Host struct {
	config Config
	driver vmm.Driver
	image  image
	users  users
	// generation is all that a snapshot depends on, besides its size.
	generation string
	baking     singleflight.Group
	dropping   sync.Mutex

	// Bakes outlive their callers, but not Close: each holds a read lock and ends with open.
	bakes sync.RWMutex
	open  context.Context //nolint:containedctx // The host's lifetime.
	close context.CancelFunc
}

// NewHost prepares the directory, and ends any VMM that an earlier process left running there.
func NewHost(config Config, driver vmm.Driver) (*Host, error) {
	h := &Host{config: config, driver: driver, users: users{first: config.FirstUID, taken: map[int]bool{}}}
	var err error
	if h.image, err = importImage(filepath.Join(config.Dir, "images"), config.Image); err != nil {
		return nil, err
	}
	if h.generation, err = generation(h.image, driver.Info()); err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(h.Dir(""), 0o700), os.MkdirAll(h.snapshotDir(), 0o700)); err != nil {
		return nil, err
	}
	ids, err := h.Stored()
	if err != nil {
		return nil, err
	}
	for _, id := range ids {
		if err := errors.Join(vmm.KillOrphan(h.Dir(id)), driver.Sweep(id)); err != nil {
			return nil, fmt.Errorf("clearing up after %s: %w", id, err)
		}
	}
	h.open, h.close = context.WithCancel(context.Background())
	return h, nil
}

// Close ends any bake in progress. Machines are their callers' to end.
func (h *Host) Close() {
	h.close()
	h.bakes.Lock()
	defer h.bakes.Unlock()
}

// Info describes the driver.
func (h *Host) Info() vmm.Info { return h.driver.Info() }

// Dir is where a machine's files are.
func (h *Host) Dir(id string) string { return filepath.Join(h.config.Dir, "vms", id) }

// Stored lists the machines that have a directory, running or not.
func (h *Host) Stored() ([]string, error) {
	dir, err := os.Open(h.Dir(""))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.Readdirnames(-1)
}

// Create restores a new machine from the snapshot for its size, which it makes first if need be.
func (h *Host) Create(ctx context.Context, id string, size Size) (*Machine, error) {
	snapshot, err := h.Bake(ctx, size)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	return h.assemble(ctx, id, size, snapshot, func(path string) error {
		return disk.Clone(path, filepath.Join(snapshot, diskFile))
	})
}

func (h *Host) assemble(ctx context.Context, id string, size Size, snapshot string, makeDisk func(path string) error) (*Machine, error) {
	m := &Machine{host: h, id: id, dir: h.Dir(id)}
	if err := os.Mkdir(m.dir, 0o700); err != nil {
		return nil, err
	}
	// The disk only makes sense over this very image, so the machine keeps a link of its own.
	err := errors.Join(disk.Share(filepath.Join(m.dir, imageFile), h.image.file(imageFile)), makeDisk(filepath.Join(m.dir, diskFile)))
	if err == nil {
		err = m.start(ctx, size, snapshot)
	}
	if err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

// Reboot starts a stored machine from its disk. On an error the disk is kept.
func (h *Host) Reboot(ctx context.Context, id string, size Size) (*Machine, error) {
	ctx, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	m := &Machine{host: h, id: id, dir: h.Dir(id)}
	if err := m.start(ctx, size, ""); err != nil {
		return nil, errors.Join(err, m.Stop())
	}
	return m, nil
}

// ErrTooMany means that the host has MaxMachines already.
var ErrTooMany = fmt.Errorf("the host runs its limit of %d VMs", MaxMachines)

// users gives each VMM a uid of its own.
type users struct {
	mu          sync.Mutex
	first, next int
	taken       map[int]bool
}

func (u *users) take() (int, error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for range MaxMachines {
		uid := u.first + u.next
		u.next = (u.next + 1) % MaxMachines
		if !u.taken[uid] {
			u.taken[uid] = true
			return uid, nil
		}
	}
	return 0, ErrTooMany
}

func (u *users) release(uid int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	delete(u.taken, uid)
}
