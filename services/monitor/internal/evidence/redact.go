package evidence

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

const (
	// maxCompared bounds the removed bodies of which copies are looked for, and maxNamed the events in a notice.
	maxCompared = 1 << 14
	maxNamed    = 20
)

// A redaction is one request, and what it finds.
type redaction struct {
	*firebreakv1.RedactEvidenceRequest
	// removed has the hashes of what goes.
	removed                       map[string]bool
	traces                        *traces
	needed, leaves, along, copies mention
}

// A mention is some events, of which a notice names the first.
type mention struct {
	named []string
	count int
}

func (m *mention) add(ref bundle.Ref) {
	if m.count++; len(m.named) < maxNamed {
		m.named = append(m.named, ref.String())
	}
}

func (m *mention) notice(format string) []string {
	if m.count == 0 {
		return nil
	}
	list := strings.Join(m.named, ", ")
	if m.count > len(m.named) {
		list += fmt.Sprintf(" and %d more", m.count-len(m.named))
	}
	return []string{fmt.Sprintf(format, list)}
}

// Redact removes the bodies that a request chooses, and the other records of the same traffic, for the token actor.
func (a *Archive) Redact(ctx context.Context, log LogName, actor string, req *firebreakv1.RedactEvidenceRequest) (*firebreakv1.RedactEvidenceResponse, error) {
	if log.IsAudit() {
		return nil, status.Error(codes.FailedPrecondition, "an audit log cannot be redacted")
	}
	done, err := a.begin(ctx, log)
	if err != nil {
		return nil, err
	}
	defer done()
	a.store.mayHaveStrays(log)
	x, reply := &redaction{RedactEvidenceRequest: req, removed: map[string]bool{}, traces: newTraces()}, &firebreakv1.RedactEvidenceResponse{}
	// All is found before any goes, since nothing leads to the copies of what has gone.
	if err := x.survey(ctx, a.store, log); err != nil {
		return nil, err
	}
	for _, late := range []bool{false, true} {
		m := &removal{Archive: a, log: log, actor: actor, reason: req.GetReason(), late: late, names: req.GetBodies(), dryRun: req.GetDryRun()}
		if err := x.remove(ctx, m); err != nil {
			return nil, err
		}
		reply.Bodies, reply.Bytes = reply.GetBodies()+m.bodies, reply.GetBytes()+m.bytes
	}
	if !req.GetDryRun() {
		if err := a.store.sweep(ctx, log); err != nil {
			return nil, err
		}
	}
	needed := x.needed.notice("the engagement itself cannot be redacted, since the proof of scope needs it: %s")
	if reply.GetBodies() == 0 && needed != nil {
		return nil, status.Error(codes.FailedPrecondition, needed[0])
	}
	reply.Notices = slices.Concat(needed, x.leaves.notice("the text is also outside the bodies, where nothing can be redacted: %s"),
		x.along.notice("other records of the same traffic go with it: %s"), x.copies.notice("the same data is still in other bodies: %s"))
	if x.traces.full {
		reply.Notices = append(reply.Notices, fmt.Sprintf("the holds and captures of only the first %d requests were looked for; choose fewer at a time", maxCompared))
	}
	return reply, nil
}

// spansIn returns those to search in one of the two logs, in order and apart.
func (x *redaction) spansIn(ctx context.Context, s *Store, log LogName, late bool) (spans []Span, err error) {
	head, err := s.Head(ctx, log.part(late))
	switch {
	case err != nil:
		return nil, err
	case len(x.GetEvents()) == 0:
		return []Span{{1, head.Size}}, nil
	case late != x.GetLate():
		return nil, nil
	}
	next := uint64(1)
	for _, span := range slices.SortedFunc(slices.Values(x.GetEvents()), func(a, b *firebreakv1.EventSpan) int { return cmp.Compare(a.GetFirst(), b.GetFirst()) }) {
		if span.GetLast() > head.Size {
			return nil, status.Errorf(codes.NotFound, "there is no %s; that log has %d", bundle.Ref{Late: late, ID: span.GetLast()}, head.Size)
		}
		spans, next = append(spans, Span{max(next, span.GetFirst()), span.GetLast()}), max(next, span.GetLast()+1)
	}
	return spans, nil
}

