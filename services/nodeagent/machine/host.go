package machine

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/services/nodeagent/cgroup"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// MaxMachines is how many users a host has for its VMMs, starting at Config.FirstUID.
const MaxMachines = 4096

// A Size is a template's parameters.
type Size struct {
	CPUs, MemoryMiB, DiskMiB int
	// Image is the id of a built image among the host's snapshots, or "" for the host's own.
	Image string
}

// SizeOf returns a template's size, with the host's own image.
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
	Limits      Limits
	// WarmPool is how many spares it keeps of each template that is in use.
	WarmPool int
	// Storage has durable snapshots. It may be nil.
	Storage *blob.Store
	// Bare leaves restored guests with their snapshot's entropy, clock and name. It is only for the
	// baseline of benchmarks.
	Bare bool
}

// A Host makes machines with one driver.
type Host struct {
	// Snapshots has its templates, and its machines' snapshots.
	Snapshots *snapshot.Store

	config        Config
	driver        vmm.Driver
	image         image
	users         users
	compatibility string
	// cannotSnapshot is why running machines cannot be saved here, or nil.
	cannotSnapshot error
	// cgroups is nil if there is a reason in unenforced.
	cgroups    *cgroup.Parent
	unenforced error
	baking     singleflight.Group
	// starting has a semaphore for each snapshot's directory. More starts at once would only all
	// finish later; with one for the whole host, copies of a guest that stalls would hold up the rest.
	starting sync.Map
	pools    pools

	mu        sync.Mutex
	templates []*snapshot.Snapshot // Each is held. The last to be used is last.

	// Bakes and pools outlive their callers, but not Close: each holds a read lock and ends with open.
	bakes sync.RWMutex
	open  context.Context //nolint:containedctx // The host's lifetime.
	close context.CancelFunc
}

// NewHost prepares the directory. The machines that an earlier process left there are the caller's
// to Adopt, Reboot or Remove.
func NewHost(config Config, driver vmm.Driver) (*Host, error) {
	limits := &config.Limits
	limits.OverheadMiB = cmp.Or(limits.OverheadMiB, DefaultOverheadMiB)
	limits.DiskMiBPerSecond = cmp.Or(limits.DiskMiBPerSecond, DefaultDiskMiBPerSecond)
	limits.DiskOpsPerSecond = cmp.Or(limits.DiskOpsPerSecond, DefaultDiskOpsPerSecond)
	h := &Host{
		config: config, driver: driver, users: users{first: config.FirstUID, taken: map[int]bool{}},
	}
	var err error
	if h.image, err = importImage(filepath.Join(config.Dir, "images"), config.Image); err != nil {
		return nil, err
	}
	if h.compatibility, err = compatibility(h.image, driver.Info()); err != nil {
		return nil, err
	}
	h.Snapshots, err = snapshot.Open(snapshot.Options{
		Dir: filepath.Join(config.Dir, "snapshots"), Image: h.image.root, ImagePath: h.image.file(imageFile), Storage: config.Storage,
		Removed: func(dir string) {
			driver.Forget(dir)
			h.starting.Delete(dir)
		},
	})
	if err != nil {
		return nil, err
	}
	// The second is a cache of templates in a layout that has no manifests.
	if err := errors.Join(os.MkdirAll(h.Dir(""), 0o700), os.RemoveAll(filepath.Join(config.Dir, "templates"))); err != nil {
		return nil, err
	}
	if err := disk.CheckExactHoles(filepath.Join(config.Dir, "snapshots")); errors.Is(err, disk.ErrInexactHoles) {
		h.cannotSnapshot = status.Errorf(codes.FailedPrecondition, "the host cannot take snapshots in %s: %v", config.Dir, err)
	}
	h.findTemplates()
	h.cgroups, h.unenforced = cgroup.Open(cmp.Or(limits.Cgroup, cgroup.DefaultParent), config.FirstUID)
	stored, err := h.Stored()
	if err != nil {
		return nil, err
	}
	for _, id := range stored {
		if !IsBake(id) {
			h.users.taken[h.ownerOf(id)] = true // Its VMM may be running.
		} else if err := h.Remove(id); err != nil {
			return nil, err
		}
	}
	h.open, h.close = context.WithCancel(context.Background())
	return h, nil
}

// ownerOf returns the user that a stored machine last ran as.
func (h *Host) ownerOf(id string) int {
	var stat unix.Stat_t
	_ = unix.Stat(filepath.Join(h.Dir(id), diskFile), &stat) // With no disk it never ran.
	return int(stat.Uid)
}

