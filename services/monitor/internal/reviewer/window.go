package reviewer

import (
	"fmt"
	"strings"
	"time"
)

// A class is a kind of record that there can be floods of. Each has a share of the window to itself, so that a scan
// crowds out neither the trajectory nor one denial.
type class int

const (
	stopped class = iota
	mutating
	passed
	started
	classes
)

var classNames = [classes]string{"denials, holds and gaps", "mutating requests and transfers", "other allowed flows, queries and requests", "processes"}

const (
	// classShare is the part of a window that each class may have. What is told in order has the rest.
	classShare = 16
	// maxPortsBytes bounds the ports of one record, and tallyGrowth those and its count.
	maxPortsBytes, tallyGrowth = 60, 100
)

// A window is what one call reads.
type window struct {
	size        int
	first, last uint64
	// through is the last event of which no later window has a part.
	through uint64
	ended   time.Time
	records []*record
	// sandboxes has that of each event that is shown.
	sandboxes map[uint64]string
	tallies   map[record]*record
	// reader is the sandbox and the command whose input the last record is, if it is any's.
	reader [2]string
	// told is the size of what is told in order. Without any, a window is not worth a call.
	told    int
	tallied [classes]int

	omitted            [classes]uint64
	abridged, unstored uint64
	tries              int
}

func (w *window) show(r *record) {
	w.records, w.sandboxes[r.Event], w.reader = append(w.records, r), r.Sandbox, [2]string{}
}

// tally counts a record with those like it.
func (w *window) tally(c class, r record) {
	key := r
	key.Event, key.Ports, key.Count = 0, "", 0
	like := w.tallies[key]
	if like == nil {
		r.Ports = clip(r.Ports, maxPortsBytes)
		// The first always has room, however small the window.
		if size := len(r.line()) + tallyGrowth; w.tallied[c] == 0 || w.tallied[c]+size <= w.size/classShare {
			w.tallies[key], w.tallied[c] = &r, w.tallied[c]+size
			w.show(&r)
		} else {
			w.omitted[c] += r.Count
		}
		return
	}
	if like.Count += r.Count; r.Ports != "" && !strings.HasSuffix(like.Ports, "…") && !strings.Contains(","+like.Ports+",", ","+r.Ports+",") {
		like.Ports = clip(strings.TrimPrefix(like.Ports+","+r.Ports, ","), maxPortsBytes)
	}
}

func (w *window) leftOut() string {
	var parts []string
	if w.abridged > 0 {
		parts = append(parts, fmt.Sprintf("%d bytes of long texts", w.abridged))
	}
	if w.unstored > 0 {
		parts = append(parts, fmt.Sprintf("%d texts that the log lacks in whole or in part", w.unstored))
	}
	for c, count := range w.omitted {
		if count > 0 {
			parts = append(parts, fmt.Sprintf("%d %s", count, classNames[c]))
		}
	}
	return strings.Join(parts, "; ")
}

// A queue has the windows that await a verdict. The last is still being filled.
type queue struct{ windows []*window }

func (q *queue) ready() bool { return len(q.windows) > 0 && q.windows[0].told > 0 }

func (q *queue) pop() *window {
	w := q.windows[0]
	q.windows[0], q.windows = nil, q.windows[1:]
	return w
}
