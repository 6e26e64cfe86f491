package machine

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

// newNetwork makes a VM's namespace: two TAPs and no uplink. Nothing in it listens, forwards or
// answers, so a frame from the guest goes to a socket that we opened, or nowhere.
func newNetwork(uid int) (*thread.Namespace, error) {
	ns, err := thread.NewNamespace()
	if err != nil {
		return nil, err
	}
	err = ns.Do(func() error {
		// A new namespace copies the host's IPv4 settings, forwarding among them.
		err := thread.Sysctl(
			"net/ipv4/conf/all/forwarding", "0", "net/ipv4/conf/default/forwarding", "0",
			"net/ipv4/conf/all/rp_filter", "1", "net/ipv4/icmp_echo_ignore_all", "1",
		)
		if err != nil {
			return err
		}
		if err := thread.Sysctl("net/ipv6/conf/default/disable_ipv6", "1"); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
		data, err := addTAP(guestnet.DataLink, uid)
		if err != nil {
			return err
		}
		control, err := addTAP(guestnet.ControlLink, uid)
		if err != nil {
			return err
		}
		return errors.Join(
			netlink.LinkSetTxQLen(data, 8192), // A scan's replies come in bursts.
			netlink.LinkSetUp(data),
			netlink.LinkSetHardwareAddr(control, guestnet.ControlHostMAC),
			netlink.AddrAdd(control, &netlink.Addr{IPNet: guestnet.IPNet(guestnet.ControlHost)}),
			netlink.LinkSetUp(control),
		)
	})
	if err != nil {
		ns.Close()
		return nil, fmt.Errorf("making the VM's network: %w", err)
	}
	return ns, nil
}

func addTAP(name string, uid int) (netlink.Link, error) {
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: name},
		Mode:      netlink.TUNTAP_MODE_TAP,
		Flags:     netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
		Owner:     uint32(uid),
		Group:     uint32(uid),
	}
	// Adding a TAP opens it for a moment. A process that was forked just then would keep it busy.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := netlink.LinkAdd(tap); err != nil {
		return nil, fmt.Errorf("adding %s: %w", name, err)
	}
	return tap, nil
}

// PacketSocket opens the socket that carries the guest's traffic. Whoever holds it is the guest's
// whole network.
func (m *Machine) PacketSocket() (socket *os.File, err error) {
	err = m.network.Do(func() error {
		socket, err = guestnet.OpenPacketSocket(guestnet.DataLink)
		return err
	})
	return socket, err
}

// pinNeighbour spares each connection to the agent an ARP exchange. It must follow the VMM's
// start, since a change of carrier empties the table.
func (m *Machine) pinNeighbour() error {
	return m.network.Do(func() error {
		link, err := netlink.LinkByName(guestnet.ControlLink)
		if err != nil {
			return err
		}
		return netlink.NeighSet(&netlink.Neigh{
			LinkIndex: link.Attrs().Index, Family: unix.AF_INET, State: netlink.NUD_PERMANENT,
			IP: guestnet.ControlGuest.Addr().AsSlice(), HardwareAddr: guestnet.ControlGuestMAC,
		})
	})
}
