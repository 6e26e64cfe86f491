// Package remit keeps each engagement within what the platform allows it: its tenant's networks, the forbidden
// rules, and the versions that have been approved. It writes every version of an open engagement, with the
// networks and rules of that moment, so a version's number always means the same terms.
//
// A change of the platform's is stored with a mark, which stays until every engagement has it. Any scheduler
// finishes what a crash interrupts. A Keeper is safe for concurrent use.
package remit

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// everyTenant is the mark of a change to the forbidden rules.
	everyTenant = "*"
	// confirmTimeout is how long hosts have to confirm a change, for all of its engagements together.
	confirmTimeout = 10 * time.Second
	tendInterval   = 5 * time.Second
	// maxAtOnce is how many engagements are changed at a time.
	maxAtOnce = 16
)

// Hosts are the fleet, or in tests a fake of it.
type Hosts interface {
	Record(ctx context.Context, tenant, engagement string, e *firebreakv1.Event) error
	Flush(ctx context.Context, tenant, engagement string) error
	FreeTemplates(ctx context.Context, tenant string, replicas []*firebreakv1.ReplicaSpec) error
}

// A Keeper's errors are gRPC statuses.
type Keeper struct {
	Store *state.Store
	Hosts Hosts
}

// readNetworks has the transaction depend on none being added, changed or deleted.
func (k Keeper) readNetworks(tx *state.Tx, tenant string) ([]*firebreakv1.Network, error) {
	networks, err := k.Store.Networks.ReadAll(tx, state.Key{tenant})
	for i := 0; i < len(networks) && err == nil; i++ {
		// ReadAll alone would miss a deletion.
		if _, err = k.Store.Networks.Read(tx, state.Key{tenant, networks[i].GetName()}); state.IsNotFound(err) {
			return k.readNetworks(tx, tenant)
		}
	}
	return networks, err
}

// stamp has the transaction depend on what it writes into a version.
func (k Keeper) stamp(tx *state.Tx, e *firebreakv1.Engagement) error {
	networks, err := k.readNetworks(tx, e.GetTenant())
	if err != nil {
		return err
	}
	rules, err := k.Store.Platform.Read(tx, state.RulesKey)
	if state.IgnoreNotFound(err) != nil {
		return err
	}
	if err := engagement.Stamp(e, networks, rules); err != nil {
		return status.Errorf(codes.DataLoss, "the engagement %q cannot be held against the platform's networks and rules", e.GetName())
	}
	return nil
}

// restamp makes a new version of an open engagement, and returns it, unless that would be the same.
func (k Keeper) restamp(ctx context.Context, key state.Key) (next *firebreakv1.Engagement, err error) {
	err = k.Store.Transact(ctx, func(tx *state.Tx) error {
		next = nil
		stored, err := k.Store.Engagements.Read(tx, key)
		if err != nil || engagement.Closed(stored) {
			return state.IgnoreNotFound(err)
		}
		e := proto.CloneOf(stored)
		if err := k.stamp(tx, e); err != nil || proto.Equal(e, stored) {
			return err
		}
		e.PolicyVersion++
		next = e
		k.Store.Engagements.Write(tx, key, e)
		return nil
	})
	return next, err
}

