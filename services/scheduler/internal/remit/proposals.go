package remit

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// Proposal finds one by its id, below a tenant's key or below none. Its terms have the present networks and rules.
func (k Keeper) Proposal(ctx context.Context, below state.Key, id string) (p *firebreakv1.Proposal, err error) {
	names, err := k.Store.Proposals.Names(ctx, below)
	if err != nil {
		return nil, err
	}
	for name := range names {
		if strings.HasSuffix(name, "/"+id) {
			err = k.Store.Transact(ctx, func(tx *state.Tx) (err error) {
				if p, err = k.Store.Proposals.Read(tx, slices.Concat(below, strings.Split(name, "/"))); err != nil {
					return err
				}
				return k.stamp(tx, p.GetTerms())
			})
			return p, err
		}
	}
	return nil, k.Store.Proposals.NotFound(id)
}

// answer makes a change to the engagement of a proposal, if that is still the one that waits.
func (k Keeper) answer(ctx context.Context, p *firebreakv1.Proposal, change func(tx *state.Tx, c *Change, stored *firebreakv1.Engagement) error) (c *Change, err error) {
	err = k.Store.Transact(ctx, func(tx *state.Tx) error {
		stored, err := k.Store.Engagements.Read(tx, state.Key{p.GetTenant(), p.GetEngagement()})
		switch {
		case state.IgnoreNotFound(err) != nil:
			return err
		case stored.GetApproval().GetProposal() != p.GetId() || stored.GetApproval().GetRejected():
			return k.Store.Proposals.NotFound(p.GetId())
		case engagement.Closed(stored):
			return ErrClosed(stored)
		}
		c = &Change{Engagement: proto.CloneOf(stored)}
		if err := change(tx, c, stored); err != nil {
			return err
		}
		k.dropProposal(tx, stored)
		k.write(tx, c, stored)
		return nil
	})
	return c, err
}

// Approve puts a proposal in force.
func (k Keeper) Approve(ctx context.Context, p *firebreakv1.Proposal, actor, reason string) (*Change, error) {
	return k.answer(ctx, p, func(tx *state.Tx, c *Change, stored *firebreakv1.Engagement) error {
		if until := p.GetTerms().GetExpireTime().AsTime(); !time.Now().Before(until) {
			return status.Errorf(codes.FailedPrecondition, "%s expired at %s; reject it, and have the tenant send its file again", p.GetId(), until.Format(time.RFC3339))
		}
		approved := "the platform approved " + p.GetId()
		err := k.enact(tx, c, proto.CloneOf(p.GetTerms()), stored, actor, approved)
		c.note("scope.approve", actor, strings.TrimSuffix(approved+": "+reason, ": "))
		return err
	})
}

// Reject drops one.
func (k Keeper) Reject(ctx context.Context, p *firebreakv1.Proposal, actor, reason string) (*Change, error) {
	return k.answer(ctx, p, func(_ *state.Tx, c *Change, _ *firebreakv1.Engagement) error {
		c.Engagement.Approval = &firebreakv1.Approval{Proposal: p.GetId(), Rejected: true, Reason: reason}
		c.note("scope.reject", actor, "the platform rejected "+p.GetId()+": "+reason)
		return nil
	})
}

// Sweep drops the proposals below a key whose engagements are closed or gone.
func (k Keeper) Sweep(ctx context.Context, below state.Key) error {
	names, err := k.Store.Proposals.Names(ctx, below)
	for name := range names {
		key := slices.Concat(below, strings.Split(name, "/"))
		var c *Change
		failed := k.Store.Transact(ctx, func(tx *state.Tx) error {
			c = &Change{}
			stored, err := k.Store.Engagements.Read(tx, key[:2])
			if state.IgnoreNotFound(err) != nil || (err == nil && !engagement.Closed(stored)) {
				return err
			}
			if k.Store.Proposals.Erase(tx, key); stored != nil {
				c.Engagement = proto.CloneOf(stored)
				c.Engagement.Approval = nil
				k.write(tx, c, stored)
			}
			return nil
		})
		if failed == nil && len(c.Freed) > 0 {
			failed = k.Hosts.FreeTemplates(ctx, key[0], c.Freed)
		}
		err = errors.Join(err, failed)
	}
	return err
}
