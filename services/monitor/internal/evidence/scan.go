package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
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
	head.Sealed = bundle.Seals(last)
	return head, nil
}

// Mark returns the hashes that an event completed, which tell it from any other. It is nil if there is no such event.
func (s *Store) Mark(ctx context.Context, log LogName, id uint64) (mark []byte, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT hashes FROM events WHERE "+inLog+" AND id = ?",
		log.Tenant, log.Engagement, id).Scan(&mark)
	if errors.Is(err, sql.ErrNoRows) {
		err = nil
	}
	return mark, err
}

// Sizes has how many events each log has, the late ones too.
func (s *Store) Sizes(ctx context.Context) (map[LogName]uint64, error) {
	sizes := map[LogName]uint64{}
	var log LogName
	var size uint64
	return sizes, each(ctx, s.db.Reader, "SELECT tenant, engagement, size FROM logs WHERE size > 0 AND NOT "+isStaged, nil,
		[]any{&log.Tenant, &log.Engagement, &size}, func() { sizes[log] = size })
}

// Engagements names a tenant's logs, but for the late ones.
func (s *Store) Engagements(ctx context.Context, tenant string) (logs []LogName, err error) {
	log := LogName{Tenant: tenant}
	err = each(ctx, s.db.Reader, "SELECT engagement FROM logs WHERE tenant = ? AND size > 0 AND engagement NOT LIKE '%/%'", []any{tenant},
		[]any{&log.Engagement}, func() { logs = append(logs, log) })
	return logs, err
}

// A Span is the ids from First to Last.
type Span struct{ First, Last uint64 }

// Scan shows visit the events in a span, without the data of their bodies, until it returns false.
func (s *Store) Scan(ctx context.Context, log LogName, span Span, oldestFirst bool, visit func(*firebreakv1.Event) bool) error {
	for r, err := range (selection{from: s.db.Reader, log: log, span: span, backwards: !oldestFirst}).rows(ctx) {
		if err != nil {
			return err
		}
		if markRemoved(r.event, r.places); !visit(r.event) {
			break
		}
	}
	return nil
}
