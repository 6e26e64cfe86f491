package spool

import (
	"log/slog"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

// zeros are as much as is wiped while the lock is held.
var zeros [256 << 10]byte

// wipe overwrites what the monitor has taken, in a file that must stay because its space is reserved.
func (l *Log) wipe() {
	for l.wipeSome() {
	}
}

// wipeSome reports whether it did anything. It stops at reclaimed: recovery reads on from there,
// and would take zeros for the end.
func (l *Log) wipeSome() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	from := max(l.wiped, l.head.Offset-l.ring.capacity) // Later records lie over what is before that.
	n := min(l.reclaimed-from, int64(len(zeros)))
	if n <= 0 {
		return false
	}
	if err := l.ring.transfer(l.ring.file.WriteAt, zeros[:n], from+l.ring.capacity); err != nil {
		slog.Warn("cannot wipe evidence that has been sent", "tenant", l.tenant, "engagement", l.engagement, "error", err)
		return false
	}
	l.wiped, l.wiping = from+n, true
	wait.Nudge(l.dirty)
	return true
}
