package qemu

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/services/nodeagent/vmm"
)

// A commandLine gathers QEMU's arguments and the descriptors that they refer to. Errors collect in
// err, to be checked once.
type commandLine struct {
	args  []string
	files []*os.File
	owned []*os.File
	err   error
}

func (c *commandLine) add(args ...string) { c.args = append(c.args, args...) }

// lastFD is the number that the last file will have in QEMU.
func (c *commandLine) lastFD() string { return strconv.Itoa(2 + len(c.files)) }

// lend passes a file that stays the caller's, and returns QEMU's path to it.
func (c *commandLine) lend(file *os.File) string {
	c.files = append(c.files, file)
	return "/proc/self/fd/" + c.lastFD()
}

// own passes a file that is closed once QEMU has it.
func (c *commandLine) own(file *os.File, err error) string {
	c.err = errors.Join(c.err, err)
	c.owned = append(c.owned, file)
	return c.lend(file)
}

func (c *commandLine) open(path string, flag int) string { return c.own(os.OpenFile(path, flag, 0)) }

func (c *commandLine) close() {
	for _, file := range c.owned {
		file.Close()
	}
}

// openTAP attaches to a TAP for QEMU, which may not be allowed to open /dev/net/tun.
func openTAP(spec vmm.Spec, name string) (tap *os.File, err error) {
	err = spec.Network.Do(func() error {
		request, err := unix.NewIfreq(name)
		if err != nil {
			return err
		}
		request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
		fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err != nil {
			return fmt.Errorf("opening /dev/net/tun: %w", err)
		}
		if err := unix.IoctlIfreq(fd, unix.TUNSETIFF, request); err != nil {
			unix.Close(fd)
			return fmt.Errorf("attaching to %s: %w", name, err)
		}
		tap = os.NewFile(uintptr(fd), name)
		return nil
	})
	return tap, err
}

// listen makes the socket on which QEMU takes its monitor's connections, from us and from any later
// nodeagent.
func listen(path string) (socket *os.File, err error) {
	_ = os.Remove(path)
	err = disk.WithShortPath(path, func(short string) error {
		listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: short, Net: "unix"})
		if err != nil {
			return err
		}
		listener.SetUnlinkOnClose(false)
		defer listener.Close()
		socket, err = listener.File()
		return err
	})
	return socket, err
}
