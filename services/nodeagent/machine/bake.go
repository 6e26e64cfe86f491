package machine

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// snapshotFormat changes with the devices that a driver gives a guest.
const snapshotFormat = 1

// saveTimeout bounds the rest of a bake, once its guest is up.
const saveTimeout = 10 * time.Minute

// generation names the conditions under which saved memory can be restored. The image's digest
// covers the guest's protocol.
func generation(img image, info vmm.Info) (string, error) {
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
	return fmt.Sprintf("%x", sum[:8]), nil
}

func (h *Host) snapshotDir() string { return filepath.Join(h.config.Dir, "templates") }

// DropStaleSnapshots removes those made for another image, driver or CPU. They are baked again
// when needed. Call it before creating machines.
func (h *Host) DropStaleSnapshots() error {
	return keepOnly(h.snapshotDir(), func(name string) bool { return strings.HasPrefix(name, h.generation) })
}

func (h *Host) snapshotFor(size Size) string {
	return filepath.Join(h.snapshotDir(), fmt.Sprintf("%s-%dcpu-%dmib-%dmib", h.generation, size.CPUs, size.MemoryMiB, size.DiskMiB))
}

// Baked reports whether the host has the snapshot for a size, which proves that its driver boots.
func (h *Host) Baked(size Size) bool {
	_, err := os.Stat(h.snapshotFor(size))
	return err == nil
}

// Bake returns the snapshot for a size. The first call boots a guest to make it; others wait for
// that one, which goes on even if its own caller gives up.
func (h *Host) Bake(ctx context.Context, size Size) (string, error) {
	snapshot := h.snapshotFor(size)
	if now := time.Now(); os.Chtimes(snapshot, now, now) == nil {
		return snapshot, nil
	}
	baked := h.baking.DoChan(snapshot, func() (any, error) {
		if h.Baked(size) {
			return nil, nil //nolint:nilnil // Only the error is used.
		}
		return nil, h.bake(size, snapshot)
	})
	select {
	case result := <-baked:
		return snapshot, result.Err
	case <-ctx.Done():
		return "", ctx.Err()
	}
}

func (h *Host) bake(size Size, snapshot string) (err error) {
	h.bakes.RLock()
	defer h.bakes.RUnlock()
	ctx := h.open
	if err := ctx.Err(); err != nil {
		return err
	}
	booting, cancel := context.WithTimeout(ctx, h.config.BootTimeout)
	defer cancel()
	m, err := h.assemble(booting, "bake-"+strings.ToLower(rand.Text()[:12]), size, "", func(path string) error { return formatDisk(booting, path, size) })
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
	partial, err := os.MkdirTemp(h.snapshotDir(), "partial-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(partial)
	if err := m.vm.Save(ctx, partial); err != nil {
		return fmt.Errorf("saving the template: %w", err)
	}
	if err := disk.Clone(filepath.Join(partial, diskFile), filepath.Join(m.dir, diskFile)); err != nil {
		return err
	}
	if err := disk.Commit(snapshot, partial); err != nil {
		return err
	}
	return h.dropUnusedSnapshots()
}

// maxSnapshots bounds the sizes that a host keeps, since templates come and go without telling it.
const maxSnapshots = 16

// dropUnusedSnapshots keeps those that were used last.
func (h *Host) dropUnusedSnapshots() error {
	h.dropping.Lock()
	defer h.dropping.Unlock()
	entries, err := os.ReadDir(h.snapshotDir())
	var snapshots []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && strings.HasPrefix(info.Name(), h.generation) {
			snapshots = append(snapshots, info)
		}
	}
	slices.SortFunc(snapshots, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, info := range snapshots[min(len(snapshots), maxSnapshots):] {
		// Renamed first, so that it is never found half removed.
		snapshot, doomed := filepath.Join(h.snapshotDir(), info.Name()), filepath.Join(h.snapshotDir(), "removing-"+info.Name())
		err = errors.Join(err, os.Rename(snapshot, doomed), os.RemoveAll(doomed))
		h.driver.Forget(snapshot)
	}
	return err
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

// Run runs a command of our own and returns the first MiB of its output, whatever its status.
// Users' commands do not come this way: they are timed and recorded.
func (m *Machine) Run(ctx context.Context, argv ...string) (string, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := m.Guest.Run(ctx)
	if err != nil {
		return "", err
	}
	start := &guestv1.Start{Id: rand.Text(), Argv: argv}
	if err := errors.Join(stream.Send(&guestv1.RunRequest{Item: &guestv1.RunRequest_Start{Start: start}}), stream.CloseSend()); err != nil && !errors.Is(err, io.EOF) {
		return "", err
	}
	var output bytes.Buffer
	for {
		reply, err := stream.Recv()
		if err != nil || reply.GetExited() != nil {
			return output.String(), err
		}
		if output.Len() < 1<<20 {
			output.Write(reply.GetStdout())
			output.Write(reply.GetStderr())
		}
	}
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
