package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/state/statetest"
	"github.com/firebreak-dev/firebreak/internal/testenv"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/gateway"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/standing"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/switchboard"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
)

// These tests run a proxy's real parts in this process, with a real etcd, between a namespace that stands in for a
// guest and the lab. The scheduler and the monitor are fakes.

var check = testenv.Check

const (
	patience = 90 * time.Second
	// sealed is set in the process that has a network namespace to itself.
	sealed = "FIREBREAK_TEST_SEALED"
)

// TestMain starts again in a namespace with no uplink, since the proxy opens its sockets on any thread.
func TestMain(m *testing.M) {
	if os.Getenv(sealed) != "" || os.Geteuid() != 0 {
		os.Exit(m.Run())
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), sealed+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Run(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// A rig is a host, whose own addresses are hostAddr and hostAddr6.
type rig struct {
	*lab.Lab
	meshv1.IngestServiceClient
	meshv1.KeyServiceClient
	t        *testing.T
	store    *state.Store
	registry *standing.Registry
	upstream gateway.Upstream
	keys     *meshv1.GetKeysResponse

	mu     sync.Mutex
	events []*firebreakv1.Event
}

const hostAddr, hostAddr6 = "192.0.2.20", "2001:db8:ffff::20"

// newRig gives the host more addresses, which it does not use by itself.
func newRig(t *testing.T, more ...string) *rig {
	testenv.NeedRoot(t)
	t.Chdir(t.TempDir())
	check(t, errors.Join(netlink.LinkSetUp(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lo"}}),
		thread.Sysctl("net/ipv4/conf/all/rp_filter", "0", "net/ipv4/conf/default/rp_filter", "0")))
	r := &rig{t: t, store: statetest.Store(t), keys: &meshv1.GetKeysResponse{}}
	r.Lab = plugIn(t, unix.RT_TABLE_MAIN, append([]string{hostAddr, hostAddr6}, more...)...)
	var err error
	r.keys.AuthorityCertificate, r.keys.AuthorityKey, err = mint.New("test")
	check(t, errors.Join(err, os.WriteFile("resolv.conf", []byte("nameserver "+lab.ResolverAddr+"\n"), 0o600)))
	events, err := spool.Open("spool", spool.Options{Quota: 16 << 20, StallAfter: patience}, r)
	check(t, err)
	t.Cleanup(func() { events.Close() })
	guard, err := halt.NewGuard(t.Context(), r.store, events)
	check(t, err)
	r.upstream.Switchboard = &switchboard.Switchboard{Store: r.store}
	r.upstream.Resolver, err = resolve.New("resolv.conf")
	check(t, err)
	r.upstream.Pinger, err = upstream.NewPinger()
	check(t, err)
	t.Cleanup(r.upstream.Pinger.Close)
	r.registry = &standing.Registry{
		Store: r.store, Spool: events, Site: standing.WatchSite(t.Context(), r.store, "host"), Halts: guard.Mirror,
		Keys: r, Roots: r.CA.Pool(), Resolver: r.upstream.Resolver, Timeout: patience,
	}
	return r
}

// plugIn links this process to a new lab. Unless its routes are in the main table, they are for its addresses alone.
func plugIn(t *testing.T, table int, addresses ...string) *lab.Lab {
	l, err := lab.New()
	check(t, err)
	t.Cleanup(l.Close)
	node, err := l.AddNode(addresses...)
	check(t, err)
	check(t, node.Do(func() error {
		return netlink.LinkSetNsPid(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Name: "lab0"}}, os.Getpid())
	}))
	link, err := netlink.LinkByName("lab0")
	check(t, err)
	t.Cleanup(func() { _ = netlink.LinkDel(link) })
	check(t, errors.Join(netlink.LinkSetName(link, fmt.Sprint("table", table)), netlink.LinkSetUp(link)))
	routed := map[bool]bool{}
	for _, text := range addresses {
		addr := netip.MustParseAddr(text)
		own := guestnet.IPNet(netip.PrefixFrom(addr, addr.BitLen()))
		check(t, netlink.AddrAdd(link, &netlink.Addr{IPNet: own, Flags: unix.IFA_F_NODAD}))
		if !routed[addr.Is4()] {
			routed[addr.Is4()] = true
			check(t, netlink.RouteAdd(&netlink.Route{LinkIndex: link.Attrs().Index, Dst: guestnet.IPNet(netip.PrefixFrom(addr, 0).Masked()), Src: own.IP, Table: table}))
		}
		if rule := netlink.NewRule(); table != unix.RT_TABLE_MAIN {
			rule.Src, rule.Table = own, table
			check(t, netlink.RuleAdd(rule))
			t.Cleanup(func() { _ = netlink.RuleDel(rule) })
		}
	}
	return l
}

func (r *rig) GetKeys(context.Context, *meshv1.GetKeysRequest, ...grpc.CallOption) (*meshv1.GetKeysResponse, error) {
	return r.keys, nil
}

func (r *rig) Ingest(_ context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.events = append(r.events, req.GetEvents()...)
	return &meshv1.IngestResponse{}, nil
}

func (r *rig) awaitEvent(kind, reason string) {
	r.t.Helper()
	testenv.Eventually(r.t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !slices.ContainsFunc(r.events, func(e *firebreakv1.Event) bool { return e.GetKind() == kind && has(e.GetReason(), reason) }) {
			return fmt.Errorf("no %s event about %q", kind, reason)
		}
		return nil
	})
}

