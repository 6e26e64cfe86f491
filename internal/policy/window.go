package policy

import (
	"slices"
	"time"
)

// A Window is a time in which targets may be reached: from Start to End, or with a Zone, weekly.
type Window struct {
	Start, End time.Time

	Zone *time.Location
	// Days are those on which it opens.
	Days []time.Weekday
	// Open and Close are minutes after midnight, by the zone's clocks. It runs into the next day if it
	// closes no later than it opens.
	Open, Close int
}

func (w Window) contains(at time.Time) bool {
	if w.Zone == nil {
		return !at.Before(w.Start) && at.Before(w.End)
	}
	at = at.In(w.Zone)
	minute, today, yesterday := at.Hour()*60+at.Minute(), slices.Contains(w.Days, at.Weekday()), slices.Contains(w.Days, (at.Weekday()+6)%7)
	if w.Open < w.Close {
		return today && w.Open <= minute && minute < w.Close
	}
	return (today && w.Open <= minute) || (yesterday && minute < w.Close)
}

func (e *Engagement) open(at time.Time) bool {
	return len(e.Windows) == 0 || slices.ContainsFunc(e.Windows, func(w Window) bool { return w.contains(at) })
}

// NextChange returns a time before which no decision changes by itself.
func (e *Engagement) NextChange(now time.Time) time.Time {
	next := e.Expires
	for _, w := range e.Windows {
		edges := []time.Time{w.Start, w.End}
		if w.Zone != nil {
			edges = []time.Time{now.Truncate(time.Minute).Add(time.Minute)}
		}
		for _, edge := range edges {
			if edge.After(now) && edge.Before(next) {
				next = edge
			}
		}
	}
	return next
}
