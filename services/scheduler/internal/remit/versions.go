package remit

import (
	"cmp"
	"context"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// A Change is what has become of an engagement. Its maker records the events, and then frees the templates.
type Change struct {
	// Engagement is the version in force.
	Engagement *firebreakv1.Engagement
	// Proposal is set if a version now waits.
	Proposal *firebreakv1.Proposal
	Events   []*firebreakv1.Event
	// Freed has the templates that it named before, and needs no more for a proposal.
	Freed []*firebreakv1.ReplicaSpec
}

// ErrClosed is for a change to an engagement that is closed.
func ErrClosed(e *firebreakv1.Engagement) error {
	return status.Errorf(codes.FailedPrecondition, "the engagement %q is closed; open another, under a new name", e.GetName())
}

// Submit opens an engagement, or with update replaces one. What needs the platform's approval becomes a proposal,
// in the place of any before it.
func (k Keeper) Submit(ctx context.Context, terms *firebreakv1.Engagement, update bool, actor string) (c *Change, err error) {
	key := state.Key{terms.GetTenant(), terms.GetName()}
	err = k.Store.Transact(ctx, func(tx *state.Tx) error {
		tenant, err := k.Store.ReadLiveTenant(tx, key[0])
		if err != nil {
			return err
		}
		stored, err := k.Store.Engagements.Read(tx, key)
		switch {
		case err != nil && (update || !state.IsNotFound(err)):
			return err
		case err == nil && !update:
			return status.Errorf(codes.AlreadyExists, "the engagement %q already exists", key[1])
		case engagement.Closed(stored):
			return ErrClosed(stored)
		}
		if cmp.Or(stored.GetSealedOn(), terms.GetSealedOn()) != "" && (terms.GetReviewer() != nil || len(terms.GetWebhooks()) > 0) {
			return status.Error(codes.InvalidArgument, "a sealed engagement can have no webhook and no reviewer, since those are called outside")
		}
		if err := k.weigh(tx, terms); err != nil {
			return err
		}
		next, waits := proto.CloneOf(terms), false
		var widenings []string
		if tenant.GetScopeApproval() {
			next, widenings, waits = divide(stored, next)
		}
		c = &Change{Engagement: proto.CloneOf(stored)}
		if k.dropProposal(tx, stored); stored.GetApproval() != nil && !stored.GetApproval().GetRejected() {
			c.note("scope.withdraw", actor, stored.GetApproval().GetProposal()+" gives way to a later file")
		}
		if next != nil {
			if err := k.enact(tx, c, next, stored, actor, ""); err != nil {
				return err
			}
		}
		if c.Engagement.Approval = nil; waits {
			if err := k.propose(tx, c, proto.CloneOf(terms), widenings, actor); err != nil {
				return err
			}
		}
		k.write(tx, c, stored)
		return nil
	})
	return c, err
}

// divide returns what may take effect at once, if anything, and whether the whole must wait.
func divide(stored, terms *firebreakv1.Engagement) (now *firebreakv1.Engagement, widenings []string, waits bool) {
	if stored == nil || engagement.Pending(stored) {
		// It has nothing of the file, so nothing that reads it can act on what has not been approved.
		shell := &firebreakv1.Engagement{
			Name: terms.GetName(), Tenant: terms.GetTenant(), State: firebreakv1.EngagementState_ENGAGEMENT_STATE_PENDING,
			AuthorizedBy: terms.GetAuthorizedBy(), Environment: terms.GetEnvironment(), ExpireTime: terms.GetExpireTime(), SealedOn: terms.GetSealedOn(),
		}
		return shell, engagement.Widenings(&firebreakv1.Engagement{}, terms), true
	}
	if widenings = engagement.Widenings(stored, terms); len(widenings) == 0 {
		return terms, nil, false
	}
	// An expiry that is a duration is later each time that a file is sent. That alone keeps no narrowing waiting.
	if terms.GetExpireTime().AsTime().After(stored.GetExpireTime().AsTime()) && len(widenings) == 1 {
		terms.ExpireTime = stored.GetExpireTime()
		return terms, widenings, true
	}
	return nil, widenings, true
}

// follow makes a version the one after stored, which may be nil.
func (k Keeper) follow(tx *state.Tx, next, stored *firebreakv1.Engagement) error {
	if next.PolicyVersion, next.CreateTime = stored.GetPolicyVersion()+1, stored.GetCreateTime(); stored == nil {
		next.CreateTime = timestamppb.Now()
	} else {
		next.SealedOn = stored.GetSealedOn()
	}
	engagement.AssignAddresses(next, stored)
	return k.stamp(tx, next)
}

// enact puts a version in force.
func (k Keeper) enact(tx *state.Tx, c *Change, next, stored *firebreakv1.Engagement, actor, reason string) error {
	if err := k.follow(tx, next, stored); err != nil {
		return err
	}
	kind := "engagement.update"
	if stored == nil {
		kind = "engagement.create"
	}
	event, err := versionEvent(kind, next, actor, reason)
	c.Engagement, c.Events = next, append(c.Events, event)
	return err
}

func (k Keeper) propose(tx *state.Tx, c *Change, terms *firebreakv1.Engagement, widenings []string, actor string) error {
	if err := k.follow(tx, terms, c.Engagement); err != nil {
		return err
	}
	terms.PolicyVersion = 0 // It has none until it is approved.
	p := &firebreakv1.Proposal{
		Id: ids.New("scope"), Tenant: terms.GetTenant(), Engagement: terms.GetName(), Actor: actor, CreateTime: timestamppb.Now(), Widenings: widenings, Terms: terms,
	}
	approval := &firebreakv1.Approval{Proposal: p.GetId()}
	for _, replica := range terms.GetReplicas() {
		approval.Templates = append(approval.Templates, replica.GetTemplate())
	}
	for _, service := range terms.GetServices() {
		if service.GetVirtual() != nil {
			approval.Routes = append(approval.Routes, service.GetVirtual().GetSha256())
		}
	}
	k.Store.Proposals.Write(tx, state.Key{p.GetTenant(), p.GetEngagement(), p.GetId()}, p)
	event, err := versionEvent("scope.propose", terms, actor, p.GetId()+" waits for the platform")
	if err != nil {
		return err
	}
	// Under this name nothing takes it for a version that has judged anything.
	event.Bodies[0].Name, event.PolicyVersion = "proposal", c.Engagement.GetPolicyVersion()
	c.Proposal, c.Engagement.Approval, c.Events = p, approval, append(c.Events, event)
	return nil
}

func (k Keeper) dropProposal(tx *state.Tx, stored *firebreakv1.Engagement) {
	if id := stored.GetApproval().GetProposal(); id != "" {
		k.Store.Proposals.Erase(tx, state.Key{stored.GetTenant(), stored.GetName(), id})
	}
}

// write stores a change's engagement, which was stored before.
func (k Keeper) write(tx *state.Tx, c *Change, stored *firebreakv1.Engagement) {
	templates := slices.Clone(stored.GetApproval().GetTemplates())
	for _, replica := range stored.GetReplicas() {
		templates = append(templates, replica.GetTemplate())
	}
	for _, name := range templates {
		if !slices.Contains(c.Engagement.GetApproval().GetTemplates(), name) {
			c.Freed = append(c.Freed, &firebreakv1.ReplicaSpec{Template: name})
		}
	}
	k.Store.Engagements.Write(tx, state.Key{c.Engagement.GetTenant(), c.Engagement.GetName()}, c.Engagement)
}

func (c *Change) note(kind, actor, reason string) {
	c.Events = append(c.Events, &firebreakv1.Event{Kind: kind, Actor: actor, Reason: reason, PolicyVersion: c.Engagement.GetPolicyVersion()})
}
