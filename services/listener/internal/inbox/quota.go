package inbox

import (
	"cmp"
	"context"
	"database/sql"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/wait"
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
