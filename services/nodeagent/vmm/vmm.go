// Package vmm is the interface between the nodeagent and virtual machine monitors.
//
// A Driver starts a VM in one of two ways: Boot runs a kernel, and Restore continues from a
// snapshot. A snapshot is a directory that VM.Save filled with device state and guest memory; it is
// never changed afterwards, and any number of VMs may be restored from it at once. Disks are not
// part of it: the caller gives a restored VM a copy of the disk as it was at the Save.
//
// Every driver passes the conformance suite in package machine. All types are safe for concurrent use.
package vmm

import (
	"context"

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
}

// A Driver starts VMs with one VMM. The context bounds the start, not the VM's life.
type Driver interface {
	Info() Info
	Boot(ctx context.Context, spec Spec) (VM, error)
	Restore(ctx context.Context, spec Spec, snapshot string) (VM, error)
	// Forget lets go of a snapshot that is being removed. VMs that were restored from it go on.
	Forget(snapshot string)
	// Sweep removes what the driver keeps outside a VM's directory, once its process has ended.
	Sweep(id string) error
}

// A VM is one running VMM process.
type VM interface {
	// Save stops a booted guest for good and writes a snapshot into the directory.
	Save(ctx context.Context, snapshot string) error
	Process() *Process
}
