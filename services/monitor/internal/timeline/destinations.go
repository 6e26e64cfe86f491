package timeline

import (
	"cmp"
	"context"
	"database/sql"
	"net"
	"strings"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

// A route is a row's key. Allowed ones sort first, so that a scan's denials do not bury them.
type route struct{ verdict, channel, host, sandbox string }

type total struct {
	replica       string
	count, lastID uint64
}

type totals map[route]total

func (t totals) add(e *firebreakv1.Event) {
	switch e.GetKind() {
	case "flow", "dns", "http", "stream":
	default:
		return
	}
	host := e.GetDestination()
	if names := e.GetFlow().GetNames(); len(names) > 0 {
		host = names[0]
	} else if bare, _, err := net.SplitHostPort(host); err == nil {
		host = bare
	}
	if host != "" && e.GetVerdict() != "" {
		key := route{e.GetVerdict(), e.GetChannel(), host, e.GetSandbox()}
		t[key] = total{e.GetReplica(), t[key].count + max(e.GetCount(), 1), e.GetId()}
	}
}

func (t totals) store(ctx context.Context, tx *sql.Tx, log uint64) error {
	add, err := tx.PrepareContext(ctx, `INSERT INTO destinations (log, verdict, channel, host, sandbox, replica, count, last_id) VALUES (?, ?, ?, ?, ?, ?, ?, ?)
		ON CONFLICT DO UPDATE SET count = count + excluded.count, last_id = excluded.last_id`)
	if err != nil {
		return err
	}
	defer add.Close()
	ctx = context.WithoutCancel(ctx) // The driver would watch it from a goroutine.
	for key, sum := range t {
		if _, err := add.ExecContext(ctx, log, key.verdict, key.channel, key.host, key.sandbox, sum.replica, sum.count, sum.lastID); err != nil {
			return err
		}
	}
	return nil
}

// Destinations returns one page of a log's totals.
func (x *Index) Destinations(ctx context.Context, log evidence.LogName, req *firebreakv1.ListDestinationsRequest) (*firebreakv1.ListDestinationsResponse, error) {
	// The host is last in a token, since it alone may have a space.
	after := make([]string, 4)
	if req.GetPageToken() == "" {
		if err := x.CatchUp(ctx, log); err != nil {
			return nil, err
		}
	} else if after = strings.SplitN(req.GetPageToken(), " ", 4); len(after) != 4 {
		return nil, errPageToken
	}
	limit := int(cmp.Or(req.GetPageSize(), defaultPageSize))
	rows, err := x.db.Reader.QueryContext(ctx, `SELECT verdict, channel, host, sandbox, replica, count, last_id FROM destinations
		WHERE log = (SELECT id FROM logs WHERE tenant = ? AND engagement = ?) AND (verdict, channel, host, sandbox) > (?, ?, ?, ?)
		ORDER BY verdict, channel, host, sandbox LIMIT ?`, log.Tenant, log.Engagement, after[0], after[1], after[3], after[2], limit+1)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	reply := &firebreakv1.ListDestinationsResponse{}
	for rows.Next() {
		if len(reply.GetDestinations()) == limit {
			d := reply.GetDestinations()[limit-1]
			reply.NextPageToken = strings.Join([]string{d.GetVerdict(), d.GetChannel(), d.GetSandbox(), d.GetHost()}, " ")
			break
		}
		d := &firebreakv1.Destination{}
		if err := rows.Scan(&d.Verdict, &d.Channel, &d.Host, &d.Sandbox, &d.Replica, &d.Count, &d.LastId); err != nil {
			return nil, err
		}
		reply.Destinations = append(reply.Destinations, d)
	}
	return reply, rows.Err()
}
