package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"google.golang.org/protobuf/proto"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const leaveTimeout = 3 * time.Second

// A membership is the host's observed state in etcd: that it is up, and which VMs have ended.
type membership struct {
	store *state.Store
	name  string

	// These two are for the census alone.
	node    *meshv1.NodeRecord
	session *concurrency.Session

	mu      sync.Mutex
	exits   map[string]*meshv1.ExitRecord // By VM.
	pending chan struct{}
}

func newMembership(store *state.Store, node *meshv1.NodeRecord) *membership {
	return &membership{store: store, name: node.GetName(), node: node, exits: map[string]*meshv1.ExitRecord{}, pending: make(chan struct{}, 1)}
}

// report never waits for etcd, so that a host that is cut off still ends its sandboxes on time.
func (m *membership) report(exit *meshv1.ExitRecord) {
	m.mu.Lock()
	defer m.mu.Unlock()
	exit.Node, m.exits[exit.GetVm()] = m.name, exit
	wait.Nudge(m.pending)
}

func (m *membership) sendReports(ctx context.Context) error {
	m.mu.Lock()
	exits := maps.Clone(m.exits)
	m.mu.Unlock()
	for vm, exit := range exits {
		if err := m.store.Exits.Put(ctx, state.Key{exit.GetTenant(), vm}, exit); err != nil {
			return err
		}
		m.mu.Lock()
		if m.exits[vm] == exit {
			delete(m.exits, vm)
		}
		m.mu.Unlock()
	}
	return nil
}

func (m *membership) reporting(vm string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.exits[vm] != nil
}

// register makes sure that etcd lists the host as up, and as it is.
func (m *membership) register(ctx context.Context, diskFull, diskLow bool) error {
	key := state.Key{m.name}
	listed, err := m.store.Nodes.Get(ctx, key)
	if err != nil && !state.IsNotFound(err) {
		return err
	}
	m.node.DiskFull, m.node.DiskLow = diskFull, diskLow
	if m.session != nil && m.session.Ctx().Err() == nil && proto.Equal(listed, m.node) {
		return nil
	}
	// A quarter of the time after which it would be lost, so that little is placed on a dead host.
	seconds := min(max(int(m.node.GetLostAfter().AsDuration().Seconds())/4, 3), 15)
	granting, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	lease, err := m.store.Client.Grant(granting, int64(seconds))
	if err != nil {
		return fmt.Errorf("taking a lease: %w", err)
	}
	session, err := concurrency.NewSession(m.store.Client, concurrency.WithLease(lease.ID))
	if err != nil {
		return fmt.Errorf("keeping a lease: %w", err)
	}
	err = m.store.Transact(ctx, func(tx *state.Tx) error {
		host, err := m.store.Hosts.Read(tx, key)
		if err != nil && !state.IsNotFound(err) {
			return err
		}
		if host.GetRemoved() {
			return errors.New("it has been removed from the cluster, and must join again")
		}
		m.store.Hosts.Write(tx, key, &meshv1.HostRecord{Node: m.node, Cordoned: host.GetCordoned()})
		m.store.Nodes.Write(tx, key, m.node, clientv3.WithLease(lease.ID))
		return nil
	})
	if err != nil {
		session.Orphan()
		return fmt.Errorf("registering the host: %w", err)
	}
	if m.session != nil {
		m.session.Orphan()
	}
	m.session = session
	return nil
}

// leave sends the last reports, and withdraws the host.
func (m *membership) leave(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
	defer cancel()
	_ = m.sendReports(ctx)
	if m.session != nil {
		m.session.Orphan()
		_, _ = m.store.Client.Revoke(ctx, m.session.Lease())
	}
}
