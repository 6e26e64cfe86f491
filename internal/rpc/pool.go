package rpc

import (
	"sync"

	"google.golang.org/grpc"

	"github.com/firebreak-dev/firebreak/internal/pki"
)

// A Pool has one connection to each member of a role. It is safe for concurrent use.
type Pool struct {
	creds   *pki.Credentials
	role    pki.Role
	options []grpc.DialOption

	mu    sync.Mutex
	conns map[string]*grpc.ClientConn // By name.
}

// NewPool returns an empty pool.
func NewPool(creds *pki.Credentials, role pki.Role) *Pool {
	return &Pool{creds: creds, role: role, conns: map[string]*grpc.ClientConn{}}
}

// NewTunnelPool returns one whose connections are for tunnels.
func NewTunnelPool(creds *pki.Credentials, role pki.Role) *Pool {
	p := NewPool(creds, role)
	p.options = []grpc.DialOption{grpc.WithStaticStreamWindowSize(tunnelWindow)}
	return p
}

// Get returns the connection to a member, which is a new one if its address has changed.
func (p *Pool) Get(name, address string) (*grpc.ClientConn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	old := p.conns[name]
	if old != nil && old.Target() == target(address) {
		return old, nil
	}
	conn, err := Dial(p.creds, p.role, address, p.options...)
	if err != nil {
		return nil, err
	}
	if p.conns[name] = conn; old != nil {
		old.Close()
	}
	return conn, nil
}

// Close disconnects from all of them.
func (p *Pool) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, conn := range p.conns {
		conn.Close()
	}
}
