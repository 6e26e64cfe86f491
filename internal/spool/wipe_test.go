package spool

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

// stored returns all that follows the header in a log's file, less the zeros.
func stored(t *testing.T, dir string) []byte {
	data, err := os.ReadFile(filepath.Join(dir, fileName("acme", "shop")))
	must(t, err)
	return bytes.ReplaceAll(data[headerBytes:], []byte{0}, nil)
}

func TestNothingThatWasSentStaysInAnIdleLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, m := t.TempDir(), &monitor{}
		_, l := open(t, dir, m)
		for _, events := range []int{1, 40, 3} { // The second goes round the ring twice.
			for range events {
				must(t, l.Commit(t.Context(), event("secret", 1000)))
				time.Sleep(time.Second)
			}
			if !bytes.Contains(stored(t, dir), []byte("secret")) {
				t.Fatal("the file does not show its events")
			}
			time.Sleep(2 * idleTimeout)
			if left := stored(t, dir); len(left) > 0 {
				t.Fatalf("after %d events, %d bytes are left", events, len(left))
			}
		}
		if len(m.events) != 44 {
			t.Errorf("the monitor has %d events", len(m.events))
		}
	})
}

func TestWipingSparesWhatIsNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &monitor{}
		_, l := open(t, t.TempDir(), m)
		for range 12 {
			must(t, l.Commit(t.Context(), event("old", 1000)))
			time.Sleep(100 * time.Millisecond)
		}
		m.set(true, false)
		for range 10 { // Over the start of the old ones.
			must(t, l.Commit(t.Context(), event("new", 1000)))
		}
		l.wipe()
		m.set(false, false)
		if time.Sleep(time.Second); m.kinds() != strings.TrimSpace(strings.Repeat("old ", 12)+strings.Repeat("new ", 10)) {
			t.Errorf("got %s", m.kinds())
		}
	})
}

func TestWhatAnEarlierProcessLeftGoesToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir, held, idle, m := t.TempDir(), t.TempDir(), t.TempDir(), &monitor{down: true}
		_, l := open(t, dir, m)
		must(t, errors.Join(l.Commit(t.Context(), event("whole", 100)), l.Commit(t.Context(), event("torn", 2000))))
		data, err := os.ReadFile(filepath.Join(dir, fileName("acme", "shop")))
		must(t, err)
		data[headerBytes+l.head.Offset-1] ^= 1
		for _, to := range []string{held, idle} {
			must(t, os.WriteFile(filepath.Join(to, fileName("acme", "shop")), data, 0o600))
		}
		open(t, held, &monitor{})
		s, err := Open(idle, Options{Quota: quota}, &monitor{next: map[string]uint64{}})
		must(t, err)
		defer func() { must(t, s.Close()) }()
		time.Sleep(2 * idleTimeout)
		if files, _ := os.ReadDir(idle); len(files) > 0 || len(s.shares) > 0 || len(stored(t, held)) > 0 {
			t.Errorf("left: %v, %v and %q", files, s.shares, stored(t, held))
		}
	})
}
