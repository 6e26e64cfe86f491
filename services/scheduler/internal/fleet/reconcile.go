package fleet

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/errgroup"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	leaderLeaseSeconds = 5
	sweepInterval      = 2 * time.Second
	// ttlGrace lets a host, which enforces TTLs by itself, go first.
	ttlGrace = 2 * time.Second
	// takeOverAfter lets the scheduler that began something finish it.
	takeOverAfter = 5 * time.Second
	maxRepairs    = 256
	// engagementsRefresh is how often they are read though no change was signalled.
	engagementsRefresh = time.Minute
	// tidyInterval is how often expired tokens are looked for.
	tidyInterval = time.Minute
	// expiredLife is how long a token that has expired is kept, so that its user can be told so.
	expiredLife = 24 * time.Hour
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
	defer f.revoke(ctx, session)
	term, end := context.WithCancel(session.Ctx())
	var tending sync.WaitGroup
	defer tending.Wait()
	defer end()
	if err := concurrency.NewElection(session, state.ReconcilerElection).Campaign(term, f.Name); err != nil {
		return err
	}

	slog.Info("elected to reconcile")
	tending.Go(func() { f.tendReplicas(term) })
	tending.Go(func() { f.tendDurable(term) })
	tending.Go(func() { f.measure(term) })
	r := &reconciler{Fleet: f, engagements: f.Store.Engagements.Changes(term, nil)}
	r.repairs.SetLimit(maxRepairs)
	r.starts.SetLimit(maxRepairs)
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
			if err := r.sweep(term); err != nil {
				return err
			}
		}
	}
}

// revoke ends a lease at once if etcd answers, even after ctx has ended.
func (f *Fleet) revoke(ctx context.Context, session *concurrency.Session) {
	session.Orphan()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Second)
	defer cancel()
	_, _ = f.Store.Client.Revoke(ctx, session.Lease())
}

const starting = "starting"

// A reconciler is one term of the leader's. What it remembers starts afresh with each, so an outage
// of etcd is never counted against a host.
type reconciler struct {
	*Fleet
	// repairs outlast the term if need be, as a client's request would.
	// starts are apart, so that a wide fork does not hold up the rest.
	repairs, starts errgroup.Group
	// since and seen are when each thing was first found amiss: by the sweep before, and by this one.
	since, seen map[string]time.Time

	engagements <-chan struct{}
	nextClose   time.Time
	nextTidy    time.Time
	meter       meter
}

// repair does something in the background, once what it is about has been amiss for the given time.
// If that fails, or there is no room for it, a later sweep tries again.
func (r *reconciler) repair(ctx context.Context, id, what string, after time.Duration, do func(context.Context) error) {
	key := id + " " + what
	if r.seen[key] = cmp.Or(r.since[key], time.Now()); time.Since(r.seen[key]) < after || r.isBusy(id) {
		return
	}
	ctx, done := r.work(ctx, id)
	group := &r.repairs
	if what == starting {
		group = &r.starts
	}
	if !group.TryGo(func() error {
		defer done()
		if err := do(ctx); err != nil {
			slog.Debug("not repaired", "id", id, "what", what, "error", err)
		}
		return nil
	}) {
		done()
	}
}

