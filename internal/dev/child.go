package dev

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

// SupervisedFlag tells `firebreak serve` that dev started it.
const SupervisedFlag = "supervised"

const (
	lockFD      = 3
	stopTimeout = time.Minute
)

// Supervised returns a context that ends when dev closes our standard input, or dies. Dev gives up
// root, so it could not signal us.
func Supervised(ctx context.Context) (context.Context, error) {
	if os.Getpid() == 1 {
		if err := syscall.Mount("proc", "/proc", "proc", syscall.MS_NOSUID|syscall.MS_NODEV|syscall.MS_NOEXEC, ""); err != nil {
			return nil, fmt.Errorf("mounting /proc for the nodeagent's own processes: %w", err)
		}
	}
	syscall.CloseOnExec(lockFD)
	signal.Ignore(syscall.SIGPIPE) // If whoever read dev's output has gone, we must still clear up.
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		cancel()
	}()
	return ctx, nil
}

// A child is one running service.
type child struct {
	role     pki.Role
	address  string
	lifeline io.Closer
	done     chan struct{}
	err      error
}

// startChild returns once the service is ready. It returns the child on an error too, to be stopped.
func startChild(ctx context.Context, role pki.Role, configFile string, lock *os.File) (*child, error) {
	executable, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(executable, "serve", string(role), "--config", configFile, "--"+SupervisedFlag)
	cmd.Stderr, cmd.ExtraFiles = os.Stderr, []*os.File{lock}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C reaches dev alone, which stops them in order.
	if role == pki.NodeAgent {
		// As the init of a namespace of its own it takes its VMs with it, however it ends.
		cmd.SysProcAttr.Cloneflags, cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWPID, syscall.CLONE_NEWNS
	}
	c := &child{role: role, done: make(chan struct{})}
	if c.lifeline, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	ready := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(stdout).ReadString('\n')
		if address, ok := strings.CutPrefix(strings.TrimSpace(line), "ready "); ok {
			ready <- address
		}
		c.err = cmd.Wait()
		close(c.done)
	}()
	select {
	case c.address = <-ready:
		return c, nil
	case <-c.done:
		return c, fmt.Errorf("the %s did not start: %w", role, c.failure())
	case <-ctx.Done():
		return c, ctx.Err()
	}
}

func (c *child) failure() error {
	if c.err != nil {
		return c.err
	}
	return errors.New("it was told to stop")
}

func (c *child) stop() {
	c.lifeline.Close()
	select {
	case <-c.done:
	case <-time.After(stopTimeout):
		slog.Warn("not waiting any longer for a service to stop", "service", c.role)
	}
}
