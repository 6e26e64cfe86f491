package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A Head is where a log ends.
type Head struct {
	Size   uint64
	Sealed bool
}

// Head returns the zero Head for a log that has no events.
func (s *Store) Head(ctx context.Context, log LogName) (head Head, err error) {
	var leaf []byte
	err = s.db.Reader.QueryRowContext(ctx, `SELECT size, leaf FROM logs JOIN events ON log = logs.id AND events.id = size
		WHERE tenant = ? AND engagement = ?`, log.Tenant, log.Engagement).Scan(&head.Size, &leaf)
	if errors.Is(err, sql.ErrNoRows) {
		return head, nil
	} else if err != nil {
		return head, err
	}
	last := &firebreakv1.Event{}
	if err := proto.Unmarshal(leaf, last); err != nil {
		return head, fmt.Errorf("event %d is damaged: %w", head.Size, err)
	}
	head.Sealed = Seals(last)
	return head, nil
}

// Mark returns the hashes that an event completed, which tell it from any other. It is nil if there is no such event.
func (s *Store) Mark(ctx context.Context, log LogName, id uint64) (mark []byte, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT hashes FROM events JOIN logs ON logs.id = log WHERE tenant = ? AND engagement = ? AND events.id = ?",
		log.Tenant, log.Engagement, id).Scan(&mark)
	if errors.Is(err, sql.ErrNoRows) {
		err = nil
	}
	return mark, err
}

// Logs names every log, the late ones too.
func (s *Store) Logs(ctx context.Context) (logs []LogName, err error) {
	rows, err := s.db.Reader.QueryContext(ctx, "SELECT tenant, engagement FROM logs WHERE size > 0")
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var log LogName
		if err := rows.Scan(&log.Tenant, &log.Engagement); err != nil {
			return nil, err
		}
		logs = append(logs, log)
	}
	return logs, rows.Err()
}

// A Span is the ids from First to Last.
type Span struct{ First, Last uint64 }

// Scan shows visit the events in a span, without the data of their bodies, until it returns false. visit must
// not call the Store.
func (s *Store) Scan(ctx context.Context, log LogName, span Span, oldestFirst bool, visit func(*firebreakv1.Event) bool) error {
	query := `SELECT events.id, leaf, places FROM events WHERE log = (SELECT id FROM logs WHERE tenant = ? AND engagement = ?)
		AND events.id BETWEEN ? AND ? ORDER BY events.id`
	if !oldestFirst {
		query += " DESC"
	}
	rows, err := s.db.Reader.QueryContext(ctx, query, log.Tenant, log.Engagement, min(span.First, math.MaxInt64), min(span.Last, math.MaxInt64))
	if err != nil {
		return err
	}
	defer rows.Close()
	for rows.Next() {
		var id int64
		var leaf, places sql.RawBytes
		if err := rows.Scan(&id, &leaf, &places); err != nil {
			return err
		}
		e := &firebreakv1.Event{}
		if err := proto.Unmarshal(leaf, e); err != nil {
			return fmt.Errorf("event %d is damaged: %w", id, err)
		}
		if markRemoved(e, places); !visit(e) {
			break
		}
	}
	return rows.Err()
}
