// Package vmm is the interface between the nodeagent and virtual machine monitors.
//
// A Driver starts a VM in one of two ways: Boot runs a kernel, and Restore continues from a
// snapshot. A snapshot is a directory with device state and guest memory; it is never changed, and
// any number of VMs may be restored from it at once. VM.Save gives what the next one needs: the
// device state, and the pages to lay over the memory that the VM started with. Disks are not part
// of it: the caller gives a restored VM a copy of the disk as it was at the Save.
//
// A VM outlives the process that started it, and a later one takes it over with Adopt.
//
// Every driver passes the conformance suite in package machine. All types are safe for concurrent use.
package vmm

import (
	"context"
	"os"

	"github.com/firebreak-dev/firebreak/internal/thread"
)

// The files in a snapshot.
const (
	StateFile  = "state"
	MemoryFile = "memory"
)

// KernelArgs are given to every guest. A panic reboots at once, and a reboot ends the VMM.
const KernelArgs = "console=ttyS0 quiet loglevel=3 panic=-1 pci=off random.trust_cpu=on " +
	"i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce cryptomgr.notests transparent_hugepage=never"

// Info describes a driver on this host.
type Info struct {
	// Name is "firecracker" or "qemu".
	Name    string
	Version string
	// Emulated means software emulation, which is no security boundary.
	Emulated bool
}

// A Spec is what one VM is made of.
type Spec struct {
	ID string
	// Dir is private to the VM, on the same filesystem as its files. The caller removes it.
	Dir string
	// UID is the user and group that the VMM runs as. No other VM has it.
	UID int
	// Network holds the TAPs that package guestnet names, owned by UID.
	Network *thread.Namespace

	CPUs, MemoryMiB int
	// Kernel and Initramfs are for Boot alone.
	Kernel, Initramfs string
	// Image is attached read-only. Disk is writable, and owned by UID.
	Image, Disk string
	// Rate bounds each of those two, whatever a snapshot or an earlier Spec said.
	Rate Rate

	// Confine, if set, is given the VMM's process as soon as there is one. An error ends it.
	Confine func(pid int) error
}

// A Rate is what a drive may read and write in a second. Neither is 0.
type Rate struct{ Bytes, Operations int64 }

// A Driver starts VMs with one VMM. The context bounds the start, not the VM's life.
type Driver interface {
	Info() Info
	Boot(ctx context.Context, spec Spec) (VM, error)
	Restore(ctx context.Context, spec Spec, snapshot string) (VM, error)
	// Adopt takes over a VM that an earlier process started with the same Spec, its Rate aside.
	Adopt(ctx context.Context, spec Spec, process *Process) (VM, error)
	// Forget lets go of a snapshot that is being removed. VMs that were restored from it go on.
	Forget(snapshot string)
	// ChargeMiB is the most that a guest with so much memory can make the kernel keep for its VMM.
	ChargeMiB(memoryMiB int) int
}

// A VM is one running VMM process.
type VM interface {
	// Pause and Resume stop and start the guest's CPUs. Either may be repeated.
	Pause(ctx context.Context) error
	Resume(ctx context.Context) error
	// Save needs a paused VM. A failed Save loses nothing from a later one.
	Save(ctx context.Context) (Saved, error)
	// Leave lets go of it, so that another can Adopt it.
	Leave()
	Process() *Process
}

// Saved is a VM at one moment. It stays as it is until the next Save, even while the VM runs.
type Saved struct {
	State *os.File
	// Changes is as large as the guest's memory. It has every page that was written since the VM was
	// booted or restored, and holes elsewhere.
	Changes *os.File
}

// Close closes the files.
func (s Saved) Close() {
	s.State.Close()
	s.Changes.Close()
}
