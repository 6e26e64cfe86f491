package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/firebreak-dev/firebreak/internal/database"
)

// upgrade does for a SQLite file what its migrations cannot. Each step is safe to repeat.
func (s *Store) upgrade(ctx context.Context, dir string) error {
	logs, err := s.logsWhere(ctx, "bytes < 0")
	if err != nil {
		return err
	}
	if err := s.moveBodies(ctx, logs); err != nil {
		return fmt.Errorf("moving the bodies of format 1 into blobs: %w", err)
	}
	for _, log := range logs {
		if err := s.count(ctx, log); err != nil {
			return err
		}
	}
	return errors.Join(s.adopt(ctx, filepath.Join(dir, "webhooks.db"), adoptOutbox), s.adopt(ctx, filepath.Join(dir, "reviewer.db"), adoptLedger))
}

// moveBodies empties the table in which format 1 kept them, so that there is one way to remove them.
func (s *Store) moveBodies(ctx context.Context, logs []LogName) error {
	var old bool
	if err := s.db.Reader.QueryRowContext(ctx, "SELECT EXISTS (SELECT 1 FROM bodies)").Scan(&old); err != nil || !old {
		return err
	}
	for _, log := range logs {
		for page, err := range s.all(log).pages(ctx) {
			for err == nil && len(page) > 0 {
				page, err = s.moveSome(ctx, log, page)
			}
			if err != nil {
				return err
			}
		}
	}
	// One blank row stays until the file has been scrubbed, in case of a crash.
	if err := s.change(ctx, stmt("DELETE FROM bodies"), stmt("INSERT INTO bodies SELECT min(id), '', x'' FROM logs")); err != nil {
		return err
	}
	if err := s.db.Scrub(ctx); err != nil {
		return err
	}
	return s.change(ctx, stmt("DELETE FROM bodies"))
}

// moveSome fills one blob, and returns the rows that are left.
func (s *Store) moveSome(ctx context.Context, log LogName, page []row) ([]row, error) {
	p := newPack(page[0].event.GetId())
	var changes []statement
	for ; len(page) > 0 && len(p.data) < rowBytes; page = page[1:] {
		e := page[0].event
		if len(page[0].places) > 0 || len(e.GetBodies()) == 0 {
			continue
		}
		for _, body := range e.GetBodies() {
			err := s.db.Reader.QueryRowContext(ctx, "SELECT data FROM bodies WHERE "+inLog+" AND sha256 = ?", log.Tenant, log.Engagement, body.GetDataSha256()).Scan(&body.Data)
			if err != nil && !errors.Is(err, sql.ErrNoRows) {
				return nil, err
			}
		}
		if len(changes) == 0 {
			p.id.first = e.GetId()
		}
		changes = append(changes, stmt("UPDATE events SET places = ? WHERE "+inLog+" AND id = ?", p.add(e).encode(), log.Tenant, log.Engagement, e.GetId()))
	}
	if err := s.putBlob(ctx, log, p); err != nil {
		return nil, err
	}
	return page, s.change(ctx, changes...)
}

func (s *Store) count(ctx context.Context, log LogName) error {
	var bytes, leaf int64
	var places []byte
	err := each(ctx, s.db.Reader, "SELECT length(leaf), places FROM events WHERE "+inLog, []any{log.Tenant, log.Engagement}, []any{&leaf, &places}, func() {
		at, _ := decodeLayout(places) // Whoever reads the event is told of damage.
		bytes += leaf + at.size()
	})
	if err != nil {
		return err
	}
	return s.change(ctx, stmt("UPDATE logs SET bytes = ? WHERE tenant = ? AND engagement = ?", bytes, log.Tenant, log.Engagement))
}

// adopt moves in what a file beside the evidence had before format 4, and removes the file.
func (s *Store) adopt(ctx context.Context, path string, read func(context.Context, database.Querier) ([]statement, error)) error {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	old, err := sql.Open("sqlite", "file:"+path)
	if err != nil {
		return err
	}
	var format int
	var changes []statement
	if err = old.QueryRowContext(ctx, "PRAGMA user_version").Scan(&format); err == nil && format > 0 {
		changes, err = read(ctx, old)
	}
	if err = errors.Join(err, old.Close()); err == nil {
		err = s.change(ctx, changes...)
	}
	if err != nil {
		return fmt.Errorf("moving %s into the evidence's database: %w", path, err)
	}
	return errors.Join(os.RemoveAll(path+"-wal"), os.RemoveAll(path+"-shm"), os.Remove(path))
}

func adoptCursors(ctx context.Context, old database.Querier, name, query string) (changes []statement, err error) {
	var log LogName
	var value int64
	err = each(ctx, old, query, nil, []any{&log.Tenant, &log.Engagement, &value}, func() {
		changes = append(changes, stmt("INSERT OR IGNORE INTO cursors (log, name, id) SELECT id, ?, ? FROM logs WHERE tenant = ? AND engagement = ?", name, value, log.Tenant, log.Engagement))
	})
	return changes, err
}

func adoptLedger(ctx context.Context, old database.Querier) ([]statement, error) {
	return adoptCursors(ctx, old, SpentCursor, "SELECT tenant, engagement, tokens FROM spent")
}

func adoptOutbox(ctx context.Context, old database.Querier) ([]statement, error) {
	changes, err := adoptCursors(ctx, old, CopiedCursor, "SELECT tenant, engagement, copied FROM logs")
	letters, errLetters := lettersIn(ctx, old, "rowid")
	for log, list := range letters {
		for _, letter := range list {
			changes = append(changes, addLetter(log, letter))
		}
	}
	return changes, errors.Join(err, errLetters)
}
