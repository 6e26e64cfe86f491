package listener

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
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
	store *state.Store
	name  string
	// database is the id of the one that it shares, or "".
	database string
	record   *meshv1.ListenerRecord
}

// key has the address of one that shares a database, since copies may share a certificate too.
func (p presence) key() state.Key {
	if p.database == "" {
		return state.Key{p.name}
	}
	return state.Key{p.name, p.database, p.record.GetAddress()}
}

// mayJoin says why it cannot run beside another, which has a key.
func (p presence) mayJoin(key string, other *meshv1.ListenerRecord) error {
	switch parts := strings.Split(key, "/"); {
	case p.database == "" || len(parts) < 3 || parts[1] != p.database:
		return fmt.Errorf("the listener %q is running at %s, and does not share this one's database; stop it, or give both the same storage.postgres", parts[0], other.GetAddress())
	case other.GetDomain() != p.record.GetDomain():
		return fmt.Errorf("the listener %q has %q as its listener.network.domain, and this one has %q; they must be the same", parts[0], other.GetDomain(), p.record.GetDomain())
	}
	return nil
}

// register refuses to join listeners that would have other callbacks and boards.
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
		own := strings.Join(p.key(), "/")
		for other, err := range p.store.Listeners.List(bounded, nil, "") {
			switch {
			case err != nil:
				return err
			case other.Name == own:
			case other.Record.GetAddress() == p.record.GetAddress(): // This one has its place.
				p.store.Listeners.Erase(tx, strings.Split(other.Name, "/"))
			default:
				if err := p.mayJoin(other.Name, other.Record); err != nil {
					return err
				}
			}
		}
		p.store.Listeners.Write(tx, p.key(), p.record, clientv3.WithLease(lease.ID))
		return nil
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
