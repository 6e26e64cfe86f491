package evidence

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

var shop = LogName{"acme", "shop"}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// batch holds the events numbered from first to last.
func batch(log LogName, first, last uint64) Batch {
	b := Batch{Log: log, Producer: "proxy/a", Stream: "s", FirstSequence: first}
	for n := first; n <= last; n++ {
		b.Events = append(b.Events, &firebreakv1.Event{Kind: fmt.Sprint(n), Tenant: "forged"})
	}
	return b
}

func kinds(t *testing.T, s *Store, log LogName) string {
	t.Helper()
	events, _, err := s.Read(t.Context(), log, 0, func(*firebreakv1.Event) bool { return true })
	must(t, err)
	var kinds []string
	for i, e := range events {
		if e.GetId() != uint64(i+1) || e.GetTenant() != log.Tenant {
			t.Errorf("event %d is %v", i+1, e)
		}
		kinds = append(kinds, e.GetKind())
	}
	return strings.Join(kinds, " ")
}

func TestRepeatsAreDroppedAndHolesAreMarked(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		s := open(t)
		other := LogName{"globex", "shop"}
		for _, b := range []Batch{batch(shop, 1, 3), batch(shop, 1, 3), batch(shop, 2, 5), batch(other, 1, 1), batch(shop, 8, 8), batch(shop, 4, 4)} {
			must(t, s.Append(t.Context(), b))
		}
		if got := kinds(t, s, shop) + "|" + kinds(t, s, other); got != "1 2 3 4 5 gap 8|1" {
			t.Errorf("got %s", got)
		}
	})
}

func TestTheRootDoesNotDependOnBatchesOrRestarts(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		var roots []string
		for _, size := range []uint64{1, 7, 35} {
			at := newSite(t)
			var checkpoint string
			for first := uint64(1); first <= 35; {
				s := at.open(t, "a")
				for restart := first + 5; first < restart; first += size {
					must(t, s.Append(t.Context(), batch(shop, first, first+size-1)))
				}
				checkpoint = checkpointOf(t, s, shop)
				must(t, s.Close())
			}
			text, _, _ := strings.Cut(checkpoint, "\n\n")
			roots = append(roots, text)
		}
		if roots[0] != roots[1] || roots[1] != roots[2] || !strings.HasPrefix(roots[0], "firebreak/acme/shop\n35\n") {
			t.Errorf("got %q", roots)
		}
	})
}

func TestALaterFormatIsRefused(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		at := newSite(t)
		s := at.open(t, "a")
		must(t, s.change(t.Context(), stmt(s.db.Pick("PRAGMA user_version = 99", "UPDATE firebreak_format SET format = 99"))))
		if _, err := Open(t.Context(), at.place, at.blobs); err == nil || !strings.Contains(err.Error(), "format 99") {
			t.Errorf("got %v", err)
		}
	})
}

func TestALogIsScannedInEitherDirectionAcrossPages(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		s := open(t)
		must(t, s.Append(t.Context(), batch(shop, 1, 3*firstPageEvents+5)))
		for oldestFirst, next := range map[bool]uint64{true: 2, false: 3*firstPageEvents + 1} {
			seen := 0
			must(t, s.Scan(t.Context(), shop, Span{2, 3*firstPageEvents + 1}, oldestFirst, func(e *firebreakv1.Event) bool {
				if seen++; e.GetId() != next {
					t.Fatalf("got event %d, want %d", e.GetId(), next)
				} else if next--; oldestFirst {
					next += 2
				}
				return true
			}))
			equal(t, "events", seen, 3*firstPageEvents)
		}
	})
}

func TestOnlyASchedulerSealsALogAndNothingIsThrownAway(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		s := open(t)
		for _, producer := range []string{"proxy/a", "scheduler/a", "scheduler/b"} {
			b := batch(shop, 1, 3)
			b.Producer, b.Events[1].Kind = producer, engagement.CloseKind
			must(t, s.Append(t.Context(), b))
		}
		sealed, err := s.Checkpoint(t.Context(), shop)
		must(t, errors.Join(err, s.Append(t.Context(), batch(shop, 3, 4)), s.Append(t.Context(), batch(shop, 4, 4))))
		if got := kinds(t, s, shop) + "; " + kinds(t, s, shop.Late()); got != "1 engagement.close 3 1 engagement.close; 3 1 3 4" {
			t.Errorf("got %s", got)
		}
		if now, _ := s.Checkpoint(t.Context(), shop); now != sealed {
			t.Error("the sealed log's checkpoint changed")
		}
	})
}
