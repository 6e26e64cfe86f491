// Package standing keeps the record of each engagement that is in use at the listener current, with
// its evidence log, and says whether anything may be done for it. Its types are safe for concurrent use.
package standing

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// idleTimeout is how long an engagement that nobody uses is still watched.
const idleTimeout = 10 * time.Second

// A Key names an engagement.
type Key struct{ Tenant, Engagement string }

func (k Key) stored() state.Key { return state.Key{k.Tenant, k.Engagement} }

// A Registry shares one Engagement among all who use it.
type Registry struct {
	store   *state.Store
	spool   *spool.Spool
	halts   *halt.Mirror
	timeout time.Duration

	ctx      context.Context //nolint:containedctx // The registry's lifetime.
	stop     context.CancelFunc
	watchers sync.WaitGroup

	mu   sync.Mutex
	live map[Key]*Engagement
}

// NewRegistry trusts each record for timeout after etcd last confirmed it.
func NewRegistry(store *state.Store, events *spool.Spool, halts *halt.Mirror, timeout time.Duration) *Registry {
	r := &Registry{store: store, spool: events, halts: halts, timeout: timeout, live: map[Key]*Engagement{}}
	r.ctx, r.stop = context.WithCancel(context.Background())
	return r
}

// Close records what has been counted, and lets go of the logs.
func (r *Registry) Close() {
	r.mu.Lock()
	r.stop()
	r.mu.Unlock()
	r.watchers.Wait()
}

// An Engagement is the record and the evidence log of one that is in use here.
type Engagement struct {
	Key
	*spool.Log

	registry *Registry
	users    int       // Guarded by the registry's lock,
	released time.Time // and so is this.

	refreshing sync.Mutex
	revision   int64
	record     atomic.Pointer[firebreakv1.Engagement]
	confirmed  atomic.Pointer[time.Time]

	mu      sync.Mutex
	begun   map[*context.CancelCauseFunc]string // To its guest.
	ended   wait.Signal
	counted map[likeness]*firebreakv1.Event
	locals  sync.Map
}

var errUnconfirmed = status.Error(codes.Unavailable, "the engagement is stalled: etcd has not confirmed its policy")

// Acquire returns an engagement in any state, whose record etcd has confirmed lately. Release it afterwards.
func (r *Registry) Acquire(ctx context.Context, key Key) (*Engagement, error) {
	e := r.find(key)
	if e == nil {
		// A log takes space, so only an engagement that exists gets one.
		if _, err := r.store.Engagements.Get(ctx, key.stored()); err != nil {
			return nil, err
		}
		var err error
		if e, err = r.watch(key); err != nil {
			return nil, err
		}
	}
	if !e.isConfirmed() {
		if err := e.refresh(ctx); err != nil {
			e.Release()
			return nil, err
		}
	}
	return e, nil
}

func (r *Registry) find(key Key) *Engagement {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.live[key]
	if e != nil {
		e.users++
	}
	return e
}

func (r *Registry) watch(key Key) (*Engagement, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.ctx.Err() != nil {
		return nil, status.Error(codes.Unavailable, "the listener is stopping")
	}
	e := r.live[key]
	if e == nil {
		log, err := r.spool.Hold(key.Tenant, key.Engagement)
		if err != nil {
			return nil, err
		}
		e = &Engagement{Key: key, Log: log, registry: r, begun: map[*context.CancelCauseFunc]string{}}
		r.live[key] = e
		r.watchers.Go(func() { e.follow(r.ctx) })
	}
	e.users++
	return e, nil
}

// Release undoes one Acquire.
func (e *Engagement) Release() {
	e.registry.mu.Lock()
	defer e.registry.mu.Unlock()
	e.users, e.released = e.users-1, time.Now()
}

func (e *Engagement) retire() bool {
	e.registry.mu.Lock()
	defer e.registry.mu.Unlock()
	if e.users > 0 || time.Since(e.released) < idleTimeout {
		return false
	}
	delete(e.registry.live, e.Key)
	return true
}

func (e *Engagement) follow(ctx context.Context) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer e.Log.Release()
	defer e.summarise()
	changes := e.registry.store.Engagements.Changes(ctx, e.stored())
	ticker := time.NewTicker(min(e.registry.timeout/5, time.Second))
	defer ticker.Stop()
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-ticker.C:
		}
		if e.summarise(); e.retire() {
			return
		}
		err := e.refresh(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("cannot confirm an engagement; it will stall", "tenant", e.Tenant, "engagement", e.Engagement, "error", err)
		}
		failing = err != nil
	}
}

// refresh confirms the record with etcd, and cuts what has begun if the engagement has stopped.
func (e *Engagement) refresh(ctx context.Context) error {
	defer e.enforce()
	// Before the lock, so that those who queue for it do not each wait so long in turn.
	ctx, cancel := context.WithTimeout(ctx, e.registry.timeout)
	defer cancel()
	e.refreshing.Lock()
	defer e.refreshing.Unlock()

	asked, table := time.Now(), e.registry.store.Engagements
	revision, err := table.Revision(ctx, e.stored())
	if err != nil || e.registry.halts.Sync(ctx) != nil {
		return errUnconfirmed
	}
	if revision != e.revision || revision == 0 {
		record, err := table.Get(ctx, e.stored())
		if err != nil {
			e.confirmed.Store(nil)
			return err
		}
		e.record.Store(record)
		e.revision = revision
	}
	e.confirmed.Store(&asked)
	return nil
}

func (e *Engagement) isConfirmed() bool {
	at := e.confirmed.Load()
	return at != nil && time.Since(*at) <= e.registry.timeout
}

// Record returns the engagement as it now is, which the caller must not change.
func (e *Engagement) Record() *firebreakv1.Engagement { return e.record.Load() }

// Stalled returns why nothing may pass for now, or nil.
func (e *Engagement) Stalled() error {
	if !e.isConfirmed() {
		return errUnconfirmed
	}
	if err := e.registry.halts.Behind(); err != nil {
		return err
	}
	return e.Log.Stalled()
}

// Stopped returns nil while the engagement is running.
func (e *Engagement) Stopped() error {
	switch record := e.Record(); {
	case engagement.Closed(record):
		return status.Errorf(codes.FailedPrecondition, "the engagement %q is closed", e.Engagement)
	case engagement.State(record, time.Now()) != firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING:
		return status.Errorf(codes.FailedPrecondition, "the engagement %q has expired", e.Engagement)
	}
	return e.registry.halts.View().Refusal(e.scope(""))
}

// Local returns the engagement's one value of a type, which create makes. It is for what may be
// forgotten while nobody uses the engagement, such as a rate limiter.
func Local[T any](e *Engagement, create func() *T) *T {
	value, ok := e.locals.Load((*T)(nil))
	if !ok {
		value, _ = e.locals.LoadOrStore((*T)(nil), create())
	}
	local, _ := value.(*T)
	return local
}

// InUse returns the engagements that are being watched.
func (r *Registry) InUse() (live []*Engagement) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, e := range r.live {
		live = append(live, e)
	}
	return live
}

// Peek returns an engagement that is being watched, or nil. It does not keep it in use.
func (r *Registry) Peek(key Key) *Engagement {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.live[key]
}
