package halt

import (
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A journal records halt.enforce and halt.lift. It keeps on disk which are open, so that each has its lift
// even after a restart.
type journal struct {
	store  *state.Store
	events *spool.Spool

	mu    sync.Mutex
	open  map[entry]*meshv1.HaltRecord
	dirty bool
}

type entry struct {
	Scope
	id string
}

func openJournal(store *state.Store, events *spool.Spool) (*journal, error) {
	file, err := readFile(journalFile)
	j := &journal{store: store, events: events, open: map[entry]*meshv1.HaltRecord{}}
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
func (j *journal) append(kind string, r *meshv1.HaltRecord, at time.Time) error {
	log, err := j.events.Hold(r.GetTenant(), r.GetEngagement())
	if err != nil {
		return err
	}
	defer log.Release()
	e := eventAbout(kind, r)
	e.Time = timestamppb.New(at)
	log.Append(e)
	return nil
}

func (j *journal) noteEnforced(m *Mirror, scope Scope, r *meshv1.HaltRecord) {
	now := time.Now()
	j.mu.Lock()
	defer j.mu.Unlock()
	key := entry{scope, r.GetHalt().GetId()}
	if current := m.View().byName[nameOf(r)]; j.open[key] != nil || current == nil || current.GetLiftTime() != nil {
		return
	}
	narrowed := &meshv1.HaltRecord{Halt: r.GetHalt(), Tenant: scope.Tenant, Engagement: scope.Engagement, Sandbox: scope.Sandbox}
	if j.append("halt.enforce", narrowed, now) == nil {
		j.open[key], j.dirty = narrowed, true
	}
}

func (j *journal) noteLifts(ctx context.Context, m *Mirror) {
	j.mu.Lock()
	defer j.mu.Unlock()
	view := m.View()
	for key, r := range j.open {
		if slices.ContainsFunc(view.Covering(key.Scope), func(other *meshv1.HaltRecord) bool { return other.GetHalt().GetId() == key.id }) {
			continue
		}
		if at, lifted := view.liftSeen[key.id]; lifted && !j.sealed(ctx, key.Scope) && j.append("halt.lift", r, at) != nil {
			continue
		}
		delete(j.open, key)
		j.dirty = true
	}
}

// sealed reports whether an engagement is known to have closed while it was paused.
func (j *journal) sealed(ctx context.Context, s Scope) bool {
	ctx, cancel := context.WithTimeout(ctx, redialTimeout)
	defer cancel()
	e, _ := j.store.Engagements.Get(ctx, state.Key{s.Tenant, s.Engagement})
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