// A guest has a tenant and an engagement to itself.
type guest struct {
	*rig
	ns      *thread.Namespace
	gateway *gateway.Gateway
	terms   *firebreakv1.Engagement
	roots   *x509.CertPool
}

// guest takes an engagement file without its name and expiry.
func (r *rig) guest(tenant, file string, networks ...*firebreakv1.Network) *guest {
	t, g := r.t, &guest{rig: r, roots: x509.NewCertPool()}
	ca, err := x509.ParseCertificate(r.keys.GetAuthorityCertificate())
	check(t, err)
	g.roots.AddCert(ca)
	g.terms, err = engagement.Parse("test.yaml", "name: test\nexpires: 2h\n"+file, time.Now(), engagement.NoLoader)
	check(t, err)
	g.terms.Tenant = tenant
	g.give(networks...)
	e, err := r.registry.Acquire(t.Context(), tenant, "test")
	check(t, err)
	t.Cleanup(e.Release)
	files := handoff.Files{Socket: g.connect()}
	files.Bindings, err = os.Create(tenant + ".bindings")
	check(t, err)
	g.gateway, err = gateway.Start(files, &meshv1.Attachment{Tenant: tenant, Engagement: "test", Sandbox: "sb-" + tenant}, e.Shared, r.upstream)
	check(t, err)
	t.Cleanup(g.gateway.Close)
	return g
}

// give makes a version with these networks, as a scheduler would, and returns once it is enforced.
func (g *guest) give(networks ...*firebreakv1.Network) {
	g.terms.PolicyVersion++
	check(g.t, engagement.Stamp(g.terms, networks, nil))
	check(g.t, g.store.Engagements.Put(g.t.Context(), state.Key{g.terms.GetTenant(), "test"}, g.terms))
	g.refresh()
}

func (g *guest) refresh() {
	if check(g.t, g.registry.Refresh(g.t.Context(), g.terms.GetTenant(), "test")); g.gateway != nil {
		g.gateway.Flush()
	}
}

