package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	defaultPage = 100
	maxPage     = 1000
	pageBytes   = 256 << 10
	maxWait     = 5 * time.Minute
	// breather keeps those who wait for one name from each reading again at every callback of a flood.
	breather = 50 * time.Millisecond
)

// A Query selects callbacks.
type Query struct {
	// Name is an id or a host. Within is text that the host must have.
	Name, Within string
	After        uint64
	Limit        uint32
	Wait         time.Duration
}

// A Page is the answer to a Query.
type Page = firebreakv1.ReadCallbacksResponse

// Read returns a page. A sandbox sees what came from its own branch, and from outside.
func (in *Inbox) Read(ctx context.Context, who Author, q Query) (*Page, error) {
	if q.Limit = cmp.Or(q.Limit, defaultPage); q.Limit > maxPage {
		return nil, invalid("a page may have %d callbacks, and %d were asked for", maxPage, q.Limit)
	}
	if q.Wait < 0 || q.Wait > maxWait {
		return nil, invalid("a read may wait from 0 to %s, and %s was asked for", maxWait, q.Wait)
	}
	if q.Name != "" {
		name, err := in.Get(ctx, who.Engagement.Key, q.Name)
		if err != nil {
			return nil, err
		}
		q.Name = name.GetId()
	}
	patience := time.After(q.Wait)
	for waiting, first := q.Wait > 0, true; ; first = false {
		next := in.activityOf(who.Engagement).arrived.Next()
		page, err := in.page(ctx, who, q)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if err != nil || len(page.GetCallbacks()) > 0 || !waiting {
			return page, err
		}
		if q.After = page.GetCursor(); !first {
			wait.Sleep(ctx, breather)
		}
		select {
		case <-next:
		case <-patience:
			waiting = false
		case <-ctx.Done():
		}
	}
}

// Follow sends each page that has anything, until ctx ends. The first is sent even if it is empty.
func (in *Inbox) Follow(ctx context.Context, who Author, q Query, send func(*Page) error) error {
	for q.Wait = 0; ; q.Wait = maxWait {
		page, err := in.Read(ctx, who, q)
		if err == nil && (q.Wait == 0 || len(page.GetCallbacks()) > 0) {
			err = send(page)
		}
		if err != nil {
			return err
		}
		q.After = page.GetCursor()
	}
}

func (in *Inbox) latest(ctx context.Context, key standing.Key) (id, refused uint64, err error) {
	err = in.db.Reader.QueryRowContext(ctx, "SELECT coalesce(max(callbacks), 0), coalesce(max(refused), 0) FROM usage WHERE engagement = ?", shelf.Name(key)).Scan(&id, &refused)
	return id, refused, err
}

func (in *Inbox) page(ctx context.Context, who Author, q Query) (*Page, error) {
	key := who.Engagement.Key
	latest, refused, err := in.latest(ctx, key)
	if err != nil {
		return nil, err
	}
	if q.After > latest {
		return nil, status.Errorf(codes.OutOfRange, "the cursor %d is past the engagement's last callback, which is %d", q.After, latest)
	}
	in.mu.Lock()
	page := &Page{Cursor: latest, Refused: max(refused, in.refused[key])}
	in.mu.Unlock()

	query := "callbacks WHERE engagement = ? AND id > ? AND id <= ? AND " + in.db.Pick("instr", "strpos") + "(host, ?) > 0"
	args := []any{shelf.Name(key), q.After, latest, q.Within}
	if q.Name != "" {
		query, args = query+" AND name = ?", append(args, q.Name)
	}
	if who.sandbox() != "" {
		query, args = query+" AND branch IN ('', ?)", append(args, who.GetFrom().GetBranch())
	}
	size := 0
	return page, each(ctx, in.db.Reader, func(row *sql.Rows) error {
		if n := len(page.GetCallbacks()); n == int(q.Limit) || size > pageBytes {
			page.Cursor, page.More = page.GetCallbacks()[n-1].GetId(), true
			return errEnough
		}
		var id uint64
		var record []byte
		if err := row.Scan(&id, &record); err != nil {
			return err
		}
		c := &firebreakv1.Callback{}
		err := proto.Unmarshal(record, c)
		c.Id, size, page.Callbacks = id, size+len(record), append(page.Callbacks, c)
		return err
	}, in.db.Page("id, record", query, int(q.Limit)+1, pageBytes), args...)
}
