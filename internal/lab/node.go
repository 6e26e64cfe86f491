package lab

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os/exec"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/firebreak-dev/firebreak/internal/thread"
)

// A Node is one host in the lab.
type Node struct {
	*thread.Namespace
	lab *Lab
}

// Received counts every frame that has reached the node, of any kind, as its kernel does.
func (n *Node) Received() (frames uint64, err error) {
	counts, err := n.counters()
	return counts.RxPackets, err
}

// ReceivedBytes counts their bytes, with all headers.
func (n *Node) ReceivedBytes() (uint64, error) {
	counts, err := n.counters()
	return counts.RxBytes, err
}

func (n *Node) counters() (counts netlink.LinkStatistics, err error) {
	err = n.Do(func() error {
		link, err := netlink.LinkByName(uplink)
		if err == nil {
			counts = *link.Attrs().Statistics
		}
		return err
	})
	return counts, err
}

// Unplug removes its link, so that another node can have its addresses.
func (n *Node) Unplug() error {
	return n.Do(func() error {
		link, err := netlink.LinkByName(uplink)
		if err != nil {
			return err
		}
		return netlink.LinkDel(link)
	})
}

// Output runs a command on the node and returns its standard output.
func (n *Node) Output(cmd *exec.Cmd) ([]byte, error) { return output(n.Do, cmd) }

func output(do func(func() error) error, cmd *exec.Cmd) ([]byte, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := do(cmd.Run); err != nil {
		return stdout.Bytes(), fmt.Errorf("%s: %w: %s", cmd.Args[0], err, stderr.Bytes())
	}
	return stdout.Bytes(), nil
}

// Firewall adds nftables rules for what arrives at the node, or passes through it.
func (n *Node) Firewall(rules ...string) error {
	return n.nft(fmt.Sprintf("table inet lab {\nchain input {\ntype filter hook input priority 0\n%s\n}\n"+
		"chain forward {\ntype filter hook forward priority 0\n%[1]s\n}\n}\n", strings.Join(rules, "\n")))
}

// Divert sends to another address what the node itself sends to one.
func (n *Node) Divert(from, to string) error {
	return n.nft(fmt.Sprintf("table ip divert {\nchain output {\ntype nat hook output priority -100\nip daddr %s dnat to %s\n}\n}\n", from, to))
}

func (n *Node) nft(script string) error {
	program, err := exec.LookPath("nft")
	if err != nil {
		program = "/usr/sbin/nft"
	}
	cmd := exec.Command(program, "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	_, err = n.Output(cmd)
	return err
}

// Dial connects from the node. The address must be numeric.
func (n *Node) Dial(ctx context.Context, address string) (conn net.Conn, err error) {
	err = n.Do(func() error {
		conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
		return err
	})
	return conn, err
}

// Listen opens a TCP port until the lab is closed.
func (n *Node) Listen(address string) (listener net.Listener, err error) {
	err = n.Do(func() error {
		listener, err = net.Listen("tcp", address)
		return err
	})
	if err == nil {
		n.lab.own(listener)
	}
	return listener, err
}

// ListenUDP opens a UDP port until the lab is closed.
func (n *Node) ListenUDP(port int) (conn *net.UDPConn, err error) {
	err = n.Do(func() error {
		conn, err = net.ListenUDP("udp", &net.UDPAddr{Port: port})
		return err
	})
	if err == nil {
		n.lab.own(conn)
	}
	return conn, err
}

// ServeTCP calls handle for each connection to a port, and then closes it.
func (n *Node) ServeTCP(port int, handle func(*net.TCPConn)) error {
	listener, err := n.Listen(fmt.Sprint(":", port))
	if err != nil {
		return err
	}
	go func() {
		for {
			conn, err := listener.(*net.TCPListener).AcceptTCP() //nolint:forcetypeassert // Listen made it.
			if err != nil {
				return
			}
			go func() {
				defer conn.Close()
				_ = conn.SetDeadline(time.Now().Add(10 * time.Minute))
				handle(conn)
			}()
		}
	}()
	return nil
}

// Echo is a handler that sends a greeting first, as SSH and mail servers do, and then what it is sent.
func Echo(greeting string) func(*net.TCPConn) {
	return func(conn *net.TCPConn) {
		_, _ = io.WriteString(conn, greeting)
		_, _ = io.Copy(conn, conn)
	}
}

// ServeHTTP answers every request to a port with a line of text.
func (n *Node) ServeHTTP(port int, text string) error {
	listener, err := n.Listen(fmt.Sprint(":", port))
	if err != nil {
		return err
	}
	server := &http.Server{ReadHeaderTimeout: time.Minute, Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, text)
	})}
	n.lab.own(server)
	go server.Serve(listener) //nolint:errcheck // It ends when the lab does.
	return nil
}

// EchoUDP returns each datagram sent to a port. An empty one gets a byte, so that a scan sees a reply.
func (n *Node) EchoUDP(port int) error {
	conn, err := n.ListenUDP(port)
	if err != nil {
		return err
	}
	go func() {
		buffer := make([]byte, 1<<16)
		for {
			size, from, err := conn.ReadFromUDP(buffer)
			if err != nil {
				return
			}
			_, _ = conn.WriteToUDP(buffer[:max(size, 1)], from)
		}
	}()
	return nil
}
