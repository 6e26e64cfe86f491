package evidence

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strings"

	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

// Monitor is the producer of the events that the monitor makes itself. No certificate has that name.
const Monitor = string(pki.Monitor)

// A Batch is a run of one producer's numbered events. With no Stream they are not numbered.
type Batch struct {
	Log              LogName
	Producer, Stream string
	FirstSequence    uint64
	Events           []*firebreakv1.Event
	// React, if set, is shown each new event with its id, but for late ones. What it returns follows that
	// event in the log as the monitor's own, and is shown to it in turn. So no event is ever stored unjudged.
	React func(*firebreakv1.Event) []*firebreakv1.Event
}

// Record appends events of the monitor's own.
func (s *Store) Record(ctx context.Context, log LogName, events ...*firebreakv1.Event) error {
	return s.Append(ctx, Batch{Log: log, Producer: Monitor, Events: events})
}

// Append adds the events that the log does not have yet, and returns once they are on disk. Where
// the batch skips numbers, it records a gap. Those that come after the log was sealed go to its Late
// one. It takes ownership of the events.
func (s *Store) Append(ctx context.Context, b Batch) error {
	// All that takes time is done before the database's one writer is, so that logs do not wait for each other.
	done, err := s.turns.take(ctx, b.Log)
	if err != nil {
		return err
	}
	defer done()
	events, err := s.unseen(ctx, b)
	if err != nil || len(events) == 0 {
		return err
	}
	head, err := s.Head(ctx, b.Log)
	if err != nil {
		return err
	}
	events, late := b.number(head, events)
	// Two schedulers may both have closed it.
	late = slices.DeleteFunc(late, Seals)

	err = s.db.Transact(ctx, func(tx *sql.Tx) error {
		t, err := openTree(ctx, tx, b.Log)
		if err != nil {
			return err
		}
		defer t.insert.Close()
		if err := errors.Join(s.extend(t, events), noteDuties(t, events), s.extendLate(t, late)); err != nil || b.Stream == "" {
			return err
		}
		_, err = tx.ExecContext(ctx, "INSERT OR REPLACE INTO streams (log, name, next_sequence) VALUES (?, ?, ?)",
			t.log, b.stream(), b.FirstSequence+uint64(len(b.Events)))
		return err
	})
	if s.news.tell(b.Log); len(late) > 0 {
		s.news.tell(b.Log.Late())
	}
	return err
}

func (b Batch) stream() string { return b.Producer + "/" + b.Stream }

// unseen drops the events that the log has already, and marks where some are missing.
func (s *Store) unseen(ctx context.Context, b Batch) ([]*firebreakv1.Event, error) {
	if b.Stream == "" || len(b.Events) == 0 {
		return b.Events, nil
	}
	next := uint64(1)
	err := s.db.Reader.QueryRowContext(ctx, "SELECT next_sequence FROM streams JOIN logs ON logs.id = log WHERE tenant = ? AND engagement = ? AND name = ?",
		b.Log.Tenant, b.Log.Engagement, b.stream()).Scan(&next)
	if err != nil && !errors.Is(err, sql.ErrNoRows) {
		return nil, err
	}
	if b.FirstSequence <= next {
		return b.Events[min(next-b.FirstSequence, uint64(len(b.Events))):], nil
	}
	gap := &firebreakv1.Event{
		Kind: "gap", Time: b.Events[0].GetTime(), Witness: firebreakv1.Witness_WITNESS_HOST,
		Count: b.FirstSequence - next, Reason: "events that the producer had sent are not in this log",
	}
	return append([]*firebreakv1.Event{gap}, b.Events...), nil
}

// number gives ids to events and the reactions to them until the log is sealed. It returns the rest as late.
func (b Batch) number(head Head, events []*firebreakv1.Event) (numbered, late []*firebreakv1.Event) {
	var add func(e *firebreakv1.Event, producer string)
	add = func(e *firebreakv1.Event, producer string) {
		// A producer cannot write as another, nor into another log than the batch's.
		e.Tenant, e.Engagement, e.Producer = b.Log.Tenant, b.Log.Engagement, producer
		if producer == Monitor {
			if e.Witness = firebreakv1.Witness_WITNESS_HOST; e.Time == nil {
				e.Time = timestamppb.Now()
			}
		}
		if head.Sealed {
			late = append(late, e)
			return
		}
		head.Size++
		e.Id, numbered, head.Sealed = head.Size, append(numbered, e), Seals(e)
		if b.React != nil {
			for _, reaction := range b.React(e) {
				add(reaction, Monitor)
			}
		}
	}
	for _, e := range events {
		add(e, b.Producer)
	}
	return numbered, late
}

func (s *Store) extendLate(sealed *tree, events []*firebreakv1.Event) error {
	if len(events) == 0 {
		return nil
	}
	t, err := openTree(sealed.ctx, sealed.tx, sealed.name.Late())
	if err != nil {
		return err
	}
	defer t.insert.Close()
	for i, e := range events {
		e.Id = uint64(t.size) + uint64(i) + 1
	}
	return s.extend(t, events)
}

// Seals reports whether an event is the last of its log.
func Seals(e *firebreakv1.Event) bool {
	return e.GetKind() == engagement.CloseKind && strings.HasPrefix(e.GetProducer(), string(pki.Scheduler)+"/")
}
