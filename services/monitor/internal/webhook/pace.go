package webhook

import (
	"maps"
	"time"
)

// An endpoint gets burst messages of one kind at once, and then one in each foldPeriod, which has all that
// came meanwhile. Kinds are paced apart, so that a flood of holds delays no alert.
const (
	burst      = 5
	foldPeriod = 10 * time.Second
)

type lane struct{ webhook, kind string }

// paces has the time at which each lane will have its whole burst again.
type paces map[lane]time.Time

// take returns when a new message may go.
func (p paces) take(l lane, now time.Time) time.Time {
	maps.DeleteFunc(p, func(_ lane, rested time.Time) bool { return !rested.After(now) })
	rested, ok := p[l]
	if !ok {
		rested = now
	}
	p[l] = rested.Add(foldPeriod)
	if due := p[l].Add(-burst * foldPeriod); due.After(now) {
		return due
	}
	return now
}
