package fleet

import (
	"context"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/docket"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const (
	closing = firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSING
	closed  = firebreakv1.EngagementState_ENGAGEMENT_STATE_CLOSED

	closeFlushTimeout = 30 * time.Second
)

// Close ends an engagement for good. With an actor a client has asked; without, it is closed only if
// it has been expired for long enough, or is closing already.
func (f *Fleet) Close(ctx context.Context, key state.Key, actor string) (*firebreakv1.Engagement, error) {
	ctx, done := f.work(ctx, strings.Join(key, "/"))
	defer done()
	e, err := f.beginClosing(ctx, key, actor)
	if err != nil || e.GetState() != closing {
		return e, err
	}
	fault.Point("close.marked")
	if err := f.clearUp(ctx, e, actor); err != nil {
		return nil, status.Errorf(codes.Unavailable, "the engagement's traffic is cut, and it will finish closing by itself: %s", status.Convert(err).Message())
	}
	return f.Store.Engagements.Update(ctx, key, func(stored *firebreakv1.Engagement) error {
		stored.State = closed
		return nil
	})
}

// beginClosing also expires it, which is all that a proxy or a nodeagent needs to know.
func (f *Fleet) beginClosing(ctx context.Context, key state.Key, actor string) (e *firebreakv1.Engagement, err error) {
	began := false
	err = f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		e, err = f.Store.Engagements.Read(tx, key)
		if began = err == nil && !engagement.Closed(e) && (actor != "" || !time.Now().Before(f.closeTime(e))); !began {
			return err
		}
		if e.GetExpireTime().AsTime().After(time.Now()) {
			// In the past on any host's clock.
			e.ExpireTime = timestamppb.New(time.Now().Add(-time.Minute))
		}
		e.State, e.Notices = closing, nil
		e.PolicyVersion++
		f.Store.Engagements.Write(tx, key, e)
		return nil
	})
	if err != nil || !began {
		return e, err
	}
	event, err := engagement.Event("engagement.closing", e)
	if err != nil {
		return nil, err
	}
	if event.Actor = actor; actor == "" {
		event.Reason = "it expired, and was not extended"
	}
	return e, f.Record(ctx, e.GetTenant(), e.GetName(), event)
}

func (f *Fleet) closeTime(e *firebreakv1.Engagement) time.Time {
	return e.GetExpireTime().AsTime().Add(f.Config.CloseAfter)
}

// clearUp seals the log last, once it has the end of everything else.
func (f *Fleet) clearUp(ctx context.Context, e *firebreakv1.Engagement, actor string) error {
	tenant, name := e.GetTenant(), e.GetName()
	for entry, err := range f.Store.Tokens.List(ctx, state.Key{tenant}, "") {
		if err == nil && entry.Record.GetToken().GetEngagement() == name {
			err = state.IgnoreNotFound(f.Store.Tokens.Delete(ctx, state.Key{tenant, entry.Name}))
		}
		if err != nil {
			return err
		}
	}
	var removals errgroup.Group
	removals.SetLimit(16)
	for entry, err := range f.Store.Sandboxes.List(ctx, state.Key{tenant}, "") {
		if err != nil || entry.Record.GetEngagement() == name {
			removals.Go(func() error {
				if err != nil {
					return err
				}
				return f.Remove(rpc.OnBehalfOf(ctx, tenant, actor), entry.Record, "its engagement was closed")
			})
		}
	}
	unfinished := removals.Wait()
	for entry, err := range f.Store.Snapshots.List(ctx, state.Key{tenant}, "") {
		if err == nil && entry.Record.GetSnapshot().GetEngagement() == name && entry.Record.GetSnapshot().GetHalt() == "" {
			err = state.IgnoreNotFound(f.DeleteSnapshot(ctx, state.Key{tenant, entry.Name}, actor))
		}
		if err != nil {
			return err
		}
	}
	if unfinished != nil {
		return unfinished
	}
	if err := f.FreeTemplates(ctx, tenant, e.GetReplicas()); err != nil {
		return err
	}
	seal := &firebreakv1.Event{Kind: engagement.CloseKind, Actor: actor}
	flushing, cancel := context.WithTimeout(ctx, closeFlushTimeout)
	defer cancel()
	for f.Flush(flushing, tenant, name) != nil {
		if !wait.Sleep(flushing, 200*time.Millisecond) {
			seal.Reason = "not every host confirmed that it had sent its events; any more are in the late log"
			break
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := f.forget(ctx, state.Key{tenant, name}); err != nil {
		return err
	}
	if err := f.Record(ctx, tenant, name, seal); err != nil {
		return err
	}
	ctx, cancel = context.WithTimeout(ctx, closeFlushTimeout)
	defer cancel()
	return f.Spool.Flush(ctx, tenant, name)
}

// forget removes what the proxies kept for an engagement, its branches and its CA. The evidence has its holds.
func (f *Fleet) forget(ctx context.Context, key state.Key) error {
	if err := docket.Erase(ctx, f.Store, key); err != nil {
		return err
	}
	return f.Store.Transact(ctx, func(tx *state.Tx) error {
		f.Store.Branches.EraseAll(tx, key)
		f.Store.Routes.EraseAll(tx, key)
		f.Store.Sets.EraseAll(tx, key)
		f.Store.Ledgers.Erase(tx, key)
		f.Store.Authorities.Erase(tx, key)
		return nil
	})
}
