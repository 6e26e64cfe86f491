package meter

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

// realStore starts an etcd on the loopback address.
func realStore(t *testing.T) *state.Store {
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

func TestHostsShareALedgerInEtcd(t *testing.T) {
	store, key := realStore(t), state.Key{"tenant", "engagement"}
	testenv.Check(t, store.Ledgers.Put(t.Context(), key, &meshv1.Ledger{Released: map[string]uint64{"grant": 7}}))
	budgets, began := []policy.Budget{{Owner: "all", Limit: policy.Limit{Requests: 100, Egress: 1 << 30}}}, time.Now()
	var hosts sync.WaitGroup
	for range 3 {
		m := New(store, key)
		defer m.Close()
		hosts.Go(func() {
			for range 50 {
				if err := errors.Join(m.Wait(t.Context(), "a", Requests, budgets, 1), m.Spend(t.Context(), budgets, 1000)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	hosts.Wait()
	if took := time.Since(began); took < 1490*time.Millisecond-horizon {
		t.Errorf("150 went in %s, at 100 a second", took)
	}
	testenv.Eventually(t, func() error {
		ledger, err := store.Ledgers.Get(t.Context(), key)
		if err != nil || ledger.GetEgress()["all"] != 150_000 || ledger.GetReleased()["grant"] != 7 {
			return errors.Join(err, fmt.Errorf("the ledger is %v", ledger))
		}
		return nil
	})
}
