package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"maps"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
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

// A pace is a rate of some things, which may come in bursts of twice that.
type pace struct {
	*rate.Limiter
	of string
}

func newPace(perSecond int, of string) pace {
	return pace{rate.NewLimiter(rate.Limit(perSecond), 2*perSecond), of}
}

func (p pace) exceeded() error { return overQuota(int64(p.Limit()), p.of+" a second") }

// An activity is what is kept of an engagement while it is in use.
type activity struct {
	callbacks, changes pace
	arrived            wait.Signal
}

func (in *Inbox) activityOf(e *standing.Engagement) *activity {
	return standing.Local(e, func() *activity {
		return &activity{callbacks: newPace(int(in.quotas.PerSecond), "callbacks"), changes: newPace(changesPerSecond, "changes to names")}
	})
}

func overQuota(limit int64, of string) error {
	return status.Errorf(codes.ResourceExhausted, "the engagement has reached its quota of %d %s", limit, of)
}

// write makes a change that has size bytes and so many callbacks, if the engagement has room. It
// passes on the number of its callbacks afterwards.
func (in *Inbox) write(ctx context.Context, key standing.Key, callbacks, size int, change func(ctx context.Context, tx *sql.Tx, total int64) error) error {
	return in.db.Change(ctx, key, func(ctx context.Context, tx *sql.Tx) error {
		var total, bytes int64
		err := tx.QueryRowContext(ctx, `INSERT INTO usage (engagement, callbacks, bytes) VALUES (?1, ?2, ?3)
			ON CONFLICT (engagement) DO UPDATE SET callbacks = usage.callbacks + ?2, bytes = usage.bytes + ?3 RETURNING callbacks, bytes`,
			shelf.Name(key), callbacks, size+overhead).Scan(&total, &bytes)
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

// writePaced is write at a pace, which holds for all the listeners together.
func (in *Inbox) writePaced(ctx context.Context, e *standing.Engagement, p pace, callbacks, size int, change func(context.Context, *sql.Tx, int64) error) error {
	if err := admit(ctx, e, p); err != nil {
		return err
	}
	return in.write(ctx, e.Key, callbacks, size, func(ctx context.Context, tx *sql.Tx, total int64) error {
		if admitted, err := in.db.Admit(ctx, tx, e.Key, p.of, int(p.Limit()), p.Burst()); !admitted {
			return cmp.Or(err, p.exceeded())
		}
		return change(ctx, tx, total)
	})
}

// admit is the part of a quota that needs no disk. It holds a flood to the monitor's speed, since a
// full spool would stall the board and everything else of the engagement's here.
func admit(ctx context.Context, e *standing.Engagement, p pace) error {
	if err := e.Stalled(); err != nil {
		return err
	}
	if !p.Allow() {
		return p.exceeded()
	}
	bounded, cancel := context.WithTimeout(ctx, paceTimeout)
	defer cancel()
	if e.Pace(bounded) != nil && ctx.Err() == nil {
		return status.Error(codes.ResourceExhausted, "the engagement's "+p.of+" are coming faster than its evidence is stored")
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
		in.unsaved[who.Engagement.Key]++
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
		all[shelf.KeyOf(engagement)] = count
		return err
	}, "SELECT engagement, refused FROM usage")
}

// saveRefusals writes the counts of refused callbacks each second, and once more when ctx ends.
func (in *Inbox) saveRefusals(ctx context.Context) {
	for more := true; more; {
		more = wait.Sleep(ctx, time.Second)
		in.mu.Lock()
		counts := maps.Clone(in.unsaved)
		in.mu.Unlock()
		for key, count := range counts {
			if err := in.saveRefused(ctx, key, count); err != nil {
				slog.Warn("cannot save the count of refused callbacks", "tenant", key.Tenant, "engagement", key.Engagement, "error", err)
				break
			}
		}
	}
}

// saveRefused adds to the count, since other listeners do too.
func (in *Inbox) saveRefused(ctx context.Context, key standing.Key, count uint64) error {
	var total uint64
	err := in.db.Change(ctx, key, func(ctx context.Context, tx *sql.Tx) error {
		return tx.QueryRowContext(ctx, `INSERT INTO usage (engagement, refused) VALUES (?1, ?2)
			ON CONFLICT (engagement) DO UPDATE SET refused = usage.refused + ?2 RETURNING refused`, shelf.Name(key), count).Scan(&total)
	})
	if err != nil && !errors.Is(err, shelf.ErrPurged) {
		return err
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.unsaved[key] < count || err != nil { // It has been forgotten.
		delete(in.refused, key)
		delete(in.unsaved, key)
		return nil
	}
	in.unsaved[key] -= count
	if in.refused[key] = total + in.unsaved[key]; in.unsaved[key] == 0 {
		delete(in.unsaved, key)
	}
	return nil
}
