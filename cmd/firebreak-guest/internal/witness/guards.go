package witness

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// The kernel queues what the guards ask for, so they learn of an act that is over by the time the agent
// runs again.

// subscribe passes on the messages for some netlink groups, for as long as the guest runs.
func subscribe(protocol int, groups uint32, take func(syscall.NetlinkMessage)) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, err
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		socket.Close()
		return nil, err
	}
	go func() {
		buffer := make([]byte, 16<<10)
		for {
			n, err := socket.Read(buffer)
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
			messages, _ := syscall.ParseNetlinkMessage(buffer[:n])
			for _, message := range messages {
				take(message)
			}
		}
	}()
	return socket, nil
}

// guardAgent notices a debugger that attaches to any thread of the agent. Reading its files in /proc, as
// ps and many scripts do, is no sign.
func (j *Journal) guardAgent() error {
	// In a struct cn_msg that holds a struct proc_event.
	const atWhat, atTraced, atTracer, size = 20, 40, 48, 52
	socket, err := subscribe(unix.NETLINK_CONNECTOR, netlink.CN_IDX_PROC, func(m syscall.NetlinkMessage) {
		number := func(at int) uint32 { return binary.NativeEndian.Uint32(m.Data[at:]) }
		if len(m.Data) >= size && number(atWhat) == netlink.PROC_EVENT_PTRACE && number(atTraced) == 1 && number(atTracer) != 0 {
			j.notice(&j.signs.Traced)
		}
	})
	if err != nil {
		return err
	}
	// A struct cn_msg, and a struct proc_input that asks for only these events.
	req := nl.NewNetlinkRequest(unix.NLMSG_DONE, 0)
	for _, word := range []uint32{netlink.CN_IDX_PROC, netlink.CN_VAL_PROC, 0, 0, 8, netlink.PROC_CN_MCAST_LISTEN, netlink.PROC_EVENT_PTRACE} {
		req.AddRawData(binary.NativeEndian.AppendUint32(nil, word))
	}
	_, err = socket.Write(req.Serialize())
	return err
}

// GuardLink notices changes to the control link, which has just been brought up. The caller must be in
// its namespace, which no program enters by accident.
func (j *Journal) GuardLink(link *netlink.LinkAttrs) error {
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV4_ROUTE
	_, err := subscribe(unix.NETLINK_ROUTE, groups, func(m syscall.NetlinkMessage) {
		if changesLink(m, link) {
			j.notice(&j.signs.LinkChanged)
		}
	})
	return err
}

// changesLink allows for what the kernel does by itself: it announces a link's carrier, and gives every
// namespace a tunnel when such a module is loaded.
func changesLink(m syscall.NetlinkMessage, want *netlink.LinkAttrs) bool {
	if m.Header.Type != unix.RTM_NEWLINK && m.Header.Type != unix.RTM_DELLINK {
		return m.Header.Pid != 0 // It is that of whoever asked.
	}
	link, err := netlink.LinkDeserialize(nil, m.Data)
	if err != nil || link.Attrs().Index != want.Index {
		return false
	}
	have := link.Attrs()
	return m.Header.Type == unix.RTM_DELLINK || have.RawFlags&unix.IFF_UP == 0 ||
		have.Name != want.Name || have.MTU != want.MTU || !bytes.Equal(have.HardwareAddr, want.HardwareAddr)
}
