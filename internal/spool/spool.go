// Package spool keeps a service's events on its own disk until the monitor has them.
//
// Each engagement has a Log with a fixed quota. Events are numbered and sent at least once; the
// monitor drops repeats. When a Log is nearly full, or nothing has been taken from it for a while,
// it is stalled: its producer must then start nothing that would need recording. Each tenant has the
// same share of the way to the monitor. What the monitor has taken leaves the disk once its Log is
// idle. All types are safe for concurrent use.
package spool

import (
	"cmp"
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
	"github.com/firebreak-dev/firebreak/internal/disk"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// Options are a spool's limits.
type Options struct {
	// Quota is the size of each engagement's file, in bytes.
	Quota int64
	// StallAfter is how long an event may wait for the monitor.
	StallAfter time.Duration
	// SendFor is how long Close may go on sending: by default 10 s.
	SendFor time.Duration
}

// A Spool is one service's logs.
type Spool struct {
	dir     string
	options Options
	monitor meshv1.IngestServiceClient

	ctx     context.Context //nolint:containedctx // The spool's lifetime.
	stop    context.CancelFunc
	workers sync.WaitGroup

	// create is createRing, unless a test needs a slow disk.
	create        func(path string, capacity int64) (*ring, error)
	sent          wait.Signal // The monitor has taken a batch.
	stopMeasuring func()

	mu     sync.Mutex
	closed bool
	logs   map[string]*Log          // By file name.
	making map[string]chan struct{} // Each is closed when that file has been made, or could not be.
	shares map[string]*share        // By tenant.
}

const (
	suffix         = ".spool"
	defaultSendFor = 10 * time.Second
	// closePatience is how long Close waits for a monitor that takes nothing.
	closePatience = 2 * time.Second
)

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
	s := &Spool{dir: dir, options: options, monitor: monitor, create: createRing}
	s.logs, s.making, s.shares = map[string]*Log{}, map[string]chan struct{}{}, map[string]*share{}
	s.stopMeasuring = metrics.BeforeScrape(s.measure)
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
	name := fileName(tenant, engagement)
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.making[name] != nil {
		made := s.making[name]
		s.mu.Unlock()
		<-made
		s.mu.Lock()
	}
	if s.closed {
		return nil, errClosed
	}
	l := s.logs[name]
	if l == nil {
		// Without the lock, since it waits for the disk.
		made := make(chan struct{})
		s.making[name] = made
		s.workers.Add(1)
		defer s.workers.Done()
		s.mu.Unlock()
		r, err := s.create(filepath.Join(s.dir, name), s.options.Quota)
		s.mu.Lock()
		delete(s.making, name)
		if close(made); err != nil {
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
	name := fileName(l.tenant, l.engagement)
	s.mu.Lock()
	removed := s.logs[name] == l && l.holders == 0 && l.drained() && os.Remove(filepath.Join(s.dir, name)) == nil
	if removed {
		delete(s.logs, name)
		s.leave(ownerOf(l.tenant, l.engagement))
	}
	s.mu.Unlock()
	if removed {
		l.cancel()
		_ = disk.Sync(s.dir) // If a crash brings it back, it is retired again.
	}
	return removed
}

func (s *Spool) all() []*Log {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.logs))
}

// Close sends what is left, for as long as the monitor goes on taking it and up to SendFor. The rest stays on disk for
// the next Open.
func (s *Spool) Close() error {
	s.stopMeasuring()
	ctx, cancel := context.WithTimeout(context.Background(), cmp.Or(s.options.SendFor, defaultSendFor))
	var watching sync.WaitGroup
	watching.Go(func() {
		defer cancel()
		for {
			select {
			case <-s.sent.Next():
			case <-time.After(closePatience):
				return
			case <-ctx.Done():
				return
			}
		}
	})
	for _, l := range s.all() {
		_ = l.flush(ctx)
	}
	cancel()
	watching.Wait()

	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.stop()
	s.workers.Wait()
	var errs []error
	for _, l := range s.all() {
		s.retire(l)
		errs = append(errs, l.failure())
	}
	return errors.Join(errs...)
}