func (r *reconciler) sweep(ctx context.Context) error {
	r.since, r.seen = r.seen, map[string]time.Time{}
	for _, sweep := range []func(context.Context) error{r.sweepHosts, r.sweepSandboxes, r.sweepSnapshots, r.sweepSets, r.sweepEngagements, r.sweepTenants} {
		if err := sweep(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *reconciler) sweepHosts(ctx context.Context) error {
	hosts, err := r.Store.Hosts.All(ctx, nil)
	if err != nil {
		return err
	}
	up, err := r.Store.Nodes.Names(ctx, nil)
	if err != nil {
		return err
	}
	for _, host := range hosts {
		// One that has joined and never run has no time of its own, and nothing to lose.
		if node := host.GetNode(); !up[node.GetName()] && node.GetLostAfter() != nil {
			// A host that was back between two sweeps has registered again, and so has another record.
			revision, err := r.Store.Hosts.Revision(ctx, state.Key{node.GetName()})
			if err != nil {
				return err
			}
			after := node.GetLostAfter().AsDuration()
			if host.GetLost() {
				after = 0
			}
			r.repair(ctx, "host/"+node.GetName(), fmt.Sprint("down ", revision), after, func(ctx context.Context) error { return r.markLost(ctx, node.GetName()) })
		}
	}
	return nil
}

func (r *reconciler) sweepSandboxes(ctx context.Context) error {
	up, err := r.Store.Nodes.Names(ctx, nil)
	if err != nil {
		return err
	}
	halts, err := r.Halts.Confirmed(ctx)
	if err != nil {
		return err
	}
	all, err := r.Store.Sandboxes.Survey(ctx)
	if err != nil {
		return err
	}
	var branched []*firebreakv1.Sandbox
	for _, s := range all {
		if s.GetReplica() != "" || s.GetBranch() != MainBranch {
			branched = append(branched, s)
		}
		// A host that is up keeps its TTLs, and may know of a pause that etcd has not taken yet.
		if s.GetState() == running && up[s.GetNode()] {
			continue
		}
		if reason := overdue(s, time.Now().Add(-halts.Idle(halt.OfSandbox(s), s.GetCreateTime().AsTime(), time.Now()))); reason != "" {
			r.repair(ctx, s.GetId(), "overdue", 0, func(ctx context.Context) error { return r.Remove(ctx, s, reason) })
		} else if outlivesKill(halts, s) {
			r.repair(ctx, s.GetId(), "killed", 0, func(ctx context.Context) error { return r.finishKill(ctx, keyOf(s)) })
		} else if s.GetState() == creating || s.GetState() == restoring {
			r.repair(ctx, s.GetId(), starting, takeOverAfter, func(ctx context.Context) error {
				_, err := r.settle(ctx, keyOf(s), nil)
				return err
			})
		}
	}
	r.meter.count(ctx, r.Store, all, time.Now())
	return r.sweepBranches(ctx, branched)
}

// overdue says why a sandbox should be gone by now, or returns "".
func overdue(s *firebreakv1.Sandbox, now time.Time) string {
	switch {
	case s.GetState() == deleting:
		return cmp.Or(s.GetStateReason(), "it was deleted")
	case s.GetState() != creating && !s.GetPersistent() && now.Sub(s.GetExpireTime().AsTime()) > ttlGrace:
		return "its TTL passed"
	}
	return ""
}

func (r *reconciler) sweepSnapshots(ctx context.Context) error {
	for entry, err := range r.Store.Snapshots.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		about, purpose := entry.Record.GetSnapshot(), entry.Record.GetPurpose()
		key := snapshotKey(about)
		switch {
		case entry.Record.GetSet() != "":
		case purpose == meshv1.Purpose_PURPOSE_FORK: // Its children have it taken.
			r.repair(ctx, about.GetId(), "unused", takeOverAfter, func(ctx context.Context) error { return r.dropIfUnused(ctx, key) })
		case about.GetState() == taking:
			r.repair(ctx, about.GetId(), "taking", takeOverAfter, func(ctx context.Context) error {
				if gone, _ := r.isLost(ctx, about.GetNodes()[0]); gone && purpose == meshv1.Purpose_PURPOSE_KEEP {
					return r.DeleteSnapshot(ctx, key, "")
				}
				_, err := r.takeSnapshot(ctx, key)
				return err
			})
		case purpose == meshv1.Purpose_PURPOSE_MOVE:
			r.repair(ctx, about.GetSandbox(), "moving", takeOverAfter, func(ctx context.Context) error {
				_, err := r.finishMove(ctx, state.Key{about.GetTenant(), about.GetSandbox()})
				return err
			})
		}
	}
	return nil
}

// sweepEngagements reads them only when one has changed or is due, since they can be large.
func (r *reconciler) sweepEngagements(ctx context.Context) error {
	select {
	case <-r.engagements:
	default:
		if time.Now().Before(r.nextClose) {
			return nil
		}
	}
	next, gone := time.Now().Add(engagementsRefresh), map[halt.Scope]bool{}
	for entry, err := range r.Store.Engagements.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		e := entry.Record
		if e.GetState() == closed {
			gone[halt.Scope{Tenant: e.GetTenant(), Engagement: e.GetName()}] = true
			continue
		}
		due, after := r.closeTime(e), time.Duration(0)
		if e.GetState() == closing {
			due, after = time.Now(), takeOverAfter
		}
		if due.Before(next) {
			next = due
		}
		if !time.Now().Before(due) {
			r.repair(ctx, entry.Name, "closing", after, func(ctx context.Context) error {
				_, err := r.Close(ctx, state.Key{e.GetTenant(), e.GetName()}, "")
				return err
			})
		}
	}
	_ = r.forgetHalts(ctx, gone) // Or else the next time.
	r.nextClose = next
	return nil
}

