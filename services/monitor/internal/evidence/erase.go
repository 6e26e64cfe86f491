package evidence

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

// A removal has four steps, each on disk before the next, and each safe to repeat: note where its record
// will be, append the record, mark the bodies as removed, and wipe them. So no body is ever absent without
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

// Recover finishes the removals that a crash has interrupted.
func (a *Archive) Recover(ctx context.Context) error {
	logs, err := a.store.Logs(ctx)
	errs := []error{err}
	for _, log := range logs {
		if strings.Contains(log.Engagement, "/") {
			continue
		}
		done, err := a.removing.take(ctx, log)
		if err != nil {
			return err
		}
		if err := a.carryOut(ctx, log); err != nil {
			errs = append(errs, fmt.Errorf("%s/%s: %w", log.Tenant, log.Engagement, err))
		}
		done()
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
				return err
			}
		}
		if err := s.SetCursor(ctx, log, name, 0); err != nil {
			return err
		}
	}
	return nil
}

func (s *Store) erase(ctx context.Context, log LogName, detail *firebreakv1.RedactionDetail, by bundle.Ref) error {
	log = log.part(detail.GetLate())
	for _, span := range detail.GetSpans() {
		for page, err := range s.pages(ctx, log, Span{span.GetFirst(), span.GetLast()}) {
			var blobs []uint64
			if err == nil {
				blobs, err = s.mark(ctx, log, page, span, by)
			}
			fault.Point("redaction.marked")
			for i := 0; err == nil && i < len(blobs); i++ {
				err = s.wipe(ctx, log, blobs[i])
			}
			if err != nil {
				return err
			}
		}
	}
	if err := disk.Sync(filepath.Dir(s.blobPath(log, 0))); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// mark returns the blobs that have had the bodies which a span covers.
func (s *Store) mark(ctx context.Context, log LogName, page []row, span *firebreakv1.RedactedSpan, by bundle.Ref) (blobs []uint64, err error) {
	err = s.db.Transact(ctx, func(tx *sql.Tx) error {
		for _, r := range page {
			at, err := layoutOf(r.event, r.places)
			if err != nil {
				return fmt.Errorf("event %d: %w", r.event.GetId(), err)
			}
			changed := false
			for i, body := range r.event.GetBodies() {
				if !bundle.SpanCovers(span, r.event, body) {
					continue
				}
				if blobs = append(blobs, at.blob); at.places[i].length > 0 {
					at.places[i], changed = place{removed: by}, true
				}
			}
			if changed {
				_, err = tx.ExecContext(ctx, "UPDATE events SET places = ? WHERE "+inLog+" AND id = ?", at.encode(), log.Tenant, log.Engagement, r.event.GetId())
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	return slices.Compact(blobs), err
}

// inUse returns the places in a blob that some body still has, in order.
func (s *Store) inUse(ctx context.Context, log LogName, blob uint64) (used []place, err error) {
	rows, err := s.db.Reader.QueryContext(ctx, "SELECT places FROM events WHERE "+inLog+" AND id >= ? AND length(places) > 0 ORDER BY id",
		log.Tenant, log.Engagement, min(blob, math.MaxInt64))
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var stored sql.RawBytes
		if err := rows.Scan(&stored); err != nil {
			return nil, err
		}
		at, err := decodeLayout(stored)
		if err != nil {
			return nil, err
		} else if at.blob != blob {
			break
		}
		used = append(used, slices.DeleteFunc(at.places, func(p place) bool { return p.length == 0 })...)
	}
	slices.SortFunc(used, func(a, b place) int { return cmp.Compare(a.offset, b.offset) })
	return used, rows.Err()
}

// wipe removes from a blob all that no body has any more. What two bodies share stays while either does.
func (s *Store) wipe(ctx context.Context, log LogName, blob uint64) error {
	used, err := s.inUse(ctx, log, blob)
	if err != nil {
		return err
	}
	path := s.blobPath(log, int64(blob))
	if len(used) == 0 {
		return os.RemoveAll(path)
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // Whoever reads its other bodies is told.
	} else if err != nil {
		return err
	}
	defer file.Close()
	end := uint64(0)
	for _, p := range used {
		if p.offset > end {
			if err := blank(file, int64(end), int64(p.offset-end)); err != nil {
				return err
			}
		}
		end = max(end, p.offset+p.length)
	}
	return errors.Join(file.Truncate(int64(end)), file.Sync())
}

// blank zeroes a part of a file, and gives its space back where the filesystem can.
func blank(file *os.File, offset, length int64) error {
	if unix.Fallocate(int(file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, length) == nil {
		return nil
	}
	_, err := file.WriteAt(make([]byte, length), offset)
	return err
}
