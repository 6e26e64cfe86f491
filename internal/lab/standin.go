package lab

import (
	"bytes"
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/guestnet"
	"github.com/firebreak-dev/firebreak/internal/handoff"
	"github.com/firebreak-dev/firebreak/internal/thread"
	"github.com/firebreak-dev/firebreak/internal/trust"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// A StandIn is a network namespace that a proxy takes for a sandbox: it has a guest's addresses,
// resolver and trust, and no emulation to slow it. The proxy is its whole network. Attach and Close
// are for one goroutine at a time, and the rest is safe for concurrent use.
type StandIn struct {
	Caller
	// Dir is the home of the programs that it runs, and goes when it is closed.
	Dir string

	// far holds the other end of its link, as a VM's namespace holds the TAP.
	far    *thread.Namespace
	who    *meshv1.Attachment
	socket string
	link   *handoff.Link
}

// StandIn attaches one to the proxy of a running sandbox's host, as that sandbox. While it is
// attached, the denials that the sandbox's commands report are the stand-in's.
func (a *Access) StandIn(ctx context.Context, client *firebreak.Client, sandbox *firebreakv1.Sandbox) (s *StandIn, err error) {
	s = &StandIn{socket: filepath.Join(a.proxyDir(sandbox.GetNode()), handoff.SocketFile), who: &meshv1.Attachment{
		Tenant: sandbox.GetTenant(), Engagement: sandbox.GetEngagement(), Branch: sandbox.GetBranch(), Sandbox: sandbox.GetId(),
		Identity: sandbox.GetIdentity(), Capture: sandbox.GetCapture(), Replica: sandbox.GetReplica(), Lineage: sandbox.GetLineage(),
	}}
	defer func() {
		if err != nil {
			s.Close()
			s, err = nil, fmt.Errorf("standing in for %s: %w", sandbox.GetId(), err)
		}
	}()
	var ca bytes.Buffer
	if _, err = client.ReadFile(ctx, firebreak.Path{Sandbox: sandbox.GetId(), Path: trust.CAFile}, &ca); err != nil {
		return s, err
	}
	if s.Dir, err = os.MkdirTemp("", "firebreak-stand-in-"); err != nil {
		return s, err
	}
	if err = s.writeEtc(ca.Bytes()); err != nil {
		return s, err
	}
	return s, s.plugIn(ctx)
}

// Twin attaches another, as a sandbox of the same engagement that does not exist. It is for scale, and runs no programs.
func (s *StandIn) Twin(ctx context.Context, sandbox string) (twin *StandIn, err error) {
	twin = &StandIn{Caller: Caller{Roots: s.Roots}, socket: s.socket, who: proto.CloneOf(s.who)}
	twin.who.Sandbox = sandbox
	if twin.Dir, err = os.MkdirTemp("", "firebreak-stand-in-"); err != nil {
		return nil, err
	}
	if err = errors.Join(os.MkdirAll(twin.root()+"/etc", 0o700), twin.plugIn(ctx)); err != nil {
		twin.Close()
		return nil, err
	}
	return twin, nil
}

func (s *StandIn) plugIn(ctx context.Context) error {
	if err := s.connect(); err != nil {
		return err
	}
	if err := errors.Join(s.far.Do(awaitCarrier), s.ns.Do(awaitCarrier)); err != nil {
		return err
	}
	return s.Attach(ctx)
}

func (s *StandIn) root() string { return filepath.Join(s.Dir, ".root") }

// writeEtc makes the files in which a guest's /etc differs from the host's.
func (s *StandIn) writeEtc(ca []byte) error {
	block, _ := pem.Decode(ca)
	if s.Roots = x509.NewCertPool(); !s.Roots.AppendCertsFromPEM(ca) {
		return fmt.Errorf("the guest has no certificate in %s", trust.CAFile)
	}
	store, err := trust.Open(s.root())
	errs := []error{err, store.Install(block.Bytes)}
	store.Close()
	for name, text := range map[string]string{
		"resolv.conf": fmt.Sprintf("nameserver %s\noptions edns0\n", guestnet.Gateway4),
		"hosts":       "127.0.0.1 localhost\n::1 localhost\n",
		// The host's may ask a daemon, which is outside the lab.
		"nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
	} {
		errs = append(errs, os.WriteFile(filepath.Join(s.root(), "etc", name), []byte(text), 0o644))
	}
	return errors.Join(errs...)
}

func (s *StandIn) connect() (err error) {
	if s.ns, err = thread.NewNamespace(); err != nil {
		return err
	}
	if s.far, err = thread.NewNamespace(); err != nil {
		return err
	}
	s.Resolver = netip.AddrPortFrom(guestnet.Gateway4, 53)
	err = s.far.Do(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = guestnet.DataLink, guestnet.MTU
		pair := netlink.NewVeth(attrs)
		pair.PeerName, pair.PeerHardwareAddr, pair.PeerNamespace = guestnet.DataLink, guestnet.GuestMAC, netlink.NsFd(s.ns.FD())
		return errors.Join(
			thread.Sysctl("net/ipv4/conf/all/forwarding", "0", "net/ipv4/conf/default/forwarding", "0", "net/ipv6/conf/default/disable_ipv6", "1"),
			netlink.LinkAdd(pair), netlink.LinkSetUp(pair))
	})
	if err != nil {
		return err
	}
	return s.ns.Do(func() error {
		loopback, errLoopback := netlink.LinkByName("lo")
		link, err := netlink.LinkByName(guestnet.DataLink)
		if err = errors.Join(err, errLoopback); err != nil {
			return err
		}
		conf, index := "net/ipv6/conf/"+guestnet.DataLink, link.Attrs().Index
		errs := []error{thread.Sysctl(conf+"/accept_dad", "0", conf+"/router_solicitations", "0"), netlink.LinkSetUp(loopback), netlink.LinkSetUp(link)}
		for own, gateway := range map[netip.Prefix]netip.Addr{guestnet.Guest4: guestnet.Gateway4, guestnet.Guest6: guestnet.Gateway6} {
			errs = append(errs,
				netlink.AddrAdd(link, &netlink.Addr{IPNet: guestnet.IPNet(own), Flags: unix.IFA_F_NODAD}),
				netlink.NeighSet(&netlink.Neigh{LinkIndex: index, IP: gateway.AsSlice(), HardwareAddr: guestnet.GatewayMAC, State: netlink.NUD_PERMANENT}),
				netlink.RouteAdd(&netlink.Route{LinkIndex: index, Gw: gateway.AsSlice()}))
		}
		return errors.Join(errs...)
	})
}

