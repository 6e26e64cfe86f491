package evidence

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/internal/engagement"
)

func sent(log LogName, producer, kind, body string) Batch {
	return Batch{Log: log, Producer: producer, Events: []*firebreakv1.Event{{Kind: kind, Bodies: []*firebreakv1.Body{{Name: "b", Data: []byte(body)}}}}}
}

func TestTheQuotaIsExactAndStopsOnlyItsTenantsProducers(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		const quota, engagements, size = 1 << 20, 8, 300 << 10
		a, large := archiveOf(open(t)), strings.Repeat("x", size)
		s := a.store
		must(t, s.SetQuotas(t.Context(), map[string]int64{"acme": quota, bundle.AuditTenant: 1}))
		// Each has been found to fit before any is stored.
		var appends, judged sync.WaitGroup
		judged.Add(engagements)
		errs := make([]error, engagements)
		for i := range engagements {
			b := sent(LogName{"acme", fmt.Sprint("shop-", i)}, "proxy/a", "http", large)
			b.React = func(*firebreakv1.Event) []*firebreakv1.Event {
				judged.Done()
				judged.Wait()
				return nil
			}
			appends.Go(func() { errs[i] = s.Append(t.Context(), b) })
		}
		appends.Wait()
		taken := 0
		for _, err := range errs {
			if err == nil {
				taken++
			} else {
				wantCode(t, err, codes.ResourceExhausted, "evidence quota of 1 MiB")
			}
		}
		if got := used(t, s, "acme"); taken != quota/size || got > quota || got < uint64(taken*size) || len(blobsIn(t, s)) != taken {
			t.Errorf("%d batches were taken, with %d bytes in %d blobs", taken, got, len(blobsIn(t, s)))
		}

		try := func(log LogName, producer, kind string, want codes.Code) {
			t.Helper()
			if err := s.Append(t.Context(), sent(log, producer, kind, large)); status.Code(err) != want {
				t.Errorf("%s from %s to %v: %v", kind, producer, log, err)
			}
		}
		for _, producer := range []string{"proxy/a", "nodeagent/a", "listener/a"} {
			try(shop, producer, "engagement.closing", codes.ResourceExhausted)
		}
		try(shop, "scheduler/a", "halt.pause", codes.OK)
		try(shop, Monitor, "alert", codes.OK)
		try(LogName{"globex", "shop"}, "proxy/a", "http", codes.OK)
		try(LogName{bundle.AuditTenant, "acme"}, "scheduler/a", "call", codes.OK)

		closed := LogName{"acme", "closed"}
		try(closed, "scheduler/a", "engagement.closing", codes.OK)
		try(closed, "nodeagent/a", "sandbox.end", codes.OK)
		try(closed, "scheduler/a", engagement.CloseKind, codes.OK)
		try(closed, "proxy/a", "flow", codes.OK)
		try(shop, "proxy/a", "http", codes.ResourceExhausted)
		all, err := s.Measure(t.Context(), "acme")
		must(t, err)
		equal(t, "the events of the closed one", all["closed"].GetRecords(), 4)

		before := used(t, s, "acme")
		a.redact(t, &request{Events: events(1, 2)}, 2, "")
		if freed := before - used(t, s, "acme"); freed > 2*size || freed < 2*size-1000 {
			t.Errorf("a redaction has freed %d bytes", freed)
		}
		must(t, s.SetQuotas(t.Context(), nil))
		try(shop, "proxy/a", "http", codes.OK)
	})
}

func TestNoBatchCountsForMoreThanItIsCharged(t *testing.T) {
	s := open(t)
	long := LogName{strings.Repeat("t", 63), strings.Repeat("e", 63)}
	b := sent(long, "nodeagent/"+strings.Repeat("n", 200), "http", "")
	b.Events[0].Bodies = append(b.Events[0].Bodies, &firebreakv1.Body{}, &firebreakv1.Body{Name: strings.Repeat("n", 100), Data: []byte("x")})
	charge := b.charge(Head{}, b.Events)
	must(t, s.Append(t.Context(), b))
	if got := int64(used(t, s, long.Tenant)); got > charge-4 || got < charge-50 { // A later id is longer.
		t.Errorf("it counts for %d, and was charged %d", got, charge)
	}
}

func TestAPurgeLeavesNothingOfItsTenantAndAllOfOthers(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		s := open(t)
		fill := func(tenant, word string) {
			log := LogName{tenant, word + "-engagement"}
			alert := &firebreakv1.Event{Kind: "alert", Reason: word, Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Action: "pause-engagement"}}}
			many := batch(log, 1, dropEvents+10)
			many.Stream = word
			must(t, errors.Join(
				s.Append(t.Context(), many), s.Append(t.Context(), sent(log, "proxy/a", word, word)), s.Record(t.Context(), log, alert),
				s.Append(t.Context(), sent(log, "scheduler/a", engagement.CloseKind, word)), s.Append(t.Context(), sent(log, "proxy/a", word, word)),
				s.Append(t.Context(), sent(LogName{bundle.AuditTenant, tenant}, "scheduler/a", word, word)),
			))
			if head, _ := s.Head(t.Context(), log); head.Size > 0 {
				must(t, errors.Join(s.SetCursor(t.Context(), log, word, 1), s.change(t.Context(), addLetter(log, &meshv1.DumpedLetter{Id: word, Content: []byte(word)}))))
			}
		}
		fill("acme", "doomed")
		fill("acme-2", "spared")
		before := used(t, s, "acme-2")
		if s.Purge(t.Context(), "acme") == nil {
			t.Fatal("a tenant was purged while its writer could go on")
		}
		for range 2 {
			must(t, errors.Join(s.Condemn(t.Context(), "acme"), s.Release(t.Context(), "acme"), s.Purge(t.Context(), "acme")))
			fill("acme", "doomed")
			equal(t, "where it still is", placeWith(t, s, "doomed"), "")
		}
		duties, err := s.Duties(t.Context())
		must(t, err)
		equal(t, "logs with duties", len(duties), 1)
		equal(t, "the other's bytes", used(t, s, "acme-2"), before)
		wantBodies(t, s, LogName{"acme-2", "spared-engagement/late"}, "spared")
		wantBodies(t, s, LogName{bundle.AuditTenant, "acme-2"}, "spared")
	})
}
