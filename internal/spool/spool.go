// Package spool keeps a service's events on its own disk until the monitor has them.
//
// Each engagement has a Log with a fixed quota. Events are numbered and sent at least once; the
// monitor drops repeats. When a Log is nearly full, or nothing has been taken from it for a while,
// it is stalled: its producer must then start nothing that would need recording. All types are
// safe for concurrent use.
package spool

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
)

// Options are a spool's limits.
type Options struct {
	// Quota is the size of each engagement's file, in bytes.
	Quota int64
	// StallAfter is how long an event may wait for the monitor.
	StallAfter time.Duration
}

// A Spool is one service's logs.
type Spool struct {
	dir     string
	options Options
	monitor meshv1.IngestServiceClient

	ctx     context.Context //nolint:containedctx // The spool's lifetime.
	stop    context.CancelFunc
	workers sync.WaitGroup

	mu   sync.Mutex
	logs map[string]*Log // By file name.
}

const suffix = ".spool"

// Tenants and engagements have no dots in their names.
func fileName(tenant, engagement string) string { return tenant + "." + engagement + suffix }

// Open resumes sending what an earlier process left in dir. Where that process crashed, it records a gap.
func Open(dir string, options Options, monitor meshv1.IngestServiceClient) (*Spool, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	s := &Spool{dir: dir, options: options, monitor: monitor, logs: map[string]*Log{}}
	s.ctx, s.stop = context.WithCancel(context.Background())
	for _, entry := range entries {
		if err := s.resume(entry.Name()); err != nil {
			return nil, errors.Join(err, s.Close())
		}
	}
	return s, nil
}

func (s *Spool) resume(name string) error {
	path := filepath.Join(s.dir, name)
	if strings.HasSuffix(name, suffix+".partial") {
		return os.Remove(path)
	}
	owner, isSpool := strings.CutSuffix(name, suffix)
	if !isSpool {
		return nil
	}
	r, head, err := openRing(path)
	if err != nil {
		return err
	}
	crashed := !r.Closed
	r.Closed = false
	if err := errors.Join(r.writeHeader(), r.sync()); err != nil {
		return errors.Join(err, r.file.Close())
	}
	tenant, engagement, _ := strings.Cut(owner, ".")
	s.mu.Lock()
	defer s.mu.Unlock()
	s.start(tenant, engagement, r, head, crashed)
	return nil
}

// Hold returns an engagement's log, whose space stays reserved until Release.
func (s *Spool) Hold(tenant, engagement string) (*Log, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.ctx.Err(); err != nil {
		return nil, errClosed
	}
	name := fileName(tenant, engagement)
	l := s.logs[name]
	if l == nil {
		r, err := createRing(filepath.Join(s.dir, name), s.options.Quota)
		if err != nil {
			return nil, err
		}
		l = s.start(tenant, engagement, r, r.Tail, false)
	}
	l.holders++
	return l, nil
}

// Flush waits until the monitor has all that has been recorded for an engagement so far.
func (s *Spool) Flush(ctx context.Context, tenant, engagement string) error {
	s.mu.Lock()
	l := s.logs[fileName(tenant, engagement)]
	s.mu.Unlock()
	if l == nil {
		return nil
	}
	return l.flush(ctx)
}

// retire removes a log's file if nobody holds it and the monitor has all of it.
func (s *Spool) retire(l *Log) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.holders > 0 || !l.drained() {
		return false
	}
	name := fileName(l.tenant, l.engagement)
	if os.Remove(filepath.Join(s.dir, name)) != nil {
		return false
	}
	delete(s.logs, name)
	l.cancel()
	return true
}

// Close gives the monitor a moment to take what is left. The rest stays on disk for the next Open.
func (s *Spool) Close() error {
	s.mu.Lock()
	logs := slices.Collect(maps.Values(s.logs))
	s.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
	defer cancel()
	for _, l := range logs {
		_ = l.flush(ctx)
	}
	s.stop()
	s.workers.Wait()
	var errs []error
	for _, l := range logs {
		s.retire(l)
		errs = append(errs, l.failure())
	}
	return errors.Join(errs...)
}