// settle brings a change to the engagements of a tenant, or of everyTenant. One that fails does not hold up the rest.
func (k Keeper) settle(ctx context.Context, tenant, actor string) (*firebreakv1.Spread, error) {
	mark, prefix, reason := state.Key{tenant}, state.Key{tenant}, "the platform changed the tenant's networks"
	if tenant == everyTenant {
		prefix, reason = nil, "the platform changed its forbidden rules"
	}
	// Read before the list. An engagement that is not on that was made later, with the change.
	marked, err := k.Store.Unsettled.Revision(ctx, mark)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	var changed []state.Key
	var work errgroup.Group
	work.SetLimit(maxAtOnce)
	for entry, err := range k.Store.Engagements.List(ctx, prefix, "") {
		work.Go(func() error {
			if err != nil || engagement.Closed(entry.Record) {
				return err
			}
			key := state.Key{entry.Record.GetTenant(), entry.Record.GetName()}
			e, err := k.restamp(ctx, key)
			if err != nil || e == nil {
				return err
			}
			mu.Lock()
			changed = append(changed, key)
			mu.Unlock()
			// No flow is judged by it before a proxy has put it on disk too.
			event, err := versionEvent("engagement.update", e, actor, reason)
			if err != nil {
				return err
			}
			return k.Hosts.Record(ctx, key[0], key[1], event)
		})
	}
	if err = work.Wait(); err == nil {
		err = k.unmark(ctx, mark, marked)
	}
	return &firebreakv1.Spread{Engagements: uint32(len(changed)), Unconfirmed: k.confirm(ctx, changed)}, err
}

// unmark leaves the mark of a later change.
func (k Keeper) unmark(ctx context.Context, mark state.Key, marked int64) error {
	return k.Store.Transact(ctx, func(tx *state.Tx) error {
		if _, err := k.Store.Unsettled.Read(tx, mark); err != nil {
			return state.IgnoreNotFound(err)
		}
		now, err := k.Store.Unsettled.Revision(ctx, mark)
		if now == marked {
			k.Store.Unsettled.Erase(tx, mark)
		}
		return err
	})
}

// confirm waits for the hosts to enforce some engagements' versions, and returns for how many they have not.
func (k Keeper) confirm(ctx context.Context, keys []state.Key) uint32 {
	ctx, cancel := context.WithTimeout(ctx, confirmTimeout)
	defer cancel()
	var unconfirmed atomic.Uint32
	var work errgroup.Group
	work.SetLimit(maxAtOnce)
	for _, key := range keys {
		work.Go(func() error {
			if k.Hosts.Flush(ctx, key[0], key[1]) != nil {
				unconfirmed.Add(1)
			}
			return nil
		})
	}
	_ = work.Wait() // None fails.
	return unconfirmed.Load()
}

// spread is settle for a change that a client has just made.
func (k Keeper) spread(ctx context.Context, tenant, actor string) (*firebreakv1.Spread, error) {
	spread, err := k.settle(context.WithoutCancel(ctx), tenant, actor)
	if err != nil {
		return nil, status.Errorf(codes.Unavailable, "the change is stored, and will reach the remaining engagements by itself: %s", status.Convert(err).Message())
	}
	return spread, nil
}

// Tend finishes the changes that were interrupted, and drops the proposals of closed engagements, until ctx ends.
// Every step is safe to repeat, so each scheduler runs it.
func (k Keeper) Tend(ctx context.Context) {
	var marks map[string]int64
	for round := 0; wait.Sleep(ctx, tendInterval); round++ {
		var err error
		if marks, err = k.finish(ctx, marks); round%12 == 0 {
			err = errors.Join(err, k.Sweep(ctx, nil))
		}
		if err != nil && ctx.Err() == nil {
			slog.Warn("a change of the platform's has not reached every engagement yet", "error", err)
		}
	}
}

// finish settles the marks that have not changed since the last time, which lets the scheduler that made one go first.
func (k Keeper) finish(ctx context.Context, last map[string]int64) (marks map[string]int64, err error) {
	marks, err = k.Store.Unsettled.Revisions(ctx, nil)
	for tenant, revision := range marks {
		if last[tenant] == revision {
			if _, failed := k.settle(ctx, tenant, ""); failed != nil {
				err = errors.Join(err, fmt.Errorf("tenant %s: %w", tenant, failed))
			}
		}
	}
	return marks, err
}

func versionEvent(kind string, e *firebreakv1.Engagement, actor, reason string) (*firebreakv1.Event, error) {
	event, err := engagement.Event(kind, e)
	if err == nil {
		event.Actor, event.Reason = actor, reason
	}
	return event, err
}
