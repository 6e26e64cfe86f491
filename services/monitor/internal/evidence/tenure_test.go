package evidence

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/testenv"
)

func keepRunning(t *testing.T, s *Store) (stop func()) {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	running.Go(func() { s.Run(ctx) })
	stop = func() {
		cancel()
		running.Wait()
	}
	t.Cleanup(stop)
	return stop
}

func TestAStalledWriterIsFencedOff(t *testing.T) {
	onBoth(t, func(t *testing.T) {
		// With no batch of its successor's between, only its term can stop it.
		for _, meanwhile := range []string{"", "first|second"} {
			at := newSite(t)
			old := at.open(t, "a")
			var next *Store
			stalled := withBodies(1, "stale")
			stalled.React = func(*firebreakv1.Event) []*firebreakv1.Event {
				if next = at.open(t, "a"); meanwhile != "" {
					must(t, next.Append(t.Context(), withBodies(1, "first", "second")))
				}
				return nil
			}
			wantCode(t, old.Append(t.Context(), stalled), codes.Unavailable, "another monitor has taken")
			wantCode(t, old.Append(t.Context(), withBodies(1, "stale")), codes.Unavailable, "another monitor has taken")
			wantCode(t, old.SetCursor(t.Context(), shop, "reader", 1), codes.Unavailable, "another monitor has taken")
			wantBodies(t, next, shop, meanwhile)
			equal(t, "where its body is", placeWith(t, next, "stale"), "")
			must(t, next.Append(t.Context(), withBodies(1, "first", "second", "third")))
			wantBodies(t, old, shop, "first|second|third")
		}
	})
}

func TestTheTenantsOfASilentMonitorAreTakenOver(t *testing.T) {
	at := sharedSite(t)
	silent, other := at.open(t, "a"), at.open(t, "b")
	counts := map[bool]int{}
	var log LogName
	for i := range 30 {
		one := LogName{fmt.Sprint("tenant-", i), "shop"}
		_, peer, err := other.Writer(t.Context(), one)
		if must(t, err); peer != nil {
			log = one
			equal(t, "its address", peer.Address, "a")
			wantCode(t, other.Append(t.Context(), batch(one, 1, 1)), codes.Unavailable, "another monitor")
		}
		counts[peer != nil]++
	}
	if len(counts) != 2 {
		t.Fatalf("one monitor has every tenant: %v", counts)
	}
	must(t, silent.Append(t.Context(), batch(log, 1, 2)))
	tenure := silent.Held(log)

	// It stalls with the tenant's lock, in the middle of a transaction.
	locked, wake, woken := make(chan struct{}), make(chan struct{}), make(chan error, 1)
	go func() {
		woken <- silent.Write(t.Context(), log, func(ctx context.Context, tx *sql.Tx) error {
			err := SetCursorIn(ctx, tx, log, "reader", 2)
			close(locked)
			<-wake
			return err
		})
	}()
	<-locked
	stop := keepRunning(t, other)
	testenv.Eventually(t, func() error {
		if n := len(other.Tenures()); n != 30 {
			return fmt.Errorf("the other has %d tenants", n)
		}
		return nil
	})
	if close(wake); <-woken == nil {
		t.Error("the stalled transaction was committed")
	}
	must(t, other.Append(t.Context(), batch(log, 2, 3)))
	wantCode(t, silent.Append(t.Context(), batch(log, 4, 4)), codes.Unavailable, "another monitor")
	equal(t, "the log", kinds(t, silent, log), "1 2 3")
	equal(t, "whether its tenure has ended", tenure.life.Err() != nil, true)

	// It is let back in, and gets them all when the other stops.
	keepRunning(t, silent)
	stop()
	testenv.Eventually(t, func() error { return silent.Append(t.Context(), batch(log, 3, 4)) })
	equal(t, "the log", kinds(t, other, log), "1 2 3 4")
}

func TestAMonitorWithOtherBlobsOrAnotherSecretIsRefused(t *testing.T) {
	at := sharedSite(t)
	at.open(t, "a")
	for _, blobs := range []site{localSite(t), {blobs: s3.Store(t)}} {
		if _, err := Open(t.Context(), at.place, blobs.blobs); !strings.Contains(fmt.Sprint(err), "same storage.s3") {
			t.Errorf("got %v", err)
		}
	}
	s, err := Open(t.Context(), at.place, at.blobs)
	must(t, err)
	defer s.Close()
	if err := s.Unlock(t.Context(), []byte(strings.Repeat("x", SecretBytes)), KeyPair{}); !errors.Is(err, ErrLocked) {
		t.Errorf("got %v", err)
	}
	equal(t, "where the private key is", placeWith(t, s, "PRIVATE"), "")
}

func TestNothingAcknowledgedIsLostWhenAServerStops(t *testing.T) {
	a := archiveOf(sharedSite(t).open(t, "a"))
	var texts []string
	send := func() error {
		next := fmt.Sprint("body-", len(texts)+1)
		err := a.store.Append(t.Context(), withBodies(uint64(len(texts))+1, next))
		if err == nil {
			texts = append(texts, next)
		}
		return err
	}
	for _, server := range []interface {
		Stop()
		Start(context.Context) error
	}{postgres, s3} {
		must(t, send())
		var stopping sync.WaitGroup
		stopping.Go(server.Stop)
		var err error
		for deadline := time.Now().Add(time.Minute); err == nil && time.Now().Before(deadline); {
			err = send()
		}
		stopping.Wait()
		wantCode(t, send(), codes.Unavailable, "unavailable")
		if err := a.Export(t.Context(), shop, io.Discard); err == nil || errors.Is(err, ErrDamaged) {
			t.Errorf("an export meanwhile: %v", err)
		}
		must(t, server.Start(context.Background()))
		testenv.Eventually(t, send)
		a.want(t, strings.Join(texts, "|"))
	}
}
