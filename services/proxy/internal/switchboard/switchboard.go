// Package switchboard finds what is at a virtual address, and opens a tunnel to it: to the proxy on a
// replica's host, or to the listener. It decides nothing; its callers have. Its types are safe for
// concurrent use.
package switchboard

import (
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/tunnel"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// MaxTunnels bounds those that one VM has open.
	MaxTunnels = 1024
	// routeLife is how long routes are trusted, and routePause how soon a failure has them read again.
	routeLife, routePause = time.Second, 50 * time.Millisecond
)

var errTunnels = status.Errorf(codes.ResourceExhausted, "the guest has %d connections to replicas and the listener already", MaxTunnels)

// A Switchboard is what a host's lines share.
type Switchboard struct {
	Store       *state.Store
	Credentials *pki.Credentials
	Listener    *service.ListenerConn
	// Address is where this proxy itself listens.
	Address string
}

// Announce tells other hosts where this proxy takes tunnels. Unless that has changed, it needs no write.
func (b *Switchboard) Announce(ctx context.Context, record *meshv1.ProxyRecord) error {
	key := state.Key{b.Credentials.Identity.Instance}
	if old, err := b.Store.Proxies.Get(ctx, key); err == nil && proto.Equal(old, record) {
		return nil
	}
	return b.Store.Proxies.Put(ctx, key, record)
}

// A Line is one VM's way to the virtual addresses of its branch. It has connections of its own, so
// that no guest can use up another's streams.
type Line struct {
	board             *Switchboard
	who               *meshv1.Attachment
	proxies, listener *rpc.Pool
	open              atomic.Int32

	// reading is a lock for the rest.
	reading chan struct{}
	routes  map[string]*meshv1.Route
	hosts   map[string]string
	read    time.Time
	stale   atomic.Bool
}

// Line returns one that has not connected yet.
func (b *Switchboard) Line(who *meshv1.Attachment) *Line {
	return &Line{
		board: b, who: who, reading: make(chan struct{}, 1),
		proxies: rpc.NewTunnelPool(b.Credentials, pki.Proxy), listener: rpc.NewTunnelPool(b.Credentials, pki.Listener),
	}
}

// Close resets its tunnels.
func (l *Line) Close() {
	l.proxies.Close()
	l.listener.Close()
}

// Forget has the next tunnel follow the routes as they are then.
func (l *Line) Forget() { l.stale.Store(true) }

// A Conn is a tunnel, which counts against its line until it is closed or reset.
type Conn struct {
	*tunnel.Conn
	release func()
}

// Close is as for a tunnel.
func (c *Conn) Close() error {
	c.release()
	return c.Conn.Close()
}

// Abort is as for a tunnel.
func (c *Conn) Abort() {
	c.release()
	c.Conn.Abort()
}

// Dial fills in whose the tunnel is, and opens it. Its errors are gRPC's.
func (l *Line) Dial(ctx context.Context, header *meshv1.TunnelHeader) (_ *Conn, err error) {
	c := &Conn{release: sync.OnceFunc(func() { l.open.Add(-1) })}
	switch header.From = l.who; {
	case l.open.Add(1) > MaxTunnels:
		err = errTunnels
	case header.GetDestination() != meshv1.Destination_DESTINATION_REPLICA:
		c.Conn, err = l.dialListener(ctx, header)
	default:
		asked := time.Now()
		c.Conn, err = l.dialReplica(ctx, header, asked.Add(-routeLife))
		if code := status.Code(err); code == codes.NotFound || code == codes.Unavailable {
			c.Conn, err = l.dialReplica(ctx, header, asked) // It may have been reset, or moved.
		}
	}
	if err != nil {
		c.release()
		return nil, err
	}
	return c, nil
}

func (l *Line) dialListener(ctx context.Context, header *meshv1.TunnelHeader) (*tunnel.Conn, error) {
	record, err := l.board.Listener.Record(ctx)
	if err != nil {
		return nil, err
	}
	conn, err := l.listener.Get(string(pki.Listener), record.GetAddress())
	if err != nil {
		return nil, err
	}
	return tunnel.Dial(ctx, meshv1.NewTunnelServiceClient(conn), header)
}

func (l *Line) dialReplica(ctx context.Context, header *meshv1.TunnelHeader, since time.Time) (*tunnel.Conn, error) {
	route, address, err := l.find(ctx, header.GetName(), since)
	if err != nil {
		return nil, err
	}
	conn, err := l.proxies.Get(route.GetNode(), address)
	if err != nil {
		return nil, err
	}
	header.Sandbox = route.GetSandbox()
	return tunnel.Dial(ctx, meshv1.NewTunnelServiceClient(conn), header)
}

// Running reports whether a replica has a VM in the line's branch.
func (l *Line) Running(ctx context.Context, replica string) bool {
	_, _, err := l.find(ctx, replica, time.Now().Add(-routeLife))
	return err == nil
}

// find returns where a replica is, by routes that were read after a given time.
func (l *Line) find(ctx context.Context, replica string, since time.Time) (route *meshv1.Route, address string, err error) {
	select {
	case l.reading <- struct{}{}:
		defer func() { <-l.reading }()
	case <-ctx.Done():
		return nil, "", context.Cause(ctx)
	}
	if stale := l.stale.Swap(false); stale || l.read.Before(since) {
		if err := l.readRoutes(ctx); err != nil {
			l.Forget()
			return nil, "", err
		}
	}
	// A VM that a reset has replaced must not reach those that the reset brought.
	if own := l.who.GetReplica(); own != "" && l.routes[own].GetSandbox() != l.who.GetSandbox() {
		return nil, "", status.Errorf(codes.NotFound, "this VM is not the replica %s at present", own)
	}
	if route = l.routes[replica]; route == nil {
		return nil, "", status.Errorf(codes.NotFound, "the replica %s is not running", replica)
	}
	if address = l.hosts[route.GetNode()]; address == "" {
		address, err = l.addressOf(ctx, route.GetNode())
		l.hosts[route.GetNode()] = address
	}
	return route, address, err
}

func (l *Line) readRoutes(ctx context.Context) error {
	if !wait.Sleep(ctx, routePause-time.Since(l.read)) {
		return context.Cause(ctx)
	}
	l.read, l.routes, l.hosts = time.Now(), map[string]*meshv1.Route{}, map[string]string{}
	for entry, err := range l.board.Store.Routes.List(ctx, state.Key{l.who.GetTenant(), l.who.GetEngagement(), l.who.GetBranch()}, "") {
		if err != nil {
			return err
		}
		l.routes[entry.Name] = entry.Record
	}
	return nil
}

func (l *Line) addressOf(ctx context.Context, node string) (string, error) {
	if node == l.board.Credentials.Identity.Instance {
		return l.board.Address, nil
	}
	record, err := l.board.Store.Proxies.Get(ctx, state.Key{node})
	if err != nil {
		return "", err
	}
	if at, err := netip.ParseAddrPort(record.GetAddress()); err == nil && (at.Addr().IsLoopback() || at.Addr().IsUnspecified()) {
		return "", status.Errorf(codes.Unimplemented, "other hosts cannot reach the proxy on %s; set its listen or proxy.advertise", node)
	}
	return record.GetAddress(), nil
}