// chooses reports whether the request itself names a body, which has its data if that is searched.
func (x *redaction) chooses(ref bundle.Ref, body *firebreakv1.Body) bool {
	return (len(x.GetBodies()) == 0 || slices.Contains(x.GetBodies(), body.GetName())) && bytes.Contains(body.GetData(), x.GetContaining()) && x.covers(ref)
}

func (x *redaction) covers(ref bundle.Ref) bool {
	return len(x.GetEvents()) == 0 || slices.ContainsFunc(x.GetEvents(), func(span *firebreakv1.EventSpan) bool {
		return ref.Late == x.GetLate() && span.GetFirst() <= ref.ID && ref.ID <= span.GetLast()
	})
}

// each shows visit the rows in a span of one of the two logs, with their data if that is searched.
func (x *redaction) each(ctx context.Context, s *Store, log LogName, late bool, span Span, visit func(bundle.Ref, row) error) error {
	blobs := &blobReader{store: s, log: log.part(late)}
	for r, err := range s.rows(ctx, blobs.log, span) {
		ref := bundle.Ref{Late: late, ID: r.event.GetId()}
		if err == nil && len(x.GetContaining()) > 0 && x.covers(ref) {
			err = blobs.fill(ctx, r.event, r.places)
		}
		if err == nil {
			err = visit(ref, r)
		}
		if err != nil {
			return err
		}
		for _, body := range r.event.GetBodies() {
			body.Data = nil // Or a page's would all be in memory.
		}
	}
	return nil
}

// survey finds what the request chooses, and where else that is.
func (x *redaction) survey(ctx context.Context, s *Store, log LogName) error {
	for _, late := range []bool{false, true} {
		spans, err := x.spansIn(ctx, s, log, late)
		for i := 0; err == nil && i < len(spans); i++ {
			err = x.each(ctx, s, log, late, spans[i], x.note)
		}
		if err != nil {
			return err
		}
	}
	return x.traces.complete(ctx, s, log)
}

func (x *redaction) note(ref bundle.Ref, r row) error {
	if text := x.GetContaining(); len(text) > 0 && bytes.Contains(r.leaf, text) {
		x.leaves.add(ref)
	}
	for _, body := range r.event.GetBodies() { // Those that have gone too, so that a repeat finishes the work.
		switch {
		case !x.chooses(ref, body):
		case recheck.Needs(r.event, body):
			x.needed.add(ref)
		default:
			if x.traces.add(r.event, body); len(x.removed) < maxCompared {
				x.removed[body.GetDataSha256()] = true
			}
		}
	}
	return nil
}

// remove takes what has been found out of one of the two logs, and notes the events that keep the same data.
func (x *redaction) remove(ctx context.Context, m *removal) error {
	head, err := m.store.Head(ctx, m.log.part(m.late))
	if err != nil || len(x.removed) == 0 {
		return err
	}
	err = x.each(ctx, m.store, m.log, m.late, Span{1, head.Size}, func(ref bundle.Ref, r row) error {
		stays, copied := false, false
		err := m.take(ctx, r, func(body *firebreakv1.Body) bool {
			if x.chooses(ref, body) {
				return true
			}
			isCopy := x.traces.has(r.event, body)
			copied, stays = copied || isCopy, stays || (!isCopy && (x.removed[body.GetDataSha256()] || x.traces.mayRepeat(r.event, body)))
			return isCopy
		})
		if copied {
			x.along.add(ref)
		}
		if stays {
			x.copies.add(ref)
		}
		return err
	})
	if err != nil {
		return err
	}
	return m.flush(ctx)
}
