package agent

import (
	"cmp"
	"context"
	"os"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	guestv1 "github.com/firebreak-dev/firebreak/gen/firebreak/guest/v1"
)

// control does not use Fd, which would leave the file deaf to deadlines.
func control(file *os.File, do func(fd int) error) (err error) {
	raw, rawErr := file.SyscallConn()
	if rawErr == nil {
		rawErr = raw.Control(func(fd uintptr) { err = do(int(fd)) })
	}
	return cmp.Or(rawErr, err)
}

func resize(terminal *os.File, size *guestv1.Size) error {
	return control(terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(size.GetColumns()), Row: uint16(size.GetRows())})
	})
}

func openTerminal(size *guestv1.Size) (ours, theirs *os.File, err error) {
	if ours, err = os.OpenFile("/dev/pts/ptmx", os.O_RDWR|unix.O_NOCTTY, 0); err != nil {
		return nil, nil, err
	}
	err = cmp.Or(resize(ours, size), control(ours, func(fd int) error {
		if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
			return err
		}
		peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
		if errno != 0 {
			return errno
		}
		theirs = os.NewFile(peer, "terminal")
		modes, err := unix.IoctlGetTermios(int(peer), unix.TCGETS)
		if err != nil {
			return err
		}
		modes.Iflag |= unix.IUTF8
		return unix.IoctlSetTermios(int(peer), unix.TCSETS, modes)
	}))
	if err != nil {
		ours.Close()
		theirs.Close()
	}
	return ours, theirs, err
}

func (s *server) Resize(_ context.Context, req *guestv1.ResizeRequest) (*guestv1.ResizeResponse, error) {
	if c := s.commands.find(req.GetId()); c == nil || resize(c.stdin, req.GetSize()) != nil {
		return nil, status.Error(codes.FailedPrecondition, "the command's terminal is closed")
	}
	return &guestv1.ResizeResponse{}, nil
}
