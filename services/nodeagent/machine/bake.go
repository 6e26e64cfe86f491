package machine

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/services/nodeagent/snapshot"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// snapshotFormat changes with the devices that a driver gives a guest.
const snapshotFormat = 2

// saveTimeout bounds saving a guest's memory.
const saveTimeout = 10 * time.Minute

// compatibility names the conditions under which saved memory can be restored. The image's digest
// covers the guest's protocol.
func compatibility(img image, info vmm.Info) (string, error) {
	cpus, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return "", err
	}
	kernel, err := os.ReadFile("/proc/sys/kernel/osrelease")
	if err != nil {
		return "", err
	}
	cpu := regexp.MustCompile(`(?m)^(model name|flags)\s*:.*$`).FindAll(cpus, 2)
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %s %v %s %s", snapshotFormat, img.digest, info, cpu, kernel))
	return fmt.Sprintf("%s-%x", info.Name, sum[:8]), nil
}

const bakePrefix = "bake"

// IsBake reports whether a stored machine is one that the host itself is using, to make a template or as a spare.
func IsBake(id string) bool { return strings.HasPrefix(id, bakePrefix+"-") }

// Bake returns the template for a size, held. The first call boots a guest to make it; others wait
// for that one, which goes on even if its own caller gives up.
func (h *Host) Bake(ctx context.Context, size Size) (*snapshot.Snapshot, error) {
	for {
		if template := h.Template(size); template != nil {
			return template, nil
		}
		baked := h.baking.DoChan(fmt.Sprint(size), func() (any, error) {
			if template := h.Template(size); template != nil {
				template.Release()
				return nil, nil //nolint:nilnil // Only the error is used.
			}
			return nil, h.bake(size)
		})
		select {
		case result := <-baked:
			if result.Err != nil {
				return nil, result.Err
			}
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (h *Host) bake(size Size) (err error) {
	h.bakes.RLock()
	defer h.bakes.RUnlock()
	ctx := h.open
	if err := ctx.Err(); err != nil {
		return err
	}
	// Baking may write all of a guest's memory.
	if err := h.Snapshots.CheckRoom(int64(size.MemoryMiB) << 20); err != nil {
		return err
	}
	built := h.Snapshots.Hold(size.Image)
	if built == nil && size.Image != "" {
		return fmt.Errorf("the host no longer has the image %s", size.Image)
	}
	defer built.Release()
	m := h.newMachine(ids.New(bakePrefix), size)
	if err := m.bootAfresh(ctx, Start{Hostname: "sandbox"}, func() error { return m.linkImageOf(built) }); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Destroy()) }()

	ctx, cancel := context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	// It hangs up, so that no connection is in the snapshot.
	if err := cmp.Or(m.rehearse(ctx, built != nil), m.conn.Close()); err != nil {
		return fmt.Errorf("running a first command: %w", err)
	}
	if err := m.pause(ctx); err != nil {
		return err
	}
	manifest := m.manifest(ids.New("template"))
	if built != nil {
		manifest.Base, manifest.ImageTenant = built.Ref, built.Manifest.GetImageTenant()
	}
	draft, err := h.Snapshots.NewDraft(manifest)
	if err != nil {
		return err
	}
	defer draft.Discard()
	if built != nil {
		if err := disk.Share(draft.Path(imageFile), m.path(imageFile)); err != nil {
			return err
		}
	}
	saved, err := m.save(ctx, draft)
	if err != nil {
		return fmt.Errorf("saving the template: %w", err)
	}
	defer saved.Close()
	template, err := m.complete(draft, saved, true)
	if err != nil {
		return fmt.Errorf("saving the template: %w", err)
	}
	defer template.Release()
	return h.UseTemplate(template)
}

// NewBuildID names a machine for BootImage. No later process takes it up.
func NewBuildID() string { return ids.New(bakePrefix + "-build") }

// BootImage makes a machine with an empty disk, over the image that write writes. It takes no snapshots.
func (h *Host) BootImage(ctx context.Context, id string, who Start, size Size, write func(io.Writer) error) (*Machine, error) {
	m := h.newMachine(id, size)
	err := m.bootAfresh(ctx, who, func() error {
		file, err := os.Create(m.path(imageFile))
		if err != nil {
			return err
		}
		return cmp.Or(write(file), file.Chmod(0o644), file.Close())
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

// bootAfresh is assemble with an empty disk. The time that image takes is not the guest's.
func (m *Machine) bootAfresh(ctx context.Context, who Start, image func() error) error {
	limit := m.host.config.BootTimeout
	booting, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	timer := time.AfterFunc(limit, func() { cancel(context.DeadlineExceeded) })
	defer timer.Stop()
	err := m.assemble(booting, who, nil, func() error {
		timer.Stop()
		defer timer.Reset(limit)
		return cmp.Or(image(), formatDisk(booting, m.path(diskFile), sizeIn(m.origin)))
	})
	if err != nil && errors.Is(context.Cause(booting), context.DeadlineExceeded) {
		return fmt.Errorf("no guest came up within %s: %w", limit, err)
	}
	return err
}

// rehearse runs a command, so that what every command needs is in memory.
func (m *Machine) rehearse(ctx context.Context, built bool) error {
	argv := []string{"sh", "-c", "/bin/true"}
	if built { // No program of a tenant's runs off the record. This is the agent, which exits at once.
		argv = []string{"/proc/self/exe"}
	}
	if _, err := m.Run(ctx, argv...); err != nil {
		return err
	}
	watching, stop := context.WithCancel(ctx)
	if reports, err := m.Guest.Watch(watching, &guestv1.WatchRequest{}); err == nil {
		_, _ = reports.Recv()
	}
	stop()
	_, err := m.Guest.Sync(ctx, &guestv1.SyncRequest{})
	return err
}

func formatDisk(ctx context.Context, path string, size Size) error {
	if err := errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, int64(size.DiskMiB)<<20)); err != nil {
		return err
	}
	program, err := exec.LookPath("mkfs.ext4")
	if err != nil {
		program = "/sbin/mkfs.ext4" // Often missing from the PATH that sudo was given.
	}
	// These options keep the file sparse, since every sandbox starts with a copy of it.
	output, err := exec.CommandContext(ctx, program, "-q", "-F", "-m0", "-b4096", "-O", "sparse_super2,^resize_inode",
		"-E", "lazy_itable_init=1,lazy_journal_init=1,nodiscard,num_backup_sb=0", path).CombinedOutput()
	if err != nil {
		return fmt.Errorf("formatting the disk with %s: %w: %s", program, err, output)
	}
	return nil
}
