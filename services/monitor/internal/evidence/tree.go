package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math/bits"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A tree is the end of one log, and the rows that are to follow it.
type tree struct {
	name LogName
	// checkpoint is the stored one. size counts the new rows too, and bytes those alone.
	checkpoint  string
	size, bytes int64
	rows        []row
	pack        *pack
	known       map[int64]tlog.Hash // By tlog's stored hash index.
}

func newTree(name LogName) *tree {
	return &tree{name: name, pack: newPack(1), known: map[int64]tlog.Hash{}}
}

// openTree reads the roots of the log's complete subtrees, which are all that extending it takes.
func openTree(ctx context.Context, from Querier, name LogName) (*tree, error) {
	t := newTree(name)
	err := from.QueryRowContext(ctx, "SELECT size, checkpoint FROM logs WHERE tenant = ? AND engagement = ? AND size > 0", name.Tenant, name.Engagement).Scan(&t.size, &t.checkpoint)
	if errors.Is(err, sql.ErrNoRows) {
		return t, nil
	} else if err != nil {
		return nil, err
	}
	t.pack.id.first = uint64(t.size) + 1
	// Each is completed by the last leaf below it.
	args := []any{name.Tenant, name.Engagement}
	for id := t.size; id > 0; id &= id - 1 {
		args = append(args, id)
	}
	var id int64
	var packed []byte
	err = each(ctx, from, "SELECT id, hashes FROM events WHERE "+inLog+" AND id IN ("+strings.Repeat(",?", len(args)-2)[1:]+")", args, []any{&id, &packed}, func() {
		if level := bits.TrailingZeros64(uint64(id)); len(packed) >= (level+1)*tlog.HashSize {
			t.known[tlog.StoredHashIndex(level, id>>level-1)] = tlog.Hash(packed[level*tlog.HashSize:])
		}
	})
	return t, err
}

// ReadHashes implements tlog.HashReader.
func (t *tree) ReadHashes(indexes []int64) ([]tlog.Hash, error) {
	hashes := make([]tlog.Hash, len(indexes))
	for i, index := range indexes {
		var ok bool
		if hashes[i], ok = t.known[index]; !ok {
			level, n := tlog.SplitStoredHashIndex(index)
			return nil, fmt.Errorf("the hashes of event %d are damaged", (n+1)<<level)
		}
	}
	return hashes, nil
}

// add takes events that have their ids.
func (t *tree) add(events []*firebreakv1.Event) error {
	for _, e := range events {
		at := t.pack.add(e)
		leaf, err := proto.MarshalOptions{Deterministic: true}.Marshal(e)
		if err == nil {
			err = t.addLeaf(leaf, at)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (t *tree) addLeaf(leaf []byte, at layout) error {
	hashes, err := tlog.StoredHashes(t.size, leaf, t)
	if err != nil {
		return err
	}
	r := row{leaf: leaf}
	for level, hash := range hashes {
		t.known[tlog.StoredHashIndex(0, t.size)+int64(level)] = hash
		r.hashes = append(r.hashes, hash[:]...)
	}
	if len(at.places) > 0 {
		r.places = at.encode()
	}
	t.rows, t.size, t.bytes = append(t.rows, r), t.size+1, t.bytes+int64(len(leaf))+at.size()
	return nil
}

func sign(key note.Signer, log LogName, size int64, root tlog.Hash) (string, error) {
	text := fmt.Sprintf("firebreak/%s/%s\n%d\n%s\n", log.Tenant, log.Engagement, size, root)
	signed, err := note.Sign(&note.Note{Text: text}, key)
	return string(signed), err
}

// extend stores a tree's new rows, and signs the log.
func (s *Store) extend(ctx context.Context, tx *sql.Tx, t *tree, key note.Signer) error {
	if len(t.rows) == 0 {
		return nil
	}
	root, err := tlog.TreeHash(t.size, t)
	if err != nil {
		return err
	}
	checkpoint, err := sign(key, t.name, t.size, root)
	if err != nil {
		return err
	}
	return s.insert(ctx, tx, t, checkpoint)
}

// insert fails unless the log is still as the tree found it.
func (s *Store) insert(ctx context.Context, tx *sql.Tx, t *tree, checkpoint string) error {
	var log int64
	err := tx.QueryRowContext(ctx, `INSERT INTO logs (tenant, engagement, size, checkpoint, bytes) VALUES (?, ?, ?, ?, ?) ON CONFLICT (tenant, engagement)
		DO UPDATE SET size = excluded.size, checkpoint = excluded.checkpoint, bytes = logs.bytes + excluded.bytes WHERE logs.checkpoint = ? RETURNING id`,
		t.name.Tenant, t.name.Engagement, t.size, checkpoint, t.bytes, t.checkpoint).Scan(&log)
	if errors.Is(err, sql.ErrNoRows) {
		return ErrOvertaken
	} else if err != nil {
		return err
	}
	// One statement inserts several rows, since a call costs more than a row does. PostgreSQL's driver keeps what it has prepared.
	most := 256
	var full *sql.Stmt
	if !s.Shared() {
		most = 16
		if full, err = tx.PrepareContext(ctx, insertOf(most)); err != nil {
			return err
		}
		defer full.Close()
	}
	var args []any
	for rows, id := t.rows, t.size-int64(len(t.rows)); len(rows) > 0 && err == nil; {
		n := min(most, 1<<(bits.Len(uint(len(rows)))-1))
		args = args[:0]
		for _, r := range rows[:n] {
			id++
			args = append(args, log, id, r.leaf, r.hashes, r.places)
		}
		if rows = rows[n:]; n == most && full != nil {
			_, err = full.ExecContext(ctx, args...)
		} else {
			_, err = tx.ExecContext(ctx, insertOf(n), args...)
		}
	}
	return err
}

func insertOf(rows int) string {
	return "INSERT INTO events (log, id, leaf, hashes, places) VALUES " + strings.Repeat(",(?, ?, ?, ?, ?)", rows)[1:]
}
