package evidence

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"fmt"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
)

// extend adds events, which have their ids, and signs the log.
func (s *Store) extend(t *tree, events []*firebreakv1.Event) error {
	if len(events) == 0 {
		return nil
	}
	for _, e := range events {
		if err := t.add(e); err != nil {
			return err
		}
	}
	if err := t.flush(); err != nil {
		return err
	}
	if err := s.putBlob(t.name, &t.pack); err != nil {
		return err
	}
	fault.Point("evidence.packed")
	root, err := tlog.TreeHash(t.size, t)
	if err != nil {
		return err
	}
	checkpoint, err := s.sign(t.name, t.size, root)
	if err != nil {
		return err
	}
	_, err = t.tx.ExecContext(t.ctx, "UPDATE logs SET size = ?, checkpoint = ? WHERE id = ?", t.size, checkpoint, t.log)
	return err
}

func (s *Store) sign(log LogName, size int64, root tlog.Hash) (string, error) {
	text := fmt.Sprintf("firebreak/%s/%s\n%d\n%s\n", log.Tenant, log.Engagement, size, root)
	signed, err := note.Sign(&note.Note{Text: text}, s.signer)
	return string(signed), err
}

// One statement inserts several rows, since the driver costs more for a call than SQLite does for a row.
const insertRows, columns = 16, 5

// A tree is one log within one transaction.
type tree struct {
	ctx       context.Context //nolint:containedctx // tlog.HashReader takes none.
	tx        *sql.Tx
	insert    *sql.Stmt
	name      LogName
	log, size int64
	pack      pack
	rows      []any
	known     map[int64]tlog.Hash // By tlog's stored hash index.
}

func openTree(ctx context.Context, tx *sql.Tx, name LogName) (*tree, error) {
	t := &tree{ctx: ctx, tx: tx, name: name, known: map[int64]tlog.Hash{}}
	err := tx.QueryRowContext(ctx, `INSERT INTO logs (tenant, engagement) VALUES (?, ?)
		ON CONFLICT DO UPDATE SET size = size RETURNING id, size`, name.Tenant, name.Engagement).Scan(&t.log, &t.size)
	if err != nil {
		return nil, err
	}
	t.pack = pack{first: t.size + 1, places: map[[sha256.Size]byte]int{}}
	t.insert, err = tx.PrepareContext(ctx, insertOf(insertRows))
	return t, err
}

func (t *tree) add(e *firebreakv1.Event) error {
	if e.GetId() != uint64(t.size)+1 {
		return fmt.Errorf("another writer has extended the log of %s", t.name.Engagement)
	}
	places := t.pack.add(e)
	leaf, err := proto.MarshalOptions{Deterministic: true}.Marshal(e)
	if err != nil {
		return err
	}
	hashes, err := tlog.StoredHashes(t.size, leaf, t)
	if err != nil {
		return err
	}
	var packed []byte
	for level, hash := range hashes {
		t.known[tlog.StoredHashIndex(0, t.size)+int64(level)] = hash
		packed = append(packed, hash[:]...)
	}
	t.size++
	if t.rows = append(t.rows, t.log, t.size, leaf, packed, places); len(t.rows) < insertRows*columns {
		return nil
	}
	return t.flush()
}

func insertOf(rows int) string {
	return "INSERT INTO events (log, id, leaf, hashes, places) VALUES " + strings.Repeat(",(?, ?, ?, ?, ?)", rows)[1:]
}

// flush inserts the rows that have gathered.
func (t *tree) flush() (err error) {
	ctx := context.WithoutCancel(t.ctx) // The driver would watch it from a goroutine.
	if rows := len(t.rows) / columns; rows == insertRows {
		_, err = t.insert.ExecContext(ctx, t.rows...)
	} else if rows > 0 {
		_, err = t.tx.ExecContext(ctx, insertOf(rows), t.rows...)
	}
	t.rows = t.rows[:0]
	return err
}

// ReadHashes implements tlog.HashReader.
func (t *tree) ReadHashes(indexes []int64) ([]tlog.Hash, error) {
	hashes := make([]tlog.Hash, len(indexes))
	for i, index := range indexes {
		if _, ok := t.known[index]; !ok {
			// Node n of a level is completed by the last leaf below it.
			level, n := tlog.SplitStoredHashIndex(index)
			id := (n + 1) << level
			var packed []byte
			if err := t.tx.QueryRowContext(t.ctx, "SELECT hashes FROM events WHERE log = ? AND id = ?", t.log, id).Scan(&packed); err != nil {
				return nil, fmt.Errorf("reading the hashes of event %d: %w", id, err)
			}
			if len(packed) < (level+1)*tlog.HashSize {
				return nil, fmt.Errorf("the hashes of event %d are damaged", id)
			}
			t.known[index] = tlog.Hash(packed[level*tlog.HashSize:])
		}
		hashes[i] = t.known[index]
	}
	return hashes, nil
}
