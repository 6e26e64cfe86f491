package vmm

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNotRunning means that a VM's directory has no process.
var ErrNotRunning = errors.New("its VMM is not running")

// identify names a process in a way that no other, in this boot or a later one, can have.
func identify(pid int) (string, error) {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if err != nil {
		return "", err
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	const startTimeField = 19 // Counted from the state, which follows the name.
	started := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])[startTimeField]
	return fmt.Sprintf("%d %s %s", pid, started, boot), nil
}

// Find returns the VMM that an earlier nodeagent started in dir.
func Find(dir string) (*Process, error) {
	recorded, err := os.ReadFile(filepath.Join(dir, pidFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if number, _, whole := strings.Cut(string(recorded), " "); whole {
		pid, _ := strconv.Atoi(number)
		return open(pid, func() bool {
			identity, _ := identify(pid)
			return identity == string(recorded)
		})
	}
	input, err := os.Stat(filepath.Join(dir, inputFile))
	if err != nil {
		return nil, ErrNotRunning
	}
	links, _ := filepath.Glob("/proc/[0-9]*/fd/0")
	for _, link := range links {
		reads := func() bool {
			info, err := os.Stat(link)
			return err == nil && os.SameFile(info, input)
		}
		if pid, _ := strconv.Atoi(strings.Split(link, "/")[2]); reads() {
			return open(pid, reads)
		}
	}
	return nil, ErrNotRunning
}

// open takes a handle before it checks, so that the process checked is the process signalled.
func open(pid int, check func() bool) (*Process, error) {
	fd, err := unix.PidfdOpen(pid, 0)
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, ErrNotRunning
	} else if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	if !check() || hasEnded(uintptr(fd)) {
		unix.Close(fd)
		return nil, ErrNotRunning
	}
	_ = unix.SetNonblock(fd, true) // So that waiting takes no thread.
	handle := os.NewFile(uintptr(fd), "pidfd")
	raw, err := handle.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, handle.Close())
	}
	p := &Process{pid: pid, done: make(chan struct{})}
	p.kill = func() error {
		return raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	}
	// Its console is a pipe that has had no reader since that nodeagent ended.
	console, _ := os.OpenFile(fmt.Sprintf("/proc/%d/fd/1", pid), os.O_RDONLY|unix.O_NONBLOCK, 0)
	go func() {
		if info, err := console.Stat(); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
			_, _ = io.Copy(&p.console, console)
		}
		console.Close()
		_ = raw.Read(hasEnded)
		handle.Close()
		close(p.done)
	}()
	return p, nil
}

func hasEnded(pidfd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}
