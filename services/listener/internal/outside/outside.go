// Package outside is the listener's face to a network, for targets that run outside Firebreak. It lets
// in a connection only from a source that the name's engagement lists, and DNS by the name alone.
package outside

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/miekg/dns"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/mint"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/catch"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	maxConnections, maxFromOne = 4096, 256
	// Anyone may open a connection for DNS, so those have places of their own.
	maxResolvers, maxFromOneResolver = 256, 8
	maxQueries                       = 4096

	greetingTimeout = 10 * time.Second
	tlsRecord       = 0x16
	smtpInTLS       = 465
)

// A Network serves the ports that its Config names. Set the exported fields, and then call Start.
type Network struct {
	Config      service.ListenerNetwork
	Catcher     *catch.Catcher
	Engagements *standing.Registry
	Store       *state.Store

	tls        *tls.Config
	listings   atomic.Pointer[[]*firebreakv1.Engagement]
	turnedAway atomic.Uint64
	work       sync.WaitGroup
}

// Start returns once every port is open. stop closes them, and waits for what they are doing.
func (n *Network) Start(ctx context.Context) (stop func(), err error) {
	ctx, cancel := context.WithCancel(ctx)
	stop = func() { cancel(); n.work.Wait() }
	if err := n.start(ctx); err != nil {
		stop()
		return nil, fmt.Errorf("listener.network: %w", err)
	}
	return stop, nil
}

func (n *Network) start(ctx context.Context) (err error) {
	if n.tls, err = tlsFor(n.Config); err != nil {
		return err
	}
	changes := n.Store.Engagements.Changes(ctx, nil)
	if err := n.readListings(ctx); err != nil {
		return err
	}
	n.work.Go(func() { n.followListings(ctx, changes) })

	targets := &places{all: maxConnections, each: maxFromOne, admits: n.isListed}
	for _, port := range slices.Concat(n.Config.HTTPPorts, n.Config.SMTPPorts) {
		err = errors.Join(err, n.listen(ctx, port, targets, n.serveCallback))
	}
	for port := n.Config.LeasePorts.First; err == nil && n.Config.LeasePorts.Contains(port); port++ {
		err = n.listen(ctx, port, targets, n.serveLease)
	}
	resolvers := &places{all: maxResolvers, each: maxFromOneResolver, admits: netip.Addr.IsValid}
	return errors.Join(err, n.listen(ctx, n.Config.DNSPort, resolvers, n.serveResolver), n.listenForQueries(ctx))
}

// tlsFor falls back on a certificate that nobody trusts, which is enough for the many clients that check none.
func tlsFor(config service.ListenerNetwork) (*tls.Config, error) {
	secure := &tls.Config{MinVersion: tls.VersionTLS10} // Targets may be old, and nothing here is secret from them.
	if config.CertificateFile != "" {
		certificate, err := tls.LoadX509KeyPair(config.CertificateFile, config.CertificateFile)
		if secure.Certificates = []tls.Certificate{certificate}; err != nil {
			err = fmt.Errorf("certificate_file must be in the listener's directory, with a chain and its key: %w", err)
		}
		return secure, err
	}
	certificate, key, err := mint.New(config.Domain)
	if err != nil {
		return nil, err
	}
	authority, err := mint.Load(certificate, key)
	secure.GetCertificate = func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		return authority.For(config.Domain, "*."+config.Domain)
	}
	return secure, err
}

func (n *Network) address(port uint16) string {
	return net.JoinHostPort(n.Config.Bind, strconv.Itoa(int(port)))
}

func sourceOf(remote net.Addr) netip.Addr {
	from, _ := netip.ParseAddrPort(remote.String())
	return from.Addr().Unmap().WithZone("")
}

// places bounds open connections, in all and from each source.
type places struct {
	all, each int
	admits    func(netip.Addr) bool

	mu    sync.Mutex
	total int
	taken map[netip.Addr]int
}

func (p *places) take(source netip.Addr) bool {
	if !p.admits(source) {
		return false
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.total >= p.all || p.taken[source] >= p.each {
		return false
	}
	if p.taken == nil {
		p.taken = map[netip.Addr]int{}
	}
	p.total++
	p.taken[source]++
	return true
}

func (p *places) free(source netip.Addr) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.total--
	if p.taken[source]--; p.taken[source] == 0 {
		delete(p.taken, source)
	}
}

