package halt

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A journal records halt.enforce and halt.lift. It keeps on disk which are open, so that each has its lift
// even after a restart.
type journal struct {
	mirror *Mirror
	events *spool.Spool

	mu    sync.Mutex
	open  map[entry]*meshv1.HaltRecord
	dirty bool
	// stored is what etcd last had, which the mirror may not show yet.
	stored *View
}

type entry struct {
	Scope
	id string
}

func openJournal(mirror *Mirror, events *spool.Spool) (*journal, error) {
	file, err := readFile(journalFile)
	j := &journal{mirror: mirror, stored: NewView(), events: events, open: map[entry]*meshv1.HaltRecord{}}
	for _, r := range file.GetRecords() {
		j.open[entry{Of(r), r.GetHalt().GetId()}] = r
	}
	return j, err
}

func (j *journal) has(scope Scope, r *meshv1.HaltRecord) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.open[entry{scope, r.GetHalt().GetId()}] != nil
}

// append never waits for room: a full spool counts the event in a gap.
func (j *journal) append(kind string, r *meshv1.HaltRecord) error {
	log, err := j.events.Hold(r.GetTenant(), r.GetEngagement())
	if err != nil {
		return err
	}
	defer log.Release()
	log.Append(eventAbout(kind, r))
	return nil
}

func (j *journal) noteEnforced(scope Scope, r *meshv1.HaltRecord) {
	j.mu.Lock()
	defer j.mu.Unlock()
	key := entry{scope, r.GetHalt().GetId()}
	if j.open[key] != nil || j.stored.byName[nameOf(r)].GetLiftTime() != nil {
		return
	}
	narrowed := &meshv1.HaltRecord{Halt: r.GetHalt(), Tenant: scope.Tenant, Engagement: scope.Engagement, Sandbox: scope.Sandbox}
	if j.append("halt.enforce", narrowed) == nil {
		j.open[key], j.dirty = narrowed, true
	}
}

// noteLifts comes before the service goes by what etcd has, so that nothing that a lift lets pass is ahead of
// it in the log.
func (j *journal) noteLifts(ctx context.Context, stored *View) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.stored = stored
	next := NewView(slices.Concat(stored.records, j.mirror.pending())...)
	for key, r := range j.open {
		isIt := func(other *meshv1.HaltRecord) bool { return other.GetHalt().GetId() == key.id }
		if slices.ContainsFunc(next.Covering(key.Scope), isIt) {
			continue
		}
		if !isKill(r) && !j.sealed(ctx, key.Scope) {
			if err := j.append("halt.lift", r); err != nil {
				slog.Error("cannot record the end of a pause", "tenant", key.Tenant, "engagement", key.Engagement, "error", err)
			}
		}
		delete(j.open, key)
		j.dirty = true
	}
}

// sealed reports whether an engagement is known to have closed while it was paused.
func (j *journal) sealed(ctx context.Context, s Scope) bool {
	ctx, cancel := context.WithTimeout(ctx, redialTimeout)
	defer cancel()
	e, _ := j.mirror.store.Engagements.Get(ctx, state.Key{s.Tenant, s.Engagement})
	return engagement.Closed(e)
}

func (j *journal) save() {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.dirty {
		return
	}
	j.dirty = false
	if err := writeFile(journalFile, &meshv1.HaltFile{Records: slices.Collect(maps.Values(j.open))}); err != nil {
		slog.Warn("cannot keep on disk which halts have been recorded; a restart may record them again", "error", err)
	}
}