// awaitCarrier waits for the kernel to start the link's queue, which it does in the background. Until
// then it drops what is sent.
func awaitCarrier() error {
	for range 3000 {
		if link, err := netlink.LinkByName(guestnet.DataLink); err != nil || link.Attrs().OperState == netlink.OperUp {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
	return errors.New("its link did not come up")
}

// Attach gives it its network back after the proxy has restarted.
func (s *StandIn) Attach(ctx context.Context) (err error) {
	s.detach()
	var files handoff.Files
	defer func() { files.Close() }()
	err = s.far.Do(func() (err error) {
		files.Socket, err = guestnet.OpenPacketSocket(guestnet.DataLink)
		return err
	})
	if err != nil {
		return err
	}
	if files.Bindings, err = os.OpenFile(filepath.Join(s.root(), "bindings"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600); err != nil {
		return err
	}
	s.link, err = handoff.Send(ctx, s.socket, s.who, files)
	return err
}

func (s *StandIn) detach() {
	if s.link != nil {
		s.link.Detach()
		s.link.Wait()
		s.link.Close()
		s.link = nil
	}
}

// Close returns once the proxy has let go of it, and has recorded its last events.
func (s *StandIn) Close() {
	s.detach()
	for _, ns := range []*thread.Namespace{s.ns, s.far} {
		if ns != nil {
			ns.Close()
		}
	}
	_ = os.RemoveAll(s.Dir)
}

// Command prepares one of the host's programs, with a guest's variables and none of this process's
// but PATH. Run it inside Do.
func (s *StandIn) Command(ctx context.Context, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Dir, cmd.Env = s.Dir, []string{"PATH=" + os.Getenv("PATH"), "HOME=" + s.Dir, "LANG=C.UTF-8"}
	for name, value := range trust.Variables {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return cmd
}

// Do calls f with the stand-in's network and its /etc, which is read-only. Sockets that f opens and
// processes that it starts keep them.
func (s *StandIn) Do(f func() error) error {
	return s.ns.Do(func() error {
		err := privateMounts()
		if err == nil {
			err = unix.Mount("stand-in", "/etc", "overlay", unix.MS_RDONLY, "lowerdir="+s.root()+"/etc:/etc")
		}
		if err != nil {
			return fmt.Errorf("giving the stand-in its /etc: %w", err)
		}
		return f()
	})
}

// Node returns it as a host of a lab, to serve on its ports as a replica would.
func (s *StandIn) Node(l *Lab) *Node { return &Node{Namespace: s.ns, lab: l} }

// Output runs a command inside it, and returns the standard output.
func (s *StandIn) Output(cmd *exec.Cmd) ([]byte, error) { return output(s.Do, cmd) }
