package agent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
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
)

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

func (s *server) Kill(ctx context.Context, req *guestv1.KillRequest) (*guestv1.KillResponse, error) {
	return &guestv1.KillResponse{}, toStatus(s.processes.kill(ctx, req.GetId()))
}

func (s *server) Run(stream guestv1.GuestService_RunServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	start := first.GetStart()
	defer s.processes.release(start.GetId())
	c, err := s.start(start)
	out := &replies{stream: stream}
	if failed, ok := errors.AsType[*execError](err); ok {
		// As a shell would report it.
		out.started()
		out.stderr([]byte(failed.Error() + "\n"))
		return out.exited(&guestv1.Exit{Code: failed.code()})
	}
	if err != nil {
		return toStatus(err)
	}
	out.started()

	go feed(c.stdin, stream)
	defer c.stdin.Close()
	var relays sync.WaitGroup
	relays.Go(func() { relay(c.stdout, out.stdout) })
	relays.Go(func() { relay(c.stderr, out.stderr) })

	var result syscall.WaitStatus
	select {
	case result = <-c.exited:
	case <-stream.Context().Done():
		// Nobody is timing it or recording its output any more.
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		_ = s.processes.kill(ctx, start.GetId())
	}
	_ = c.stdout.SetReadDeadline(time.Now())
	_ = c.stderr.SetReadDeadline(time.Now())
	relays.Wait()
	if result.Signaled() {
		return out.exited(&guestv1.Exit{Signal: int32(result.Signal())})
	}
	return out.exited(&guestv1.Exit{Code: int32(result.ExitStatus())})
}

// A command is a running program and our ends of its pipes.
type command struct {
	stdin, stdout, stderr *os.File
	exited                <-chan syscall.WaitStatus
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

func (s *server) start(start *guestv1.Start) (*command, error) {
	who, err := lookupAccount(start.GetUser())
	if err != nil {
		return nil, err
	}
	dir := who.resolve(start.GetDirectory())
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, status.Errorf(codes.InvalidArgument, "the sandbox has no directory %q", dir)
	}
	env := map[string]string{"PATH": defaultPath, "HOME": who.home, "USER": who.name, "LANG": "C.UTF-8"}
	maps.Copy(env, start.GetEnv())
	attr := &syscall.ProcAttr{Dir: dir, Sys: &syscall.SysProcAttr{Setsid: true, Credential: &who.Credential}}
	for name, value := range env {
		attr.Env = append(attr.Env, name+"="+value)
	}
	name := start.GetArgv()[0]
	program, found := lookPath(name, env["PATH"], dir)
	if !found {
		return nil, &execError{name, unix.ENOENT}
	}

	var ours [3]*os.File
	closeOurs := func() {
		for _, file := range ours {
			file.Close()
		}
	}
	for i := range ours {
		reader, writer, err := os.Pipe()
		if err != nil {
			closeOurs()
			return nil, err
		}
		theirs := writer
		if ours[i] = reader; i == 0 {
			ours[i], theirs = writer, reader
		}
		defer theirs.Close()
		_ = theirs.Chown(int(who.Uid), int(who.Gid)) // So that it can open /dev/stdout.
		attr.Files = append(attr.Files, theirs.Fd())
	}
	exited, err := s.processes.start(start.GetId(), program, start.GetArgv(), attr)
	if err != nil {
		closeOurs()
		if errno, ok := err.(syscall.Errno); ok && errno != unix.EAGAIN && errno != unix.ENOMEM { //nolint:errorlint // Only ForkExec's is bare.
			return nil, &execError{name, errno}
		}
		return nil, err
	}
	return &command{stdin: ours[0], stdout: ours[1], stderr: ours[2], exited: exited}, nil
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

func feed(stdin *os.File, stream guestv1.GuestService_RunServer) {
	defer stdin.Close()
	for {
		next, err := stream.Recv()
		if err != nil {
			return
		}
		// Input that the command will not read is dropped, so that its sender does not block.
		_, _ = stdin.Write(next.GetStdin())
	}
}

// relay sends a pipe's contents until it ends or its deadline says that the command has exited.
// Background children may still hold it then: what they write later is discarded.
func relay(pipe *os.File, send func([]byte)) {
	buffer := make([]byte, 64<<10)
	var err error
	for err == nil {
		var n int
		if n, err = pipe.Read(buffer); n > 0 {
			send(bytes.Clone(buffer[:n]))
		}
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		pipe.Close()
		return
	}
	_ = pipe.SetReadDeadline(time.Time{})
	for left := unread(pipe); left > 0; {
		n, err := pipe.Read(buffer[:min(left, len(buffer))])
		if err != nil {
			break
		}
		send(bytes.Clone(buffer[:n]))
		left -= n
	}
	go func() {
		_, _ = io.Copy(io.Discard, pipe)
		pipe.Close()
	}()
}

func unread(pipe *os.File) (n int) {
	if raw, err := pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _ = unix.IoctlGetInt(int(fd), unix.TIOCINQ) })
	}
	return n
}

// replies serialises the messages of one command. A failed send shows as the stream's context ending.
type replies struct {
	mu     sync.Mutex
	stream guestv1.GuestService_RunServer
}

func (r *replies) send(message *guestv1.RunResponse) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.stream.Send(message)
}

func (r *replies) started() {
	_ = r.send(&guestv1.RunResponse{Item: &guestv1.RunResponse_Started{Started: true}})
}

func (r *replies) stdout(data []byte) {
	_ = r.send(&guestv1.RunResponse{Item: &guestv1.RunResponse_Stdout{Stdout: data}})
}

func (r *replies) stderr(data []byte) {
	_ = r.send(&guestv1.RunResponse{Item: &guestv1.RunResponse_Stderr{Stderr: data}})
}

func (r *replies) exited(exit *guestv1.Exit) error {
	return r.send(&guestv1.RunResponse{Item: &guestv1.RunResponse_Exited{Exited: exit}})
}
