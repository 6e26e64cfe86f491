package webhook

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const ofEndpoint = " tenant = ? AND engagement = ? AND webhook = ? "

// An outbox has the messages that have been neither delivered nor given up. It is a table of the evidence's database, which
// only a log's writer changes. A message takes more events while it is folding, and never changes after its first attempt.
type outbox struct{ store *evidence.Store }

// An endpoint goes by its name, so what waits for one goes to its new URL after an update.
type endpoint struct {
	log     evidence.LogName
	webhook string
}

func (e endpoint) with(args ...any) []any {
	return append([]any{e.log.Tenant, e.log.Engagement, e.webhook}, args...)
}

// A note is one event for one endpoint.
type note struct {
	to       endpoint
	event    *firebreakv1.Event
	retryFor time.Duration
}

// A letter is a message on its way.
type letter struct {
	message
	id       string
	attempts uint32
	deadline time.Time
}

// add takes notes in the order of their events. It passes over those that it had before a crash.
func (o outbox) add(ctx context.Context, log evidence.LogName, notes []note, pace paces, now time.Time) error {
	if len(notes) == 0 {
		return nil
	}
	return o.store.Write(ctx, log, func(ctx context.Context, tx *sql.Tx) error {
		copied, err := evidence.CursorIn(ctx, tx, log, evidence.CopiedCursor)
		if err != nil {
			return err
		}
		for _, n := range notes {
			if n.event.GetId() <= copied {
				continue
			}
			if err := addOne(ctx, tx, n, pace, now); err != nil {
				return err
			}
		}
		return evidence.SetCursorIn(ctx, tx, log, evidence.CopiedCursor, max(copied, notes[len(notes)-1].event.GetId()))
	})
}

func addOne(ctx context.Context, tx *sql.Tx, n note, pace paces, now time.Time) error {
	kind := n.event.GetKind()
	open, err := readLetter(ctx, tx, "WHERE"+ofEndpoint+"AND kind = ? AND folding = 1", n.to.with(kind))
	folds := err == nil
	if errors.Is(err, sql.ErrNoRows) {
		open = &letter{message: *newMessage(n), id: idOf(n)}
	} else if err != nil {
		return err
	}
	open.add(n.event)
	content, err := json.Marshal(open.message)
	if err != nil {
		return err
	}
	if folds {
		_, err = tx.ExecContext(ctx, "UPDATE messages SET content = ? WHERE id = ?", content, open.id)
		return err
	}
	due := pace.take(lane{n.to.webhook, kind}, now)
	_, err = tx.ExecContext(ctx, `INSERT INTO messages (tenant, engagement, webhook, id, kind, folding, attempts, due, deadline, content)
		VALUES (?, ?, ?, ?, ?, ?, 0, ?, ?, ?)`, n.to.with(open.id, kind, due.After(now), due.UnixMilli(), due.Add(n.retryFor).UnixMilli(), content)...)
	return err
}

func readLetter(ctx context.Context, from evidence.Querier, which string, args []any) (*letter, error) {
	l := &letter{}
	var deadline int64
	var content []byte
	err := from.QueryRowContext(ctx, "SELECT id, attempts, deadline, content FROM messages "+which, args...).Scan(&l.id, &l.attempts, &deadline, &content)
	if err != nil {
		return nil, err
	}
	l.deadline = time.UnixMilli(deadline)
	return l, json.Unmarshal(content, &l.message)
}

// dues returns when each endpoint that has messages is next to be tried, in the logs that this monitor writes.
func (o outbox) dues(ctx context.Context) (map[endpoint]time.Time, error) {
	rows, err := o.store.Reader().QueryContext(ctx, "SELECT tenant, engagement, webhook, min(due) FROM messages GROUP BY 1, 2, 3")
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	dues := map[endpoint]time.Time{}
	for rows.Next() {
		var to endpoint
		var due int64
		if err := rows.Scan(&to.log.Tenant, &to.log.Engagement, &to.webhook, &due); err != nil {
			return nil, err
		}
		if o.store.Held(to.log) != nil {
			dues[to] = time.UnixMilli(due)
		}
	}
	return dues, rows.Err()
}

// take counts an attempt at a message that is due, or returns sql.ErrNoRows. The least tried goes first, so that
// one that an endpoint will not have keeps back no other.
func (o outbox) take(ctx context.Context, to endpoint, now time.Time) (l *letter, err error) {
	err = o.store.Write(ctx, to.log, func(ctx context.Context, tx *sql.Tx) error {
		if l, err = readLetter(ctx, tx, "WHERE"+ofEndpoint+"AND due <= ? ORDER BY attempts, number LIMIT 1", to.with(now.UnixMilli())); err != nil {
			return err
		}
		l.attempts++
		_, err := tx.ExecContext(ctx, "UPDATE messages SET attempts = ?, folding = 0 WHERE id = ?", l.attempts, l.id)
		return err
	})
	return l, err
}

// surplus returns an endpoint's newest message beyond so many, or sql.ErrNoRows.
func (o outbox) surplus(ctx context.Context, to endpoint, most int) (l *letter, err error) {
	return readLetter(ctx, o.store.Reader(), "WHERE number = (SELECT number FROM messages WHERE"+ofEndpoint+"ORDER BY number DESC LIMIT 1 OFFSET ?) AND folding = 0", to.with(most))
}

func (o outbox) postpone(ctx context.Context, to endpoint, l *letter, due time.Time) error {
	return o.exec(ctx, to, "UPDATE messages SET due = ? WHERE id = ?", due.UnixMilli(), l.id)
}

func (o outbox) remove(ctx context.Context, to endpoint, l *letter) error {
	return o.exec(ctx, to, "DELETE FROM messages WHERE id = ?", l.id)
}

func (o outbox) exec(ctx context.Context, to endpoint, query string, args ...any) error {
	return o.store.Write(ctx, to.log, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, query, args...)
		return err
	})
}
