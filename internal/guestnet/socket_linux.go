package guestnet

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// OpenPacketSocket opens a socket for every frame on a link in the calling thread's namespace. Each
// frame, both ways, follows a virtio-net header, which carries checksum and segmentation offload.
func OpenPacketSocket(link string) (*os.File, error) {
	device, err := net.InterfaceByName(link)
	if err != nil {
		return nil, err
	}
	// Protocol 0 receives nothing until it is bound.
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	const (
		everyProtocol = unix.ETH_P_ALL << 8 // In network order.
		bufferBytes   = 4 << 20
	)
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1),
		unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferBytes),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bufferBytes),
		unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: device.Index}),
	)
	if err != nil {
		unix.Close(fd)
		return nil, fmt.Errorf("opening a packet socket on %s: %w", link, err)
	}
	return os.NewFile(uintptr(fd), link), nil
}
