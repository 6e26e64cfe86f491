package spool

import (
	"errors"
	"time"

	"github.com/firebreak-dev/firebreak/internal/metrics"
)

func (s *Spool) measure() {
	var used int64
	var fullest float64
	var longest time.Duration
	logs, stalled := s.all(), map[string]float64{}
	for _, l := range logs {
		switch err := l.Stalled(); {
		case errors.Is(err, errFull):
			stalled["full"]++
		case errors.Is(err, errUnread):
			stalled["unread"]++
		case err != nil && !errors.Is(err, errClosed):
			stalled["failed"]++
		}
		l.mu.Lock()
		used += l.head.Offset - l.ring.Tail.Offset
		fullest = max(fullest, float64(l.head.Offset-l.reclaimed)/float64(l.ring.capacity))
		if !l.waitingSince.IsZero() {
			longest = max(longest, time.Since(l.waitingSince))
		}
		l.mu.Unlock()
	}
	metrics.SpoolLogs.Set(float64(len(logs)))
	metrics.SpoolUsed.Set(float64(used))
	metrics.SpoolFullest.Set(fullest)
	metrics.SpoolOldest.Set(longest.Seconds())
	metrics.Stalled.SetAll(stalled)
}
