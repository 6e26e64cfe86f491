// Package confine makes a process that started as root give that up, for good and on all its threads.
package confine

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ToWorkingDirectory makes the working directory the only one that the process can see.
func ToWorkingDirectory() error {
	_, _ = time.Now().Zone() // Loads the time zone while it is in reach.
	if err := errors.Join(unix.Chroot("."), unix.Chdir("/")); err != nil {
		return fmt.Errorf("changing the root directory: %w", err)
	}
	return nil
}

// ToUser becomes a user and group, with only the given capabilities and no way to gain more.
// The program must have been built without cgo.
func ToUser(uid int, keep ...int) error {
	// The last chance to raise it. Failing leaves the limit that we were given.
	_ = syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 1 << 20, Max: 1 << 20})

	var sets [2]unix.CapUserData
	for _, capability := range keep {
		sets[capability/32].Permitted |= 1 << (capability % 32)
		sets[capability/32].Effective |= 1 << (capability % 32)
	}
	for capability := 0; ; capability++ {
		if slices.Contains(keep, capability) {
			continue
		}
		if err := prctl(unix.PR_CAPBSET_DROP, uintptr(capability)); errors.Is(err, unix.EINVAL) {
			break // Past the last one.
		} else if err != nil {
			return fmt.Errorf("dropping capabilities: %w", err)
		}
	}
	err := errors.Join(
		prctl(unix.PR_SET_NO_NEW_PRIVS, 1),
		prctl(unix.PR_SET_KEEPCAPS, 1),
		syscall.Setgroups(nil),
		syscall.Setresgid(uid, uid, uid),
		syscall.Setresuid(uid, uid, uid),
	)
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets)), 0); errno != 0 {
		err = errors.Join(err, errno)
	}
	if err != nil {
		return fmt.Errorf("becoming user %d: %w", uid, err)
	}
	return nil
}

func prctl(option, value uintptr) error {
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, option, value, 0); errno != 0 {
		return errno
	}
	return nil
}
