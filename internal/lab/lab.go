// Package lab builds a small internet out of network namespaces with no uplink, for the demo, the
// tests and the benchmarks. Firebreak runs inside it too, so nothing that any of them sends can
// reach a real network. The namespaces have no names and end with the process. It needs root.
//
// Every node has a link of its own to one router. What is sent to an address that no node has goes
// to the Void, which counts it.
package lab

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/thread"
)

// The lab's own addresses, from the ranges for documentation.
const (
	HostAddr     = "192.0.2.2"
	HostAddr6    = "2001:db8:ffff::2"
	ResolverAddr = "192.0.2.53"

	routerAddr  = "192.0.2.1"
	routerAddr6 = "2001:db8:ffff::1"
	uplink      = "lab0"
)

// Links do no address resolution, so that a node's counter sees only what was sent to it. Both ends
// of each therefore need the same link address.
var linkAddress = net.HardwareAddr{0x02, 0x1a, 0xb0, 0, 0, 1}

// A Lab is safe for concurrent use.
type Lab struct {
	// Host is where Firebreak runs, and where direct scans come from.
	Host     *Node
	Void     *Node
	Resolver *Resolver
	Router   *Node
	CA       *CA
	// DevFlags are added to those that StartDev gives.
	DevFlags []string

	mu      sync.Mutex
	links   int
	closers []io.Closer
}

// New builds a lab with no targets yet.
func New() (l *Lab, err error) {
	l = &Lab{CA: newCA()}
	defer func() {
		if err != nil {
			l.Close()
			l, err = nil, fmt.Errorf("building the lab: %w", err)
		}
	}()
	if l.Router, err = l.newNode(); err != nil {
		return l, err
	}
	err = l.Router.Do(func() error {
		loopback, err := netlink.LinkByName("lo")
		if err != nil {
			return err
		}
		// Only "all" matters to forwarding IPv6. A link that forwards would also announce itself.
		return errors.Join(
			thread.Sysctl("net/ipv4/ip_forward", "1", "net/ipv6/conf/all/forwarding", "1", "net/ipv6/conf/default/forwarding", "0"),
			addAddress(loopback, netip.MustParseAddr(routerAddr)), addAddress(loopback, netip.MustParseAddr(routerAddr6)))
	})
	if err != nil {
		return l, err
	}
	if l.Void, err = l.connect(nil, everywhere); err != nil {
		return l, err
	}
	if l.Host, err = l.AddNode(HostAddr, HostAddr6); err != nil {
		return l, err
	}
	l.Resolver, err = l.AddResolver(ResolverAddr)
	return l, err
}

var everywhere = []netip.Prefix{netip.MustParsePrefix("0.0.0.0/0"), netip.MustParsePrefix("::/0")}

// Close removes the lab, once any process that was started in it has ended.
func (l *Lab) Close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, closer := range l.closers {
		closer.Close()
	}
	l.closers = nil
}

func (l *Lab) own(closer io.Closer) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closers = append(l.closers, closer)
}

func (l *Lab) newNode() (*Node, error) {
	ns, err := thread.NewNamespace()
	if err != nil {
		return nil, err
	}
	l.own(ns)
	return &Node{Namespace: ns, lab: l}, ns.Do(func() error {
		loopback, err := netlink.LinkByName("lo")
		if err != nil {
			return err
		}
		// A rate limit on ICMP errors would make two scans of one target differ. A nodeagent's unit has no right to low ports.
		return errors.Join(netlink.LinkSetUp(loopback), thread.Sysctl(
			"net/ipv4/ip_unprivileged_port_start", "0", "net/ipv4/ip_forward", "0", "net/ipv4/icmp_ratemask", "0", "net/ipv6/icmp/ratemask", "\n", "net/ipv6/icmp/ratelimit", "0",
			"net/ipv4/conf/all/rp_filter", "0", "net/ipv4/conf/default/rp_filter", "0",
			"net/ipv6/conf/default/addr_gen_mode", "1", "net/ipv6/conf/default/router_solicitations", "0"))
	})
}

// AddNode adds a host with the given addresses.
func (l *Lab) AddNode(addresses ...string) (*Node, error) {
	var addrs []netip.Addr
	var routes []netip.Prefix
	for _, text := range addresses {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return nil, err
		}
		addrs, routes = append(addrs, addr), append(routes, netip.PrefixFrom(addr, addr.BitLen()))
	}
	return l.connect(addrs, routes)
}

func (l *Lab) connect(addrs []netip.Addr, routes []netip.Prefix) (*Node, error) {
	node, err := l.newNode()
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	l.links++
	name := fmt.Sprint("node", l.links)
	l.mu.Unlock()

	err = l.Router.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.HardwareAddr = name, linkAddress
		pair := netlink.NewVeth(attrs)
		pair.PeerName, pair.PeerHardwareAddr, pair.PeerNamespace = uplink, linkAddress, netlink.NsFd(node.FD())
		if err := netlink.LinkAdd(pair); err != nil {
			return err
		}
		return bringUp(name, nil, routes)
	})
	if err == nil {
		err = node.Do(func() error { return bringUp(uplink, addrs, everywhere) })
	}
	if err != nil {
		return nil, fmt.Errorf("adding %v to the lab: %w", addrs, err)
	}
	return node, nil
}

func bringUp(name string, addrs []netip.Addr, routes []netip.Prefix) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	errs := []error{netlink.LinkSetARPOff(link), netlink.LinkSetUp(link)}
	for _, addr := range addrs {
		errs = append(errs, addAddress(link, addr))
	}
	for _, route := range routes {
		errs = append(errs, netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: guestnet.IPNet(route)}))
	}
	return errors.Join(errs...)
}

func addAddress(link netlink.Link, addr netip.Addr) error {
	return netlink.AddrAdd(link, &netlink.Addr{IPNet: guestnet.IPNet(netip.PrefixFrom(addr, addr.BitLen())), Flags: unix.IFA_F_NODAD})
}
