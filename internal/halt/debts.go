package halt

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	maxDebts = 1024
	// savePatience is as long as a slow disk can hold up a halt.
	savePatience = 20 * time.Millisecond
)

// debts are the halts that a switch has decided, and whose events are not in every log yet. They are on its disk.
type debts struct {
	mu      sync.Mutex
	records []*meshv1.HaltRecord

	saving sync.Mutex
}

func (s *Switch) saveDebts() {
	s.debts.saving.Lock()
	defer s.debts.saving.Unlock()
	s.debts.mu.Lock()
	file := &meshv1.HaltFile{Records: slices.Clone(s.debts.records)}
	s.debts.mu.Unlock()
	if err := writeFile(filepath.Join(s.dir, debtsFile), file); err != nil {
		slog.Warn("cannot keep on disk which halts are still to be recorded", "error", err)
	}
}

// decide puts a halt in force, and records it in the background, so that no trouble with the evidence holds it up.
func (s *Switch) decide(r *meshv1.HaltRecord) (await func() error) {
	defer s.take(r)
	s.debts.mu.Lock()
	if len(s.debts.records) >= maxDebts || s.ctx.Err() != nil {
		s.debts.mu.Unlock()
		return s.recordSoon(Of(r), decision(r)) // Tried once.
	}
	s.debts.records = append(s.debts.records, r)
	saved, tried := make(chan struct{}), make(chan error, 1)
	s.duties.Go(func() {
		s.saveDebts()
		close(saved)
		s.settle(r, tried)
	})
	s.debts.mu.Unlock()
	select {
	case <-saved:
	case <-time.After(savePatience):
	}
	return patiently(tried)
}

// settle records a halt in each log that lacks it, until all have it or the switch closes. tried, unless it is nil,
// gets the outcome of the first try.
func (s *Switch) settle(r *meshv1.HaltRecord, tried chan<- error) {
	var has sync.Map
	// The margin is for clocks that differ. Any that was opened later was never under it.
	openBy := r.GetHalt().GetTime().AsTime().Add(ackTimeout)
	for {
		ctx, cancel := context.WithTimeout(s.ctx, recordTimeout)
		err := s.eachEngagement(ctx, Of(r), func(one Scope, opened time.Time) error {
			if _, done := has.Load(one); done || opened.After(openBy) {
				return nil
			}
			err := s.record(ctx, one.Tenant, one.Engagement, decision(r))
			if err == nil {
				has.Store(one, true)
			}
			return err
		})
		cancel()
		if tried != nil {
			tried <- err
		}
		if tried = nil; err == nil {
			break
		}
		if !wait.Sleep(s.ctx, pollInterval) {
			return
		}
	}
	s.debts.mu.Lock()
	s.debts.records = slices.DeleteFunc(s.debts.records, func(other *meshv1.HaltRecord) bool { return other == r })
	s.debts.mu.Unlock()
	s.saveDebts()
}
