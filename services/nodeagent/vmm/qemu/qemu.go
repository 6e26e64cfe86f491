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
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// Program is the name looked for on PATH.
const Program = "qemu-system-x86_64"

// translationMiB is for the code that emulation makes of a guest's.
const translationMiB = 128

type driver struct {
	path string
	info vmm.Info
	// groups lets the VMM open /dev/kvm.
	groups []uint32

	memories memories
}

// New finds QEMU. With emulated false it also needs /dev/kvm to be open to a group.
func New(emulated bool) (vmm.Driver, error) {
	path, err := exec.LookPath(Program)
	if err != nil {
		return nil, fmt.Errorf("%s is not on PATH", Program)
	}
	banner, err := exec.Command(path, "--version").Output()
	version := regexp.MustCompile(`version (\S+)`).FindSubmatch(banner)
	if err != nil {
		return nil, fmt.Errorf("%s --version failed: %w", path, err)
	} else if version == nil {
		return nil, fmt.Errorf("%s --version said %.100q, which names no version", path, banner)
	}
	d := &driver{path: path, info: vmm.Info{Name: "qemu", Version: string(version[1]), Emulated: emulated}}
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

// ChargeMiB allows for the holes in a snapshot's sealed memory. The first guest to touch one has the
// kernel put a page of zeros there, which it cannot take back, as well as making the guest's own copy.
func (d *driver) ChargeMiB(memoryMiB int) int {
	if d.info.Emulated {
		return 2*memoryMiB + translationMiB
	}
	return 2 * memoryMiB
}

func (d *driver) Forget(snapshot string) { d.memories.forget(snapshot) }

func (d *driver) Boot(ctx context.Context, spec vmm.Spec) (vmm.VM, error) {
	kernelArgs := vmm.KernelArgs + " reboot=t"
	if d.info.Emulated {
		kernelArgs += " " + EmulatedKernelArgs()
	}
	var c commandLine
	c.add("-kernel", c.open(spec.Kernel, os.O_RDONLY), "-initrd", c.open(spec.Initramfs, os.O_RDONLY), "-append", kernelArgs)
	return d.start(ctx, spec, &c, "memory-backend-ram")
}

// EmulatedKernelArgs suit a CPU that does not speculate, and whose clock is the host's however the
// guest is scheduled.
//
// They also keep the kernel from using CMPXCHG16B. QEMU 7.2 can leave an earlier operand in the flags
// after it. An interrupt at that moment saves and reloads them, the direction and VM flags too, and
// the kernel's allocator then zeroes the wrong object or double-faults.
func EmulatedKernelArgs() string {
	return fmt.Sprintf("mitigations=off clearcpuid=cx16 tsc=reliable no_timer_check tsc_early_khz=%d", tscKilohertz())
}

func (d *driver) Restore(ctx context.Context, spec vmm.Spec, snapshot string) (vmm.VM, error) {
	var c commandLine
	c.open(filepath.Join(snapshot, vmm.StateFile), os.O_RDONLY)
	c.add("-incoming", "fd:"+c.lastFD())
	memory, release, err := d.memories.open(snapshot)
	if err != nil {
		c.close()
		return nil, err
	}
	v, err := d.start(ctx, spec, &c, "memory-backend-file,share=off,mem-path="+c.own(memory, nil))
	if err != nil {
		release()
		return nil, err
	}
	go func() {
		<-v.Process().Done()
		release()
	}()
	return v, nil
}

func (d *driver) Adopt(ctx context.Context, spec vmm.Spec, process *vmm.Process) (vmm.VM, error) {
	v, err := connect(ctx, spec, process)
	if err == nil {
		err = v.throttle(ctx)
	}
	if err != nil {
		return nil, err
	}
	return v, nil
}

func (d *driver) start(ctx context.Context, spec vmm.Spec, c *commandLine, memory string) (vmm.VM, error) {
	defer c.close()
	if d.info.Emulated {
		// x86-64-v2, which current distributions assume. Newer features are slow to emulate.
		c.add("-accel", fmt.Sprint("tcg,tb-size=", translationMiB), "-cpu", "Westmere,+rdrand")
	} else {
		c.add("-accel", "kvm", "-cpu", "host")
	}
	size := strconv.Itoa(spec.MemoryMiB) + "M"
	throttling := fmt.Sprintf("throttling.bps-total=%d,throttling.iops-total=%d", spec.Rate.Bytes, spec.Rate.Operations)
	c.add("-name", spec.ID, "-smp", strconv.Itoa(spec.CPUs), "-m", size,
		// Save writes devices alone, with no configuration section and no description.
		"-M", "microvm,acpi=on,pcie=off,usb=off,memory-backend=ram,suppress-vmdesc=on",
		"-global", "migration.send-configuration=off", "-global", "virtio-mmio.force-legacy=false",
		"-global", "migration.announce-rounds=0", // These frames would be taken for the guest's.
		// By default QEMU lets the kernel merge a guest's pages with those of any other, whoever's it is.
		"-machine", "mem-merge=off", "-object", memory+",id=ram,merge=off,size="+size,
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		"-drive", "id=image,if=none,format=raw,readonly=on,"+throttling+",file.locking=off,file.filename="+c.open(spec.Image, os.O_RDONLY),
		"-device", "virtio-blk-device,drive=image",
		"-drive", "id=disk,if=none,format=raw,werror=report,"+throttling+",file.locking=off,file.filename="+c.open(spec.Disk, os.O_RDWR),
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
	c.own(listen(filepath.Join(spec.Dir, monitorFile)))
	c.add("-chardev", "socket,id=qmp,server=on,wait=off,fd="+c.lastFD(), "-mon", "chardev=qmp,mode=control")
	state := c.own(memoryFile("state"))
	if c.err == nil {
		c.err = os.WriteFile(filepath.Join(spec.Dir, statePathFile), []byte(state), 0o600)
	}
	if c.err != nil {
		return nil, c.err
	}

	cmd := exec.Command(d.path, c.args...)
	cmd.ExtraFiles = c.files
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uint32(spec.UID), Gid: uint32(spec.UID), Groups: d.groups}}
	process, err := vmm.Start(cmd, spec)
	c.close() // Now, so that the monitor ends if QEMU does.
	if err != nil {
		return nil, err
	}
	v, err := connect(ctx, spec, process)
	if err == nil {
		err = v.monitor.awaitRunning(ctx)
	}
	if err != nil {
		return nil, process.Abandon(err)
	}
	return v, nil
}
