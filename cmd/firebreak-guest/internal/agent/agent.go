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
	guestv1.RegisterGuestServiceServer(s, &server{processes: newProcesses(cgroup)})
	return s.Serve(listener)
}

func (s *server) Prepare(_ context.Context, req *guestv1.PrepareRequest) (*guestv1.PrepareResponse, error) {
	now := unix.NsecToTimespec(req.GetUnixNanos())
	err := errors.Join(
		unix.ClockSettime(unix.CLOCK_REALTIME, &now),
		reseed(req.GetEntropy()),
		setHostname(req.GetHostname()),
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

// setHostname also lists the name in /etc/hosts, so that programs which look up their own name
// raise no denial. It keeps the lines that a user added.
func setHostname(name string) error {
	if err := unix.Sethostname([]byte(name)); err != nil {
		return err
	}
	const ownAddress = "127.0.1.1\t"
	old, err := os.ReadFile("/etc/hosts")
	if err != nil {
		old = []byte("127.0.0.1\tlocalhost\n::1\tlocalhost\n")
	}
	hosts := ownAddress + name + "\n"
	for line := range strings.Lines(string(old)) {
		if !strings.HasPrefix(line, ownAddress) {
			hosts += line
		}
	}
	// Only a convenience: a guest whose disk is full must still start.
	_ = archive.WriteFile("/etc/hosts", 0, strings.NewReader(hosts))
	return nil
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