// Compatibility is the same on hosts that can open each other's saved memory.
func (h *Host) Compatibility() string { return h.compatibility }

// Close ends its spares, and any bake in progress. Machines are their callers' to end.
func (h *Host) Close() {
	h.close()
	h.bakes.Lock()
	defer h.bakes.Unlock()
}

// Info describes the driver.
func (h *Host) Info() vmm.Info { return h.driver.Info() }

// ImagePath is the file of the host's own root image.
func (h *Host) ImagePath() string { return h.image.file(imageFile) }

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

// A Start is what a guest is given before its processes run.
type Start struct {
	Hostname string
	// Authority is a CA for it to trust, in DER.
	Authority []byte
	// New means that its memory and disk come from another sandbox, whose ids it must not keep.
	New bool
	// Hold leaves it Held, so that its processes run only once its mode is set.
	Hold bool
	// Attach, if set, gives it its network.
	Attach func(*Machine) error
}

// Restore makes a new machine from a snapshot that the caller holds.
func (h *Host) Restore(ctx context.Context, id string, who Start, from *snapshot.Snapshot) (*Machine, error) {
	if have := from.Manifest.GetCompatibility(); have != h.compatibility {
		return nil, status.Errorf(codes.FailedPrecondition, "the snapshot's memory needs a host like %s, and this is %s; boot its disk with --cold", have, h.compatibility)
	}
	m, replace := h.spareFor(ctx, id, from)
	if m == nil {
		return h.create(ctx, id, who, from, from)
	}
	defer replace()
	ctx, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	if err := m.greet(ctx, who, false); err != nil {
		return nil, errors.Join(err, m.Destroy())
	}
	return m, nil
}

// Boot makes a new machine from a snapshot's disk alone.
func (h *Host) Boot(ctx context.Context, id string, who Start, from *snapshot.Snapshot) (*Machine, error) {
	return h.create(ctx, id, who, from, nil)
}

func (h *Host) create(ctx context.Context, id string, who Start, from, memory *snapshot.Snapshot) (*Machine, error) {
	stored, _ := h.starting.LoadOrStore(from.Dir(), make(chan struct{}, 2*runtime.NumCPU()))
	starting, _ := stored.(chan struct{})
	select {
	case starting <- struct{}{}:
		defer func() { <-starting }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if err := h.Snapshots.CheckRoom(disk.Used(from.Path(diskFile))); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	m := h.newMachine(id, sizeIn(from.Manifest))
	err := m.assemble(ctx, who, memory, func() error {
		if from.IsTemplate() {
			return errors.Join(m.linkImageOf(from), disk.Clone(m.path(diskFile), from.Path(diskFile)))
		}
		return errors.Join(m.linkImage(from.Path(imageFile), from.Manifest.GetImage()),
			disk.Clone(m.path(diskFile), from.Path(diskFile)), disk.Clone(m.BindingsPath(), from.Path(snapshot.BindingsFile)))
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// Reboot starts a stored machine from its disk, after ending its VMM if that is still running. On
// an error the disk is kept.
func (h *Host) Reboot(ctx context.Context, id string, who Start, size Size) (*Machine, error) {
	if err := h.End(id); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	m := h.newMachine(id, size)
	if old, err := m.readOrigin(); err == nil {
		m.origin.Image = old.GetImage()
	} else if m.origin.Image, err = disk.SHA256(m.path(imageFile)); err != nil {
		return nil, err
	}
	if err := m.start(ctx, who, nil); err != nil {
		return nil, errors.Join(err, m.Stop())
	}
	return m, nil
}

// Remove ends and removes a stored machine that this process has not taken up.
func (h *Host) Remove(id string) error {
	if err := h.End(id); err != nil {
		return err
	}
	return os.RemoveAll(h.Dir(id))
}

// End ends the VMM of a stored machine that this process has not taken up, and keeps its disk.
func (h *Host) End(id string) error {
	if process, err := vmm.Find(h.Dir(id)); err == nil {
		process.Kill()
	} else if !errors.Is(err, vmm.ErrNotRunning) {
		return err
	}
	h.users.release(h.ownerOf(id))
	_ = os.Chown(filepath.Join(h.Dir(id), diskFile), 0, 0) // As in Stop.
	if err := h.cgroups.Remove(h.nameOf(id)); err != nil {
		return err
	}
	return os.RemoveAll(filepath.Join(h.Dir(id), nameFile))
}
