package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/trust"
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

func (s *server) Kill(ctx context.Context, req *guestv1.KillRequest) (*guestv1.KillResponse, error) {
	err := s.processes.kill(ctx, req.GetId())
	if c := s.commands.find(req.GetId()); c != nil && err == nil {
		c.dismiss()
	}
	return &guestv1.KillResponse{}, toStatus(err)
}

func (s *server) Signal(_ context.Context, req *guestv1.SignalRequest) (*guestv1.SignalResponse, error) {
	if c := s.commands.find(req.GetId()); c == nil || !s.processes.signal(c.exited, syscall.Signal(req.GetSignal())) {
		return nil, status.Error(codes.FailedPrecondition, "the command has ended")
	}
	return &guestv1.SignalResponse{}, nil
}

func (s *server) Run(stream guestv1.GuestService_RunServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	if attach := first.GetAttach(); attach != nil {
		c := s.commands.find(attach.GetId())
		if c == nil {
			return status.Error(codes.NotFound, "the command is not running")
		}
		return c.serve(stream, [2]uint64{attach.GetStdoutOffset(), attach.GetStderrOffset()})
	}

	c := &command{id: first.GetStart().GetId()}
	before := s.journal.Progress()
	program, err := s.start(first.GetStart())
	if err != nil {
		s.processes.release(c.id)
		failed, ok := errors.AsType[*execError](err)
		if !ok {
			return toStatus(err)
		}
		// As a shell would report it.
		c.write(stderr, []byte(failed.Error()+"\n"))
		c.end(&guestv1.Exit{Code: failed.code()})
	} else {
		c.stdin, c.exited = program.stdin, program.exited
		go func() {
			exit := program.await(c)
			if exit.GetSignal() == 0 { // A signal can end it halfway through its exec.
				s.journal.Expect(before)
			}
			exit.LastProgram = s.journal.Flush()
			s.processes.release(c.id)
			c.end(exit)
		}()
	}
	s.commands.add(c)
	return c.serve(stream, [2]uint64{})
}

// A program is a running process and our ends of its pipes. With a terminal, stdin and stdout are that, and there is no stderr.
type program struct {
	stdin, stdout, stderr *os.File
	exited                <-chan syscall.WaitStatus
}

// await gives c the program's output until it exits.
func (p *program) await(c *command) *guestv1.Exit {
	defer p.stdin.Close()
	var relays sync.WaitGroup
	if p.stderr == nil {
		relays.Go(func() { relayTerminal(p.stdout, func(data []byte) { c.write(stdout, data) }) })
	} else {
		relays.Go(func() { relay(p.stdout, func(data []byte) { c.write(stdout, data) }) })
		relays.Go(func() { relay(p.stderr, func(data []byte) { c.write(stderr, data) }) })
	}
	result := <-p.exited
	_ = p.stdout.SetReadDeadline(time.Now())
	_ = p.stderr.SetReadDeadline(time.Now())
	relays.Wait()
	if result.Signaled() {
		return &guestv1.Exit{Signal: int32(result.Signal())}
	}
	return &guestv1.Exit{Code: int32(result.ExitStatus())}
}

// An execError means that the program could not be executed.
type execError struct {
	program string
	err     error
}

func (e *execError) Error() string {
	if errors.Is(e.err, unix.ENOENT) {
		return e.program + ": command not found"
	}
	return fmt.Sprintf("%s: %v", e.program, e.err)
}

func (e *execError) code() int32 {
	if errors.Is(e.err, unix.ENOENT) {
		return 127
	}
	return 126
}

func (s *server) start(start *guestv1.Start) (*program, error) {
	who, err := s.lookupAccount(start.GetUser())
	if err != nil {
		return nil, err
	}
	dir := who.resolve(start.GetDirectory())
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, status.Errorf(codes.InvalidArgument, "the sandbox has no directory %q", dir)
	}
	env := map[string]string{"PATH": defaultPath, "HOME": who.home, "USER": who.name, "LANG": "C.UTF-8"}
	if start.GetTerminal() != nil {
		env["TERM"] = "xterm-256color"
	}
	maps.Copy(env, trust.Variables)
	maps.Copy(env, start.GetEnv())
	attr := &syscall.ProcAttr{Dir: dir, Sys: &syscall.SysProcAttr{Setsid: true, Setctty: start.GetTerminal() != nil, Credential: &who.Credential}}
	for name, value := range env {
		attr.Env = append(attr.Env, name+"="+value)
	}
	name := start.GetArgv()[0]
	path, found := lookPath(name, env["PATH"], dir)
	if !found {
		return nil, &execError{name, unix.ENOENT}
	}

	ours, theirs, err := openStreams(start.GetTerminal())
	if err != nil {
		return nil, err
	}
	defer theirs.close()
	for _, file := range theirs {
		_ = file.Chown(int(who.Uid), int(who.Gid)) // So that it can open /dev/stdout.
		attr.Files = append(attr.Files, file.Fd())
	}
	exited, err := s.processes.start(start.GetId(), path, start.GetArgv(), attr)
	if err != nil {
		ours.close()
		if errno, ok := err.(syscall.Errno); ok && errno != unix.EAGAIN && errno != unix.ENOMEM { //nolint:errorlint // Only ForkExec's is bare.
			return nil, &execError{name, errno}
		}
		return nil, err
	}
	return &program{stdin: ours[0], stdout: ours[1], stderr: ours[2], exited: exited}, nil
}

// streams are one end of a program's input, output and errors.
type streams [3]*os.File

func (s streams) close() {
	for _, file := range s {
		file.Close()
	}
}

// openStreams makes pipes, unless it is given a terminal's size.
func openStreams(terminal *guestv1.Size) (ours, theirs streams, err error) {
	if terminal != nil {
		our, their, err := openTerminal(terminal)
		return streams{our, our}, streams{their, their, their}, err
	}
	for i := range ours {
		if ours[i], theirs[i], err = os.Pipe(); err != nil {
			ours.close()
			theirs.close()
			return ours, theirs, err
		}
	}
	ours[0], theirs[0] = theirs[0], ours[0]
	return ours, theirs, nil
}

// lookPath searches the command's PATH, where os/exec would search the agent's.
func lookPath(name, path, dir string) (string, bool) {
	if strings.Contains(name, "/") {
		return name, true
	}
	for _, entry := range filepath.SplitList(path) {
		if !filepath.IsAbs(entry) {
			entry = filepath.Join(dir, entry)
		}
		candidate := filepath.Join(entry, name)
		if info, err := os.Stat(candidate); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return candidate, true
		}
	}
	return "", false
}
