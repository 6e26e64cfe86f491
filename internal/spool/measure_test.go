package spool

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics/metricstest"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func TestMetricsFollowTheSpool(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{down: true}
		s, l := open(t, t.TempDir(), m)
		before := metricstest.Scrape(t, pki.Proxy)
		other, err := s.Hold("acme", "other")
		must(t, errors.Join(err, other.Commit(t.Context(), &firebreakv1.Event{Kind: "flow", Channel: "internet", Verdict: "deny", Count: 500})))
		for range 17 {
			l.Append(event("end", 1000))
		}
		time.Sleep(time.Minute)
		now := metricstest.Scrape(t, pki.Proxy)
		now.Want(map[string]float64{
			`firebreak_spool_engagements`: 2, `firebreak_spool_wait_seconds`: 60,
			`firebreak_stalled_engagements{reason="full"}`: 1, `firebreak_stalled_engagements{reason="unread"}`: 1,
		})
		now.Since(before).Want(map[string]float64{
			`firebreak_flows_total{channel="internet",verdict="deny"}`: 500, `firebreak_events_total{stage="lost"}`: 2, `firebreak_events_total{stage="sent"}`: 0,
		})
		if now.Series["firebreak_spool_fullest_ratio"] < 0.9 || now.Series["firebreak_spool_used_bytes"] < 15000 {
			t.Errorf("got %v", now.Series)
		}

		m.set(false, false)
		time.Sleep(time.Second)
		now = metricstest.Scrape(t, pki.Proxy)
		now.Want(map[string]float64{`firebreak_spool_used_bytes`: 0, `firebreak_spool_wait_seconds`: 0, `firebreak_stalled_engagements{reason="full"}`: 0})
		now.Since(before).Want(map[string]float64{`firebreak_events_total{stage="sent"}`: 17})
	})
}
