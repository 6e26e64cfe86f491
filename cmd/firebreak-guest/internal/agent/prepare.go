package agent

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/peer"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/boot"
	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
)

func (s *server) Freeze(context.Context, *guestv1.FreezeRequest) (*guestv1.FreezeResponse, error) {
	if err := s.processes.freeze(true); err != nil {
		return nil, toStatus(err)
	}
	return &guestv1.FreezeResponse{LastProgram: s.journal.Mark()}, nil
}

func (s *server) Prepare(ctx context.Context, req *guestv1.PrepareRequest) (*guestv1.PrepareResponse, error) {
	now := unix.NsecToTimespec(req.GetUnixNanos())
	errs := []error{unix.ClockSettime(unix.CLOCK_REALTIME, &now)}
	if len(req.GetEntropy()) > 0 {
		s.journal.Restart()
		errs = append(errs, s.reseed(req.GetEntropy()))
	}
	s.journal.Unmark()
	if req.GetHostname() != "" {
		errs = append(errs, s.setHostname(req.GetHostname()))
	}
	if err := errors.Join(errs...); err != nil {
		return nil, toStatus(err)
	}
	// The workload can break these, and must not thereby keep its guest from starting.
	if ca := req.GetAuthority(); len(ca) > 0 {
		s.trusting.Lock()
		_ = s.trust.Install(ca)
		s.trusting.Unlock()
	}
	if req.GetNewIdentity() {
		_ = s.renewIdentity()
	}
	if req.GetResetConnections() {
		_ = resetConnections()
	}
	if caller, ok := peer.FromContext(ctx); ok {
		s.callers.keepOnly(caller.Addr)
	}
	return &guestv1.PrepareResponse{}, toStatus(s.processes.freeze(req.GetStayFrozen()))
}

// reseed makes the kernel's generator depend on entropy before anything reads from it again.
func (s *server) reseed(entropy []byte) error {
	// struct rand_pool_info: bits to credit, length, data.
	info := binary.NativeEndian.AppendUint32(nil, uint32(len(entropy)*8))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, s.random.Fd(), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return fmt.Errorf("adding entropy: %w", errno)
	}
	return unix.IoctlSetInt(int(s.random.Fd()), unix.RNDRESEEDCRNG, 0)
}

const (
	bootID    = "/proc/sys/kernel/random/boot_id"
	ownBootID = boot.PrivateDir + "/boot_id"
	machineID = "/etc/machine-id"
)

// renewIdentity replaces the ids by which programs tell machines apart. The kernel draws its boot
// id only once, so a file of ours is mounted over it.
func (s *server) renewIdentity() error {
	// The kernel's own uuid file takes as long to find as all the rest.
	id := make([]byte, 16)
	if _, err := io.ReadFull(s.random, id); err != nil {
		return err
	}
	id[6], id[8] = id[6]&0x0f|0x40, id[8]&0x3f|0x80 // Version 4.
	_, absent := os.Stat(ownBootID)
	err := os.WriteFile(ownBootID, fmt.Appendf(nil, "%x-%x-%x-%x-%x\n", id[:4], id[4:6], id[6:8], id[8:10], id[10:]), 0o444)
	if err == nil && absent != nil {
		err = unix.Mount(ownBootID, bootID, "", unix.MS_BIND, "")
	}
	if info, missing := os.Stat(machineID); missing == nil && info.Mode().IsRegular() && info.Size() > 0 {
		err = errors.Join(err, os.WriteFile(machineID, fmt.Appendf(nil, "%x\n", id), 0o444))
	}
	return err
}
