package webhook

import (
	"database/sql"
	"errors"
	"testing"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/database"
	"github.com/firebreak-dev/firebreak/internal/storetest"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence/evidencetest"
)

func TestTheOutboxPassesToALogsNextWriter(t *testing.T) {
	storetest.EachDatabase(t, func(t *testing.T, newPlace func(testing.TB) database.Place) {
		ctx, place, to, now := t.Context(), newPlace(t), endpoint{shop, "a.test"}, time.Now()
		var notes []note
		for i := range uint64(burst + 3) {
			notes = append(notes, note{to, &firebreakv1.Event{Id: i + 1, Kind: "alert"}, time.Hour})
		}
		old := outbox{evidencetest.OpenIn(t, place)}
		check(t, old.add(ctx, shop, notes, paces{}, now))
		first, err := old.take(ctx, to, now)
		check(t, err)

		next := outbox{evidencetest.OpenIn(t, place)}
		if _, err := old.take(ctx, to, now); !errors.Is(err, evidence.ErrElsewhere) {
			t.Errorf("the former writer takes a message: %v", err)
		}
		for o, want := range map[outbox]int{old: 0, next: 1} {
			if dues, err := o.dues(ctx); err != nil || len(dues) != want {
				t.Errorf("got %v, %v; want %d endpoints", dues, err, want)
			}
		}
		check(t, next.add(ctx, shop, notes, paces{}, now))
		if oldest, err := next.surplus(ctx, to, burst); err != nil || oldest.id != first.id {
			t.Errorf("the oldest is %v, %v", oldest, err)
		}
		check(t, next.postpone(ctx, to, first, now.Add(time.Minute)))
		var messages, events uint64
		for {
			l, err := next.take(ctx, to, now.Add(time.Hour))
			if errors.Is(err, sql.ErrNoRows) {
				break
			}
			check(t, err)
			check(t, next.remove(ctx, to, l))
			messages, events = messages+1, events+l.Data.Count
		}
		if messages != burst+1 || events != burst+3 {
			t.Errorf("%d messages have %d events", messages, events)
		}
	})
}
