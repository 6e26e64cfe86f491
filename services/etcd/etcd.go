// Package etcd runs a member of etcd that only members of the mesh can reach, each within its role. It is
// etcd's own server, with our certificates.
package etcd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/client/pkg/v3/transport"
	"go.etcd.io/etcd/server/v3/embed"
	"go.etcd.io/etcd/server/v3/etcdserver/api/v3rpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	defaultQuotaMiB = 2048
	// retention is how much history is kept. A backup must read all of its records within that.
	retention = 10 * time.Minute
	// drainTimeout lets calls finish. Watches never do.
	drainTimeout = 250 * time.Millisecond
	// turns is the lock by which members that must stop serving for a moment do so one at a time.
	turns = "etcd"
)

// A member is the server that this process runs, and any that takes its place.
type member struct {
	env     service.Env
	address string
	quota   int64
	// fail ends the process.
	fail context.CancelCauseFunc

	// roots are the CAs that the running server was started with.
	roots []string
	stop  func()
}

// Main runs one member.
func Main(outer context.Context, env service.Env) error {
	quota := cmp.Or(env.Config.EtcdMember.QuotaMiB, defaultQuotaMiB)
	if quota < 16 || quota > 8192 {
		return errors.New("etcd_member.quota_mib must be from 16 to 8192")
	}
	ctx, fail := context.WithCancelCause(outer)
	defer fail(nil)
	m := &member{env: env, address: env.Config.Listen, quota: int64(quota) << 20, fail: fail}
	if err := m.start(ctx); err != nil {
		fail(err)
	} else {
		fail(m.run(ctx))
		m.stop()
	}
	if outer.Err() != nil {
		return nil // It was asked to stop.
	}
	return context.Cause(ctx)
}

func (m *member) run(ctx context.Context) error {
	store, err := m.authorize(ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	m.env.Ready(m.address)
	var duties sync.WaitGroup
	tidy := &tidier{store: store, address: m.address, quota: m.quota}
	duties.Go(func() {
		m.env.FollowTrust(ctx, store, func(ctx context.Context) error { return m.adoptRoots(ctx, store) })
	})
	duties.Go(func() { tidy.keep(ctx) })
	duties.Wait()
	return nil
}

// authorize tries until the roles are set, since a leader may come and go meanwhile.
func (m *member) authorize(ctx context.Context) (*state.Store, error) {
	for tries := 1; ; tries++ {
		store, err := state.Open(ctx, []string{m.address}, m.env.Credentials)
		if err == nil {
			if err = store.Authorize(ctx); err == nil {
				return store, nil
			}
			store.Close()
		}
		if tries == 10 || !wait.Sleep(ctx, 500*time.Millisecond) {
			return nil, err
		}
	}
}

func (m *member) configure() (*embed.Config, error) {
	dir, config := m.env.Credentials.Dir(), embed.NewConfig()
	config.Dir, config.LogLevel = filepath.Join(dir, "data"), "panic" // Its errors come back from StartEtcd and Err.
	config.ListenClientUrls, config.ListenPeerUrls = nil, nil
	config.AdvertiseClientUrls = []url.URL{{Scheme: "https", Host: m.address}}
	config.MaxTxnOps = 1024 // A set of replicas changes in one transaction, with a few records for each.
	identity := filepath.Join(dir, pki.IdentityFile)
	config.ClientTLSInfo = transport.TLSInfo{CertFile: identity, KeyFile: identity, TrustedCAFile: filepath.Join(dir, pki.CAFile), ClientCertAuth: true}
	config.AutoCompactionMode, config.AutoCompactionRetention, config.QuotaBackendBytes = "periodic", retention.String(), m.quota
	name, peers := m.env.Credentials.Identity.Instance, m.env.Config.EtcdMember.Peers
	if len(peers) <= 1 {
		config.TickMs, config.ElectionMs = 20, 200 // Alone, it only has to elect itself.
	}
	if len(peers) == 0 {
		return config, nil
	}
	if peers[name] == "" {
		return nil, fmt.Errorf("etcd_member.peers does not list %q, the name in this member's certificate", name)
	}
	var members []string
	for other, address := range peers {
		members = append(members, other+"=https://"+address)
	}
	config.Name, config.InitialCluster = name, strings.Join(members, ",")
	host, port, err := net.SplitHostPort(peers[name])
	if err == nil && net.ParseIP(host) == nil {
		host, _, err = net.SplitHostPort(m.address)
	}
	if err != nil {
		return nil, fmt.Errorf("etcd_member.peers: %w", err)
	}
	config.ListenPeerUrls = []url.URL{{Scheme: "https", Host: net.JoinHostPort(cmp.Or(host, "0.0.0.0"), port)}}
	config.AdvertisePeerUrls = []url.URL{{Scheme: "https", Host: peers[name]}}
	// No other service may pass for a member.
	config.PeerTLSInfo = config.ClientTLSInfo
	config.PeerTLSInfo.AllowedCNs = []string{string(pki.Etcd)}
	return config, nil
}

// start returns once the server has joined the others and takes calls.
func (m *member) start(ctx context.Context) error {
	config, err := m.configure()
	if err != nil {
		return err
	}
	roots := m.env.Credentials.Roots()
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", m.address)
	if err != nil {
		return err
	}
	server, err := embed.StartEtcd(config)
	if err != nil {
		return errors.Join(err, listener.Close())
	}
	stopping, watched := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(watched)
		select {
		case <-stopping:
		case err := <-server.Err():
			m.fail(err)
		case <-server.Server.StopNotify():
			m.fail(errors.New("etcd stopped"))
		}
	}()
	// We serve its clients ourselves, since etcd reads its CAs only once.
	clients := v3rpc.Server(server.Server, nil, nil, grpc.Creds(credentials.NewTLS(m.env.Credentials.MeshServer())),
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: config.GRPCKeepAliveMinTime}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: config.GRPCKeepAliveTimeout}))
	m.roots, m.address = roots, listener.Addr().String()
	m.stop = sync.OnceFunc(func() {
		close(stopping)
		<-watched
		timer := time.AfterFunc(drainTimeout, clients.Stop)
		clients.GracefulStop()
		timer.Stop()
		listener.Close()
		server.Close()
	})
	select {
	case <-ctx.Done():
		m.stop()
		return context.Cause(ctx)
	case <-server.Server.ReadyNotify():
	}
	go func() {
		if err := clients.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			m.fail(err)
		}
	}()
	return nil
}

// adoptRoots starts the server afresh if the CAs have changed, which is the only way to have it trust
// those in its peers' certificates. The other members serve meanwhile.
func (m *member) adoptRoots(ctx context.Context, store *state.Store) error {
	if len(m.env.Config.EtcdMember.Peers) == 0 || slices.Equal(m.roots, m.env.Credentials.Roots()) {
		return nil
	}
	return store.Exclusively(ctx, turns, func(context.Context) error {
		slog.Info("rejoining etcd's other members, with the mesh's new list of CAs")
		m.stop()
		err := m.start(ctx)
		if err != nil {
			m.fail(err)
		}
		return err
	})
}
