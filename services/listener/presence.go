package listener

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const leaseSeconds = 10

// A presence is the record by which others find the listener. It lasts as long as its lease.
type presence struct {
	store  *state.Store
	name   string
	record *meshv1.ListenerRecord
}

// register refuses to be a second listener, since each has its own callbacks and board.
func (p presence) register(ctx context.Context) (*concurrency.Session, error) {
	bounded, cancel := context.WithTimeout(ctx, leaseSeconds*time.Second)
	defer cancel()
	lease, err := p.store.Client.Grant(bounded, leaseSeconds)
	if err != nil {
		return nil, fmt.Errorf("etcd: %w", err)
	}
	err = p.store.Transact(bounded, func(tx *state.Tx) error {
		if _, err := p.store.Listeners.ReadAll(tx, nil); err != nil {
			return err
		}
		names, err := p.store.Listeners.Names(bounded, nil)
		for name := range names {
			if name != p.name {
				return fmt.Errorf("the listener %q is running, and a cluster has only one", name)
			}
		}
		p.store.Listeners.Write(tx, state.Key{p.name}, p.record, clientv3.WithLease(lease.ID))
		return err
	})
	if err != nil {
		return nil, err
	}
	return concurrency.NewSession(p.store.Client, concurrency.WithLease(lease.ID))
}

// keep registers again whenever the lease is lost, and withdraws the record when ctx ends.
func (p presence) keep(ctx context.Context, session *concurrency.Session) {
	for {
		select {
		case <-ctx.Done():
			session.Orphan()
			bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
			_, _ = p.store.Client.Revoke(bounded, session.Lease()) // Or else it runs out.
			cancel()
			return
		case <-session.Done():
		}
		if next, err := p.register(ctx); err == nil {
			session = next
		} else if wait.Sleep(ctx, time.Second) {
			slog.Warn("cannot say where the listener is", "error", err)
		}
	}
}