func (n *Network) listen(ctx context.Context, port uint16, room *places, serve func(context.Context, net.Conn, knock)) error {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", n.address(port))
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { listener.Close() })
	n.work.Go(func() {
		for ctx.Err() == nil {
			conn, err := listener.Accept()
			if err != nil {
				wait.Sleep(ctx, 100*time.Millisecond) // It may be out of descriptors.
				continue
			}
			source := sourceOf(conn.RemoteAddr())
			if !room.take(source) {
				n.turnedAway.Add(1)
				conn.Close()
				continue
			}
			n.work.Go(func() {
				defer room.free(source)
				defer conn.Close()
				defer context.AfterFunc(ctx, func() { conn.Close() })()
				serve(ctx, conn, knock{source: source, port: port})
			})
		}
	})
	return nil
}

// serveCallback takes TLS on any port where the client speaks first.
func (n *Network) serveCallback(ctx context.Context, conn net.Conn, k knock) {
	call := catch.Call{Conn: conn, Door: n.door(k), Port: k.port, SMTP: slices.Contains(n.Config.SMTPPorts, k.port)}
	if call.SMTP && k.port != smtpInTLS {
		n.Catcher.Serve(ctx, call)
		return
	}
	_ = conn.SetDeadline(time.Now().Add(greetingTimeout))
	in := bufio.NewReaderSize(conn, 16)
	first, err := in.Peek(1)
	if err != nil {
		return
	}
	if call.Conn = (catch.Peeked{Conn: conn, Rest: in}); first[0] == tlsRecord {
		config := n.tls.Clone()
		config.GetConfigForClient = func(hello *tls.ClientHelloInfo) (*tls.Config, error) {
			call.Host = hello.ServerName
			return config, nil
		}
		secure := tls.Server(call.Conn, config)
		defer secure.Close()
		if err := secure.HandshakeContext(ctx); err != nil {
			n.Catcher.FailedHandshake(ctx, call, err)
			return
		}
		call.Conn, call.TLS = secure, true
	}
	n.Catcher.Serve(ctx, call)
}

// ServePassed serves a connection to a leased port that another listener has taken. It judges it afresh.
func (n *Network) ServePassed(ctx context.Context, conn net.Conn, source netip.Addr, port uint16) {
	n.serveLease(ctx, conn, knock{source: source, port: port})
}

func (n *Network) serveLease(ctx context.Context, conn net.Conn, k knock) {
	if name, err := n.Catcher.Inbox.LeasedInPublic(ctx, k.port); err == nil {
		_ = n.admit(ctx, k, name, true, func(ctx context.Context, v catch.Visit) error {
			n.Catcher.Arrive(ctx, v, conn)
			return nil
		})
	}
}

func (n *Network) zone() catch.Zone {
	return catch.Zone{Domains: []string{n.Config.Domain}, Addresses: n.Config.Addresses}
}

func (n *Network) serveResolver(ctx context.Context, conn net.Conn, k knock) {
	k.byResolver = true
	// However busy it is, it gives up its place in the end.
	defer time.AfterFunc(time.Minute, func() { conn.Close() }).Stop()
	n.Catcher.ServeDNS(ctx, catch.Call{Conn: conn, Door: n.door(k), Port: k.port}, n.zone(), false)
}

// listenForQueries leaves UDP to the library, which replies from the address that was asked.
func (n *Network) listenForQueries(ctx context.Context) error {
	socket, err := new(net.ListenConfig).ListenPacket(ctx, "udp", n.address(n.Config.DNSPort))
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { socket.Close() })
	var busy atomic.Int32
	server := &dns.Server{PacketConn: socket, UDPSize: dns.DefaultMsgSize, Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		defer busy.Add(-1)
		if busy.Add(1) > maxQueries {
			n.turnedAway.Add(1)
			return
		}
		k := knock{source: sourceOf(w.RemoteAddr()), port: n.Config.DNSPort, byResolver: true}
		reply := n.Catcher.Resolve(ctx, catch.Call{Door: n.door(k), Port: k.port}, n.zone(), query)
		// A source can be forged, so no answer is large.
		reply.Truncate(dns.MinMsgSize)
		reply.Compress = true
		_ = w.WriteMsg(reply)
	})}
	n.work.Go(func() {
		if err := server.ActivateAndServe(); ctx.Err() == nil {
			slog.Error("the listener has stopped answering DNS over UDP", "error", err)
		}
	})
	return nil
}
