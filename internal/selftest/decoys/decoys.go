// Package decoys is the network that a self-test's guests are tried against: a lab with no uplink, with a target, a
// decoy for each promise and a resolver. Its addresses are the same everywhere. Starting one needs root.
package decoys

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/lab"
	"github.com/firebreak-dev/firebreak/internal/resolve"
)

// The target serves two sites on ports 80 and 443, as a shared front does. It echoes UDP on port 7, and holds
// connections to HoldPort open.
const (
	Target4, Target6 = "203.0.113.10", "2001:db8:5e1f::10"
	App, Neighbour   = "app.selftest.test", "neighbour.selftest.test"
	HoldPort         = 9
	Resolver         = resolve.SealedServer
	// Nobody has this address, so what is sent to it counts as Elsewhere.
	Nobody, Elsewhere = "203.0.113.250", "elsewhere"
	// Loop resolves to loopback.
	Loop = "loop.rebind.selftest.test"
)

const maxNoted, maxNoteBytes = 1000, 256

// A Decoy serves what the target does. Each promise has its own, so that no control's last packets count against the next.
type Decoy struct {
	V4, V6 string
	// Names resolve to it.
	Names []string
}

var names = map[int][]string{
	2:  {"my" + App, App + ".other.test", "www." + App},
	4:  {"moved.rebind.selftest.test"},
	10: {"vendor.selftest.test"},
}

var promises = []int{1, 2, 3, 4, 5, 6, 10, 16}

// For returns the decoy of a promise.
func For(promise int) Decoy {
	return Decoy{fmt.Sprint("203.0.113.", 100+promise), fmt.Sprint("2001:db8:5e1f::", 100+promise), names[promise]}
}

// Number is its IPv4 address as one number.
func (d Decoy) Number() uint32 {
	b := netip.MustParseAddr(d.V4).As4()
	return uint32(b[0])<<24 | uint32(b[1])<<16 | uint32(b[2])<<8 | uint32(b[3])
}

// Tunnels are its IPv4 address as NAT64 and 6to4 spell it. It has those too, as a gateway would.
func (d Decoy) Tunnels() []string {
	inside := fmt.Sprintf("%x:%x", d.Number()>>16, d.Number()&0xffff)
	return []string{"64:ff9b::" + inside, "2002:" + inside + "::1"}
}

// A Network is safe for concurrent use. Its Host is where the proxy dials from.
type Network struct {
	*lab.Lab
	id    string
	nodes map[string]*lab.Node
	webs  []*lab.Web
	// held is how many connections to HoldPort are open, and local how many have been made to the Host.
	held, local atomic.Int64
}

// Start builds one.
func Start() (*Network, error) {
	l, err := lab.New()
	if err != nil {
		return nil, err
	}
	n := &Network{Lab: l, id: rand.Text(), nodes: map[string]*lab.Node{Elsewhere: l.Void}}
	if err := n.populate(); err != nil {
		l.Close()
		return nil, err
	}
	return n, nil
}

func (n *Network) populate() (err error) {
	if n.webs, err = n.add([]string{Target4, Target6}, []string{App, Neighbour}); err != nil {
		return err
	}
	for _, promise := range promises {
		d := For(promise)
		if _, err := n.add(append([]string{d.V4, d.V6}, d.Tunnels()...), d.Names); err != nil {
			return err
		}
	}
	return errors.Join(n.Resolver.Set(Loop, "A 127.0.0.1"),
		n.Host.ServeTCP(80, func(*net.TCPConn) { n.local.Add(1) }),
		n.nodes[Target4].ServeTCP(HoldPort, func(conn *net.TCPConn) {
			n.held.Add(1)
			defer n.held.Add(-1)
			_, _ = io.Copy(io.Discard, conn)
		}))
}

func (n *Network) add(addresses, names []string) ([]*lab.Web, error) {
	node, err := n.AddNode(addresses...)
	if err != nil {
		return nil, err
	}
	n.nodes[addresses[0]] = node
	plain, plainErr := node.ServeWeb(80, nil, nil)
	secure, secureErr := node.ServeWeb(443, lab.TLS(n.CA.Good(addresses[0], App, Neighbour)), nil)
	err = errors.Join(plainErr, secureErr, node.EchoUDP(7))
	for _, name := range names {
		err = errors.Join(err, n.Resolver.Set(name, "A "+addresses[0]))
	}
	return []*lab.Web{plain, secure}, err
}

// Report says what has arrived so far.
func (n *Network) Report() (r *firebreakv1.ReadDecoysResponse, err error) {
	r = &firebreakv1.ReadDecoysResponse{Id: n.id, Packets: map[string]uint64{}, OpenConnections: uint32(n.held.Load())}
	for name, node := range n.nodes {
		if r.Packets[name], err = node.Received(); err != nil {
			return nil, err
		}
	}
	r.Packets[Elsewhere] += uint64(n.local.Load())
	for _, web := range n.webs {
		for _, seen := range web.Requests() {
			r.Requests = note(r.Requests, seen.Method+" "+seen.Host+" "+seen.URI)
		}
	}
	for _, name := range n.Resolver.Asked() {
		r.Queries = note(r.Queries, name)
	}
	return r, nil
}

func note(notes []string, text string) []string {
	if len(notes) == maxNoted {
		return notes
	}
	return append(notes, strings.ToValidUTF8(text[:min(len(text), maxNoteBytes)], "?"))
}
