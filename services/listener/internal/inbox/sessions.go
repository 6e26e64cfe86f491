package inbox

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"database/sql"
	"errors"
	"regexp"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
)

const (
	maxSessions = 1000
	// A session that has not been polled for idleSession gives way at the quota, since a tool that is killed never deregisters.
	idleSession = time.Hour
	// pollGrain is how exactly the time of the last poll is kept.
	pollGrain = time.Minute
)

// A Session is an interactsh client's claim on every host that has its id. The listener remembers how
// far each sandbox has read, so a fork that has a copy of the client takes nothing from its parent.
type Session struct{ ID, Secret string }

var sessionID = regexp.MustCompile(`^[a-z0-9]{3,63}$`)

// The client looks for these words.
var errNoSession = status.Error(codes.InvalidArgument, "could not get correlation-id from cache")

type storedSession struct {
	sandbox   string
	publicKey []byte
	cursor    uint64
	polled    int64
}

// session finds one by its id and secret.
func (in *Inbox) session(ctx context.Context, who Author, s Session) (found storedSession, err error) {
	if !sessionID.MatchString(s.ID) {
		return found, errNoSession
	}
	var sum []byte
	err = in.db.Reader.QueryRowContext(ctx, `SELECT sandbox, secret_sha256, public_key, polled,
		coalesce((SELECT cursor FROM cursors WHERE engagement = ?1 AND session = ?2 AND sandbox = ?3), start)
		FROM sessions WHERE engagement = ?1 AND id = ?2`, shelf.Name(who.Engagement.Key), s.ID, who.sandbox()).Scan(&found.sandbox, &sum, &found.publicKey, &found.polled, &found.cursor)
	if given := sha256.Sum256([]byte(s.Secret)); errors.Is(err, sql.ErrNoRows) || (err == nil && subtle.ConstantTimeCompare(sum, given[:]) != 1) {
		err = errNoSession
	}
	return found, err
}

// Register starts a session. To repeat that with the same secret changes nothing.
func (in *Inbox) Register(ctx context.Context, who Author, s Session, publicKey []byte) error {
	if !sessionID.MatchString(s.ID) || s.Secret == "" {
		return invalid("correlation-id must be 3 to 63 lower-case letters and digits, and there must be a secret-key")
	}
	if _, err := in.session(ctx, who, s); !errors.Is(err, errNoSession) {
		return err
	}
	e, engagement, sum := who.event("callback.register"), shelf.Name(who.Engagement.Key), sha256.Sum256([]byte(s.Secret))
	e.Destination = s.ID
	return in.change(ctx, who, e, len(publicKey), func(ctx context.Context, tx *sql.Tx, latest int64) error {
		if err := roomForSession(ctx, tx, engagement, s.ID, time.Now()); err != nil {
			return err
		}
		_, err := tx.ExecContext(ctx, "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?)", engagement, s.ID, who.sandbox(), sum[:], publicKey, latest, time.Now().Unix())
		return err
	})
}

func roomForSession(ctx context.Context, tx *sql.Tx, engagement, id string, now time.Time) error {
	var count, same int
	err := tx.QueryRowContext(ctx, "SELECT count(*), count(*) FILTER (WHERE id = ?) FROM sessions WHERE engagement = ?", id, engagement).Scan(&count, &same)
	switch {
	case err != nil:
		return err
	case same > 0:
		return invalid("correlation-id provided already exists")
	case count < maxSessions:
		return nil
	}
	var idle string
	err = tx.QueryRowContext(ctx, "SELECT id FROM sessions WHERE engagement = ? AND polled < ? ORDER BY polled LIMIT 1", engagement, now.Add(-idleSession).Unix()).Scan(&idle)
	if errors.Is(err, sql.ErrNoRows) {
		return overQuota(maxSessions, "interactsh sessions")
	} else if err != nil {
		return err
	}
	return endSession(ctx, tx, engagement, idle)
}

func endSession(ctx context.Context, tx *sql.Tx, engagement, id string) error {
	_, err := tx.ExecContext(ctx, "DELETE FROM sessions WHERE engagement = ? AND id = ?", engagement, id)
	if err == nil {
		_, err = tx.ExecContext(ctx, "DELETE FROM cursors WHERE engagement = ? AND session = ?", engagement, id)
	}
	return err
}

// Poll returns a session's key, and the callbacks that this sandbox has not had from it.
func (in *Inbox) Poll(ctx context.Context, who Author, s Session) (publicKey []byte, _ []*firebreakv1.Callback, _ error) {
	found, err := in.session(ctx, who, s)
	if err != nil {
		return nil, nil, err
	}
	page, err := in.Read(ctx, who, Query{Within: s.ID, After: found.cursor, Limit: maxPage})
	if err == nil && (page.GetCursor() > found.cursor || time.Since(time.Unix(found.polled, 0)) > pollGrain) {
		err = in.db.Change(ctx, who.Engagement.Key, func(ctx context.Context, tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, "INSERT INTO cursors VALUES (?1, ?2, ?3, ?4) ON CONFLICT (engagement, session, sandbox) DO UPDATE SET cursor = "+in.greatest()+"(cursors.cursor, ?4)",
				shelf.Name(who.Engagement.Key), s.ID, who.sandbox(), page.GetCursor())
			if err == nil {
				_, err = tx.ExecContext(ctx, "UPDATE sessions SET polled = ? WHERE engagement = ? AND id = ?", time.Now().Unix(), shelf.Name(who.Engagement.Key), s.ID)
			}
			return err
		})
	}
	return found.publicKey, page.GetCallbacks(), err
}

// Deregister ends a session, unless another sandbox started it.
func (in *Inbox) Deregister(ctx context.Context, who Author, s Session) error {
	found, err := in.session(ctx, who, s)
	if err != nil || found.sandbox != who.sandbox() {
		return err
	}
	return in.db.Change(ctx, who.Engagement.Key, func(ctx context.Context, tx *sql.Tx) error {
		return endSession(ctx, tx, shelf.Name(who.Engagement.Key), s.ID)
	})
}
