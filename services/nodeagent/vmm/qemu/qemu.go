// Package qemu runs VMs on QEMU's microvm machine, on KVM or by emulation.
//
// QEMU runs as the VM's own user with its seccomp sandbox on. It cannot enter our directories, so
// everything that it needs is passed as a descriptor.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// Program is the name looked for on PATH.
const Program = "qemu-system-x86_64"

type driver struct {
	path string
	info vmm.Info
	// groups lets the VMM open /dev/kvm.
	groups []uint32

	mu       sync.Mutex
	memories map[string]*os.File // By snapshot.
}

// New finds QEMU. With emulated false it also needs /dev/kvm to be open to a group.
func New(emulated bool) (vmm.Driver, error) {
	path, err := exec.LookPath(Program)
	if err != nil {
		return nil, fmt.Errorf("%s is not on PATH", Program)
	}
	banner, err := exec.Command(path, "--version").Output()
	version := regexp.MustCompile(`version (\S+)`).FindSubmatch(banner)
	if err != nil || version == nil {
		return nil, fmt.Errorf("%s --version failed: %w", path, err)
	}
	d := &driver{path: path, info: vmm.Info{Name: "qemu", Version: string(version[1]), Emulated: emulated}, memories: map[string]*os.File{}}
	if !emulated {
		var kvm unix.Stat_t
		if err := unix.Stat("/dev/kvm", &kvm); err != nil {
			return nil, &os.PathError{Op: "stat", Path: "/dev/kvm", Err: err}
		}
		if kvm.Mode&0o006 != 0o006 {
			if kvm.Mode&0o060 != 0o060 || kvm.Gid == 0 {
				return nil, ErrKVMIsRootOnly
			}
			d.groups = []uint32{kvm.Gid}
		}
	}
	return d, nil
}

// ErrKVMIsRootOnly means that KVM may well work, but not for an unprivileged QEMU.
var ErrKVMIsRootOnly = errors.New("only root may open /dev/kvm, and QEMU does not run as root")

func (d *driver) Info() vmm.Info { return d.info }

func (d *driver) Sweep(string) error { return nil }

func (d *driver) Forget(snapshot string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.memories[snapshot].Close()
	delete(d.memories, snapshot)
}

type vm struct {
	process *vmm.Process
	monitor *monitor
	// For a booted VM: its memory, and where it saves its devices, by our handle and by its own name.
	memory, state *os.File
	statePath     string
}

func (v *vm) Process() *vmm.Process { return v.process }

func (d *driver) Boot(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	memory, err := memoryFile("memory", int64(spec.MemoryMiB)<<20)
	if err != nil {
		return nil, err
	}
	state, err := memoryFile("state", 0)
	if err != nil {
		memory.Close()
		return nil, err
	}
	kernelArgs := vmm.KernelArgs + " reboot=t"
	if d.info.Emulated {
		kernelArgs += " " + EmulatedKernelArgs()
	}
	var c commandLine
	c.add("-kernel", c.open(spec.Kernel, os.O_RDONLY), "-initrd", c.open(spec.Initramfs, os.O_RDONLY), "-append", kernelArgs)
	statePath := c.lend(state)
	v, err := d.start(ctx, spec, &c, c.lend(memory)+",share=on")
	if err != nil {
		return nil, errors.Join(err, memory.Close(), state.Close())
	}
	v.memory, v.state, v.statePath = memory, state, statePath
	go func() {
		<-v.process.Done()
		memory.Close()
		state.Close()
	}()
	return v, nil
}

// EmulatedKernelArgs suit a CPU that does not speculate, and whose clock is the host's however the
// guest is scheduled.
func EmulatedKernelArgs() string {
	return fmt.Sprintf("mitigations=off tsc=reliable no_timer_check tsc_early_khz=%d", tscKilohertz())
}

func (d *driver) Restore(ctx context.Context, spec vmm.Spec, snapshot string) (vmm.VM, error) {
	var c commandLine
	c.open(filepath.Join(snapshot, vmm.StateFile), os.O_RDONLY)
	c.add("-incoming", "fd:"+c.lastFD())
	v, err := d.start(ctx, spec, &c, c.own(d.sealedMemory(snapshot))+",share=off")
	if err != nil {
		return nil, err
	}
	return v, nil
}

