package lab

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

// A Dev is a `firebreak dev` on the lab's Host.
type Dev struct {
	Access
	// LogFile has its standard error.
	LogFile string

	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// StartDev returns once it is ready. It keeps its files in dir, and uses the lab's resolver and CA.
// env adds to its environment.
func (l *Lab) StartDev(ctx context.Context, program, dir, driver string, env ...string) (*Dev, error) {
	data := filepath.Join(dir, "data")
	proxyDir := func(string) string { return filepath.Join(data, string(pki.Proxy)) }
	d := &Dev{Access: Access{program, data, l, proxyDir}, LogFile: filepath.Join(dir, "dev.log"), done: make(chan struct{})}
	resolvConf, err := writeResolvConf(dir)
	if err != nil {
		return nil, err
	}
	caFile, err := l.CA.WriteFile(dir)
	if err != nil {
		return nil, err
	}
	log, err := os.OpenFile(d.LogFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	d.cmd = d.Command(context.WithoutCancel(ctx), "dev", "--driver", driver, "--resolv-conf", resolvConf)
	d.cmd.Args = append(d.cmd.Args, l.DevFlags...)
	d.cmd.Stderr, d.cmd.Env = log, append(append(d.cmd.Env, "SSL_CERT_FILE="+caFile), env...)
	stdout, err := d.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := l.Host.Do(d.cmd.Start); err != nil {
		return nil, err
	}
	unwatch, err := endWithUs(d.PID())
	if err != nil {
		return nil, errors.Join(err, d.cmd.Process.Kill(), d.cmd.Wait())
	}
	stop := context.AfterFunc(ctx, func() { _ = d.cmd.Process.Signal(syscall.SIGTERM) })
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	stop()
	go func() {
		d.err = d.cmd.Wait()
		unwatch()
		close(d.done)
	}()
	if line != "ready\n" {
		return nil, errors.Join(fmt.Errorf("firebreak dev did not start:\n%s", d.Log()), d.Stop())
	}
	return d, nil
}

// endWithUs stops a process if this one ends first, as a test that times out does with no clean-up.
// The kernel's own signal for that is lost when dev gives up root.
func endWithUs(pid int) (unwatch func(), err error) {
	watcher := exec.Command("sh", "-c", fmt.Sprint("read -r nothing; kill ", pid))
	if _, err := watcher.StdinPipe(); err != nil {
		return nil, err
	}
	return func() { _, _ = watcher.Process.Kill(), watcher.Wait() }, watcher.Start()
}

// Log returns what it has logged.
func (d *Dev) Log() string {
	text, _ := os.ReadFile(d.LogFile)
	return string(text)
}

// PID is the supervisor's process id.
func (d *Dev) PID() int { return d.cmd.Process.Pid }

// Stop ends it as Ctrl-C would.
func (d *Dev) Stop() error {
	_ = d.cmd.Process.Signal(syscall.SIGINT)
	return d.Wait()
}

// Wait returns once it has ended.
func (d *Dev) Wait() error {
	<-d.done
	return d.err
}
