package evidence

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A Batch is a run of one producer's numbered events.
type Batch struct {
	Log              LogName
	Producer, Stream string
	FirstSequence    uint64
	Events           []*firebreakv1.Event
}

// Append adds the events that the log does not have yet, and returns once they are on disk. Where
// the batch skips numbers, it records a gap. It takes ownership of the events.
func (s *Store) Append(ctx context.Context, b Batch) error {
	return s.transact(ctx, func(tx *sql.Tx) error {
		t := &tree{ctx: ctx, tx: tx, known: map[int64]tlog.Hash{}}
		err := tx.QueryRowContext(ctx, `INSERT INTO logs (tenant, engagement) VALUES (?, ?)
			ON CONFLICT DO UPDATE SET size = size RETURNING id, size`, b.Log.Tenant, b.Log.Engagement).Scan(&t.log, &t.size)
		if err != nil {
			return err
		}
		stream, next := b.Producer+"/"+b.Stream, uint64(1)
		err = tx.QueryRowContext(ctx, "SELECT next_sequence FROM streams WHERE log = ? AND name = ?", t.log, stream).Scan(&next)
		if err != nil && !errors.Is(err, sql.ErrNoRows) {
			return err
		}
		end := b.FirstSequence + uint64(len(b.Events))
		if end <= next || len(b.Events) == 0 {
			return nil
		}

		events := b.Events
		if b.FirstSequence > next {
			gap := &firebreakv1.Event{
				Kind: "gap", Time: events[0].GetTime(), Witness: firebreakv1.Witness_WITNESS_HOST,
				Count: b.FirstSequence - next, Reason: "events that the producer had sent are not in this log",
			}
			events = append([]*firebreakv1.Event{gap}, events...)
		} else {
			events = events[next-b.FirstSequence:]
		}
		if t.insert, err = tx.PrepareContext(ctx, "INSERT INTO events (log, id, leaf, hashes) VALUES (?, ?, ?, ?)"); err != nil {
			return err
		}
		defer t.insert.Close()
		for _, e := range events {
			// A producer cannot write as another, nor into another log than the batch's.
			e.Tenant, e.Engagement, e.Producer = b.Log.Tenant, b.Log.Engagement, b.Producer
			if err := t.add(e); err != nil {
				return err
			}
		}

		root, err := tlog.TreeHash(t.size, t)
		if err != nil {
			return err
		}
		checkpoint, err := s.sign(b.Log, t.size, root)
		if err != nil {
			return err
		}
		if _, err := tx.ExecContext(ctx, "UPDATE logs SET size = ?, checkpoint = ? WHERE id = ?", t.size, checkpoint, t.log); err != nil {
			return err
		}
		_, err = tx.ExecContext(ctx, "INSERT OR REPLACE INTO streams (log, name, next_sequence) VALUES (?, ?, ?)", t.log, stream, end)
		return err
	})
}

func (s *Store) sign(log LogName, size int64, root tlog.Hash) (string, error) {
	text := fmt.Sprintf("firebreak/%s/%s\n%d\n%s\n", log.Tenant, log.Engagement, size, root)
	signed, err := note.Sign(&note.Note{Text: text}, s.signer)
	return string(signed), err
}

// A tree is one log within one transaction.
type tree struct {
	ctx       context.Context //nolint:containedctx // tlog.HashReader takes none.
	tx        *sql.Tx
	insert    *sql.Stmt
	log, size int64
	known     map[int64]tlog.Hash // By tlog's stored hash index.
}

func (t *tree) add(e *firebreakv1.Event) error {
	e.Id = uint64(t.size) + 1
	for _, body := range e.GetBodies() {
		sum := sha256.Sum256(body.GetData())
		body.DataSha256 = hex.EncodeToString(sum[:])
		if len(body.GetData()) > 0 {
			_, err := t.tx.ExecContext(t.ctx, "INSERT OR IGNORE INTO bodies (log, sha256, data) VALUES (?, ?, ?)", t.log, body.GetDataSha256(), body.GetData())
			if err != nil {
				return err
			}
		}
		body.Data = nil
	}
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
	_, err = t.insert.ExecContext(t.ctx, t.log, t.size, leaf, packed)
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
