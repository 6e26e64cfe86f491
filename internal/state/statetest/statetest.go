// Package statetest gives a package's tests a real etcd.
package statetest

import (
	"context"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"google.golang.org/grpc"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// Store starts an etcd on the loopback address, until the test ends.
func Store(t *testing.T) *state.Store { return Etcd(t)() }

// Etcd starts one too, and returns a function that connects to it as another process would.
func Etcd(t *testing.T) (open func(...grpc.DialOption) *state.Store) {
	dir := t.TempDir()
	authority, err := pki.OpenAuthority(filepath.Join(dir, "authority.pem"))
	testenv.Check(t, err)
	testenv.Check(t, authority.Issue(dir, pki.Identity{Role: pki.Etcd, Instance: "test"}))
	testenv.Check(t, os.WriteFile(filepath.Join(dir, pki.CAFile), authority.PEM(), 0o600))
	credentials, err := pki.Load(dir)
	testenv.Check(t, err)

	config := embed.NewConfig()
	config.Dir, config.LogLevel, config.TickMs, config.ElectionMs = filepath.Join(dir, "data"), "panic", 20, 200
	config.ListenClientUrls, config.ListenPeerUrls, config.EnableGRPCGateway = []url.URL{{Scheme: "https", Host: "127.0.0.1:0"}}, nil, false
	config.ClientTLSInfo = transport.TLSInfo{CertFile: filepath.Join(dir, pki.IdentityFile), KeyFile: filepath.Join(dir, pki.IdentityFile)}
	server, err := embed.StartEtcd(config)
	testenv.Check(t, err)
	t.Cleanup(server.Close)
	<-server.Server.ReadyNotify()
	return func(options ...grpc.DialOption) *state.Store {
		store, err := state.Open(t.Context(), []string{server.Clients[0].Addr().String()}, credentials, options...)
		testenv.Check(t, err)
		t.Cleanup(func() { store.Close() })
		return store
	}
}

// A Lag is a fault: while it is locked, the watches of a Store that has its Option neither ask nor hear anything.
type Lag struct{ sync.RWMutex }

// Option is for the function that Etcd returns.
func (l *Lag) Option() grpc.DialOption {
	return grpc.WithChainStreamInterceptor(func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
		stream, err := open(ctx, desc, conn, method, options...)
		if err != nil {
			return nil, err
		}
		return lagging{stream, l}, nil
	})
}

type lagging struct {
	grpc.ClientStream
	lag *Lag
}

func (s lagging) SendMsg(m any) error {
	s.lag.RLock()
	defer s.lag.RUnlock()
	return s.ClientStream.SendMsg(m)
}

func (s lagging) RecvMsg(m any) error {
	err := s.ClientStream.RecvMsg(m)
	s.lag.RLock()
	defer s.lag.RUnlock()
	return err
}
