package inbox

import (
	"context"
	"database/sql"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/listener/internal/caller"
	"github.com/firebreak-dev/firebreak/services/listener/internal/shelf"
)

const (
	// Kept is how much of each side of a callback is kept.
	Kept = 64 << 10
	// stallPoll is how often a stream that is stalled looks again.
	stallPoll = 100 * time.Millisecond
)

// line makes a target's text short, valid and harmless.
func line(text string) string { return plain.Line(text[:min(len(text), 300)]) }

// Record returns once a callback and its event are on disk, or says why it is refused. It sets the
// callback's id, time, origin and bodies.
func (in *Inbox) Record(ctx context.Context, who caller.Caller, c *firebreakv1.Callback, request, response *firebreakv1.Body) error {
	c.Host, c.Summary, c.MailFrom = line(strings.ToLower(c.GetHost())), line(c.GetSummary()), line(c.GetMailFrom())
	c.Request, c.RequestSize, c.Response = request.GetData(), request.GetSize(), response.GetData()
	c.Time, c.Serving = timestamppb.Now(), who.GetServing()
	if who.GetFrom().GetReplica() != "" {
		c.Branch = who.GetFrom().GetBranch()
	}
	record, err := proto.Marshal(c)
	if err != nil {
		return err
	}
	e, live := who.Engagement, in.activityOf(who.Engagement)
	err = in.writePaced(ctx, e, live.callbacks, 1, len(record), func(ctx context.Context, tx *sql.Tx, id int64) error {
		c.Id = uint64(id)
		if _, err := tx.ExecContext(ctx, "INSERT INTO callbacks VALUES (?, ?, ?, ?, ?, ?)", shelf.Name(e.Key), id, c.GetName(), c.GetBranch(), c.GetHost(), record); err != nil {
			return err
		}
		return in.db.Tell(ctx, tx, e.Key)
	})
	if err != nil {
		return in.Miss(who, err)
	}
	fault.Point("callback.stored")
	defer live.arrived.Notify()
	e.Append(eventOf(who, "callback", c, request, response))
	return e.Sync(ctx)
}

// RecordPiece returns once some bytes of a connection to a leased port are evidence on disk, and may
// be passed on. who sent them. It waits while the engagement is stalled.
func (in *Inbox) RecordPiece(ctx context.Context, who caller.Caller, c *firebreakv1.Callback, direction string, data []byte) error {
	e := who.Engagement
	for e.Stalled() != nil && wait.Sleep(ctx, stallPoll) {
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err := in.write(ctx, e.Key, 0, len(data), func(context.Context, *sql.Tx, int64) error { return nil }); err != nil {
		return Refuse(Author{Caller: who}, err)
	}
	if err := e.Pace(ctx); err != nil {
		return err
	}
	return e.Commit(ctx, eventOf(who, "callback.data", c, spool.BodyOf(direction, data, len(data))))
}

// Note records a step in the life of a connection to a leased port.
func Note(who caller.Caller, kind string, c *firebreakv1.Callback, reason string) {
	e := eventOf(who, kind, c)
	e.Reason = reason
	who.Engagement.Append(e)
}

func eventOf(who caller.Caller, kind string, c *firebreakv1.Callback, bodies ...*firebreakv1.Body) *firebreakv1.Event {
	e := Author{Caller: who}.event(kind)
	detail := &firebreakv1.CallbackDetail{Id: c.GetId(), Protocol: c.GetProtocol(), Name: c.GetName(), Source: c.GetSource(), Connection: c.GetConnection()}
	if kind == "callback" {
		e.Verdict, detail.Summary = string(policy.Allow), c.GetSummary()
	}
	e.Destination, e.Detail = fmt.Sprint(c.GetHost(), ":", c.GetPort()), &firebreakv1.Event_Callback{Callback: detail}
	for _, body := range bodies {
		if body.GetSize() > 0 {
			e.Bodies = append(e.Bodies, body)
		}
	}
	return e
}
