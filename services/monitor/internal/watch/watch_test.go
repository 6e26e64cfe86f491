package watch

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence/evidencetest"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/timeline"
)

var shop = evidence.LogName{Tenant: "acme", Engagement: "shop"}

type event = firebreakv1.Event

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A monitor has a real store. Its halts go to a fake, which a test answers, so that they can fail.
type monitor struct {
	*Logs
	t       *testing.T
	ctx     context.Context //nolint:containedctx // Ends with the monitor.
	duties  sync.WaitGroup
	stop    func()
	pulls   chan string
	answers chan error
}

func start(t *testing.T, dir string) *monitor {
	t.Helper()
	store := evidencetest.Open(t, dir)
	index, err := timeline.Open(t.Context(), filepath.Join(dir, "index.db"), store)
	must(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	m := &monitor{t: t, ctx: ctx, pulls: make(chan string, 100), answers: make(chan error)}
	m.Logs = New(store, index, func(ctx context.Context, h *firebreakv1.Halt, snapshot bool) error {
		m.pulls <- fmt.Sprintf("%s/%s sandbox=%s alert=%d snapshot=%t", h.GetTenant(), h.GetEngagement(), h.GetTarget().GetSandbox(), h.GetAlert(), snapshot)
		select {
		case err := <-m.answers:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	})
	m.duties.Go(func() { m.Run(ctx) })
	m.stop = sync.OnceFunc(func() {
		cancel()
		m.duties.Wait()
		must(t, errors.Join(index.Close(), store.Close()))
	})
	t.Cleanup(m.stop)
	return m
}

func (m *monitor) try(producer string, events ...*event) error {
	return m.Append(m.ctx, evidence.Batch{Log: shop, Producer: producer, Events: events})
}

func (m *monitor) send(events ...*event) {
	m.t.Helper()
	must(m.t, m.try("scheduler/a", events...))
}

func (m *monitor) terms(version uint32, monitor *firebreakv1.MonitorTerms) *event {
	e, err := engagement.Event("engagement.update", &firebreakv1.Engagement{Name: "shop", PolicyVersion: version, Monitor: monitor, Scope: &firebreakv1.Scope{}})
	must(m.t, err)
	return e
}

func tampering(sandbox string) *event { return &event{Kind: "agent.tamper", Sandbox: sandbox} }

func expect(t *testing.T, from <-chan string, want string) {
	t.Helper()
	select {
	case got := <-from:
		if got != want {
			t.Fatalf("got %q, want %q", got, want)
		}
	case <-time.After(time.Minute):
		t.Fatalf("nothing came; want %q", want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("never: " + what)
		}
	}
}

func (m *monitor) kinds(after uint64) string {
	var kinds []string
	must(m.t, m.index.Each(m.ctx, shop, &firebreakv1.QueryEventsRequest{AfterId: after, OldestFirst: true}, func(e *event) bool {
		kinds = append(kinds, e.GetKind())
		return true
	}))
	return strings.Join(kinds, " ")
}

func (m *monitor) owes() bool {
	duties, err := m.store.Duties(m.ctx)
	must(m.t, err)
	return len(duties) > 0
}

func TestAnAlertIsStoredWithItsCauseAndItsPauseOutlivesTheMonitor(t *testing.T) {
	dir := t.TempDir()
	m := start(t, dir)
	m.send(m.terms(1, &firebreakv1.MonitorTerms{Snapshot: true}), tampering("sb-1"), &event{Kind: "note"})
	if got := m.kinds(1); got != "agent.tamper alert note" {
		t.Errorf("got %s", got)
	}
	expect(t, m.pulls, "acme/shop sandbox=sb-1 alert=3 snapshot=true")
	// The first has not been answered.
	m.send(tampering("sb-2"))
	expect(t, m.pulls, "acme/shop sandbox=sb-2 alert=6 snapshot=true")
	m.stop()

	m = start(t, dir)
	m.answers <- nil
	m.answers <- nil
	eventually(t, "both are discharged", func() bool { return !m.owes() })
	if len(m.pulls) != 2 {
		t.Errorf("%d pauses after the restart", len(m.pulls))
	}
}

func TestOnlyTheMonitorsOwnAlertsPause(t *testing.T) {
	m := start(t, t.TempDir())
	alert := func(action string) *event {
		return &event{Kind: "alert", Producer: evidence.Monitor, Detail: &firebreakv1.Event_Alert{Alert: &firebreakv1.AlertDetail{Detector: "reviewer", Action: action}}}
	}
	m.send(m.terms(1, nil), alert(pauseEngagement))
	if must(t, m.Raise(m.ctx, shop, alert("alert"))); m.owes() {
		t.Error("a producer's alert, or one that only alerts, pauses")
	}
	m.send(m.terms(2, &firebreakv1.MonitorTerms{PauseOn: "any"}))
	must(t, m.Raise(m.ctx, shop, alert("alert")))
	expect(t, m.pulls, "acme/shop sandbox= alert=5 snapshot=false")
}

func TestAPauseThatFailsStallsTheEngagementsProxies(t *testing.T) {
	m := start(t, t.TempDir())
	m.send(m.terms(1, nil), tampering("sb-1"))
	m.answers <- errors.New("no host answers")
	eventually(t, "a proxy is refused", func() bool { return status.Code(m.try("proxy/a")) == codes.Unavailable })
	must(t, m.try("nodeagent/a", &event{Kind: "note"}))
	must(t, m.Append(m.ctx, evidence.Batch{Log: evidence.LogName{Tenant: "globex", Engagement: "shop"}, Producer: "proxy/a"}))
	m.answers <- nil
	eventually(t, "a proxy is heard again", func() bool { return m.try("proxy/a") == nil })
}

func TestDetectorsKnowALongLogsTermsAfterARestart(t *testing.T) {
	dir := t.TempDir()
	m := start(t, dir)
	events := []*event{m.terms(1, &firebreakv1.MonitorTerms{Detectors: map[string]string{"tamper": pauseEngagement}})}
	for range recentEvents + 10 {
		events = append(events, &event{Kind: "note"})
	}
	m.send(append(events, &event{Kind: "gap"})...)
	m.stop()

	m = start(t, dir)
	m.send(&event{Kind: "gap"}, tampering("sb-1"))
	if got := m.kinds(recentEvents + 11); got != "gap alert gap agent.tamper alert" {
		t.Errorf("got %s", got)
	}
	expect(t, m.pulls, fmt.Sprintf("acme/shop sandbox= alert=%d snapshot=false", recentEvents+16))
}

func TestADetectorThatFailsPauses(t *testing.T) {
	alerts := feed(nil, &event{Id: 7})
	if len(alerts) != 1 || alerts[0].GetAlert().GetAction() != pauseEngagement || feed(nil, alerts[0]) != nil {
		t.Errorf("got %v", alerts)
	}
}

// follow has a reader that is done with each note but one called "undone", and fails once on one called "fail".
func (m *monitor) follow() <-chan string {
	seen, failed := make(chan string, 100), false
	m.duties.Go(func() {
		m.Follow(m.ctx, "test", func(e *firebreakv1.Engagement) bool { return e.GetMonitor().GetSnapshot() }, func(ctx context.Context, f *Feed) error {
			for {
				events, err := f.Next(ctx, func(e *event) bool { return e.GetKind() == "note" })
				if errors.Is(err, io.EOF) {
					seen <- "sealed"
				} else if ctx.Err() != nil {
					seen <- "stopped"
				}
				if err != nil {
					return err
				}
				for _, e := range events {
					if e.GetReason() != "undone" && (e.GetReason() != "fail" || failed) {
						err = f.DoneUntil(ctx, e.GetId())
					}
					if seen <- e.GetReason(); e.GetReason() == "fail" && !failed {
						failed, err = true, errors.New("failed")
					}
					if err != nil {
						return err
					}
				}
			}
		})
	})
	return seen
}

func TestAFeedHasEachEventFromWhenItWasWanted(t *testing.T) {
	dir := t.TempDir()
	wanted := &firebreakv1.MonitorTerms{Snapshot: true}
	note := func(text string) *event { return &event{Kind: "note", Reason: text} }
	m := start(t, dir)
	m.send(m.terms(1, nil), note("too early"), m.terms(2, wanted), note("first"), m.terms(3, wanted), note("fail"), note("undone"))
	seen := m.follow()
	for _, want := range []string{"first", "fail", "fail", "undone"} {
		expect(t, seen, want)
	}
	m.stop()

	m = start(t, dir)
	seen = m.follow()
	expect(t, seen, "undone")
	m.send(m.terms(4, nil))
	expect(t, seen, "stopped")
	m.send(note("unwanted"))
	m.send(m.terms(5, wanted), note("again"), &event{Kind: engagement.CloseKind}, note("late"))
	expect(t, seen, "again")
	expect(t, seen, "sealed")
}

// Storing takes a batch's bodies out of it, so one that was overtaken halfway must go back to its sender.
func TestOnlyABatchThatIsAsItWasIsTriedAgain(t *testing.T) {
	m := start(t, t.TempDir())
	for failure, want := range map[error]int{errBehind: 2, evidence.ErrOvertaken: 1} {
		tries := 0
		if err := m.with(m.ctx, shop, func(*watched) error { tries++; return failure }); err == nil || tries != want {
			t.Errorf("%v: %d tries, and then %v", failure, tries, err)
		}
	}
}
