package evidence

import (
	"context"
	"database/sql"
	"errors"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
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
	// Judged, if set, is how many events React knows of. A log of another size is ErrOvertaken.
	Judged *uint64
}

// Record appends events of the monitor's own.
func (s *Store) Record(ctx context.Context, log LogName, events ...*firebreakv1.Event) error {
	return s.Append(ctx, Batch{Log: log, Producer: Monitor, Events: events})
}

// ErrOvertaken means that a log is not as its writer last saw it. Nothing has been stored.
var ErrOvertaken = status.Error(codes.Unavailable, "another writer has extended the log; try again")

// Append adds the events that the log does not have yet, and returns once they are on disk. Where
// the batch skips numbers, it records a gap. Those that come after the log was sealed go to its Late
// one, and a purged tenant's are dropped. It takes ownership of the events.
func (s *Store) Append(ctx context.Context, b Batch) error {
	if _, err := s.Hold(ctx, b.Log); err != nil {
		return IgnorePurged(err)
	}
	// All that takes time is done before the transaction, so that logs do not wait for each other.
	done, err := s.turns.Take(ctx, b.Log)
	if err != nil {
		return err
	}
	defer done()
	// The trees are read first. The transaction checks that they have not changed, and so neither has the rest.
	main, err := openTree(ctx, s.db.Reader, b.Log)
	if err != nil {
		return err
	}
	head, err := s.Head(ctx, b.Log)
	if err != nil {
		return err
	} else if head.Size != uint64(main.size) || (b.Judged != nil && *b.Judged != head.Size) {
		return ErrOvertaken
	}
	later := newTree(b.Log.Late())
	if head.Sealed {
		if later, err = openTree(ctx, s.db.Reader, later.name); err != nil {
			return err
		}
	}
	events, err := s.unseen(ctx, b)
	if err != nil || len(events) == 0 {
		return err
	}
	charge := b.charge(head, events)
	if err := checkQuota(ctx, s.db.Reader, b.Log, charge); err != nil {
		return err
	}
	events, late := b.number(head, events)
	// Two schedulers may both have closed it.
	late = slices.DeleteFunc(late, bundle.Seals)
	for i, e := range late {
		e.Id = uint64(later.size) + uint64(i) + 1
	}
	if err := errors.Join(main.add(events), later.add(late)); err != nil {
		return err
	}

	err = s.writeWith(ctx, b.Log, map[LogName]*pack{main.name: main.pack, later.name: later.pack}, func(ctx context.Context, tx *sql.Tx, now standing) error {
		if now.quota > 0 {
			if err := checkQuota(ctx, tx, b.Log, charge); err != nil {
				return err
			}
		}
		for _, t := range []*tree{main, later} {
			if err := s.extend(ctx, tx, t, now.key); err != nil {
				return err
			}
		}
		return run(ctx, tx, b.progress(events)...)
	})
	if s.news.tell(b.Log); len(late) > 0 {
		s.news.tell(b.Log.Late())
	}
	return IgnorePurged(err)
}

// progress notes what a batch's events call for, and how far its stream has got.
func (b Batch) progress(events []*firebreakv1.Event) (changes []statement) {
	log := b.Log
	for _, e := range events {
		if Pauses(e) {
			changes = append(changes, addDuty(log, e.GetId()))
		} else if e.GetKind() == "engagement.closing" && b.From(pki.Scheduler) {
			changes = append(changes, stmt("INSERT INTO cursors (log, name, id) VALUES ("+logID+", ?, ?) ON CONFLICT DO NOTHING", log.Tenant, log.Engagement, closingCursor, e.GetId()))
		}
	}
	if b.Stream == "" {
		return changes
	}
	return append(changes, advanceStream(log, b.stream(), b.FirstSequence+uint64(len(b.Events))))
}

func advanceStream(log LogName, name string, next uint64) statement {
	return stmt("INSERT INTO streams (log, name, next_sequence) VALUES ("+logID+`, ?, ?)
		ON CONFLICT (log, name) DO UPDATE SET next_sequence = excluded.next_sequence WHERE streams.next_sequence < excluded.next_sequence`,
		log.Tenant, log.Engagement, name, next)
}

// From reports whether the batch's producer has a role.
func (b Batch) From(role pki.Role) bool {
	return b.Producer == string(role) || strings.HasPrefix(b.Producer, string(role)+"/")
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
		e.Id, numbered, head.Sealed = head.Size, append(numbered, e), bundle.Seals(e)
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
