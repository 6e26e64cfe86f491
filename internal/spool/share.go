package spool

import (
	"context"
	"strings"
	"sync"
	"time"
)

// However many engagements a tenant floods, no more of its batches than these are ahead of another tenant's, on the
// connection or at the monitor. Small ones go apart, so that its own quiet engagements do not wait for its loud ones.
const (
	largeBatches = 2
	smallBatches = 8
	smallBytes   = 32 << 10
	// turnTimeout is how long a batch that the monitor does not answer holds up the rest of its tenant's.
	turnTimeout = 5 * time.Second
)

// A share is one tenant's batches that are on their way.
type share struct {
	logs         int // Guarded by the spool's lock.
	small, large chan struct{}
}

// ownerOf gives each audit log a share of its own. Their tenants start with a hyphen, as no real one does.
func ownerOf(tenant, engagement string) string {
	if strings.HasPrefix(tenant, "-") {
		return tenant + "/" + engagement
	}
	return tenant
}

// join and leave need the lock.
func (s *Spool) join(tenant string) *share {
	if s.shares[tenant] == nil {
		s.shares[tenant] = &share{small: make(chan struct{}, smallBatches), large: make(chan struct{}, largeBatches)}
	}
	s.shares[tenant].logs++
	return s.shares[tenant]
}

func (s *Spool) leave(tenant string) {
	if s.shares[tenant].logs--; s.shares[tenant].logs == 0 {
		delete(s.shares, tenant)
	}
}

func (l *Log) unsent() (from, to position) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.ring.Tail, l.synced
}

// takeTurn waits until the log may send a batch, and returns the events that it may take that from.
func (l *Log) takeTurn(ctx context.Context) (from, to position, done func(), err error) {
	from, to = l.unsent()
	lane := l.share.large
	if to.Offset-from.Offset <= smallBytes {
		lane = l.share.small
	}
	select {
	case lane <- struct{}{}:
	case <-ctx.Done():
		return from, to, nil, ctx.Err()
	}
	if _, later := l.unsent(); lane == l.share.large || later.Offset-from.Offset <= smallBytes {
		to = later
	}
	free := sync.OnceFunc(func() { <-lane })
	overdue := time.AfterFunc(turnTimeout, free)
	return from, to, func() {
		overdue.Stop()
		free()
	}, nil
}
