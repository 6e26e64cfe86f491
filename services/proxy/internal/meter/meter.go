// Package meter holds an engagement to its limits, on all hosts together. Each host takes slices of
// every rate and cap from the engagement's ledger in etcd, in a few rounds a second, and spends them
// by itself. A slice is in the ledger before it is spent, so a failure can only lose it.
package meter

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"sync"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	// period is the mean time between rounds.
	period = 200 * time.Millisecond
	// review is the longest that a host goes on spending a slice before it looks at the ledger again.
	review = 500 * time.Millisecond
	// closeTimeout bounds Close.
	closeTimeout = 2 * time.Second
)

// An updater applies change to the ledger, and stores it if change says that it differs. It calls
// change again only if the last result was not stored.
type updater func(ctx context.Context, change func(*meshv1.Ledger) bool) error

// A Meter is one host's part of one engagement's limits. It is safe for concurrent use.
type Meter struct {
	update  updater
	wake    chan struct{}
	closing func()
	abort   context.CancelFunc
	done    chan struct{}
	// settled is notified after each round.
	settled wait.Signal
	// counting is held while tokens are written.
	counting chan struct{}

	mu       sync.Mutex
	buckets  map[bucketKey]*bucket
	accounts map[string]*account
	// owed are the settlements of tokens that the ledger does not have yet, by reservation.
	owed map[string]settlement
}

// New returns a meter for the engagement with that key. Close it afterwards.
func New(store *state.Store, key state.Key) *Meter {
	return start(func(ctx context.Context, change func(*meshv1.Ledger) bool) error {
		return store.Transact(ctx, func(tx *state.Tx) error {
			ledger, err := store.Ledgers.Read(tx, key)
			if state.IsNotFound(err) {
				ledger, err = &meshv1.Ledger{}, nil
			}
			if err == nil && change(ledger) {
				store.Ledgers.Write(tx, key, ledger)
			}
			return err
		})
	}, slog.With("engagement", key))
}

func start(update updater, log *slog.Logger) *Meter {
	m := &Meter{update: update, wake: make(chan struct{}, 1), done: make(chan struct{}), buckets: map[bucketKey]*bucket{}, accounts: map[string]*account{}}
	m.counting, m.owed = make(chan struct{}, 1), map[string]settlement{}
	ctx, abort := context.WithCancel(context.Background())
	open, closing := context.WithCancel(ctx)
	m.abort, m.closing = abort, closing
	go func() {
		defer close(m.done)
		m.run(ctx, open, log)
		if err := m.giveBack(ctx); err != nil {
			log.Warn("cannot give back unspent bytes; they stay counted against the egress cap", "error", err)
		}
		if err := m.payUp(ctx); err != nil {
			log.Warn("cannot settle with the token budget; what was set aside counts as used", "error", err)
		}
	}()
	return m
}

// Close gives back the bytes that were taken and not spent. It waits up to 2 s for etcd.
func (m *Meter) Close() {
	m.closing()
	defer m.abort()
	defer time.AfterFunc(closeTimeout, m.abort).Stop()
	<-m.done
}

// run makes rounds for as long as open lasts. That does not cut one short, which would lose its slices.
func (m *Meter) run(ctx, open context.Context, log *slog.Logger) {
	for failing := false; open.Err() == nil; {
		// Uneven, so that no host always comes just after another has taken all that there was.
		next := time.Now().Add(period*3/4 + rand.N(period/2))
		due, idle := m.tidy()
		if due {
			err := m.round(ctx)
			if err != nil && !failing && open.Err() == nil {
				log.Warn("cannot update the ledger; traffic that has a limit will wait", "error", err)
			}
			failing = err != nil
			wait.Sleep(open, time.Until(next))
			continue
		}
		var tick <-chan time.Time
		if !idle {
			tick = time.After(time.Until(next))
		}
		select {
		case <-open.Done():
		case <-m.wake:
		case <-tick:
		}
	}
}

// tidy forgets what is no longer in use. It reports whether a round is due, and whether none can be
// until someone asks.
func (m *Meter) tidy() (due, idle bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	idle = true
	for key, b := range m.buckets {
		if b.forgettable(now) {
			delete(m.buckets, key)
		} else {
			due, idle = due || b.due(now), false
		}
	}
	for _, a := range m.accounts {
		due, idle = due || a.due(now), idle && a.stock == 0 && a.wanted == 0
	}
	return due, idle
}

// round takes and gives back slices of everything, in one write.
func (m *Meter) round(ctx context.Context) error {
	var bookings []booking
	var draws []draw
	err := m.update(ctx, func(ledger *meshv1.Ledger) bool {
		m.mu.Lock()
		defer m.mu.Unlock()
		for _, d := range draws {
			d.undo()
		}
		var booked, drawn bool
		bookings, booked = m.book(ledger, time.Now())
		draws, drawn = m.draw(ledger, time.Now())
		return booked || drawn
	})
	if err != nil {
		return err // It may have been stored or not, so nothing was gained and nothing is taken back.
	}
	defer m.settled.Notify()
	m.mu.Lock()
	defer m.mu.Unlock()
	now := time.Now()
	for _, d := range draws {
		d.apply(now)
	}
	for _, b := range bookings {
		b.apply(now)
	}
	for _, b := range bookings {
		m.serve(b.bucket, now)
	}
	return nil
}
