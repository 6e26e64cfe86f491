package rpc

import (
	"net"
	"sync"

	"google.golang.org/grpc/credentials"
)

// greetings are the connections that a server has and that do not speak gRPC, or not yet. It waits for all of them
// before it tells any client to go away, so one that says nothing would hold up its stopping.
type greetings struct {
	credentials.TransportCredentials

	mu    sync.Mutex
	conns map[net.Conn]bool
	over  bool
}

func (g *greetings) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	g.mu.Lock()
	if g.conns[raw] = true; g.over {
		raw.Close()
	}
	g.mu.Unlock()
	defer func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(g.conns, raw)
	}()
	return g.TransportCredentials.ServerHandshake(raw)
}

func (g *greetings) Clone() credentials.TransportCredentials { return g }

// cut closes them, and any that come later.
func (g *greetings) cut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.over = true
	for conn := range g.conns {
		conn.Close()
	}
}
