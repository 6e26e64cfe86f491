package evidence

import (
	"context"
	"fmt"
	"iter"
	"math"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
)

const (
	// Pages grow from the first size to the second, since PostgreSQL sends all of one, however soon its reader stops.
	firstPageEvents, pageEvents = 128, 1000
	// rowBytes bounds the leaves in a page of rows.
	rowBytes = 4 << 20
)

// A row is an event as it is stored.
type row struct {
	event                *firebreakv1.Event
	leaf, hashes, places []byte
}

// A selection is some of a log's rows.
type selection struct {
	from                  database.Querier
	log                   LogName
	span                  Span
	backwards, withBodies bool
}

func (s *Store) all(log LogName) selection {
	return selection{from: s.db.Reader, log: log, span: Span{1, math.MaxUint64}}
}

func (s *Store) withBodies(log LogName, span Span) selection {
	return selection{from: s.db.Reader, log: log, span: span, withBodies: true}
}

func (s *Store) rows(ctx context.Context, log LogName, span Span) iter.Seq2[row, error] {
	return selection{from: s.db.Reader, log: log, span: span}.rows(ctx)
}

// pages holds no connection while it yields, so the caller can be slow, or write.
func (q selection) pages(ctx context.Context) iter.Seq2[[]row, error] {
	return func(yield func([]row, error) bool) {
		for limit, more := firstPageEvents, true; more && q.span.First <= q.span.Last; limit = min(2*limit, pageEvents) {
			var page []row
			var err error
			if page, more, err = q.page(ctx, limit); len(page) > 0 && !yield(page, nil) {
				return
			}
			switch {
			case err != nil:
				yield(nil, err)
				return
			case !more:
			case q.backwards:
				q.span.Last = page[len(page)-1].event.GetId() - 1
			default:
				q.span.First = page[len(page)-1].event.GetId() + 1
			}
		}
	}
}

// page returns the rows that came before an error too.
func (q selection) page(ctx context.Context, limit int) (page []row, more bool, err error) {
	query := "SELECT id, leaf, hashes, places FROM events WHERE " + inLog + " AND id BETWEEN ? AND ?"
	if q.withBodies {
		query += " AND length(places) > 0"
	}
	if query += " ORDER BY id"; q.backwards {
		query += " DESC"
	}
	rows, err := q.from.QueryContext(ctx, fmt.Sprint(query, " LIMIT ", limit), q.log.Tenant, q.log.Engagement, min(q.span.First, math.MaxInt64), min(q.span.Last, math.MaxInt64))
	if err != nil {
		return nil, false, err
	}
	defer rows.Close()
	size := 0
	for size < rowBytes && rows.Next() {
		var id uint64
		r := row{event: &firebreakv1.Event{}}
		if err := rows.Scan(&id, &r.leaf, &r.hashes, &r.places); err != nil {
			return page, false, err
		}
		if err := proto.Unmarshal(r.leaf, r.event); err != nil || r.event.GetId() != id {
			return page, false, fmt.Errorf("event %d is damaged", id)
		}
		page, size = append(page, r), size+len(r.leaf)
	}
	return page, size >= rowBytes || len(page) == limit, rows.Err()
}

// rows is pages, one row at a time.
func (q selection) rows(ctx context.Context) iter.Seq2[row, error] {
	return func(yield func(row, error) bool) {
		for page, err := range q.pages(ctx) {
			if err != nil {
				yield(row{}, err)
				return
			}
			for _, r := range page {
				if !yield(r, nil) {
					return
				}
			}
		}
	}
}
