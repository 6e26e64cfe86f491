package board

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/service"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

// A board's messages have the ids from 1 to boards.messages, and those up to boards.published can be read.
const schema = `
CREATE TABLE boards (
	id INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, engagement TEXT NOT NULL,
	messages INTEGER NOT NULL DEFAULT 0, bytes INTEGER NOT NULL DEFAULT 0, topics INTEGER NOT NULL DEFAULT 0, published INTEGER NOT NULL DEFAULT 0,
	UNIQUE (tenant, engagement));
CREATE TABLE messages (
	board INTEGER NOT NULL, id INTEGER NOT NULL, topic TEXT NOT NULL,
	place INTEGER NOT NULL, -- In its topic, from 1.
	time INTEGER NOT NULL, request BLOB, record BLOB NOT NULL,
	PRIMARY KEY (board, id));
CREATE INDEX messages_by_topic ON messages (board, topic, id);
CREATE UNIQUE INDEX messages_by_request ON messages (board, request) WHERE request IS NOT NULL;
CREATE TABLE topics (board INTEGER NOT NULL, name TEXT NOT NULL, messages INTEGER NOT NULL, PRIMARY KEY (board, name)) WITHOUT ROWID;
CREATE TABLE attachments (board INTEGER NOT NULL, message INTEGER NOT NULL, name TEXT NOT NULL, data BLOB, PRIMARY KEY (board, message, name));
`

// pageBytes ends a page, or a batch of evidence, early.
const pageBytes = 512 << 10

// A store keeps the boards. Each query starts from an engagement's row in boards, so no id, cursor or
// name leads to another's.
type store struct{ db *shelf.Shelf }

// Shelf returns the database.
func (s store) Shelf() *shelf.Shelf { return s.db }

// Close closes the database.
func (s store) Close() error { return s.db.Close() }

// A head is a row of boards. That of an engagement with no messages is zero, and matches no other row.
type head struct {
	id        int64
	published uint64
}

func (s store) head(ctx context.Context, key standing.Key) (h head, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT id, published FROM boards WHERE tenant = ? AND engagement = ?", key.Tenant, key.Engagement).Scan(&h.id, &h.published)
	if errors.Is(err, sql.ErrNoRows) {
		err = nil
	}
	return h, err
}

func scanMessage(row interface{ Scan(...any) error }) (*firebreakv1.BoardMessage, error) {
	var id uint64
	var at int64
	var record []byte
	if err := row.Scan(&id, &at, &record); err != nil {
		return nil, err
	}
	m := &firebreakv1.BoardMessage{}
	if err := proto.Unmarshal(record, m); err != nil {
		return nil, fmt.Errorf("message %d is damaged: %w", id, err)
	}
	m.Id, m.Time = id, timestamppb.New(time.Unix(0, at))
	return m, nil
}

// add stores a message unpublished, or returns the one that has its request id.
func (s store) add(ctx context.Context, key standing.Key, d draft, quotas service.BoardQuotas) (*firebreakv1.BoardMessage, error) {
	m := d.message()
	record, err := proto.Marshal(m)
	if err != nil {
		return nil, err
	}
	size := int64(len(record))
	for _, a := range d.attachments {
		size += int64(len(a.GetData()))
	}
	var request any
	if d.requestID != "" {
		sum := sha256.Sum256([]byte(nameOf(d.author) + "/" + d.requestID))
		request = sum[:]
	}
	room := roomFor(d.author, quotas)
	err = s.db.Change(ctx, key, func(ctx context.Context, tx *sql.Tx) error {
		if err := s.keepPace(ctx, tx, key, d.author, quotas.MessagesPerSecond); err != nil {
			return err
		}
		var board int64
		var used usage
		// If it is refused, all of this is undone.
		err := tx.QueryRowContext(ctx, `INSERT INTO boards (tenant, engagement) VALUES (?, ?) ON CONFLICT (tenant, engagement) DO UPDATE SET messages = boards.messages
			RETURNING id, messages, bytes, topics`, key.Tenant, key.Engagement).Scan(&board, &used.messages, &used.bytes, &used.topics)
		if err != nil {
			return err
		}
		if request != nil {
			if found, err := repeat(ctx, tx, board, request, m); found || err != nil {
				return err
			}
		}
		var place int64
		err = tx.QueryRowContext(ctx, "INSERT INTO topics VALUES (?, ?, 1) ON CONFLICT (board, name) DO UPDATE SET messages = topics.messages + 1 RETURNING messages", board, d.topic).Scan(&place)
		if err != nil {
			return err
		}
		used.messages, used.bytes = used.messages+1, used.bytes+size
		if place == 1 {
			used.topics++
		} else {
			room.topics = math.MaxInt64 // People may have made more than this author can.
		}
		if err := used.within(room); err != nil {
			return err
		}
		now := time.Now()
		m.Id, m.Time = uint64(used.messages), timestamppb.New(now)
		for _, a := range d.attachments {
			if _, err := tx.ExecContext(ctx, "INSERT INTO attachments VALUES (?, ?, ?, ?)", board, used.messages, a.GetName(), a.GetData()); err != nil {
				return err
			}
		}
		if _, err := tx.ExecContext(ctx, "INSERT INTO messages VALUES (?, ?, ?, ?, ?, ?, ?)", board, used.messages, d.topic, place, now.UnixNano(), request, record); err != nil {
			return err
		}
		_, err = tx.ExecContext(ctx, "UPDATE boards SET messages = ?, bytes = ?, topics = ? WHERE id = ?", used.messages, used.bytes, used.topics, board)
		return err
	})
	return m, err
}

