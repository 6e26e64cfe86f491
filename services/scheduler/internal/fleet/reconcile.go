package fleet

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/errgroup"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	leaderLeaseSeconds = 5
	sweepInterval      = 2 * time.Second
	// ttlGrace lets a host, which enforces TTLs by itself, go first.
	ttlGrace = 2 * time.Second
)

// Reconcile stands for election until ctx ends, and reconciles whenever it is the leader. Every step
// is safe to repeat, so it does no harm if two leaders overlap.
func (f *Fleet) Reconcile(ctx context.Context) {
	for {
		if err := f.lead(ctx); err != nil && ctx.Err() == nil {
			slog.Warn("not reconciling", "error", err)
		}
		if !wait.Sleep(ctx, time.Second) {
			return
		}
	}
}

func (f *Fleet) lead(ctx context.Context) error {
	session, err := concurrency.NewSession(f.Store.Client, concurrency.WithTTL(leaderLeaseSeconds), concurrency.WithContext(ctx))
	if err != nil {
		return err
	}
	defer func() {
		session.Orphan()
		resigning, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
		defer cancel()
		_, _ = f.Store.Client.Revoke(resigning, session.Lease())
	}()
	term := session.Ctx()
	if err := concurrency.NewElection(session, state.ReconcilerElection).Campaign(term, f.Credentials.Identity.Instance); err != nil {
		return err
	}

	exits := f.Store.Exits.Changes(term, nil)
	sweeps := time.NewTicker(sweepInterval)
	defer sweeps.Stop()
	for {
		if err := f.ApplyExits(term); err != nil {
			return err
		}
		select {
		case <-term.Done():
			return term.Err()
		case <-exits:
		case <-sweeps.C:
			if err := f.sweep(term); err != nil {
				return err
			}
		}
	}
}

// ApplyExits takes in what hosts have reported.
func (f *Fleet) ApplyExits(ctx context.Context) error {
	for entry, err := range f.Store.Exits.List(ctx, nil, "") {
		if err == nil {
			err = f.applyExit(ctx, entry.Record)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (f *Fleet) sweep(ctx context.Context) error {
	var removals errgroup.Group
	removals.SetLimit(16)
	defer removals.Wait() //nolint:errcheck // They return nil.
	for entry, err := range f.Store.Sandboxes.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		if reason := overdue(entry.Record, time.Now()); reason != "" {
			removals.Go(func() error {
				// A host that is down is tried again at the next sweep.
				_ = f.Remove(ctx, entry.Record, reason)
				return nil
			})
		}
	}
	return nil
}

// overdue says why a sandbox should be gone by now, or returns "".
func overdue(s *firebreakv1.Sandbox, now time.Time) string {
	switch {
	case s.GetState() == deleting:
		return cmp.Or(s.GetStateReason(), "it was deleted")
	case s.GetState() == creating:
		if now.Sub(s.GetCreateTime().AsTime()) > startTimeout {
			return "it did not start"
		}
	case !s.GetPersistent() && now.Sub(s.GetExpireTime().AsTime()) > ttlGrace:
		return "its TTL passed"
	}
	return ""
}
