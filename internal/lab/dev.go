package lab

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"google.golang.org/grpc"

	"github.com/firebreak-dev/firebreak/internal/token"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// A Dev is a `firebreak dev` on the lab's Host.
type Dev struct {
	Program, DataDir string
	// LogFile has its standard error.
	LogFile string

	lab  *Lab
	cmd  *exec.Cmd
	done chan struct{}
	err  error
}

// StartDev returns once it is ready. It keeps its files in dir, and uses the lab's resolver. env
// adds to its environment.
func (l *Lab) StartDev(ctx context.Context, program, dir, driver string, env ...string) (*Dev, error) {
	d := &Dev{Program: program, DataDir: filepath.Join(dir, "data"), LogFile: filepath.Join(dir, "dev.log"), lab: l, done: make(chan struct{})}
	resolvConf := filepath.Join(dir, "resolv.conf")
	if err := os.WriteFile(resolvConf, []byte("nameserver "+ResolverAddr+"\n"), 0o600); err != nil {
		return nil, err
	}
	log, err := os.OpenFile(d.LogFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	d.cmd = d.Command(context.WithoutCancel(ctx), "dev", "--driver", driver, "--resolv-conf", resolvConf)
	d.cmd.Stderr, d.cmd.Env = log, append(d.cmd.Env, env...)
	stdout, err := d.cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := l.Host.Do(d.cmd.Start); err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { _ = d.cmd.Process.Signal(syscall.SIGTERM) })
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	stop()
	go func() {
		d.err = d.cmd.Wait()
		close(d.done)
	}()
	if line != "ready\n" {
		return nil, errors.Join(fmt.Errorf("firebreak dev did not start:\n%s", d.Log()), d.Stop())
	}
	return d, nil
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

// Command prepares a call of the CLI that finds this Dev and no other. Run it on the lab's Host.
func (d *Dev) Command(ctx context.Context, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, d.Program, args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool {
		return strings.HasPrefix(variable, "FIREBREAK_") || strings.HasPrefix(variable, "OTEL_") || strings.HasPrefix(variable, "SUDO_")
	})
	cmd.Env = append(cmd.Env, "FIREBREAK_DATA_DIR="+d.DataDir)
	return cmd
}

// Config is what a client outside the lab needs to reach this Dev, whatever its own environment says.
func (d *Dev) Config() (firebreak.Config, error) {
	config := firebreak.Config{Tenant: token.DefaultTenant, DialOptions: []grpc.DialOption{grpc.WithContextDialer(d.lab.Host.Dial)}}
	text, err := os.ReadFile(filepath.Join(d.DataDir, firebreak.ConfigFile))
	if err != nil {
		return config, err
	}
	err = json.Unmarshal(text, &config)
	return config, err
}

// Client connects with dev's own token.
func (d *Dev) Client() (*firebreak.Client, error) {
	config, err := d.Config()
	if err != nil {
		return nil, err
	}
	return firebreak.Connect(config)
}
