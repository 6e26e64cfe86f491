package evidence

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/mod/sumdb/note"
	"golang.org/x/mod/sumdb/tlog"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// A Batch is a run of one producer's numbered events.
type Batch struct {
	Log              LogName
	Producer, Stream string
	FirstSequence    uint64
	Events           []*firebreakv1.Event
}

// Append adds the events that the log does not have yet, and returns once they are on disk. Where
// the batch skips numbers, it records a gap. Those that come after the log was sealed go to its Late
// one. It takes ownership of the events.
func (s *Store) Append(ctx context.Context, b Batch) error {
	return s.db.Transact(ctx, func(tx *sql.Tx) error {
		t, err := openTree(ctx, tx, b.Log)
		if err != nil {
			return err
		}
		defer t.insert.Close()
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
		for _, e := range events {
			// A producer cannot write as another, nor into another log than the batch's.
			e.Tenant, e.Engagement, e.Producer = b.Log.Tenant, b.Log.Engagement, b.Producer
		}
		late, err := s.extend(t, events)
		if err != nil {
			return err
		}
		// Two schedulers may both have closed it.
		if late = slices.DeleteFunc(late, seals); len(late) > 0 {
			annex, err := openTree(ctx, tx, b.Log.Late())
			if err != nil {
				return err
			}
			defer annex.insert.Close()
			if _, err := s.extend(annex, late); err != nil {
				return err
			}
		}
		_, err = tx.ExecContext(ctx, "INSERT OR REPLACE INTO streams (log, name, next_sequence) VALUES (?, ?, ?)", t.log, stream, end)
		return err
	})
}

// seals reports whether an event is the last of its log.
func seals(e *firebreakv1.Event) bool {
	return e.GetKind() == engagement.CloseKind && strings.HasPrefix(e.GetProducer(), string(pki.Scheduler)+"/")
}

// extend adds events until the log is sealed, signs it, and returns the rest.
func (s *Store) extend(t *tree, events []*firebreakv1.Event) (late []*firebreakv1.Event, err error) {
	last := &firebreakv1.Event{}
	if t.size > 0 {
		var leaf []byte
		if err := t.tx.QueryRowContext(t.ctx, "SELECT leaf FROM events WHERE log = ? AND id = ?", t.log, t.size).Scan(&leaf); err != nil {
			return nil, err
		}
		if err := proto.Unmarshal(leaf, last); err != nil {
			return nil, fmt.Errorf("event %d is damaged: %w", t.size, err)
		}
	}
	if seals(last) {
		return events, nil
	}
	for len(events) > 0 && !seals(last) {
		last, events = events[0], events[1:]
		if err := t.add(last); err != nil {
			return nil, err
		}
	}
	if err := s.putBlob(t.name, &t.pack); err != nil {
		return nil, err
	}
	fault.Point("evidence.packed")
	root, err := tlog.TreeHash(t.size, t)
	if err != nil {
		return nil, err
	}
	checkpoint, err := s.sign(t.name, t.size, root)
	if err != nil {
		return nil, err
	}
	_, err = t.tx.ExecContext(t.ctx, "UPDATE logs SET size = ?, checkpoint = ? WHERE id = ?", t.size, checkpoint, t.log)
	return events, err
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
	name      LogName
	log, size int64
	pack      pack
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
	t.insert, err = tx.PrepareContext(ctx, "INSERT INTO events (log, id, leaf, hashes, places) VALUES (?, ?, ?, ?, ?)")
	return t, err
}

func (t *tree) add(e *firebreakv1.Event) error {
	e.Id = uint64(t.size) + 1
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
	_, err = t.insert.ExecContext(context.WithoutCancel(t.ctx), t.log, t.size, leaf, packed, places) // The driver would watch it from a goroutine.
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
