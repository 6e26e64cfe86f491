package spool

// Spare reports whether the log is under a quarter full. Events that can be left out are recorded only
// then, so that they hold up no others.
func (l *Log) Spare() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.head.Offset-l.reclaimed < l.ring.capacity/4
}
