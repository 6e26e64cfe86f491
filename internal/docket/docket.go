// Package docket keeps an engagement's holds in etcd. Proxies open them and schedulers take the
// answers, each in one transaction, so a hold has one outcome whoever restarts.
package docket

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// Limits for one engagement.
const (
	MaxPending = 256
	// MaxFromTarget is the target's share of those, so that fuzzing what it fetches leaves room for the sandboxes'.
	MaxFromTarget = MaxPending / 2
	// MaxDecided are kept, to be read.
	MaxDecided = 256
	MaxGrants  = 256
)

// The states of a hold.
const (
	Pending   = firebreakv1.HoldState_HOLD_STATE_PENDING
	Approved  = firebreakv1.HoldState_HOLD_STATE_APPROVED
	Denied    = firebreakv1.HoldState_HOLD_STATE_DENIED
	TimedOut  = firebreakv1.HoldState_HOLD_STATE_TIMED_OUT
	Withdrawn = firebreakv1.HoldState_HOLD_STATE_WITHDRAWN
)

// A Docket is one engagement's, within one transaction.
type Docket struct {
	*meshv1.Docket
	store *state.Store
	tx    *state.Tx
	key   state.Key
}

// Read returns the docket of a tenant's engagement, which may be empty.
func Read(store *state.Store, tx *state.Tx, key state.Key) (*Docket, error) {
	stored, err := store.Dockets.Read(tx, key)
	if stored == nil {
		stored = &meshv1.Docket{}
	}
	if stored.Pending == nil {
		stored.Pending = map[string]*meshv1.PendingHold{}
	}
	return &Docket{stored, store, tx, key}, state.IgnoreNotFound(err)
}

// Save writes it, which a transaction does at most once.
func (d *Docket) Save() {
	d.Grants = slices.DeleteFunc(d.Grants, func(g *firebreakv1.Grant) bool { return Lapsed(g, time.Now()) })
	d.store.Dockets.Write(d.tx, d.key, d.Docket)
}

// Lapsed reports whether a grant's time is over.
func Lapsed(g *firebreakv1.Grant, now time.Time) bool {
	return g.GetExpireTime() != nil && !now.Before(g.GetExpireTime().AsTime())
}

// Left returns how many more requests a grant releases. The request that its hold showed was the first.
func Left(g *firebreakv1.Grant, ledger *meshv1.Ledger) uint64 {
	if g.GetCount() == 0 {
		return math.MaxUint64
	}
	used := ledger.GetReleased()[g.GetId()]
	if g.GetHold() != "" {
		used++
	}
	return g.GetCount() - min(used, g.GetCount())
}

// Overdue reports whether a hold's time is over, though its record may not say so yet.
func Overdue(h *firebreakv1.Hold, now time.Time) bool {
	return h.GetState() == Pending && !now.Before(h.GetExpireTime().AsTime())
}

// KeyOf is where a hold is stored.
func KeyOf(h *firebreakv1.Hold) state.Key {
	return state.Key{h.GetTenant(), h.GetEngagement(), h.GetId()}
}

// Hold returns one of its holds, without the content.
func (d *Docket) Hold(id string) (*firebreakv1.Hold, error) {
	return d.store.Holds.Read(d.tx, state.Key{d.key[0], d.key[1], id})
}

// Full returns why no hold can be opened for a side, or "".
func (d *Docket) Full(fromTarget bool) string {
	targets := 0
	for _, pending := range d.GetPending() {
		if pending.GetFromTarget() {
			targets++
		}
	}
	switch {
	case len(d.GetPending()) >= MaxPending:
		return fmt.Sprintf("the engagement has its limit of %d holds waiting; answer some", MaxPending)
	case fromTarget && targets >= MaxFromTarget:
		return fmt.Sprintf("the target has its limit of %d holds waiting; answer some", MaxFromTarget)
	}
	return ""
}

// Open adds a pending hold.
func (d *Docket) Open(h *firebreakv1.Hold, content *meshv1.HoldContent) {
	d.Pending[content.GetGroup()] = &meshv1.PendingHold{Id: h.GetId(), ExpireTime: h.GetExpireTime(), FromTarget: h.GetFromTarget()}
	d.store.Holds.Write(d.tx, KeyOf(h), h)
	d.store.HoldContents.Write(d.tx, state.Key{d.key[0], h.GetId()}, content)
}

// End gives a pending hold its outcome, and forgets the oldest that has one if there are too many.
func (d *Docket) End(h *firebreakv1.Hold, outcome firebreakv1.HoldState) {
	h.State, h.DecideTime = outcome, timestamppb.Now()
	d.store.Holds.Write(d.tx, KeyOf(h), h)
	for group, pending := range d.Pending {
		if pending.GetId() == h.GetId() {
			delete(d.Pending, group)
		}
	}
	if d.Decided = append(d.Decided, h.GetId()); len(d.Decided) > MaxDecided {
		d.store.Holds.Erase(d.tx, state.Key{d.key[0], d.key[1], d.Decided[0]})
		d.store.HoldContents.Erase(d.tx, state.Key{d.key[0], d.Decided[0]})
		d.Decided = d.Decided[1:]
	}
}

// Event returns one about a hold.
func Event(kind string, h *firebreakv1.Hold) *firebreakv1.Event {
	detail := &firebreakv1.HoldDetail{Id: h.GetId(), Method: h.GetMethod(), Url: h.GetUrl(), Grant: h.GetGrant()}
	return &firebreakv1.Event{
		Kind: kind, Sandbox: h.GetSandbox(), Replica: h.GetReplica(), Channel: h.GetChannel(), Actor: h.GetDecidedBy(), Reason: h.GetNote(), Detail: &firebreakv1.Event_Hold{Hold: detail},
	}
}

// Erase removes an engagement's holds and grants.
func Erase(ctx context.Context, store *state.Store, key state.Key) error {
	ids, err := store.Holds.Names(ctx, key)
	if err != nil {
		return err
	}
	for id := range ids {
		if err := store.HoldContents.Delete(ctx, state.Key{key[0], id}); state.IgnoreNotFound(err) != nil {
			return err
		}
	}
	return store.Transact(ctx, func(tx *state.Tx) error {
		store.Holds.EraseAll(tx, key)
		store.Dockets.Erase(tx, key)
		return nil
	})
}