// sealedMemory returns a snapshot's memory in a file that nobody can write to. Before 8.2, QEMU
// opens even a private mapping's file for writing, and a compromised one must not be able to change
// the memory of every other guest.
func (d *driver) sealedMemory(snapshot string) (*os.File, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if memory := d.memories[snapshot]; memory != nil {
		return reopen(memory)
	}
	saved, err := os.Open(filepath.Join(snapshot, vmm.MemoryFile))
	if err != nil {
		return nil, err
	}
	defer saved.Close()
	memory, err := memoryFile("snapshot", 0)
	if err != nil {
		return nil, err
	}
	if err = disk.CopySparse(memory, saved); err == nil {
		_, err = unix.FcntlInt(memory.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		memory.Close()
		return nil, fmt.Errorf("loading the memory of %s: %w", snapshot, err)
	}
	d.memories[snapshot] = memory
	return reopen(memory)
}

// reopen gives the caller a handle that Forget does not close.
func reopen(file *os.File) (*os.File, error) {
	return os.Open(fmt.Sprint("/proc/self/fd/", file.Fd()))
}

func memoryFile(name string, size int64) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err := file.Truncate(size); err != nil {
		file.Close()
		return nil, err
	}
	return file, nil
}

func (d *driver) start(ctx context.Context, spec vmm.Spec, c *commandLine, memory string) (*vm, error) {
	defer c.close()
	if d.info.Emulated {
		// x86-64-v2, which current distributions assume. Newer features are slow to emulate.
		c.add("-accel", "tcg,tb-size=128", "-cpu", "Westmere,+rdrand")
	} else {
		c.add("-accel", "kvm", "-cpu", "host")
	}
	size := strconv.Itoa(spec.MemoryMiB) + "M"
	c.add("-name", spec.ID, "-smp", strconv.Itoa(spec.CPUs), "-m", size,
		// Save writes devices alone, with no configuration section and no description.
		"-M", "microvm,acpi=on,pcie=off,usb=off,memory-backend=ram,suppress-vmdesc=on",
		"-global", "migration.send-configuration=off", "-global", "virtio-mmio.force-legacy=false",
		"-global", "migration.announce-rounds=0", // These frames would be taken for the guest's.
		"-object", "memory-backend-file,id=ram,size="+size+",mem-path="+memory,
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-drive", "id=image,if=none,format=raw,readonly=on,file.locking=off,file.filename="+c.open(spec.Image, os.O_RDONLY),
		"-device", "virtio-blk-device,drive=image",
		"-drive", "id=disk,if=none,format=raw,werror=report,file.locking=off,file.filename="+c.open(spec.Disk, os.O_RDWR),
		"-device", "virtio-blk-device,drive=disk",
	)
	for _, nic := range []struct {
		name string
		mac  net.HardwareAddr
	}{{guestnet.DataLink, guestnet.GuestMAC}, {guestnet.ControlLink, guestnet.ControlGuestMAC}} {
		c.own(openTAP(spec, nic.name))
		c.add("-netdev", "tap,id="+nic.name+",fd="+c.lastFD(),
			"-device", "virtio-net-device,guest_announce=off,netdev="+nic.name+",mac="+nic.mac.String())
	}
	ours, theirs, err := socketPair()
	c.own(theirs, err)
	c.add("-chardev", "socket,id=qmp,fd="+c.lastFD(), "-mon", "chardev=qmp,mode=control")
	if c.err != nil {
		if ours != nil {
			ours.Close()
		}
		return nil, c.err
	}

	cmd := exec.Command(d.path, c.args...)
	cmd.ExtraFiles = c.files
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(spec.UID), Gid: uint32(spec.UID), Groups: d.groups}}
	process, err := vmm.Start(cmd, spec)
	c.close() // Now, so that the monitor ends if QEMU does.
	if err != nil {
		ours.Close()
		return nil, err
	}
	go func() {
		<-process.Done()
		ours.Close()
	}()
	v := &vm{process: process, monitor: newMonitor(ours)}
	if err := v.monitor.awaitRunning(ctx); err != nil {
		return nil, process.Abandon(err)
	}
	return v, nil
}

func (v *vm) Save(ctx context.Context, snapshot string) error {
	if v.memory == nil {
		return errors.New("only a booted VM can be saved")
	}
	if err := v.monitor.call(ctx, "stop", nil, nil); err != nil {
		return err
	}
	// Despite its name this needs no Xen: it is the one command that saves devices without memory.
	if err := v.monitor.call(ctx, "xen-save-devices-state", map[string]any{"filename": v.statePath, "live": false}, nil); err != nil {
		return err
	}
	return errors.Join(
		disk.CloneFile(filepath.Join(snapshot, vmm.StateFile), v.state),
		disk.CloneFile(filepath.Join(snapshot, vmm.MemoryFile), v.memory),
	)
}
