package lab

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"syscall"

	"go.yaml.in/yaml/v3"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
)

// A Service is one `firebreak serve` in a cluster. It is for one goroutine at a time.
type Service struct {
	Role    pki.Role
	Machine *Machine
	// Config is written out at each Start.
	Config service.Config
	// Program, if set, is run in place of the cluster's.
	Program string

	cluster *Cluster
	cmd     *exec.Cmd
	done    chan struct{}
}

func (s *Service) String() string { return string(s.Role) + " on " + s.Machine.Name }

// ConfigFile is where its configuration is.
func (s *Service) ConfigFile() string { return s.Config.Dir + ".yaml" }

func (s *Service) writeConfig() error {
	text, err := yaml.Marshal(s.Config)
	if err != nil {
		return err
	}
	return os.WriteFile(s.ConfigFile(), text, 0o600)
}

// Start returns once it is ready.
func (s *Service) Start(ctx context.Context) error {
	log, err := os.OpenFile(s.Config.Dir+".log", os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := s.cluster.Command(context.WithoutCancel(ctx), "serve", string(s.Role), "--config", s.ConfigFile())
	cmd.Path = cmp.Or(s.Program, cmd.Path)
	cmd.Stderr, cmd.Env = log, append(cmd.Env, s.cluster.options.Env...)
	stdout, err := cmd.StdoutPipe()
	if err = errors.Join(err, s.writeConfig()); err != nil {
		return err
	}
	err = s.Machine.Do(func() error {
		if err := s.hideOtherMachines(); err != nil {
			return fmt.Errorf("hiding the other machines' files: %w", err)
		}
		return cmd.Start()
	})
	if err != nil {
		return err
	}
	done := make(chan struct{})
	s.cmd, s.done = cmd, done
	stop := context.AfterFunc(ctx, func() { _ = cmd.Process.Kill() })
	line, _ := bufio.NewReader(stdout).ReadString('\n')
	stop()
	go func() {
		_ = cmd.Wait() // Its log says why.
		close(done)
	}()
	if !strings.HasPrefix(line, "ready ") {
		return fmt.Errorf("the %s did not start:\n%s", s, s.Log())
	}
	return nil
}

// privateMounts keeps what the calling thread mounts from reaching any other.
func privateMounts() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	return unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, "")
}

// hideOtherMachines changes the calling thread's mounts, and so those of what it starts.
func (s *Service) hideOtherMachines() error {
	if err := privateMounts(); err != nil {
		return err
	}
	hidden := []string{s.cluster.DataDir}
	for _, other := range s.cluster.Machines {
		if other != s.Machine {
			hidden = append(hidden, other.Dir)
		}
	}
	for _, dir := range hidden {
		if err := unix.Mount("hidden", dir, "tmpfs", unix.MS_RDONLY, ""); err != nil {
			return err
		}
	}
	return nil
}

// PID is its process id.
func (s *Service) PID() int { return s.cmd.Process.Pid }

// Stop ends it in good order, and waits until it has ended.
func (s *Service) Stop() { s.signal(syscall.SIGTERM) }

// Kill ends it as a crash would.
func (s *Service) Kill() { s.signal(syscall.SIGKILL) }

func (s *Service) signal(signal os.Signal) {
	if s.cmd != nil {
		_ = s.cmd.Process.Signal(signal)
		<-s.done
	}
}

// Log returns what it has logged, in all of its runs.
func (s *Service) Log() string {
	text, _ := os.ReadFile(s.Config.Dir + ".log")
	return string(text)
}