// sweepBranches is given the VMs that are replicas or outside main. It removes those that have no place
// in their branches, and the branches that have no sandbox.
func (r *reconciler) sweepBranches(ctx context.Context, vms []*firebreakv1.Sandbox) error {
	branches, err := r.branches(ctx)
	if err != nil {
		return err
	}
	kept := map[string]bool{}
	for _, s := range vms {
		name := strings.Join(branchOf(s), "/")
		kept[name] = kept[name] || keepsBranch(s)
		if reason := stray(s, branches[name]); reason != "" {
			r.repair(ctx, s.GetId(), "stray", sweepInterval/2, func(ctx context.Context) error { return r.Remove(ctx, s, reason) })
		}
	}
	for name, branch := range branches {
		if key := branchKey(branch); !kept[name] && key[2] != MainBranch {
			r.repair(ctx, key[2], "empty", 0, func(ctx context.Context) error { return r.dropBranch(ctx, key, true, "") })
		}
	}
	return nil
}

func (r *reconciler) sweepSets(ctx context.Context) error {
	for entry, err := range r.Store.Sets.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		switch key := setKey(entry.Record); {
		case entry.Record.GetFork(): // Its children have it taken.
			r.repair(ctx, key[2], "unused", takeOverAfter, func(ctx context.Context) error { return r.deleteSet(ctx, key, "") })
		case entry.Record.GetSnapshot().GetState() == taking:
			r.repair(ctx, key[2], "taking", takeOverAfter, func(ctx context.Context) error {
				_, err := r.settleSet(ctx, key)
				return err
			})
		}
	}
	return nil
}

func (r *reconciler) sweepTenants(ctx context.Context) error {
	tenants, err := r.Store.Tenants.All(ctx, nil)
	for _, tenant := range tenants {
		if name := tenant.GetName(); tenant.GetPurging() {
			r.repair(ctx, "tenant/"+name, "purging", takeOverAfter, func(ctx context.Context) error { return r.finishPurge(ctx, name, "purge") })
		}
	}
	if time.Now().After(r.nextTidy) {
		r.nextTidy = time.Now().Add(tidyInterval)
		r.repair(ctx, "tokens", "expired", 0, r.dropExpiredTokens)
	}
	return err
}

func (f *Fleet) dropExpiredTokens(ctx context.Context) error {
	for entry, err := range f.Store.Tokens.List(ctx, nil, "") {
		if t := entry.Record.GetToken(); err == nil && t.GetExpireTime() != nil && time.Since(t.GetExpireTime().AsTime()) > expiredLife {
			err = state.IgnoreNotFound(f.Store.Tokens.Delete(ctx, state.Key{t.GetTenant(), t.GetId()}))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