// repeat gives m the id and time of the message that a request has already posted, if there is one.
func repeat(ctx context.Context, tx *sql.Tx, board int64, request any, m *firebreakv1.BoardMessage) (found bool, err error) {
	first, err := scanMessage(tx.QueryRowContext(ctx, "SELECT id, time, record FROM messages WHERE board = ? AND request = ?", board, request))
	if errors.Is(err, sql.ErrNoRows) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	if m.Id, m.Time = first.GetId(), first.GetTime(); !proto.Equal(m, first) {
		return true, status.Errorf(codes.AlreadyExists, "that request id has posted message %d, which is not this one; use a new id for each message", first.GetId())
	}
	return true, nil
}

// list returns the first of the messages that a condition selects, and whether there are more. A page's
// size is by weigh.
func (s store) list(ctx context.Context, limit int, weigh func(*firebreakv1.BoardMessage) int, where string, args ...any) (messages []*firebreakv1.BoardMessage, more bool, err error) {
	rows, err := s.db.Reader.QueryContext(ctx, s.db.Page("id, time, record", "messages "+where, limit+1, pageBytes), args...)
	if err != nil {
		return nil, false, err
	}
	defer rows.Close()
	for size := 0; rows.Next(); {
		if len(messages) == limit || size >= pageBytes {
			return messages, true, nil
		}
		m, err := scanMessage(rows)
		if err != nil {
			return nil, false, err
		}
		messages, size = append(messages, m), size+weigh(m)
	}
	return messages, false, rows.Err()
}

func bare(m *firebreakv1.BoardMessage) int { return proto.Size(m) }

func withData(m *firebreakv1.BoardMessage) int {
	size := proto.Size(m)
	for _, a := range m.GetAttachments() {
		size += int(a.GetSize())
	}
	return size
}

// unpublished returns the id of the last that is published, and the next few with their attachments' data.
func (s store) unpublished(ctx context.Context, key standing.Key) (uint64, []*firebreakv1.BoardMessage, error) {
	h, err := s.head(ctx, key)
	if err != nil {
		return 0, nil, err
	}
	batch, _, err := s.list(ctx, maxPageSize, withData, "WHERE board = ? AND id > ?", h.id, h.published)
	for _, m := range batch {
		for _, a := range m.GetAttachments() {
			if a.Data, err = s.data(ctx, h.id, m.GetId(), a.GetName()); err != nil {
				return 0, nil, err
			}
		}
	}
	return h.published, batch, err
}

func (s store) data(ctx context.Context, board int64, id uint64, name string) (data []byte, err error) {
	err = s.db.Reader.QueryRowContext(ctx, "SELECT data FROM attachments WHERE board = ? AND message = ? AND name = ?", board, id, name).Scan(&data)
	return data, err
}

// publishing calls record, which returns the id of the last message that it has recorded, and lets those up
// to it be read. No other listener publishes on that board meanwhile.
func (s store) publishing(ctx context.Context, key standing.Key, record func() (uint64, error)) (last uint64, err error) {
	mark := func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "UPDATE boards SET published = ?1 WHERE tenant = ?2 AND engagement = ?3 AND published < ?1", last, key.Tenant, key.Engagement)
		if err != nil {
			return err
		}
		return s.db.Tell(ctx, tx, key)
	}
	if !s.db.Shared() { // There is no other listener, and SQLite's one writer must not wait for the evidence.
		if last, err = record(); err == nil {
			err = s.db.Write(ctx, mark)
		}
		return last, err
	}
	err = s.db.WriteLocked(ctx, "publishing/"+shelf.Name(key), func(ctx context.Context, tx *sql.Tx) (err error) {
		if last, err = record(); err != nil {
			return err
		}
		return mark(ctx, tx)
	})
	return last, err
}

// byTopic keeps SQLite from choosing the other index.
func (s store) byTopic() string { return s.db.Pick("INDEXED BY messages_by_topic ", "") }

