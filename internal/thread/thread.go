// Package thread runs code that changes what Linux keeps per thread, such as namespaces and
// credentials, without the change reaching any other goroutine.
package thread

import (
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// Go cannot discard the main thread, and /proc/self describes it. Pinning the main goroutine there
// keeps Run off it.
func init() { runtime.LockOSThread() }

// Run calls f on a thread of its own, which is discarded afterwards.
func Run(f func() error) error {
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // Never unlocked, so the thread ends with the goroutine.
		done <- f()
	}()
	return <-done
}

// A Namespace is a network namespace with no name. It ends with its last user, so a crash leaks
// nothing.
type Namespace struct{ file *os.File }

// NewNamespace makes an empty network namespace.
func NewNamespace() (*Namespace, error) {
	ns := &Namespace{}
	err := Run(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("making a network namespace (this needs root): %w", err)
		}
		ns.file, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	if err != nil {
		return nil, err
	}
	return ns, nil
}

// NamespaceOf opens the network namespace of a process.
func NamespaceOf(pid int) (*Namespace, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	return &Namespace{file}, nil
}

// Do calls f inside the namespace. Sockets that f opens and processes that it starts stay there;
// goroutines that it starts do not.
func (ns *Namespace) Do(f func() error) error {
	return Run(func() error {
		raw, err := ns.file.SyscallConn()
		if err != nil {
			return err
		}
		var entered error
		if err := raw.Control(func(fd uintptr) { entered = unix.Setns(int(fd), unix.CLONE_NEWNET) }); err != nil {
			return fmt.Errorf("the network namespace is gone: %w", err)
		}
		if entered != nil {
			return fmt.Errorf("entering a network namespace: %w", entered)
		}
		return f()
	})
}

// FD returns a descriptor for netlink, valid until Close.
func (ns *Namespace) FD() int { return int(ns.file.Fd()) }

// Close lets go of the namespace.
func (ns *Namespace) Close() error { return ns.file.Close() }

// Sysctl sets values under /proc/sys, given as pairs of path and value. Those under net/ belong to
// the calling thread's namespace.
func Sysctl(pairs ...string) error {
	for i := 0; i < len(pairs); i += 2 {
		if err := os.WriteFile("/proc/sys/"+pairs[i], []byte(pairs[i+1]), 0); err != nil {
			return err
		}
	}
	return nil
}
