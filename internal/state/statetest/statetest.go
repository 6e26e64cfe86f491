// Package statetest gives a package's tests a real etcd.
package statetest

import (
	"net/url"
	"os"
	"path/filepath"
	"testing"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// Store starts an etcd on the loopback address, until the test ends.
func Store(t *testing.T) *state.Store {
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
	store, err := state.Open(t.Context(), []string{server.Clients[0].Addr().String()}, credentials)
	testenv.Check(t, err)
	t.Cleanup(func() { store.Close() })
	return store
}
