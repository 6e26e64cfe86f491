package timeline

import (
	"cmp"
	"context"
	"slices"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

const (
	defaultPageSize = 100
	// pageBytes keeps a page within the 4 MiB that gRPC clients accept by default.
	pageBytes = 1 << 20
	// pageBlocks bounds the events that are looked at for one page.
	pageBlocks = 128
)

var errPageToken = status.Error(codes.InvalidArgument, "page_token is not one that this call returned")

// Query returns one page of a log's events.
func (x *Index) Query(ctx context.Context, log evidence.LogName, req *firebreakv1.QueryEventsRequest) (*firebreakv1.QueryEventsResponse, error) {
	filter, err := filterOf(req)
	if err != nil {
		return nil, err
	}
	head, err := x.store.Head(ctx, log)
	if err != nil {
		return nil, err
	}
	within, err := bounds(req, head.Size)
	if err != nil {
		return nil, err
	}
	forward := req.GetOldestFirst()
	spans, whole := idSpans(req.GetIds(), within, forward), true
	if len(req.GetIds()) == 0 {
		if spans, whole, err = x.candidates(ctx, log, filter, within, forward); err != nil {
			return nil, err
		}
	}

	reply := &firebreakv1.QueryEventsResponse{LastId: head.Size}
	limit, size, full := int(cmp.Or(req.GetPageSize(), defaultPageSize)), 0, false
	var seen uint64
	for i := 0; i < len(spans) && !full; i++ {
		err := x.store.Scan(ctx, log, spans[i], forward, func(e *firebreakv1.Event) bool {
			if seen = e.GetId(); filter.Matches(e) {
				reply.Events, size = append(reply.Events, e), size+proto.Size(e)
			}
			full = len(reply.GetEvents()) == limit || size > pageBytes
			return !full
		})
		if err != nil {
			return nil, err
		}
	}
	fill := x.store.Filler(ctx, log)
	for i, size := 0, 0; i < len(reply.GetEvents()) && !req.GetOmitData(); i++ {
		e := reply.GetEvents()[i]
		if err := fill(e); err != nil {
			return nil, err
		}
		if size += proto.Size(e); size > pageBytes {
			reply.Events, seen, full = reply.GetEvents()[:i+1], e.GetId(), true
		}
	}
	if atEnd := forward && seen == within.Last || !forward && seen == within.First; (full || !whole) && !atEnd {
		reply.NextPageToken = strconv.FormatUint(seen, 10)
	}
	return reply, nil
}

// Each shows visit every event that a query selects, until it returns false.
func (x *Index) Each(ctx context.Context, log evidence.LogName, req *firebreakv1.QueryEventsRequest, visit func(*firebreakv1.Event) bool) error {
	for req = proto.CloneOf(req); ; {
		page, err := x.Query(ctx, log, req)
		for _, e := range page.GetEvents() {
			if !visit(e) {
				return nil
			}
		}
		if req.PageToken = page.GetNextPageToken(); req.GetPageToken() == "" {
			return err
		}
	}
}

// bounds returns the ids that a page may have. Its token is the last one that the page before looked at.
func bounds(req *firebreakv1.QueryEventsRequest, size uint64) (evidence.Span, error) {
	span := evidence.Span{First: min(req.GetAfterId(), size) + 1, Last: size}
	if req.GetBeforeId() > 0 {
		span.Last = min(span.Last, req.GetBeforeId()-1)
	}
	if req.GetPageToken() == "" {
		return span, nil
	}
	seen, err := strconv.ParseUint(req.GetPageToken(), 10, 63)
	switch {
	case err != nil || seen == 0:
		return span, errPageToken
	case req.GetOldestFirst():
		span.First = max(span.First, seen+1)
	default:
		span.Last = min(span.Last, seen-1)
	}
	return span, nil
}

func idSpans(ids []uint64, within evidence.Span, forward bool) (spans []evidence.Span) {
	for _, id := range slices.Compact(slices.Sorted(slices.Values(ids))) {
		if within.First <= id && id <= within.Last {
			spans = append(spans, evidence.Span{First: id, Last: id})
		}
	}
	if !forward {
		slices.Reverse(spans)
	}
	return spans
}

// candidates returns, in order, the first spans that may have a match, and whether those are all.
func (x *Index) candidates(ctx context.Context, log evidence.LogName, f Filter, within evidence.Span, forward bool) (spans []evidence.Span, whole bool, err error) {
	var p progress
	expression := f.expression(logToken(log))
	if expression != "" {
		if p, err = x.progress(ctx, log); err != nil {
			return nil, false, err
		}
	}
	indexed := evidence.Span{First: within.First, Last: min(within.Last, p.indexed())}
	// What is not in the index yet is read.
	tail := evidence.Span{First: max(within.First, p.indexed()+1), Last: within.Last}
	var tails []evidence.Span
	const most = pageBlocks * blockEvents
	switch whole = true; {
	case tail.First > tail.Last:
	case tail.Last-tail.First < most:
		tails = []evidence.Span{tail}
	case forward:
		tails, whole = []evidence.Span{{First: tail.First, Last: tail.First + most}}, false
	default:
		return []evidence.Span{{First: tail.Last - most, Last: tail.Last}}, false, nil
	}
	if indexed.First <= indexed.Last {
		if spans, err = x.blocks(ctx, p.id, expression, indexed, forward); err != nil {
			return nil, false, err
		}
	}
	switch cut := len(spans) == pageBlocks; {
	case !forward:
		return append(tails, spans...), !cut, nil
	case cut:
		return spans, false, nil
	}
	return append(spans, tails...), whole, nil
}

// blocks returns the parts of a span that lie in the first blocks that an expression matches.
func (x *Index) blocks(ctx context.Context, log uint64, expression string, within evidence.Span, forward bool) (spans []evidence.Span, err error) {
	query := "SELECT rowid FROM blocks WHERE blocks MATCH ? AND rowid BETWEEN ? AND ? ORDER BY rowid"
	if !forward {
		query += " DESC"
	}
	base := log << logShift
	rows, err := x.db.Reader.QueryContext(ctx, query+" LIMIT ?", expression, base+(within.First-1)/blockEvents, base+(within.Last-1)/blockEvents, pageBlocks)
	if err != nil {
		return nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var row uint64
		if err := rows.Scan(&row); err != nil {
			return nil, err
		}
		before := (row - base) * blockEvents
		spans = append(spans, evidence.Span{First: max(within.First, before+1), Last: min(within.Last, before+blockEvents)})
	}
	return spans, rows.Err()
}
