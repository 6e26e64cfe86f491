// Package timeline answers questions about a log in a time that does not grow with it. It keeps an index of
// which words are in each block of events, and totals by destination. All of that is derived from the
// evidence, and is made again if it is lost. An Index is safe for concurrent use.
package timeline

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"sync"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	// blockEvents is how many events share one entry of the index. An entry for each would cost more than the log does.
	blockEvents = 256
	// stepEvents is the most that one transaction indexes.
	stepEvents = 64 * blockEvents
	// interval lets events gather, since a transaction costs about the same whatever it holds.
	interval = 500 * time.Millisecond
	// surveyInterval is how often a shared store is asked what other monitors have written.
	surveyInterval = 3 * time.Second
	// logShift makes a block's row from its log's id and its own number.
	logShift = 32
)

// A log's totals have its first `counted` events, and its blocks all the whole ones among them. The mark is that of the
// last, by which an index that is not of this evidence is known.
const schema = `
CREATE TABLE logs (
	id INTEGER PRIMARY KEY AUTOINCREMENT,
	tenant TEXT NOT NULL,
	engagement TEXT NOT NULL,
	counted INTEGER NOT NULL,
	mark BLOB,
	UNIQUE (tenant, engagement)
);
CREATE VIRTUAL TABLE blocks USING fts5 (tokens, content = '', contentless_delete = 1, detail = none, tokenize = ascii);
CREATE TABLE destinations (
	log INTEGER NOT NULL,
	verdict TEXT NOT NULL,
	channel TEXT NOT NULL,
	host TEXT NOT NULL,
	sandbox TEXT NOT NULL,
	replica TEXT NOT NULL,
	count INTEGER NOT NULL,
	last_id INTEGER NOT NULL,
	PRIMARY KEY (log, verdict, channel, host, sandbox)
) WITHOUT ROWID;
`

// An Index is of every log in one store.
type Index struct {
	db    *database.DB
	store *evidence.Store
	// stepping is taken by whoever extends a log's index. They share pruning.
	stepping evidence.Turns
	pruning  sync.RWMutex
}

// Open opens or makes the index at path.
func Open(ctx context.Context, path string, store *evidence.Store) (*Index, error) {
	db, err := database.Open(ctx, path, schema)
	if err != nil {
		return nil, err
	}
	x := &Index{db: db, store: store}
	if err := x.prune(ctx, false); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return x, nil
}

// Close closes the database.
func (x *Index) Close() error { return x.db.Close() }

// Prune forgets each log that is not the one that was indexed, as after a purge or a restore, and leaves no byte of it in the file.
func (x *Index) Prune(ctx context.Context) error { return x.prune(ctx, true) }

func (x *Index) prune(ctx context.Context, scrub bool) error {
	dropped, err := x.dropStale(ctx)
	if err != nil || (!dropped && !scrub) {
		return err
	}
	return x.db.Scrub(ctx)
}

func (x *Index) dropStale(ctx context.Context) (dropped bool, err error) {
	x.pruning.Lock()
	defer x.pruning.Unlock()
	err = x.db.Transact(ctx, func(tx *sql.Tx) error {
		stale, err := x.stale(ctx, tx)
		for _, id := range stale {
			_, errLog := tx.ExecContext(ctx, "DELETE FROM logs WHERE id = ?", id)
			_, errTotals := tx.ExecContext(ctx, "DELETE FROM destinations WHERE log = ?", id)
			_, errBlocks := tx.ExecContext(ctx, "DELETE FROM blocks WHERE rowid >= ? AND rowid < ?", id<<logShift, (id+1)<<logShift)
			err = errors.Join(err, errLog, errTotals, errBlocks)
		}
		if dropped = len(stale) > 0; dropped && err == nil { // Until then, deleted blocks are only marked.
			_, err = tx.ExecContext(ctx, "INSERT INTO blocks (blocks) VALUES ('optimize')")
		}
		return err
	})
	return dropped, err
}

func (x *Index) stale(ctx context.Context, tx *sql.Tx) (ids []uint64, err error) {
	rows, err := tx.QueryContext(ctx, "SELECT id, tenant, engagement, counted, mark FROM logs")
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var p progress
		var log evidence.LogName
		var had []byte
		if err := rows.Scan(&p.id, &log.Tenant, &log.Engagement, &p.counted, &had); err != nil {
			return nil, err
		}
		if mark, err := x.store.Mark(ctx, log, p.counted); err != nil {
			return nil, err
		} else if !bytes.Equal(mark, had) {
			ids = append(ids, p.id)
		}
	}
	return ids, rows.Err()
}

// A progress is how much of a log the index has.
type progress struct{ id, counted uint64 }

