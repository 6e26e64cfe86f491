package machine

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"time"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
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

// IsBake reports whether a stored machine is one that the host itself is using to make a template.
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
	booting, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	m := h.newMachine(ids.New(bakePrefix), size)
	err = m.assemble(booting, Start{Hostname: "sandbox"}, nil, func() error {
		return errors.Join(m.linkImage(h.image.file(imageFile), h.image.root), formatDisk(booting, m.path(diskFile), size))
	})
	if err != nil {
		if errors.Is(booting.Err(), context.DeadlineExceeded) {
			return fmt.Errorf("no guest came up within %s: %w", h.config.BootTimeout, err)
		}
		return err
	}
	defer func() { err = errors.Join(err, m.Destroy()) }()

	ctx, cancel = context.WithTimeout(ctx, saveTimeout)
	defer cancel()
	if err := m.warm(ctx); err != nil {
		return fmt.Errorf("running a first command: %w", err)
	}
	if err := m.pause(ctx); err != nil {
		return err
	}
	draft, err := h.Snapshots.NewDraft(m.manifest(ids.New("template")))
	if err != nil {
		return err
	}
	defer draft.Discard()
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

// warm runs a command, so that what every command needs is in the snapshot's memory, and then
// hangs up, so that no connection is.
func (m *Machine) warm(ctx context.Context) error {
	if _, err := m.Run(ctx, "sh", "-c", "/bin/true"); err != nil {
		return err
	}
	if _, err := m.Guest.Sync(ctx, &guestv1.SyncRequest{}); err != nil {
		return err
	}
	return m.conn.Close()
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
