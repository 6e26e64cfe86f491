package spool

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
)

// A monitor is a fake, for its faults: it can be down, or lose its replies.
type monitor struct {
	mu         sync.Mutex
	down, mute bool
	next       map[string]uint64
	events     []*firebreakv1.Event
}

func (m *monitor) Ingest(_ context.Context, req *meshv1.IngestRequest, _ ...grpc.CallOption) (*meshv1.IngestResponse, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.down {
		return nil, errors.New("down")
	}
	for i, e := range req.GetEvents() {
		if req.GetFirstSequence()+uint64(i) == m.next[req.GetStream()]+1 {
			m.next[req.GetStream()]++
			m.events = append(m.events, e)
		}
	}
	if m.mute {
		return nil, errors.New("the reply was lost")
	}
	return &meshv1.IngestResponse{}, nil
}

func (m *monitor) set(down, mute bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.down, m.mute = down, mute
}

func (m *monitor) kinds() string {
	m.mu.Lock()
	defer m.mu.Unlock()
	var kinds []string
	for _, e := range m.events {
		kinds = append(kinds, e.GetKind())
	}
	return strings.Join(kinds, " ")
}

func init() { slog.SetDefault(slog.New(slog.DiscardHandler)) } // The faults below are all logged.

const quota = 16 << 10

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir string, m *monitor) (*Spool, *Log) {
	t.Helper()
	if m.next == nil {
		m.next = map[string]uint64{}
	}
	s, err := Open(dir, Options{Quota: quota, StallAfter: 30 * time.Second}, m)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	l, err := s.Hold("acme", "shop")
	must(t, err)
	return s, l
}

func event(kind string, size int) *firebreakv1.Event {
	return &firebreakv1.Event{Kind: kind, Reason: strings.Repeat("x", size)}
}

func TestEventsArriveOnceAndInOrderAsTheRingWraps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{}
		s, l := open(t, t.TempDir(), m)
		var want []string
		for i := range 200 {
			m.set(i%7 == 0, i%5 == 0)
			want = append(want, fmt.Sprint(i))
			must(t, l.Commit(t.Context(), event(fmt.Sprint(i), i*7)))
			time.Sleep(retryDelay)
		}
		m.set(false, false)
		must(t, s.Flush(t.Context(), "acme", "shop"))
		if m.kinds() != strings.Join(want, " ") {
			t.Errorf("got %s", m.kinds())
		}
	})
}

func TestAnEventThatNobodyWaitsForLeavesWithin100ms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{}
		_, l := open(t, t.TempDir(), m)
		l.Append(event("flow", 0))
		time.Sleep(50 * time.Millisecond) // The proxy may take the other half to summarise.
		if m.kinds() != "flow" {
			t.Errorf("got %q", m.kinds())
		}
	})
}

func TestAFullLogStallsItsOwnEngagementAndCountsWhatItLoses(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{down: true}
		s, l := open(t, t.TempDir(), m)
		committed := 0
		for ; committed < 100 && l.Commit(t.Context(), event("command", 1000)) == nil; committed++ {
		}
		if committed != 12 || !errors.Is(l.Stalled(), errFull) {
			t.Fatalf("after %d events: %v", committed, l.Stalled())
		}
		other, err := s.Hold("acme", "other")
		must(t, errors.Join(err, other.Stalled()))
		for range 10 {
			l.Append(event("end", 1000))
		}

		m.set(false, false)
		time.Sleep(time.Second)
		must(t, l.Stalled())
		want := strings.Repeat("command ", 12) + strings.Repeat("end ", 3) + "gap"
		if m.kinds() != want || m.events[15].GetCount() != 7 {
			t.Errorf("got %s, the last being %v", m.kinds(), m.events[len(m.events)-1])
		}
	})
}

func TestALogThatGoesUnreadStalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{down: true}
		_, l := open(t, t.TempDir(), m)
		time.Sleep(time.Hour)
		must(t, l.Commit(t.Context(), event("first", 0)))
		time.Sleep(29 * time.Second)
		must(t, l.Stalled())
		time.Sleep(2 * time.Second)
		if err := l.Commit(t.Context(), event("second", 0)); !errors.Is(err, errUnread) {
			t.Errorf("got %v", err)
		}
		m.set(false, false)
		time.Sleep(time.Second)
		must(t, l.Stalled())
	})
}

func TestACrashLosesNothingCommittedAndLeavesAGap(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, crashed := t.TempDir(), t.TempDir()
		s, l := open(t, dir, &monitor{down: true})
		for _, kind := range []string{"a", "b", "torn"} {
			must(t, l.Commit(t.Context(), event(kind, 0)))
		}
		// The file as a crash would leave it, in the middle of its last write.
		data, err := os.ReadFile(filepath.Join(dir, fileName("acme", "shop")))
		must(t, err)
		data[headerBytes+l.head.Offset-1] ^= 1
		must(t, errors.Join(os.WriteFile(filepath.Join(crashed, fileName("acme", "shop")), data, 0o600), s.Close()))

		for from, want := range map[string]string{crashed: "a b gap", dir: "a b torn"} {
			m := &monitor{}
			s, _ := open(t, from, m)
			must(t, s.Flush(t.Context(), "acme", "shop"))
			if m.kinds() != want {
				t.Errorf("got %q, want %q", m.kinds(), want)
			}
		}
	})
}

func TestSpaceIsReservedWhileHeldAndFreedAfter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		_, l := open(t, dir, &monitor{})
		time.Sleep(time.Hour)
		var stat syscall.Stat_t
		must(t, syscall.Stat(filepath.Join(dir, fileName("acme", "shop")), &stat))
		if stat.Blocks*512 < quota {
			t.Errorf("only %d bytes are allocated", stat.Blocks*512)
		}
		l.Release()
		time.Sleep(time.Minute)
		if left, _ := os.ReadDir(dir); len(left) > 0 {
			t.Errorf("left: %v", left)
		}
	})
}

func TestAnUnknownFormatIsRefusedAndKept(t *testing.T) {
	path := filepath.Join(t.TempDir(), fileName("acme", "shop"))
	must(t, os.WriteFile(path, append([]byte("FBSPOOL\x02"), make([]byte, 8192)...), 0o600))
	if _, err := Open(filepath.Dir(path), Options{}, nil); err == nil || !strings.Contains(err.Error(), "not a spool of format 1") {
		t.Errorf("got %v", err)
	}
	_, err := os.Stat(path)
	must(t, err)
}
