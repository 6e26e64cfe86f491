// Package firecracker runs VMs on Firecracker under its jailer: a chroot and a user for each, with
// seccomp on.
//
// It uses the SDK's Client but not its Machine, which drops the jailer when it loads a snapshot.
package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// Binaries are where Firecracker is installed.
type Binaries struct{ Firecracker, Jailer string }

// Find looks in dir, and then on PATH.
func Find(dir string) (Binaries, error) {
	var found [2]string
	for i, name := range []string{"firecracker", "jailer"} {
		path, err := exec.LookPath(filepath.Join(dir, name))
		if err != nil {
			if path, err = exec.LookPath(name); err != nil {
				return Binaries{}, fmt.Errorf("%s is neither in %s nor on PATH", name, dir)
			}
		}
		// The jailer names the chroot after the real file.
		if found[i], err = filepath.EvalSymlinks(path); err != nil {
			return Binaries{}, err
		}
	}
	return Binaries{found[0], found[1]}, nil
}

type driver struct {
	bin  Binaries
	info vmm.Info
}

// New checks what can be checked without starting a VM.
func New(bin Binaries) (vmm.Driver, error) {
	if _, err := os.Stat("/dev/kvm"); err != nil {
		return nil, err
	}
	banner, err := exec.Command(bin.Firecracker, "--version").Output()
	version := regexp.MustCompile(`Firecracker v(\S+)`).FindSubmatch(banner)
	if err != nil {
		return nil, fmt.Errorf("%s --version failed: %w", bin.Firecracker, err)
	} else if version == nil {
		return nil, fmt.Errorf("%s --version said %.100q, which names no version", bin.Firecracker, banner)
	}
	// The SDK's only setting for this. Its default of 500 ms is too short for a busy host, and the
	// caller's context bounds every call anyway.
	if err := os.Setenv("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", "600000"); err != nil {
		return nil, err
	}
	return &driver{bin: bin, info: vmm.Info{Name: "firecracker", Version: string(version[1])}}, nil
}

func (d *driver) Info() vmm.Info { return d.info }

func (d *driver) Forget(string) {}

// ChargeMiB adds nothing for a snapshot's memory, which is page cache that the kernel can take back.
func (d *driver) ChargeMiB(memoryMiB int) int { return memoryMiB }

// Files have the same names in every chroot, because a snapshot reopens them by name.
const (
	imageFile     = "image"
	diskFile      = "disk"
	kernelFile    = "kernel"
	initramfsFile = "initramfs"
)

func (d *driver) Boot(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	files := map[string]string{kernelFile: spec.Kernel, initramfsFile: spec.Initramfs}
	return d.start(ctx, spec, files, func(ctx context.Context, api *api) error {
		size := &models.MachineConfiguration{VcpuCount: new(int64(spec.CPUs)), MemSizeMib: new(int64(spec.MemoryMiB)), Smt: new(false), TrackDirtyPages: true}
		if _, err := api.PutMachineConfiguration(ctx, size); err != nil {
			return err
		}
		source := &models.BootSource{KernelImagePath: new(kernelFile), InitrdPath: initramfsFile, BootArgs: vmm.KernelArgs + " reboot=k"}
		if _, err := api.PutGuestBootSource(ctx, source); err != nil {
			return err
		}
		for _, name := range []string{imageFile, diskFile} {
			drive := &models.Drive{
				DriveID: &name, PathOnHost: &name, IsRootDevice: new(false), IsReadOnly: new(name == imageFile), RateLimiter: limiterFor(spec.Rate),
				CacheType: new(models.DriveCacheTypeWriteback), // Otherwise a guest's fsync does nothing.
			}
			if _, err := api.PutGuestDriveByID(ctx, name, drive); err != nil {
				return err
			}
		}
		for _, nic := range []*models.NetworkInterface{
			{IfaceID: new(guestnet.DataLink), GuestMac: guestnet.GuestMAC.String()},
			{IfaceID: new(guestnet.ControlLink), GuestMac: guestnet.ControlGuestMAC.String()},
		} {
			nic.HostDevName = nic.IfaceID
			if _, err := api.PutGuestNetworkInterfaceByID(ctx, *nic.IfaceID, nic); err != nil {
				return err
			}
		}
		_, err := api.CreateSyncAction(ctx, &models.InstanceActionInfo{ActionType: new(models.InstanceActionInfoActionTypeInstanceStart)})
		return err
	})
}

func (d *driver) Restore(ctx context.Context, spec vmm.Spec, snapshot string) (vmm.VM, error) {
	files := map[string]string{
		vmm.StateFile:  filepath.Join(snapshot, vmm.StateFile),
		vmm.MemoryFile: filepath.Join(snapshot, vmm.MemoryFile),
	}
	return d.start(ctx, spec, files, func(ctx context.Context, api *api) error {
		if err := api.loadSnapshot(ctx, vmm.StateFile, vmm.MemoryFile); err != nil {
			return err
		}
		if err := api.throttle(ctx, spec.Rate); err != nil {
			return err
		}
		return (&vm{api: api}).Resume(ctx)
	})
}

func (d *driver) Adopt(ctx context.Context, spec vmm.Spec, process *vmm.Process) (vmm.VM, error) {
	base, _ := d.jail(spec)
	// The program that it was started with may have had another name.
	programs, err := os.ReadDir(base)
	if err != nil || len(programs) != 1 {
		return nil, errors.Join(fmt.Errorf("%s is not a jail", base), err)
	}
	root := filepath.Join(base, programs[0].Name(), spec.ID, "root")
	api, err := connect(ctx, root, process.Done())
	if err == nil {
		err = api.throttle(ctx, spec.Rate)
	}
	if err != nil {
		return nil, err
	}
	return &vm{process: process, api: api, root: root}, nil
}

func (d *driver) jail(spec vmm.Spec) (base, root string) {
	base = filepath.Join(spec.Dir, "jail")
	return base, filepath.Join(base, filepath.Base(d.bin.Firecracker), spec.ID, "root")
}

// start puts files, which must not be writable by the VM's user, in a new chroot, runs the jailer
// and calls configure.
func (d *driver) start(ctx context.Context, spec vmm.Spec, files map[string]string, configure func(context.Context, *api) error) (vmm.VM, error) {
	base, root := d.jail(spec)
	// The link must be the disk itself, never a copy.
	if err := errors.Join(os.RemoveAll(base), os.MkdirAll(root, 0o700), os.Link(spec.Disk, filepath.Join(root, diskFile))); err != nil {
		return nil, err
	}
	files[imageFile] = spec.Image
	for name, source := range files {
		if err := disk.Share(filepath.Join(root, name), source); err != nil {
			return nil, err
		}
	}

	user := strconv.Itoa(spec.UID)
	args := []string{"--id", spec.ID, "--exec-file", d.bin.Firecracker, "--uid", user, "--gid", user, "--chroot-base-dir", base}
	// The jailer execs Firecracker, so this one process is the VMM. It is already in the VM's
	// network namespace.
	process, err := vmm.Start(exec.Command(d.bin.Jailer, append(args, "--", "--api-sock", "/"+socketFile, "--level", "Warning")...), spec)
	if err != nil {
		return nil, err
	}
	ctx, cancel := process.Bound(ctx)
	defer cancel()
	api, err := connect(ctx, root, process.Done())
	if err == nil {
		err = configure(ctx, api)
	}
	if err != nil {
		return nil, process.Abandon(err)
	}
	return &vm{process: process, api: api, root: root}, nil
}
