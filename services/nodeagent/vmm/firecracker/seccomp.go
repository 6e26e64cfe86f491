package firecracker

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/thread"
)

// HasSeccompFilter reports whether a Firecracker build filters system calls. Only musl release
// builds do. The others install a filter that allows everything and look the same in /proc, so
// this starts the program with no VM, and asks its filter about execve. It needs root.
func HasSeccompFilter(ctx context.Context, program string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	dir, err := os.MkdirTemp("", "firebreak-seccomp-")
	if err != nil {
		return false, err
	}
	defer os.RemoveAll(dir)
	cmd := exec.CommandContext(ctx, program, "--api-sock", socketFile)
	cmd.Dir = dir
	if err := cmd.Start(); err != nil {
		return false, err
	}
	defer func() {
		cancel()
		_ = cmd.Wait()
	}()

	var tid int
	if poll(ctx, func() (err error) { tid, err = filteredThread(cmd.Process.Pid); return err }) != nil {
		return false, nil // It never installed one.
	}
	filter, err := readFilter(tid)
	if err != nil {
		return false, fmt.Errorf("reading the seccomp filter: %w", err)
	}
	return refusesExec(filter)
}

func filteredThread(pid int) (int, error) {
	ours, err := filterCount("/proc/self/status")
	if err != nil {
		return 0, err
	}
	tasks, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid))
	for _, task := range tasks {
		if count, _ := filterCount(task + "/status"); count > ours {
			return strconv.Atoi(filepath.Base(task))
		}
	}
	return 0, errors.New("no thread has a filter")
}

func filterCount(statusFile string) (int, error) {
	status, err := os.ReadFile(statusFile)
	if err != nil {
		return 0, err
	}
	_, rest, _ := strings.Cut(string(status), "Seccomp_filters:\t")
	count, _, _ := strings.Cut(rest, "\n")
	return strconv.Atoi(count)
}

func readFilter(tid int) (filter []bpf.RawInstruction, err error) {
	// A tracer is a thread, and its end releases the tracee.
	err = thread.Run(func() error {
		if err := errors.Join(unix.PtraceSeize(tid), unix.PtraceInterrupt(tid)); err != nil {
			return err
		}
		if _, err := unix.Wait4(tid, nil, unix.WALL, nil); err != nil {
			return err
		}
		defer unix.PtraceDetach(tid) //nolint:errcheck // It is about to be killed.
		filter = make([]bpf.RawInstruction, unix.BPF_MAXINSNS)
		n, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SECCOMP_GET_FILTER, uintptr(tid), 0, uintptr(unsafe.Pointer(&filter[0])), 0, 0)
		if errno != 0 {
			return errno
		}
		filter = filter[:n]
		return nil
	})
	return filter, err
}

func refusesExec(filter []bpf.RawInstruction) (bool, error) {
	instructions, _ := bpf.Disassemble(filter)
	machine, err := bpf.NewVM(instructions)
	if err != nil {
		return false, err
	}
	// struct seccomp_data, big-endian because this interpreter loads as it would from a packet.
	call := make([]byte, 64)
	binary.BigEndian.PutUint32(call, unix.SYS_EXECVE)
	binary.BigEndian.PutUint32(call[4:], unix.AUDIT_ARCH_X86_64)
	action, err := machine.Run(call)
	return uint32(action)&unix.SECCOMP_RET_ACTION_FULL != unix.SECCOMP_RET_ALLOW, err
}
