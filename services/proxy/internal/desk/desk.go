// Package desk is where one engagement's held traffic waits on a host. What a person sees and answers
// is in etcd (see internal/docket), so like requests on all hosts share one hold, and a grant's count
// is one count. A Desk is safe for concurrent use.
package desk

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

// writeTimeout bounds each transaction, which goes on though the request that caused it has gone.
const writeTimeout = 5 * time.Second

// A Desk has one engagement's waiting requests on this host, and its copy of the grants.
type Desk struct {
	store  *state.Store
	key    state.Key
	halts  *halt.Mirror
	record func(*firebreakv1.Event)
	// stalled returns why none of the engagement's traffic may pass for now, or nil.
	stalled func() error

	terms atomic.Pointer[terms]
	// changed is notified when terms has been replaced.
	changed wait.Signal
	// writing keeps this host's transactions from undoing each other's work.
	writing sync.Mutex
	workers sync.WaitGroup

	mu     sync.Mutex
	queues map[string]*queue // By group.
	claims []*claim
	// spent has the count at which each grant was found to be used up.
	spent map[string]uint64
}

// terms are the engagement and its docket as they were last read.
type terms struct {
	engagement *firebreakv1.Engagement
	docket     *meshv1.Docket
	revision   int64
	// standing are the grants in the engagement's file, and all are those and the docket's.
	standing, all []grant
}

// New returns the desk of a tenant's engagement. Refresh it before its first use.
func New(store *state.Store, key state.Key, halts *halt.Mirror, record func(*firebreakv1.Event), stalled func() error) *Desk {
	d := &Desk{store: store, key: key, halts: halts, record: record, stalled: stalled, queues: map[string]*queue{}, spent: map[string]uint64{}}
	d.terms.Store(&terms{})
	return d
}

// Close waits for the holds of requests that have gone to be withdrawn.
func (d *Desk) Close() { d.workers.Wait() }

// Refresh takes in new answers and grants. One call runs at a time.
func (d *Desk) Refresh(ctx context.Context, e *firebreakv1.Engagement) error {
	revision, err := d.store.Dockets.Revision(ctx, d.key)
	if old := d.terms.Load(); err != nil || (old.revision == revision && old.engagement == e) {
		return err
	}
	stored, err := d.store.Dockets.Get(ctx, d.key)
	if state.IgnoreNotFound(err) != nil {
		return err
	}
	next := &terms{engagement: e, docket: stored, revision: revision, standing: compile(e.GetGrants())}
	next.all = next.with(stored)
	d.terms.Store(next)
	d.changed.Notify()
	return nil
}

// clock is the time as a hold counts it, which a pause stops.
func (d *Desk) clock(h *firebreakv1.Hold) time.Time { return d.halts.View().HoldClock(h, time.Now()) }

// transact gives f the docket as it is now.
func (d *Desk) transact(f func(*state.Tx, *docket.Docket) error) error {
	d.writing.Lock()
	defer d.writing.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), writeTimeout)
	defer cancel()
	return d.store.Transact(ctx, func(tx *state.Tx) error {
		current, err := docket.Read(d.store, tx, d.key)
		if err != nil {
			return err
		}
		return f(tx, current)
	})
}

// A Question is traffic that policy has held.
type Question struct {
	Who *meshv1.Attachment
	// Version is that of the policy.
	Version uint32
	Subject policy.Subject
	Reason  string
	// Cost is how much of a grant's count it takes.
	Cost uint64
	// Serving are the exchanges that a replica was serving when it sent this.
	Serving []string
	// Shown is what a person sees, and Partial means that there is more.
	Shown   []byte
	Partial bool
	// Gone is closed if the client stops waiting.
	Gone <-chan struct{}
	// Abandoned is then called with its hold, if that shows this request and so goes on waiting.
	Abandoned func(hold string)
}

// An Answer is what became of a Question.
type Answer struct {
	Released bool
	// Reason says why not.
	Reason      string
	Hold, Grant string
	// Shown means that this was the request that the hold showed. If it was released, Report how it went.
	Shown bool
	// approved means that a person released this very request, so it does not depend on Grant.
	approved bool
}

// Report puts the outcome of the request that a hold showed where its approver can read it.
func (d *Desk) Report(hold string, status int, response []byte, failure string) {
	var reported *firebreakv1.Hold
	defer func() { traceRelease(reported, status, failure != "") }()
	err := d.transact(func(tx *state.Tx, current *docket.Docket) error {
		h, err := current.Hold(hold)
		if err != nil {
			return err
		}
		reported = h
		where := state.Key{d.key[0], hold}
		content, err := d.store.HoldContents.Read(tx, where)
		if err != nil {
			return err
		}
		h.Status, h.Failure, content.Response = uint32(status), failure, response
		d.store.Holds.Write(tx, docket.KeyOf(h), h)
		d.store.HoldContents.Write(tx, where, content)
		current.Save() // Watchers follow the docket.
		return nil
	})
	if state.IgnoreNotFound(err) != nil {
		slog.Warn("cannot add a response to its hold; the evidence has it", "hold", hold, "error", err)
	}
}

// Sweep withdraws the holds that show requests of a sandbox which were lost with an earlier proxy.
func (d *Desk) Sweep(sandbox string) {
	for group, pending := range d.terms.Load().docket.GetPending() {
		d.mu.Lock()
		ours := d.queues[group] != nil
		d.mu.Unlock()
		if ours {
			continue
		}
		var ended *firebreakv1.Hold
		err := d.transact(func(_ *state.Tx, current *docket.Docket) error {
			h, err := current.Hold(pending.GetId())
			if ended = nil; err == nil && h.GetSandbox() == sandbox && h.GetState() == docket.Pending {
				ended, h.Note = h, "the proxy that had the request was restarted"
				current.End(h, docket.Withdrawn)
				current.Save()
			}
			return err
		})
		if err != nil {
			return // They time out.
		}
		if ended != nil {
			d.record(docket.Event("hold.end", ended))
		}
	}
}
