package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/blob"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

// A removal has four steps, each on disk before the next, and each safe to repeat: note where its record
// will be, append the record, mark the bodies as removed, and delete the blobs that had them. So no body is ever absent without
// a signed record, and whoever finds the note can finish.

// notes are the cursors, of the engagement's first log, that have the id from which to look for records
// in each of the two. They are 0 when nothing is under way.
var notes = map[bool]string{false: "removing", true: "removing-late"}

func (a *Archive) remove(ctx context.Context, log LogName, record *firebreakv1.Event) error {
	for late, name := range notes {
		head, err := a.store.Head(ctx, log.part(late))
		if err == nil {
			err = a.store.SetCursor(ctx, log, name, head.Size+1)
		}
		if err != nil {
			return err
		}
	}
	ctx = context.WithoutCancel(ctx) // What the log says is removed must not wait for the next caller.
	if err := a.record(ctx, log, record); err != nil {
		return err
	}
	fault.Point("redaction.recorded")
	return a.carryOut(ctx, log)
}

// Recover finishes the removals that a crash or an outage has interrupted, in the logs that this monitor writes.
func (a *Archive) Recover(ctx context.Context) error {
	var logs []LogName
	var log LogName
	err := each(ctx, a.store.db.Reader, "SELECT DISTINCT tenant, engagement FROM cursors JOIN logs ON logs.id = log WHERE name IN (?, ?) AND cursors.id > 0",
		[]any{notes[false], notes[true]}, []any{&log.Tenant, &log.Engagement}, func() { logs = append(logs, log) })
	errs := []error{err}
	for _, log := range logs {
		if a.store.Held(log) == nil {
			continue
		}
		if done, err := a.begin(ctx, log); err != nil {
			errs = append(errs, fmt.Errorf("%s/%s: %w", log.Tenant, log.Engagement, err))
		} else {
			done()
		}
	}
	return errors.Join(errs...)
}

// carryOut does what the records after the notes say. It needs the engagement's turn.
func (a *Archive) carryOut(ctx context.Context, log LogName) error {
	s := a.store
	for late, name := range notes {
		from, err := s.Cursor(ctx, log, name)
		if err != nil {
			return err
		} else if from == 0 {
			continue
		}
		head, err := s.Head(ctx, log.part(late))
		if err != nil {
			return err
		}
		for r, err := range s.rows(ctx, log.part(late), Span{from, head.Size}) {
			if err == nil && bundle.IsRedaction(r.event) {
				err = s.erase(ctx, log, r.event.GetRedaction(), bundle.Ref{Late: late, ID: r.event.GetId()})
			}
			if err != nil {
				s.mayHaveStrays(log)
				return err
			}
		}
		if err := s.sweep(ctx, log); err != nil {
			return err
		}
		if err := s.SetCursor(ctx, log, name, 0); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) erase(ctx context.Context, log LogName, detail *firebreakv1.RedactionDetail, by bundle.Ref) error {
	log = log.part(detail.GetLate())
	goes := func(e *firebreakv1.Event, body *firebreakv1.Body) bool {
		return slices.ContainsFunc(detail.GetSpans(), func(span *firebreakv1.RedactedSpan) bool { return bundle.SpanCovers(span, e, body) })
	}
	var last uint64
	for _, span := range detail.GetSpans() {
		for r, err := range s.withBodies(log, Span{span.GetFirst(), span.GetLast()}).rows(ctx) {
			var at layout
			if err == nil {
				at, err = layoutOf(r.event, r.places)
			}
			if err == nil && at.blob.first != last && at.size() > 0 {
				last, err = at.blob.first, s.rewrite(ctx, log, at.blob.first, goes, by)
			}
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// rewrite replaces the blob that starts at an event with one that has only what stays. What two bodies share stays while either does.
func (s *Store) rewrite(ctx context.Context, log LogName, first uint64, goes func(*firebreakv1.Event, *firebreakv1.Body) bool, by bundle.Ref) error {
	var old blobID
	var freed, kept int64
	layouts := map[uint64]layout{}
	for r, err := range s.withBodies(log, Span{first, math.MaxUint64}).rows(ctx) {
		if err != nil {
			return err
		}
		at, err := layoutOf(r.event, r.places)
		if err != nil {
			return fmt.Errorf("event %d: %w", r.event.GetId(), err)
		} else if at.blob.first != first {
			break
		}
		for i, body := range r.event.GetBodies() {
			if at.places[i].length > 0 && goes(r.event, body) {
				freed, at.places[i] = freed+int64(at.places[i].length), place{removed: by}
			}
		}
		old, kept, layouts[r.event.GetId()] = at.blob, kept+at.size(), at
	}
	if freed == 0 {
		return nil
	}
	next := newPack(first)
	if kept > 0 {
		// With none, whoever reads its other bodies is told.
		if data, err := s.blobs.Get(ctx, old.key(log), maxBlobBytes); err == nil {
			next.copyFrom(data, layouts)
		} else if !errors.Is(err, blob.ErrNotFound) {
			return blobError(err)
		}
	}
	err := s.writeWith(ctx, log, map[LogName]*pack{log: next}, func(ctx context.Context, tx *sql.Tx, _ standing) error {
		changes := []statement{stmt("UPDATE logs SET bytes = bytes - ? WHERE tenant = ? AND engagement = ?", freed, log.Tenant, log.Engagement)}
		for id, at := range layouts {
			at.blob = next.id
			changes = append(changes, stmt("UPDATE events SET places = ? WHERE "+inLog+" AND id = ?", at.encode(), log.Tenant, log.Engagement, id))
		}
		return run(ctx, tx, changes...)
	})
	if err != nil {
		return err
	}
	fault.Point("redaction.marked")
	return blobError(s.blobs.Delete(ctx, old.key(log)))
}

// copyFrom takes what some layouts have of another blob, and moves their places.
func (p *pack) copyFrom(data []byte, layouts map[uint64]layout) {
	for _, id := range slices.Sorted(maps.Keys(layouts)) {
		for i, was := range layouts[id].places {
			if end := uint64(len(data)); was.length > 0 {
				now, _ := p.put(data[min(was.offset, end):min(was.offset+was.length, end)])
				layouts[id].places[i].offset = now.offset
			}
		}
	}
}
