package watch

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/bundle"
	"github.com/firebreak-dev/firebreak/services/monitor/internal/evidence"
)

func TestAnAuditLogIsASchedulersAloneAndIsNeverJudged(t *testing.T) {
	m := start(t, t.TempDir())
	for _, log := range []evidence.LogName{{Tenant: bundle.AuditTenant, Engagement: "acme"}, {Tenant: bundle.PlatformTenant, Engagement: "audit"}} {
		for producer, want := range map[string]codes.Code{"scheduler/a": codes.OK, "proxy/a": codes.PermissionDenied, "listener/a": codes.PermissionDenied} {
			events := []*event{m.terms(1, &firebreakv1.MonitorTerms{PauseOn: "any"}), {Kind: "call"}, {Kind: "gap"}, tampering("sb-1")}
			if err := m.Append(m.ctx, evidence.Batch{Log: log, Producer: producer, Events: events}); status.Code(err) != want {
				t.Errorf("%s to %v: %v", producer, log, err)
			}
		}
		if head, err := m.store.Head(m.ctx, log); err != nil || head.Size != 4 || m.owes() {
			t.Errorf("%v has %d events (%v); whether one pauses: %v", log, head.Size, err, m.owes())
		}
	}
}

// Each start on the directory takes its logs from the monitor before, which goes on running.
func TestALogsNextWriterTakesItsPausesAndReadersAndTheFormerCatchesUp(t *testing.T) {
	dir := t.TempDir()
	old := start(t, dir)
	old.send(old.terms(1, &firebreakv1.MonitorTerms{Snapshot: true}), &event{Kind: "note", Reason: "first"}, &event{Kind: "note", Reason: "undone"}, tampering("sb-1"))
	expect(t, old.pulls, "acme/shop sandbox=sb-1 alert=5 snapshot=true")
	seen := old.follow()
	expect(t, seen, "first")
	expect(t, seen, "undone")

	next := start(t, dir)
	expect(t, next.pulls, "acme/shop sandbox=sb-1 alert=5 snapshot=true")
	next.answers <- nil
	expect(t, next.follow(), "undone")
	next.send(next.terms(2, &firebreakv1.MonitorTerms{Snapshot: true, Detectors: map[string]string{"tamper": pauseEngagement}}))
	eventually(t, "it is discharged", func() bool { return !next.owes() })
	next.stop()

	// The first has not noticed, and gets the log back with detectors that know only its old terms.
	must(t, old.store.Join(old.ctx, "test"))
	expect(t, seen, "stopped")
	expect(t, seen, "undone")
	old.send(tampering("sb-2"))
	expect(t, old.pulls, "acme/shop sandbox= alert=8 snapshot=true")
}

func TestDetectorsWaitForTermsThatCannotBeReadYet(t *testing.T) {
	dir := t.TempDir()
	m := start(t, dir)
	m.send(m.terms(1, &firebreakv1.MonitorTerms{Detectors: map[string]string{"tamper": pauseEngagement}}))
	m.stop()
	blobs, err := filepath.Glob(filepath.Join(dir, "blobs/acme/shop/*"))
	// A link to itself stands in for storage that is down: the blob is neither there nor missing.
	must(t, errors.Join(err, os.Rename(blobs[0], filepath.Join(dir, "aside")), os.Symlink(blobs[0], blobs[0])))
	m = start(t, dir)
	if err := m.try("proxy/a", tampering("sb-1")); status.Code(err) != codes.Unavailable {
		t.Errorf("got %v", err)
	}
	must(t, os.Rename(filepath.Join(dir, "aside"), blobs[0]))
	m.send(tampering("sb-1"))
	expect(t, m.pulls, "acme/shop sandbox= alert=3 snapshot=false")
}

// The store is a fake with one writer that takes a millisecond for each event, so that waits can be told exactly.
func TestAFloodHoldsAnotherTenantUpByAFewSlicesAtMost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, writer := newShares(false), make(chan struct{}, 1)
		s.turns.AtOnce = 2
		send := func(tenant, producer string, size int) time.Duration {
			began, next := time.Now(), uint64(1)
			b := evidence.Batch{Log: evidence.LogName{Tenant: tenant}, Producer: producer, FirstSequence: 1, Events: slices.Repeat([]*event{{}}, size)}
			err := s.serve(t.Context(), b, func(part evidence.Batch) error {
				if writer <- struct{}{}; part.FirstSequence != next {
					t.Errorf("a slice starts at %d, after %d", part.FirstSequence, next-1)
				}
				time.Sleep(time.Duration(len(part.Events)) * time.Millisecond)
				next += uint64(len(part.Events))
				<-writer
				return nil
			})
			if err != nil || next != uint64(size)+1 {
				t.Errorf("%d events of %d were stored: %v", next-1, size, err)
			}
			return time.Since(began)
		}
		send("quiet", "proxy/a", 1)
		var flood sync.WaitGroup
		for range 50 {
			flood.Go(func() { send("loud", "proxy/a", 5000) })
		}
		for range 20 {
			time.Sleep(time.Second)
			for tenant, producer := range map[string]string{"quiet": "proxy/a", "loud": "scheduler/a"} {
				if waited := send(tenant, producer, 1); waited > (2*sliceEvents+1)*time.Millisecond {
					t.Errorf("%s of %s waited %s", producer, tenant, waited)
				}
			}
		}
		flood.Wait()
	})
}
