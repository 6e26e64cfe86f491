package agent

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/witness"
)

// processes starts commands and, being init, reaps every process in the guest. Each command has a
// cgroup, which its descendants do not leave by forking or by starting a session.
type processes struct {
	cgroup  string
	journal *witness.Journal

	mu      sync.Mutex
	waiting map[int]chan syscall.WaitStatus
	// lingering are finished commands whose background children are still running.
	lingering map[string]bool
	frozen    bool
}

func newProcesses(cgroup string, journal *witness.Journal) *processes {
	p := &processes{cgroup: cgroup, journal: journal, waiting: map[int]chan syscall.WaitStatus{}, lingering: map[string]bool{}}
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	go func() {
		for range children {
			p.reap()
		}
	}()
	return p
}

func (p *processes) reap() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if errors.Is(err, syscall.EINTR) {
			continue
		}
		if pid <= 0 {
			return
		}
		if exited, ok := p.waiting[pid]; ok {
			delete(p.waiting, pid)
			exited <- status
		}
	}
}

func (p *processes) start(id, program string, argv []string, attr *syscall.ProcAttr) (<-chan syscall.WaitStatus, error) {
	dir := filepath.Join(p.cgroup, id)
	if err := os.Mkdir(dir, 0o755); err != nil {
		return nil, err
	}
	cgroup, err := unix.Open(dir, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(cgroup)
	var info unix.Stat_t
	if err := unix.Fstat(cgroup, &info); err != nil {
		return nil, err
	}
	p.journal.Name(info.Ino, id)
	attr.Sys.UseCgroupFD, attr.Sys.CgroupFD = true, cgroup

	// Holding the lock keeps reap from collecting the child before it is listed.
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.frozen {
		// The child would freeze before its exec, and hold our only thread.
		return nil, status.Error(codes.FailedPrecondition, "the sandbox is frozen")
	}
	pid, err := syscall.ForkExec(program, argv, attr)
	if err != nil {
		return nil, err
	}
	exited := make(chan syscall.WaitStatus, 1)
	p.waiting[pid] = exited
	return exited, nil
}

// signal sends a signal to a command's process group, and reports whether its first process was still there.
// exited is the channel that start returned.
func (p *processes) signal(exited <-chan syscall.WaitStatus, signal syscall.Signal) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	for pid, waiter := range p.waiting {
		if waiter == exited {
			return syscall.Kill(-pid, signal) == nil
		}
	}
	return false
}

// freeze keeps every command's processes from returning to their own code, or lets them again.
func (p *processes) freeze(frozen bool) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.frozen == frozen {
		return nil
	}
	value := "0"
	if frozen {
		value = "1"
	}
	if err := os.WriteFile(p.cgroup+"/cgroup.freeze", []byte(value), 0); err != nil {
		return err
	}
	p.frozen = frozen
	return nil
}

// release removes the cgroup of a finished command once it is empty.
func (p *processes) release(id string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.lingering[id] = true
	for id := range p.lingering {
		if err := unix.Rmdir(filepath.Join(p.cgroup, id)); !errors.Is(err, unix.EBUSY) {
			delete(p.lingering, id)
			p.journal.Forget(id)
		}
	}
}

// kill ends all of a command's processes and waits until they are gone. The id "" means every command.
func (p *processes) kill(ctx context.Context, id string) error {
	dir := filepath.Join(p.cgroup, id)
	for {
		err := os.WriteFile(dir+"/cgroup.kill", []byte("1"), 0)
		var events []byte
		if err == nil {
			events, err = os.ReadFile(dir + "/cgroup.events")
		}
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) || bytes.Contains(events, []byte("populated 0")) {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}
}