// indexed is how many events are in whole blocks.
func (p progress) indexed() uint64 { return p.counted - p.counted%blockEvents }

func (x *Index) progress(ctx context.Context, log evidence.LogName) (p progress, err error) {
	err = x.db.Reader.QueryRowContext(ctx, "SELECT id, counted FROM logs WHERE tenant = ? AND engagement = ?", log.Tenant, log.Engagement).Scan(&p.id, &p.counted)
	if errors.Is(err, sql.ErrNoRows) {
		err = nil
	}
	return p, err
}

// Run keeps the index up to date until ctx ends. Queries are right without it, and only slower.
func (x *Index) Run(ctx context.Context) {
	grown := x.store.Grown()
	var last survey
	for ctx.Err() == nil {
		if last.sizes == nil || (x.store.Shared() && time.Since(last.at) > surveyInterval) {
			if err := x.survey(ctx, &last); err != nil && ctx.Err() == nil && x.store.Err() == nil {
				slog.Error("cannot list the logs to index", "error", err)
			}
		}
		pause := interval
		for _, log := range grown.Take() { // A step each, so that a long log holds up no other.
			more, err := x.step(ctx, log, 0)
			if err != nil && ctx.Err() == nil {
				slog.Error("cannot index a log", "tenant", log.Tenant, "engagement", log.Engagement, "error", err)
			}
			if more {
				grown.Add(log)
				pause = 0
			}
		}
		wait.Sleep(ctx, pause)
	}
}

// A survey is the store as it was last seen.
type survey struct {
	at         time.Time
	generation int64
	sizes      map[evidence.LogName]uint64
}

// survey finds what has changed. Every monitor indexes every log, so that it can answer for any, and take it over at once.
func (x *Index) survey(ctx context.Context, last *survey) error {
	last.at = time.Now()
	generation, err := x.store.Generation(ctx)
	if err == nil && generation != last.generation {
		clear(last.sizes)
		err = x.prune(ctx, false)
	}
	if err != nil {
		return err
	}
	sizes, err := x.store.Sizes(ctx)
	if err != nil {
		return err
	}
	for log, size := range sizes {
		if size/blockEvents != last.sizes[log]/blockEvents {
			x.store.Grown().Add(log)
		}
	}
	last.generation, last.sizes = generation, sizes
	return nil
}

// CatchUp returns once the index has all that the log has now.
func (x *Index) CatchUp(ctx context.Context, log evidence.LogName) error {
	head, err := x.store.Head(ctx, log)
	for more := head.Size > 0; more && err == nil; {
		more, err = x.step(ctx, log, head.Size)
	}
	return err
}

// step indexes some of a log up to an id, or with 0 up to its last whole block, and reports whether there is more.
func (x *Index) step(ctx context.Context, log evidence.LogName, until uint64) (more bool, err error) {
	done, err := x.stepping.Take(ctx, log)
	if err != nil {
		return false, err
	}
	defer done()
	x.pruning.RLock()
	defer x.pruning.RUnlock()
	if until == 0 {
		head, err := x.store.Head(ctx, log)
		if err != nil {
			return false, err
		}
		until = head.Size - head.Size%blockEvents
	}
	p, err := x.progress(ctx, log)
	if err != nil || p.counted >= until {
		return false, err
	}

	span := evidence.Span{First: p.indexed() + 1, Last: min(until, p.indexed()+stepEvents)}
	totals, block := totals{}, newBlock(log)
	var blocks []string
	err = x.store.Scan(ctx, log, span, true, func(e *firebreakv1.Event) bool {
		if e.GetId() > p.counted {
			totals.add(e)
		}
		if block.add(e); e.GetId()%blockEvents == 0 {
			blocks = append(blocks, block.take())
		}
		return true
	})
	mark, errMark := x.store.Mark(ctx, log, span.Last)
	if err := errors.Join(err, errMark); err != nil || mark == nil { // It is being purged.
		return false, err
	}
	err = x.db.Transact(ctx, func(tx *sql.Tx) error {
		err := tx.QueryRowContext(ctx, `INSERT INTO logs (tenant, engagement, counted, mark) VALUES (?, ?, ?, ?)
			ON CONFLICT DO UPDATE SET counted = excluded.counted, mark = excluded.mark RETURNING id`, log.Tenant, log.Engagement, span.Last, mark).Scan(&p.id)
		for i := 0; i < len(blocks) && err == nil; i++ {
			_, err = tx.ExecContext(ctx, "INSERT INTO blocks (rowid, tokens) VALUES (?, ?)", p.id<<logShift+p.indexed()/blockEvents+uint64(i), blocks[i])
		}
		if err != nil {
			return err
		}
		return totals.store(ctx, tx, p.id)
	})
	return err == nil && span.Last < until, err
}
