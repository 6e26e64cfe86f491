package evidence

import (
	"context"
	"database/sql"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	beatInterval = time.Second
	beatTimeout  = 5 * time.Second
	// missedBeats is how many of its own a monitor makes before it gives up another that has made none. So an outage of the database counts against nobody.
	missedBeats = 5
)

var errCutOff = status.Error(codes.Unavailable, "the monitor cannot reach its database; try again")

// A seat is one run of a monitor, among those that share a database.
type seat struct {
	id, address string
	cutOff      atomic.Bool
	// changed is notified of tenures, and rested when a tenant's last write is over.
	changed, rested wait.Signal

	mu      sync.Mutex
	tenures map[string]*Tenure // By tenant.
	writes  map[string]int     // Those under way, by tenant.
	peers   map[string]*Peer   // By id.
}

// A Peer is another monitor, until it has been given up.
type Peer struct {
	lifetime
	Address string
}

func (s *Store) peer(id, address string) *Peer {
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	if s.seat.peers[id] == nil {
		s.seat.peers[id] = &Peer{newLifetime(), address}
	}
	return s.seat.peers[id]
}

// Peers returns the other monitors.
func (s *Store) Peers(ctx context.Context) (peers []*Peer, err error) {
	var id, address string
	err = each(ctx, s.db.Reader, "SELECT id, address FROM monitors WHERE id <> ?", []any{s.seat.id}, []any{&id, &address}, func() { peers = append(peers, s.peer(id, address)) })
	return peers, err
}

// Join makes this monitor one that others can reach at an address, and that is given tenants. It replaces at once
// whichever had that address, and in SQLite any.
func (s *Store) Join(ctx context.Context, address string) error {
	s.seat.address = address
	err := s.change(ctx, stmt("DELETE FROM monitors WHERE address = ?"+s.db.Pick(" OR true", ""), address), s.heartbeat())
	if err != nil {
		return err
	}
	return s.Claim(ctx)
}

func (s *Store) heartbeat() statement {
	return stmt("INSERT INTO monitors (id, address) VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET beats = monitors.beats + 1", s.seat.id, s.seat.address)
}

// Err is nil unless the monitor has lost a database that it shares. Its callers had then better ask another.
func (s *Store) Err() error {
	if s.seat.cutOff.Load() {
		return errCutOff
	}
	return nil
}

// Run shows that this monitor is up, and takes over from those that are not. When ctx ends it leaves its tenants to the others.
func (s *Store) Run(ctx context.Context) {
	if !s.Shared() {
		return
	}
	var claiming sync.WaitGroup
	claiming.Go(func() { // Apart from the beats, since it may wait for a lock.
		for wait.Sleep(ctx, beatInterval/2) {
			if err := s.Claim(ctx); err != nil && ctx.Err() == nil && s.Err() == nil {
				slog.Warn("cannot take tenants over", "error", err)
			}
		}
	})
	for pulses := (map[string]pulse{}); wait.Sleep(ctx, beatInterval); {
		err := s.beat(ctx, pulses)
		if was := s.seat.cutOff.Swap(err != nil); err != nil && !was && ctx.Err() == nil {
			slog.Error("the monitor has lost its database, and refuses calls until it is back", "error", err)
		}
		if err != nil {
			clear(pulses)
		}
	}
	claiming.Wait()
	leaving, cancel := context.WithTimeout(context.WithoutCancel(ctx), beatInterval)
	defer cancel()
	// Or else they give it up by themselves.
	_ = s.db.Transact(leaving, func(tx *sql.Tx) error { return run(leaving, tx, stmt("DELETE FROM monitors WHERE id = ?", s.seat.id)) })
}

// A pulse is another monitor's count of beats, and how often that has been seen.
type pulse struct{ beats, seen int64 }

// beat also brings back a monitor that was given up. What has been taken from it meanwhile stays so.
func (s *Store) beat(ctx context.Context, pulses map[string]pulse) error {
	ctx, cancel := context.WithTimeout(ctx, beatTimeout)
	defer cancel()
	exec := func(one statement) error {
		return s.db.Transact(ctx, func(tx *sql.Tx) error { return run(ctx, tx, one) })
	}
	if err := exec(s.heartbeat()); err != nil {
		return err
	}
	others := map[string]int64{}
	var id string
	var beats int64
	if err := each(ctx, s.db.Reader, "SELECT id, beats FROM monitors WHERE id <> ?", []any{s.seat.id}, []any{&id, &beats}, func() { others[id] = beats }); err != nil {
		return err
	}
	for id, beats := range others {
		if pulses[id].beats != beats {
			delete(pulses, id)
		}
		if pulses[id] = (pulse{beats, pulses[id].seen + 1}); pulses[id].seen <= missedBeats {
			continue
		}
		slog.Warn("another monitor has gone silent; its tenants are taken over", "monitor", id)
		if err := exec(stmt("DELETE FROM monitors WHERE id = ? AND beats = ?", id, beats)); err != nil {
			return err
		}
		delete(others, id)
	}
	gone := func(id string) bool {
		_, up := others[id]
		return !up
	}
	maps.DeleteFunc(pulses, func(id string, _ pulse) bool { return gone(id) })
	s.seat.mu.Lock()
	defer s.seat.mu.Unlock()
	for id, p := range s.seat.peers {
		if gone(id) {
			p.finish()
			delete(s.seat.peers, id)
		}
	}
	return nil
}

// Claim ends the tenures that are over, begins those that this monitor has been given, and finds a writer for each tenant
// that has none. So duties are done even if no call comes.
func (s *Store) Claim(ctx context.Context) error {
	var due []LogName
	var log LogName
	var p post
	var purged bool
	err := each(ctx, s.db.Reader, "SELECT name, coalesce(id, ''), term, purged FROM tenants LEFT JOIN monitors ON id = writer", nil, []any{&log.Tenant, &p.writer, &p.term, &purged}, func() {
		if t := s.Held(log); t != nil && t.term < p.term {
			s.end(t)
		}
		if !purged && s.Held(log) == nil && (p.writer == "" || p.writer == s.seat.id) {
			due = append(due, log)
		}
	})
	if err != nil {
		return err
	}
	var claims errgroup.Group
	claims.SetLimit(4)
	for _, log := range due {
		claims.Go(func() error {
			_, _, err := s.Writer(ctx, log)
			return IgnorePurged(err)
		})
	}
	return claims.Wait()
}
