// Package agent serves the nodeagent's calls inside a guest.
package agent

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/signal"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
	"github.com/firebreak-dev/firebreak/internal/archive"
)

type server struct {
	guestv1.UnimplementedGuestServiceServer
	processes *processes
	hosts     *os.File
}

// Serve answers calls until the listener fails. Commands run in cgroups below cgroup.
func Serve(listener net.Listener, cgroup string) error {
	// A workload's "pkill" should not end the machine. Unlike ignoring them, catching these signals
	// is not inherited by commands.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGQUIT)

	s := grpc.NewServer(
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Second}),
		grpc.StaticStreamWindowSize(1<<20), grpc.StaticConnWindowSize(4<<20),
	)
	guestv1.RegisterGuestServiceServer(s, &server{processes: newProcesses(cgroup), hosts: openHosts()})
	return s.Serve(listener)
}

func (s *server) Prepare(_ context.Context, req *guestv1.PrepareRequest) (*guestv1.PrepareResponse, error) {
	now := unix.NsecToTimespec(req.GetUnixNanos())
	err := errors.Join(
		unix.ClockSettime(unix.CLOCK_REALTIME, &now),
		reseed(req.GetEntropy()),
		s.setHostname(req.GetHostname()),
	)
	return &guestv1.PrepareResponse{}, toStatus(err)
}

// reseed makes the kernel's generator depend on entropy before anything reads from it again.
func reseed(entropy []byte) error {
	random, err := os.OpenFile("/dev/urandom", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer random.Close()
	// struct rand_pool_info: bits to credit, length, data.
	info := binary.NativeEndian.AppendUint32(nil, uint32(len(entropy)*8))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("adding entropy: %w", errno)
	}
	return unix.IoctlSetInt(int(random.Fd()), unix.RNDRESEEDCRNG, 0)
}

// The first line of /etc/hosts lists the guest's own name, so that programs which look it up raise
// no denial. It has a fixed width: after a restore, filling it in is one small write.
const (
	ownAddress = "127.0.1.1\t"
	ownLine    = ownAddress + "%-63s\n"
)

// openHosts makes room for that line, and keeps those that a user added. It is only a convenience,
// so it returns nil rather than keep a guest whose disk is full from starting.
func openHosts() *os.File {
	const path = "/etc/hosts"
	old, err := os.ReadFile(path)
	if err != nil {
		old = []byte("127.0.0.1\tlocalhost\n::1\tlocalhost\n")
	}
	hosts := fmt.Sprintf(ownLine, "sandbox")
	for line := range strings.Lines(string(old)) {
		if !strings.HasPrefix(line, ownAddress) {
			hosts += line
		}
	}
	if archive.WriteFile(path, 0, strings.NewReader(hosts)) != nil {
		return nil
	}
	file, _ := os.OpenFile(path, os.O_WRONLY, 0)
	return file
}

func (s *server) setHostname(name string) error {
	_, _ = s.hosts.WriteAt(fmt.Appendf(nil, ownLine, name), 0)
	return unix.Sethostname([]byte(name))
}

func (s *server) Sync(context.Context, *guestv1.SyncRequest) (*guestv1.SyncResponse, error) {
	unix.Sync()
	return &guestv1.SyncResponse{}, nil
}

func toStatus(err error) error {
	if _, isStatus := status.FromError(err); isStatus {
		return err
	}
	code := codes.FailedPrecondition
	switch {
	case errors.Is(err, fs.ErrNotExist):
		code = codes.NotFound
	case errors.Is(err, fs.ErrPermission):
		code = codes.PermissionDenied
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EMFILE):
		code = codes.ResourceExhausted
	}
	return status.Error(code, strings.ToValidUTF8(err.Error(), "?"))
}