// connect makes its namespace, and returns the packet socket on the far end of its link.
func (g *guest) connect() (socket *os.File) {
	far, err := thread.NewNamespace()
	check(g.t, err)
	g.ns, err = thread.NewNamespace()
	check(g.t, err)
	g.t.Cleanup(func() { check(g.t, errors.Join(far.Close(), g.ns.Close())) })
	check(g.t, far.Do(func() (err error) {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = guestnet.DataLink, guestnet.MTU
		pair := netlink.NewVeth(attrs)
		pair.PeerName, pair.PeerHardwareAddr, pair.PeerNamespace = guestnet.DataLink, guestnet.GuestMAC, netlink.NsFd(g.ns.FD())
		err = errors.Join(thread.Sysctl("net/ipv4/conf/all/forwarding", "0", "net/ipv6/conf/default/disable_ipv6", "1"), netlink.LinkAdd(pair), netlink.LinkSetUp(pair))
		if err == nil {
			socket, err = guestnet.OpenPacketSocket(guestnet.DataLink)
		}
		return err
	}))
	check(g.t, g.ns.Do(func() error {
		link, err := netlink.LinkByName(guestnet.DataLink)
		if err != nil {
			return err
		}
		errs, index := []error{thread.Sysctl("net/ipv6/conf/"+guestnet.DataLink+"/accept_dad", "0"), netlink.LinkSetUp(link)}, link.Attrs().Index
		for own, gateway := range map[netip.Prefix]netip.Addr{guestnet.Guest4: guestnet.Gateway4, guestnet.Guest6: guestnet.Gateway6} {
			errs = append(errs,
				netlink.AddrAdd(link, &netlink.Addr{IPNet: guestnet.IPNet(own), Flags: unix.IFA_F_NODAD}),
				netlink.NeighSet(&netlink.Neigh{LinkIndex: index, IP: gateway.AsSlice(), HardwareAddr: guestnet.GatewayMAC, State: netlink.NUD_PERMANENT}),
				netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway.AsSlice()}))
		}
		return errors.Join(errs...)
	}))
	for _, ns := range []*thread.Namespace{far, g.ns} { // The kernel drops what is sent until it has started each queue.
		testenv.Eventually(g.t, func() error {
			return ns.Do(func() error {
				if link, err := netlink.LinkByName(guestnet.DataLink); err != nil || link.Attrs().OperState == netlink.OperUp {
					return err
				}
				return errors.New("its link is not up")
			})
		})
	}
	return socket
}

// dial resolves a name through the proxy, each time.
func (g *guest) dial(ctx context.Context, network, address string) (conn net.Conn, err error) {
	if host, port, err := net.SplitHostPort(address); err == nil && net.ParseIP(host) == nil {
		reply, err := g.ask(host+".", dns.TypeA)
		if err != nil {
			return nil, err
		}
		address = net.JoinHostPort(reply, port)
	}
	err = g.ns.Do(func() error {
		conn, err = (&net.Dialer{Timeout: patience}).DialContext(ctx, network, address)
		return err
	})
	if err == nil {
		g.t.Cleanup(func() { conn.Close() })
		err = conn.SetDeadline(time.Now().Add(patience))
	}
	return conn, err
}

// ask returns the last answer to a query.
func (g *guest) ask(name string, kind uint16) (string, error) {
	conn, err := g.dial(g.t.Context(), "udp", netip.AddrPortFrom(guestnet.Gateway4, 53).String())
	if err != nil {
		return "", err
	}
	reply, _, err := (&dns.Client{Timeout: patience}).ExchangeWithConn(new(dns.Msg).SetQuestion(name, kind), &dns.Conn{Conn: conn})
	if err != nil {
		return "", err
	}
	if len(reply.Answer) == 0 {
		return "", errors.New(dns.RcodeToString[reply.Rcode])
	}
	return dns.Field(reply.Answer[len(reply.Answer)-1], 1), nil
}

// get returns a response's status, the proxy's reason and the body, or else the error.
func (g *guest) get(url string, host ...string) string {
	transport := &http.Transport{DialContext: g.dial, TLSClientConfig: &tls.Config{RootCAs: g.roots}}
	defer transport.CloseIdleConnections()
	req, err := http.NewRequestWithContext(g.t.Context(), http.MethodGet, url, nil)
	check(g.t, err)
	req.Host = cmp.Or(append(host, req.Host)...)
	response, err := transport.RoundTrip(req)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return fmt.Sprint(response.StatusCode, " ", response.Header.Get("Firebreak-Reason"), string(body))
}
