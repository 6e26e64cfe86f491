package vmm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/fault"
)

const (
	// pidFile, in a VM's directory, lets a later nodeagent find the process. inputFile is empty, and is
	// the process's standard input: that finds one whose nodeagent died before it wrote pidFile.
	pidFile   = "pid"
	inputFile = "input"
	// niceness keeps busy guests from starving the services that contain them, and their leases.
	niceness = 10
	// consoleBytes is how much of a VMM's output is kept. A guest can write without end.
	consoleBytes = 8 << 10
)

// A Process is a VMM, started by us or by an earlier nodeagent.
type Process struct {
	pid     int
	kill    func() error
	console tail
	done    chan struct{}
}

// Start runs cmd in the VM's network namespace, with none of our environment.
func Start(cmd *exec.Cmd, spec Spec) (*Process, error) {
	if err := os.RemoveAll(filepath.Join(spec.Dir, pidFile)); err != nil {
		return nil, err
	}
	input, err := os.OpenFile(filepath.Join(spec.Dir, inputFile), os.O_RDONLY|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer input.Close()
	p := &Process{done: make(chan struct{})}
	cmd.Env, cmd.Dir = []string{}, "/"
	cmd.Stdin, cmd.Stdout, cmd.Stderr = input, &p.console, &p.console
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	// A supervisor may have opted us in to the merging of like pages, which children inherit. One tenant
	// could then time its writes to learn what another has. Kernels before 6.4 have no such setting.
	_ = unix.Prctl(unix.PR_SET_MEMORY_MERGE, 0, 0, 0, 0)
	cmd.SysProcAttr.Setsid = true // Out of reach of the terminal's signals.
	err = spec.Network.Do(func() error {
		_ = unix.Setpriority(unix.PRIO_PROCESS, 0, niceness) // Of this thread, and so of its child.
		return cmd.Start()
	})
	if err != nil {
		return nil, fmt.Errorf("starting %s: %w", cmd.Path, err)
	}
	// Where the kernel shares the CPUs between sessions, only the session's own value counts.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/autogroup", cmd.Process.Pid), fmt.Append(nil, niceness), 0)
	fault.Point("create.spawned")
	p.pid, p.kill = cmd.Process.Pid, cmd.Process.Kill
	identity, err := identify(p.pid)
	go func() {
		_ = cmd.Wait() // LastWords reports it.
		close(p.done)
	}()
	if err == nil {
		err = os.WriteFile(filepath.Join(spec.Dir, pidFile), []byte(identity), 0o600)
	}
	if err == nil && spec.Confine != nil {
		if err = spec.Confine(p.pid); err != nil {
			return nil, p.Abandon(fmt.Errorf("limiting the VMM: %w", err))
		}
	}
	if err != nil {
		p.Kill()
		return nil, err
	}
	return p, nil
}

// PID returns the process id.
func (p *Process) PID() int { return p.pid }

// Done is closed when the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Kill ends the process and waits for it.
func (p *Process) Kill() {
	_ = p.kill()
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

// oops matches what a kernel says of a fault, and where it was, before it panics.
var oops = regexp.MustCompile(`(BUG|Oops|RIP): [^\r\n]{1,100}`)

// LastWords quotes the lines of the console that best explain an exit. The guest may have written them.
func (p *Process) LastWords() string {
	lines := strings.FieldsFunc(p.console.String(), func(c rune) bool { return c == '\n' || c == '\r' })
	for _, marker := range []string{"firebreak-guest:", "Kernel panic"} {
		for _, line := range lines {
			if i := strings.Index(line, marker); i >= 0 {
				return fmt.Sprintf("%.500q", strings.Join(append([]string{line[i:]}, oops.FindAllString(p.console.String(), 3)...), "; "))
			}
		}
	}
	if len(lines) == 0 {
		return ""
	}
	return fmt.Sprintf("%.400q", strings.Join(lines[max(0, len(lines)-2):], "; "))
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
