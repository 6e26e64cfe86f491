package inbox

import (
	"context"
	"database/sql"
	"log/slog"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

const (
	// changesPerSecond is for names, responses and sessions together.
	changesPerSecond = 200
	// overhead is charged for each thing that is kept or recorded, so that small ones are not free.
	overhead = 256
	// paceTimeout is how long a callback waits for the monitor to catch up.
	paceTimeout = 5 * time.Second
)

// An activity is what is kept of an engagement while it is in use.
type activity struct {
	callbacks, changes *rate.Limiter
	arrived            wait.Signal
}

func (in *Inbox) activityOf(e *standing.Engagement) *activity {
	return standing.Local(e, func() *activity {
		perSecond := int(in.quotas.PerSecond)
		return &activity{callbacks: rate.NewLimiter(rate.Limit(perSecond), 2*perSecond), changes: rate.NewLimiter(changesPerSecond, 2*changesPerSecond)}
	})
}

func overQuota(limit int64, of string) error {
	return status.Errorf(codes.ResourceExhausted, "the engagement has reached its quota of %d %s", limit, of)
}

// write makes a change that has size bytes and so many callbacks, if the engagement has room. It
// passes on the number of its callbacks afterwards.
func (in *Inbox) write(ctx context.Context, key standing.Key, callbacks, size int, change func(ctx context.Context, tx *sql.Tx, total int64) error) error {
	return in.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
		var total, bytes int64
		err := tx.QueryRowContext(ctx, `INSERT INTO usage (engagement, callbacks, bytes) VALUES (?1, ?2, ?3)
			ON CONFLICT DO UPDATE SET callbacks = callbacks + ?2, bytes = bytes + ?3 RETURNING callbacks, bytes`,
			stored(key), callbacks, size+overhead).Scan(&total, &bytes)
		switch {
		case err != nil:
			return err
		case callbacks > 0 && total > in.quotas.Total:
			return overQuota(in.quotas.Total, "callbacks")
		case bytes > in.quotas.MiB<<20:
			return overQuota(in.quotas.MiB, "MiB at the listener")
		}
		return change(ctx, tx, total)
	})
}

// admit is the part of a quota that needs no disk. It holds a flood to the monitor's speed, since a
// full spool would stall the board and everything else of the engagement's here.
func admit(ctx context.Context, e *standing.Engagement, limiter *rate.Limiter, of string) error {
	if err := e.Stalled(); err != nil {
		return err
	}
	if !limiter.Allow() {
		return overQuota(int64(limiter.Limit()), of+" a second")
	}
	bounded, cancel := context.WithTimeout(ctx, paceTimeout)
	defer cancel()
	if e.Pace(bounded) != nil && ctx.Err() == nil {
		return status.Error(codes.ResourceExhausted, "the engagement's "+of+" are coming faster than its evidence is stored")
	}
	return ctx.Err()
}

// Refuse counts a refusal in the evidence, if err is one, and returns err.
func Refuse(who Author, err error) error {
	verdict := map[codes.Code]string{codes.ResourceExhausted: "shed", codes.PermissionDenied: string(policy.Deny)}[status.Code(err)]
	if verdict != "" {
		e := who.event("callback.refused")
		e.Verdict, e.Reason, e.Serving = verdict, status.Convert(err).Message(), nil
		who.Engagement.Count(e)
	}
	return err
}

// Miss is Refuse for a callback, which readers are then told that they have missed.
func (in *Inbox) Miss(who caller.Caller, err error) error {
	if status.Code(err) == codes.ResourceExhausted {
		in.mu.Lock()
		in.refused[who.Engagement.Key]++
		in.unsaved[who.Engagement.Key] = true
		in.mu.Unlock()
	}
	return Refuse(Author{Caller: who}, err)
}

func (in *Inbox) savedRefusals(ctx context.Context) (map[standing.Key]uint64, error) {
	all := map[standing.Key]uint64{}
	return all, each(ctx, in.db.Reader, func(row *sql.Rows) error {
		var engagement string
		var count uint64
		err := row.Scan(&engagement, &count)
		all[keyOf(engagement)] = count
		return err
	}, "SELECT engagement, refused FROM usage")
}

// saveRefusals does so each second, and once more when ctx ends.
func (in *Inbox) saveRefusals(ctx context.Context) {
	for more := true; more; {
		more = wait.Sleep(ctx, time.Second)
		counts := map[standing.Key]uint64{}
		in.mu.Lock()
		for key := range in.unsaved {
			counts[key] = in.refused[key]
		}
		clear(in.unsaved)
		in.mu.Unlock()
		for key, count := range counts {
			err := in.db.Write(ctx, func(ctx context.Context, tx *sql.Tx) error {
				_, err := tx.ExecContext(ctx, "INSERT INTO usage (engagement, refused) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET refused = ?2", stored(key), count)
				return err
			})
			if err != nil {
				slog.Warn("cannot save the count of refused callbacks", "tenant", key.Tenant, "engagement", key.Engagement, "error", err)
			}
		}
	}
}
