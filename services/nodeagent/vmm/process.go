package vmm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// pidFile, in a VM's directory, lets a later nodeagent find the process.
	pidFile = "pid"
	// consoleBytes is how much of a VMM's output is kept. A guest can write without end.
	consoleBytes = 4 << 10
)

// A Process is a VMM that we started.
type Process struct {
	cmd     *exec.Cmd
	console tail
	done    chan struct{}
}

// Start runs cmd in the VM's network namespace, with none of our environment.
func Start(cmd *exec.Cmd, spec Spec) (*Process, error) {
	p := &Process{cmd: cmd, done: make(chan struct{})}
	cmd.Env, cmd.Dir = []string{}, "/"
	cmd.Stdout, cmd.Stderr = &p.console, &p.console
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Setsid = true // Out of reach of the terminal's signals.
	if err := spec.Network.Do(cmd.Start); err != nil {
		return nil, fmt.Errorf("starting %s: %w", cmd.Path, err)
	}
	identity, err := identify(cmd.Process.Pid)
	go func() {
		_ = cmd.Wait() // Describe reports it.
		close(p.done)
	}()
	if err == nil {
		err = os.WriteFile(filepath.Join(spec.Dir, pidFile), []byte(identity), 0o600)
	}
	if err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Kill ends the process and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
}

// Bound returns a context that also ends when the process does.
func (p *Process) Bound(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-p.done:
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

// Abandon kills a process that failed to come up, and adds what it said to the error.
func (p *Process) Abandon(err error) error {
	select {
	case <-p.done:
		err = errors.New("the VMM exited")
	case <-time.After(100 * time.Millisecond): // Its sockets close just before it exits.
	}
	p.Kill()
	if last := p.LastWords(); last != "" {
		return fmt.Errorf("%w: %s", err, last)
	}
	return err
}

// LastWords quotes the lines of the console that best explain an exit. The guest may have written them.
func (p *Process) LastWords() string {
	lines := strings.FieldsFunc(p.console.String(), func(c rune) bool { return c == '\n' || c == '\r' })
	for _, marker := range []string{"firebreak-guest:", "Kernel panic"} {
		for _, line := range lines {
			if i := strings.Index(line, marker); i >= 0 {
				return fmt.Sprintf("%.300q", line[i:])
			}
		}
	}
	if len(lines) == 0 {
		return ""
	}
	return fmt.Sprintf("%.400q", strings.Join(lines[max(0, len(lines)-2):], "; "))
}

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

// KillOrphan ends the VMM that an earlier nodeagent started in dir, if it is still running.
func KillOrphan(dir string) error {
	recorded, err := os.ReadFile(filepath.Join(dir, pidFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	number, _, _ := strings.Cut(string(recorded), " ")
	pid, _ := strconv.Atoi(number)
	// Opening first means that the process checked is the process signalled.
	handle, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil // There is no such process.
	}
	defer unix.Close(handle)
	if identity, _ := identify(pid); identity != string(recorded) {
		return nil
	}
	if err := unix.PidfdSendSignal(handle, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return err
	}
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(handle), Events: unix.POLLIN}}, 30_000)
		switch {
		case n == 0:
			return fmt.Errorf("the VMM with pid %d did not end", pid)
		case !errors.Is(err, unix.EINTR):
			return err
		}
	}
}

// A tail keeps the end of what is written to it.
type tail struct {
	mu   sync.Mutex
	data []byte
}

func (t *tail) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.data = append(t.data, p...); len(t.data) > 2*consoleBytes {
		t.data = append(t.data[:0], t.data[len(t.data)-consoleBytes:]...)
	}
	return len(p), nil
}

func (t *tail) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return string(t.data)
}
