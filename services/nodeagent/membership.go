package nodeagent

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
)

const (
	leaseSeconds = 30
	leaveTimeout = 3 * time.Second
)

// A membership is the host's observed state in etcd: that it is up, and which sandboxes have ended.
type membership struct {
	store *state.Store
	node  *meshv1.NodeRecord

	mu      sync.Mutex
	exits   []*meshv1.ExitRecord // At most one for each sandbox that the host had.
	pending chan struct{}
}

func newMembership(store *state.Store, node *meshv1.NodeRecord) *membership {
	return &membership{store: store, node: node, pending: make(chan struct{}, 1)}
}

// report never waits for etcd, so that a host that is cut off still ends its sandboxes on time.
func (m *membership) report(exit *meshv1.ExitRecord) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.exits = append(m.exits, exit)
	wait.Nudge(m.pending)
}

func (m *membership) sendReports(ctx context.Context) {
	m.mu.Lock()
	exits := m.exits
	m.exits = nil
	m.mu.Unlock()
	for i, exit := range exits {
		if err := m.store.Exits.Put(ctx, state.Key{exit.GetTenant(), exit.GetSandbox()}, exit); err != nil {
			m.mu.Lock()
			m.exits = append(m.exits, exits[i:]...)
			m.mu.Unlock()
			return
		}
	}
}

// recover makes what is on the disk and what etcd expects here agree.
func (m *membership) recover(ctx context.Context, sandboxes *sandbox.Set) error {
	err := sandboxes.Recover(func(found *firebreakv1.Sandbox) (bool, error) {
		stored, err := m.store.Sandboxes.Get(ctx, state.Key{found.GetTenant(), found.GetId()})
		if state.IsNotFound(err) {
			return false, nil
		}
		if stored.GetState() == firebreakv1.SandboxState_SANDBOX_STATE_FAILED && found.GetPersistent() {
			m.report(&meshv1.ExitRecord{Tenant: found.GetTenant(), Sandbox: found.GetId(), Rebooted: true})
		}
		return stored.GetState() != firebreakv1.SandboxState_SANDBOX_STATE_DELETING, err
	})
	if err != nil {
		return err
	}
	for entry, err := range m.store.Sandboxes.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		s := entry.Record
		if s.GetNode() == m.node.GetName() && s.GetState() == firebreakv1.SandboxState_SANDBOX_STATE_RUNNING && !sandboxes.Has(s.GetId()) {
			m.report(&meshv1.ExitRecord{Tenant: s.GetTenant(), Sandbox: s.GetId(), Reason: "its host restarted without it", Failed: s.GetPersistent()})
		}
	}
	m.sendReports(ctx)
	return nil
}

func (m *membership) register(ctx context.Context) (*concurrency.Session, error) {
	session, err := concurrency.NewSession(m.store.Client, concurrency.WithTTL(leaseSeconds), concurrency.WithContext(ctx))
	if err != nil {
		return nil, fmt.Errorf("taking a lease: %w", err)
	}
	if err := m.store.Nodes.Put(ctx, state.Key{m.node.GetName()}, m.node, clientv3.WithLease(session.Lease())); err != nil {
		session.Orphan()
		return nil, fmt.Errorf("registering the host: %w", err)
	}
	return session, nil
}

// stay keeps the host registered and sends its reports. When ctx ends it withdraws the host.
func (m *membership) stay(ctx context.Context, session *concurrency.Session) {
	retry := time.NewTicker(time.Second)
	defer retry.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
		case <-m.pending:
		case <-retry.C:
		}
		m.sendReports(ctx)
		select {
		case <-session.Done():
			if renewed, err := m.register(ctx); err == nil {
				slog.Warn("the host's lease had lapsed; it is registered again")
				session = renewed
			}
		default:
		}
	}
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), leaveTimeout)
	defer cancel()
	m.sendReports(leaving)
	_, _ = m.store.Client.Revoke(leaving, session.Lease())
}
