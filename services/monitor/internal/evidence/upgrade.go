package evidence

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"math"
)

// upgrade moves the bodies that format 1 kept in a table into blobs, so that there is one way to remove
// them. It takes every log's at once: only a table that is emptied leaves no old copies in its pages.
func (a *Archive) upgrade(ctx context.Context) error {
	a.upgrading.Lock()
	defer a.upgrading.Unlock()
	if a.upgraded {
		return nil
	}
	s := a.store
	var old bool
	if err := s.db.Reader.QueryRowContext(ctx, "SELECT EXISTS (SELECT 1 FROM bodies)").Scan(&old); err != nil || !old {
		a.upgraded = err == nil
		return err
	}
	logs, err := s.Logs(ctx)
	for i := 0; err == nil && i < len(logs); i++ {
		err = s.moveBodies(ctx, logs[i])
	}
	if err == nil {
		err = s.emptyBodies(ctx)
	}
	if a.upgraded = err == nil; err != nil {
		return fmt.Errorf("moving the bodies of format 1 into blobs: %w", err)
	}
	return nil
}

func (s *Store) moveBodies(ctx context.Context, log LogName) error {
	var id int64
	err := s.db.Reader.QueryRowContext(ctx, "SELECT log FROM bodies WHERE "+inLog+" LIMIT 1", log.Tenant, log.Engagement).Scan(&id)
	if errors.Is(err, sql.ErrNoRows) {
		return nil
	} else if err != nil {
		return err
	}
	for page, err := range s.pages(ctx, log, Span{1, math.MaxUint64}) {
		for err == nil && len(page) > 0 {
			err = s.db.Transact(ctx, func(tx *sql.Tx) (err error) {
				page, err = s.moveSome(ctx, tx, log, id, page)
				return err
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// moveSome fills one blob, and returns the rows that are left.
func (s *Store) moveSome(ctx context.Context, tx *sql.Tx, log LogName, id int64, page []row) ([]row, error) {
	p := &pack{places: map[[sha256.Size]byte]int{}}
	for ; len(page) > 0 && len(p.data) < rowBytes; page = page[1:] {
		e := page[0].event
		if len(page[0].places) > 0 || len(e.GetBodies()) == 0 {
			continue
		}
		if p.first == 0 {
			p.first = int64(e.GetId())
		}
		if err := fillFromTable(ctx, tx, id, e); err != nil {
			return nil, err
		}
		if _, err := tx.ExecContext(ctx, "UPDATE events SET places = ? WHERE log = ? AND id = ?", p.add(e), id, e.GetId()); err != nil {
			return nil, err
		}
	}
	if p.first == 0 {
		return page, nil
	}
	return page, s.putBlob(log, p)
}

// emptyBodies leaves one blank row until the write-ahead log has been emptied too, in case of a crash.
func (s *Store) emptyBodies(ctx context.Context) error {
	run := func(statements string) error {
		return s.db.Transact(ctx, func(tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, statements)
			return err
		})
	}
	err := run("PRAGMA secure_delete = ON; DELETE FROM bodies; PRAGMA secure_delete = OFF; INSERT INTO bodies SELECT min(id), '', x'' FROM logs")
	if err != nil {
		return err
	}
	var busy, frames, moved int
	if err := s.db.Reader.QueryRowContext(ctx, "PRAGMA wal_checkpoint(TRUNCATE)").Scan(&busy, &frames, &moved); err != nil {
		return err
	} else if busy != 0 {
		return errors.New("the database is busy; try again")
	}
	return run("DELETE FROM bodies")
}
