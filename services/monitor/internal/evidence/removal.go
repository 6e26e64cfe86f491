package evidence

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/recheck"
)

// maxSpans bounds one record. A bundle may have to repeat it.
const maxSpans = 256

// A removal gathers the bodies that are chosen in one log into records, and has each carried out.
type removal struct {
	*Archive
	log LogName
	// actor, reason, late and expired are for the records. names is as in a span.
	actor, reason string
	late, expired bool
	names         []string
	dryRun        bool

	detail *firebreakv1.RedactionDetail
	// open means that the last span can be extended: it would cover nothing between that is to stay.
	open          bool
	bodies, bytes uint64
}

// present returns those of a row's bodies that still have data.
func (r row) present() (bodies []*firebreakv1.Body, sizes map[*firebreakv1.Body]uint64, err error) {
	at, err := layoutOf(r.event, r.places)
	if err != nil {
		return nil, nil, fmt.Errorf("event %d: %w", r.event.GetId(), err)
	}
	sizes = map[*firebreakv1.Body]uint64{}
	for i, p := range at.places {
		if body := r.event.GetBodies()[i]; p.length > 0 {
			bodies, sizes[body] = append(bodies, body), p.length
		}
	}
	return bodies, sizes, nil
}

// take is shown each row in order. It removes the bodies that have the name of one that is chosen.
func (m *removal) take(ctx context.Context, r row, chosen func(*firebreakv1.Body) bool) error {
	present, sizes, err := r.present()
	if err != nil {
		return err
	}
	present = slices.DeleteFunc(present, func(body *firebreakv1.Body) bool { return recheck.Needs(r.event, body) })
	var names []string
	for _, body := range present {
		if chosen(body) {
			names = append(names, body.GetName())
		}
	}
	goes := func(body *firebreakv1.Body) bool { return slices.Contains(names, body.GetName()) }
	fits := func(list []string) bool {
		return !slices.ContainsFunc(present, func(b *firebreakv1.Body) bool {
			return goes(b) != (len(list) == 0 || slices.Contains(list, b.GetName()))
		})
	}
	spans := m.detail.GetSpans()
	if m.open = m.open && fits(spans[len(spans)-1].GetBodies()); len(names) == 0 {
		return nil
	}
	if !m.open {
		if len(spans) == maxSpans {
			if err := m.flush(ctx); err != nil {
				return err
			}
		}
		span := &firebreakv1.RedactedSpan{First: r.event.GetId(), Bodies: names}
		if fits(m.names) {
			span.Bodies = m.names
		}
		m.detail = cmp.Or(m.detail, &firebreakv1.RedactionDetail{Late: m.late, Expired: m.expired})
		m.detail.Spans, m.open = append(m.detail.Spans, span), true
	}
	m.detail.Spans[len(m.detail.Spans)-1].Last = r.event.GetId()
	for _, body := range present {
		if goes(body) {
			m.detail.Bodies++
			m.detail.Bytes += sizes[body]
		}
	}
	return nil
}

func (m *removal) flush(ctx context.Context) error {
	detail := m.detail
	if m.detail, m.open = nil, false; detail == nil {
		return nil
	}
	if m.bodies, m.bytes = m.bodies+detail.GetBodies(), m.bytes+detail.GetBytes(); m.dryRun {
		return nil
	}
	return m.remove(ctx, m.log, &firebreakv1.Event{Kind: bundle.RedactionKind, Actor: m.actor, Reason: m.reason, Detail: &firebreakv1.Event_Redaction{Redaction: detail}})
}

// begin takes an engagement's turn, and finishes whatever removal was interrupted.
func (a *Archive) begin(ctx context.Context, log LogName) (done func(), err error) {
	if _, err := a.store.Hold(ctx, log); err != nil {
		return nil, err
	}
	if done, err = a.removing.Take(ctx, log); err != nil {
		return nil, err
	}
	if err := a.carryOut(ctx, log); err != nil {
		done()
		return nil, err
	}
	return done, nil
}
