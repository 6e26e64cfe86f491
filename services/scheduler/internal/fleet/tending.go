package fleet

import (
	"context"
	"log/slog"
	"maps"
	"strings"
	"time"

	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// tendingRest keeps a burst of changes from costing a sweep each.
	tendingRest = 20 * time.Millisecond
	// After a try at placing a branch's replicas, or at "initial", the next waits for this long, and
	// then for twice as long each time.
	placingPause, initialPause, longestPause = 250 * time.Millisecond, 5 * time.Second, 30 * time.Second
)

// A tender is the part of the leader that looks after replicas. Nobody calls to have them started, so
// it does not wait for a sweep.
type tender struct {
	reconciler
	// declared has each engagement's replicas, by "tenant/name", since reading one can be slow.
	declared map[string]declaration
	// backoffs are for what the last sweep found still to be done, by the id of its repair.
	backoffs map[string]backoff
}

// A backoff spaces the tries at something, for as long as its engagement is at one revision.
type backoff struct {
	revision int64
	pause    time.Duration
	until    time.Time
}

// next reports whether to try now. The pause counts from when a try was last seen to be under way.
func (b backoff) next(now time.Time, revision int64, first time.Duration, underWay bool) (_ backoff, due bool) {
	if b.revision != revision {
		b = backoff{revision: revision}
	}
	if due = !underWay && !now.Before(b.until); due {
		b.pause = min(max(2*b.pause, first), longestPause)
	}
	if due || underWay {
		b.until = now.Add(b.pause)
	}
	return b, due
}

type declaration struct {
	revision int64
	closed   bool
	replicas sums
}

// tendReplicas runs until the term ends.
func (f *Fleet) tendReplicas(term context.Context) {
	t := &tender{reconciler: reconciler{Fleet: f}, declared: map[string]declaration{}}
	t.repairs.SetLimit(maxRepairs)
	engagements, branches := f.Store.Engagements.Changes(term, nil), f.Store.Branches.Changes(term, nil)
	for wait.Sleep(term, tendingRest) {
		if err := t.sweep(term); err != nil && term.Err() == nil {
			slog.Warn("not tending replicas", "error", err)
		}
		select {
		case <-term.Done():
		case <-engagements:
		case <-branches:
		case <-time.After(sweepInterval):
		}
	}
}

func (t *tender) sweep(ctx context.Context) error {
	t.since, t.seen = t.seen, map[string]time.Time{}
	if err := t.readDeclarations(ctx); err != nil {
		return err
	}
	branches, err := t.branches(ctx)
	if err != nil {
		return err
	}
	for name, d := range t.declared {
		if main := name + "/" + MainBranch; branches[main] == nil && len(d.replicas) > 0 {
			branches[main] = nil
		}
	}
	backoffs := map[string]backoff{}
	retry := func(id, what string, d declaration, first time.Duration, do func(context.Context) error) {
		b, due := t.backoffs[id].next(time.Now(), d.revision, first, t.isBusy(id))
		if backoffs[id] = b; due {
			t.repair(ctx, id, what, 0, do)
		}
	}
	for name, branch := range branches {
		key := state.Key(strings.Split(name, "/"))
		switch d, known := t.declared[key[0]+"/"+key[1]]; {
		case !known || d.closed || t.Halts.View().On(halt.Scope{Tenant: key[0], Engagement: key[1]}) != nil:
		case branch.GetRestore() != nil:
			id := branch.GetRestore().GetId()
			t.repair(ctx, id, "restoring", takeOverAfter, func(ctx context.Context) error { return t.settleRestore(ctx, key, id) })
		case needsTending(d.replicas, branch):
			retry(name, "tending", d, placingPause, func(ctx context.Context) error {
				made, err := t.tend(ctx, key)
				for _, id := range made {
					go t.settle(ctx, state.Key{key[0], id}, nil) //nolint:errcheck // It ends with the scheduler, and its branch is told of a failure.
				}
				return err
			})
		case initialIsDue(branch):
			retry(name+"/"+initialName, "due", d, initialPause, func(ctx context.Context) error { return t.takeInitial(ctx, key) })
		}
	}
	t.backoffs = backoffs
	return nil
}

func (t *tender) readDeclarations(ctx context.Context) error {
	revisions, err := t.Store.Engagements.Revisions(ctx, nil)
	if err != nil {
		return err
	}
	maps.DeleteFunc(t.declared, func(name string, d declaration) bool { return revisions[name] != d.revision })
	for name, revision := range revisions {
		if _, known := t.declared[name]; known {
			continue
		}
		e, err := t.Store.Engagements.Get(ctx, strings.Split(name, "/"))
		if state.IgnoreNotFound(err) != nil {
			return err
		}
		d := declaration{revision: revision, closed: engagement.Closed(e)}
		if !d.closed {
			d.replicas = sumsOf(e)
		}
		t.declared[name] = d
	}
	return nil
}
