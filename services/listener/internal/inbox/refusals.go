package inbox

import (
	"context"
	"database/sql"
	"errors"
	"log/slog"
	"maps"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
	"github.com/firebreak-dev/firebreak/services/listener/internal/standing"
)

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
