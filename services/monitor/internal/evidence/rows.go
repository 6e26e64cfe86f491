package evidence

import (
	"context"
	"fmt"
	"iter"
	"math"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// inLog is the condition for one log's rows, given its tenant and engagement.
const inLog = "log = (SELECT id FROM logs WHERE tenant = ? AND engagement = ?)"

// rowBytes bounds the leaves in a page of rows.
const rowBytes = 4 << 20

// A row is an event as it is stored.
type row struct {
	event                *firebreakv1.Event
	leaf, hashes, places []byte
}

// pages yields the rows in a span. It holds no connection meanwhile, so the caller can be slow, or write.
func (s *Store) pages(ctx context.Context, log LogName, span Span) iter.Seq2[[]row, error] {
	return func(yield func([]row, error) bool) {
		for span.First <= span.Last {
			page, err := s.page(ctx, log, span)
			if (err == nil && len(page) == 0) || !yield(page, err) || err != nil {
				return
			}
			span.First = page[len(page)-1].event.GetId() + 1
		}
	}
}

func (s *Store) page(ctx context.Context, log LogName, span Span) (page []row, err error) {
	rows, err := s.db.Reader.QueryContext(ctx, "SELECT id, leaf, hashes, places FROM events WHERE "+inLog+" AND id BETWEEN ? AND ? ORDER BY id LIMIT ?",
		log.Tenant, log.Engagement, min(span.First, math.MaxInt64), min(span.Last, math.MaxInt64), pageEvents)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for size := 0; size < rowBytes && rows.Next(); {
		var id uint64
		r := row{event: &firebreakv1.Event{}}
		if err := rows.Scan(&id, &r.leaf, &r.hashes, &r.places); err != nil {
			return nil, err
		}
		if err := proto.Unmarshal(r.leaf, r.event); err != nil || r.event.GetId() != id {
			return nil, fmt.Errorf("event %d is damaged", id)
		}
		page, size = append(page, r), size+len(r.leaf)
	}
	return page, rows.Err()
}

// rows is pages, one row at a time.
func (s *Store) rows(ctx context.Context, log LogName, span Span) iter.Seq2[row, error] {
	return func(yield func(row, error) bool) {
		for page, err := range s.pages(ctx, log, span) {
			if err != nil {
				yield(row{}, err)
			}
			for _, r := range page {
				if !yield(r, nil) {
					return
				}
			}
		}
	}
}