func (s store) page(ctx context.Context, key standing.Key, q query) (*firebreakv1.ReadMessagesResponse, error) {
	h, err := s.head(ctx, key)
	if err != nil {
		return nil, err
	}
	// Whoever waited there would miss the messages before it.
	if q.after > h.published {
		return nil, status.Errorf(codes.OutOfRange, "the cursor %d is not from this board, which ends at %d", q.after, h.published)
	}
	where, args := "WHERE board = ? AND id > ? AND id <= ?", []any{h.id, q.after, h.published}
	if q.topic != "" {
		where, args = s.byTopic()+where+" AND topic = ?", append(args, q.topic)
	}
	page := &firebreakv1.ReadMessagesResponse{Cursor: q.after}
	if page.Messages, page.More, err = s.list(ctx, int(cmp.Or(q.limit, defaultPageSize)), bare, where, args...); len(page.GetMessages()) > 0 {
		page.Cursor = page.GetMessages()[len(page.GetMessages())-1].GetId()
	}
	return page, err
}

// message returns one, and its board's id.
func (s store) message(ctx context.Context, key standing.Key, id uint64) (*firebreakv1.BoardMessage, int64, error) {
	h, err := s.head(ctx, key)
	if err != nil {
		return nil, 0, err
	}
	if id == 0 || id > h.published {
		return nil, 0, status.Errorf(codes.NotFound, "no message %d", id)
	}
	m, err := scanMessage(s.db.Reader.QueryRowContext(ctx, "SELECT id, time, record FROM messages WHERE board = ? AND id = ?", h.id, id))
	return m, h.id, err
}

// attachment returns one's size, and what loads it.
func (s store) attachment(ctx context.Context, key standing.Key, id uint64, name string) (size int64, load func() ([]byte, error), err error) {
	m, board, err := s.message(ctx, key, id)
	if err != nil {
		return 0, nil, err
	}
	i := slices.IndexFunc(m.GetAttachments(), func(a *firebreakv1.BoardAttachment) bool { return a.GetName() == name })
	if i < 0 {
		return 0, nil, status.Errorf(codes.NotFound, "message %d has no attachment %.80q", id, name)
	}
	return int64(m.GetAttachments()[i].GetSize()), func() ([]byte, error) { return s.data(ctx, board, id, name) }, nil
}

func (s store) topics(ctx context.Context, key standing.Key) (*firebreakv1.ListTopicsResponse, error) {
	h, err := s.head(ctx, key)
	if err != nil {
		return nil, err
	}
	rows, err := s.db.Reader.QueryContext(ctx, `SELECT name, place, id, time FROM topics CROSS JOIN messages
		WHERE topics.board = ?1 AND messages.board = ?1
		AND id = (SELECT max(id) FROM messages `+s.byTopic()+`WHERE board = ?1 AND topic = name AND id <= ?2)
		ORDER BY name`, h.id, h.published)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	list := &firebreakv1.ListTopicsResponse{}
	for rows.Next() {
		var at int64
		t := &firebreakv1.BoardTopic{}
		if err := rows.Scan(&t.Name, &t.MessageCount, &t.LastId, &at); err != nil {
			return nil, err
		}
		t.LastTime, list.Topics = timestamppb.New(time.Unix(0, at)), append(list.Topics, t)
	}
	return list, rows.Err()
}

// Kept implements standing.Keeper.
func (s store) Kept(ctx context.Context) ([]standing.Key, error) {
	return s.db.Keys(ctx, "SELECT tenant || '/' || engagement FROM boards")
}

// Forget implements standing.Keeper. Its row in boards goes last, so that a crash leaves it kept.
func (s store) Forget(ctx context.Context, key standing.Key) error {
	h, err := s.head(ctx, key)
	for _, rows := range []struct {
		table, column string
		value         any
		step          int
	}{{"attachments", "board", h.id, 64}, {"messages", "board", h.id, 2048}, {"paces", "engagement", shelf.Name(key), 2048}} {
		if err == nil {
			err = s.db.Remove(ctx, rows.table, rows.column, rows.value, rows.step)
		}
	}
	if err != nil {
		return err
	}
	return s.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := tx.ExecContext(ctx, "DELETE FROM topics WHERE board = ?", h.id)
		if err == nil {
			_, err = tx.ExecContext(ctx, "DELETE FROM boards WHERE id = ?", h.id)
		}
		return err
	})
}

// Purge removes a tenant's boards for good.
func (s store) Purge(ctx context.Context, tenant string) error { return s.db.Purge(ctx, tenant, s) }

// Measure counts a tenant's messages, and their bytes as the quota does.
func (s store) Measure(ctx context.Context, tenant string, tally shelf.Tally) error {
	return s.db.Measure(ctx, tally, "SELECT engagement, messages, bytes FROM boards WHERE tenant = ?", tenant)
}
