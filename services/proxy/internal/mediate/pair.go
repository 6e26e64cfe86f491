package mediate

import (
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// SocketPair returns the two ends of a connection within this process. Unlike those of a net.Pipe, they
// have buffers and can be half closed.
func SocketPair() (near, far *net.UnixConn, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	adopt := func(fd int) *net.UnixConn {
		file := os.NewFile(uintptr(fd), "pipe")
		defer file.Close()
		conn, failure := net.FileConn(file)
		err = errors.Join(err, failure)
		end, _ := conn.(*net.UnixConn)
		return end
	}
	if near, far = adopt(fds[0]), adopt(fds[1]); err == nil {
		return near, far, nil
	}
	for _, end := range []*net.UnixConn{near, far} {
		if end != nil {
			end.Close()
		}
	}
	return nil, nil, err
}
