package boot

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/cmd/firebreak-guest/internal/witness"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

func linkByMAC(mac net.HardwareAddr) (netlink.Link, error) {
	links, err := netlink.LinkList()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		if bytes.Equal(link.Attrs().HardwareAddr, mac) {
			return link, nil
		}
	}
	return nil, fmt.Errorf("no interface has the address %s", mac)
}

// bringUp gives a link its address and a permanent neighbour, so that nothing has to be discovered
// again after a restore.
func bringUp(link netlink.Link, own netip.Prefix, peer netip.Addr, peerMAC net.HardwareAddr) error {
	return errors.Join(
		netlink.LinkSetUp(link),
		netlink.AddrAdd(link, &netlink.Addr{IPNet: guestnet.IPNet(own), Flags: unix.IFA_F_NODAD}),
		netlink.NeighSet(&netlink.Neigh{LinkIndex: link.Attrs().Index, IP: peer.AsSlice(), HardwareAddr: peerMAC, State: netlink.NUD_PERMANENT}),
	)
}

func configureDataLink() error {
	control, err := linkByMAC(guestnet.ControlGuestMAC)
	if err != nil {
		return err
	}
	data, err := linkByMAC(guestnet.GuestMAC)
	if err != nil {
		return err
	}
	loopback, err := netlink.LinkByName("lo")
	if err != nil {
		return err
	}
	writeResolvConf()
	conf := "net/ipv6/conf/" + guestnet.DataLink
	return errors.Join(
		netlink.LinkSetName(control, guestnet.ControlLink),
		netlink.LinkSetName(data, guestnet.DataLink),
		netlink.LinkSetUp(loopback),
		thread.Sysctl(conf+"/accept_dad", "0", conf+"/router_solicitations", "0"),
		bringUp(data, guestnet.Guest4, guestnet.Gateway4, guestnet.GatewayMAC),
		bringUp(data, guestnet.Guest6, guestnet.Gateway6, guestnet.GatewayMAC),
		netlink.RouteAdd(&netlink.Route{LinkIndex: data.Attrs().Index, Gw: guestnet.Gateway4.AsSlice()}),
		netlink.RouteAdd(&netlink.Route{LinkIndex: data.Attrs().Index, Gw: guestnet.Gateway6.AsSlice()}),
	)
}

// writeResolvConf never fails the boot: a stored disk must open whatever its user did to it.
func writeResolvConf() {
	const path = "/etc/resolv.conf"
	want := fmt.Appendf(nil, "nameserver %s\noptions edns0\n", guestnet.Gateway4)
	if have, _ := os.ReadFile(path); bytes.Equal(have, want) {
		return
	}
	_ = os.Remove(path) // An image may have a dangling link here.
	if err := errors.Join(os.MkdirAll("/etc", 0o755), os.WriteFile(path, want, 0o644)); err != nil {
		log.Print(err)
	}
}

// listenOnControlLink moves the control link to a namespace that only the listener holds, so that
// what the workload does to its own network leaves the agent reachable.
func listenOnControlLink(journal *witness.Journal) (net.Listener, error) {
	ns, err := thread.NewNamespace()
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	link, err := netlink.LinkByName(guestnet.ControlLink)
	if err != nil {
		return nil, err
	}
	if err := netlink.LinkSetNsFd(link, ns.FD()); err != nil {
		return nil, err
	}
	var listener net.Listener
	err = ns.Do(func() error {
		link, err := netlink.LinkByName(guestnet.ControlLink)
		if err != nil {
			return err
		}
		err = errors.Join(
			thread.Sysctl("net/ipv6/conf/all/disable_ipv6", "1"),
			bringUp(link, guestnet.ControlGuest, guestnet.ControlHost.Addr(), guestnet.ControlHostMAC),
		)
		if err != nil {
			return err
		}
		var config net.ListenConfig
		config.SetMultipathTCP(false)
		address := netip.AddrPortFrom(guestnet.ControlGuest.Addr(), guestnet.AgentPort)
		listener, err = config.Listen(context.Background(), "tcp4", address.String())
		if err != nil {
			return err
		}
		return journal.GuardLink(link.Attrs())
	})
	return listener, err
}
