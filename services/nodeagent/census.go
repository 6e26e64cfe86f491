package nodeagent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/singleflight"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/nodeagent/internal/sandbox"
)

const (
	censusInterval = time.Second
	mendPatience   = 2 * time.Second
	// snapshotCensus is how many counts of VMs there are to one of snapshots.
	snapshotCensus = 5
)

// A census keeps what the host has in line with etcd: a VM needs a claim, and a snapshot a record.
// Calls from the scheduler only make that happen sooner, so none of them has to arrive.
type census struct {
	store     *state.Store
	member    *membership
	sandboxes *sandbox.Set
	images    *images
	mending   singleflight.Group

	mu sync.Mutex
	// revisions are those of the engagements whose terms have been read.
	revisions map[sandbox.Engagement]int64
}

// recover takes up what an earlier nodeagent left.
func (c *census) recover(ctx context.Context) error {
	if err := sandbox.TidyUnfiled(); err != nil {
		return err
	}
	// First, so that no sandbox is declared lost after its claim has been read.
	if err := c.register(ctx); err != nil {
		return err
	}
	vms, err := c.sandboxes.VMs()
	if err != nil {
		return err
	}
	claims, err := c.claims(ctx)
	if err != nil {
		return err
	}
	recovering, group := errgroup.WithContext(ctx)
	recovering.SetLimit(16)
	for vm := range vms {
		recovering.Go(func() error {
			if err := c.recoverOne(group, vm, claims[vm]); err != nil {
				return fmt.Errorf("recovering %s: %w", c.sandboxes.Host.Dir(vm), err)
			}
			return nil
		})
	}
	if err := recovering.Wait(); err != nil {
		return err
	}
	return errors.Join(c.count(ctx), c.countSnapshots(ctx))
}

func (c *census) recoverOne(ctx context.Context, vm string, claim *meshv1.Claim) (err error) {
	record := c.sandboxes.Record(vm)
	if claim == nil && record != nil {
		if claim, err = c.claimUnclaimed(ctx, vm, record); err != nil {
			return err
		}
	}
	if claim == nil || claim.GetLost() {
		return nil // The first count deals with it.
	}
	if who := record.GetSandbox(); who != nil {
		if err := c.readTerms(ctx, sandbox.Engagement{who.GetTenant(), who.GetEngagement()}, true); err != nil {
			return err
		}
	}
	return c.sandboxes.Recover(ctx, vm)
}

// claimUnclaimed migrates a persistent sandbox that was stored before there were claims.
func (c *census) claimUnclaimed(ctx context.Context, vm string, record *meshv1.VMRecord) (claim *meshv1.Claim, err error) {
	who := record.GetSandbox()
	err = c.store.Transact(ctx, func(tx *state.Tx) error {
		claim = nil
		stored, err := c.store.Sandboxes.Read(tx, state.Key{who.GetTenant(), vm})
		if err != nil {
			return state.IgnoreNotFound(err)
		}
		others, err := c.store.Claims.All(ctx, state.Key{c.member.name, vm})
		now := stored.GetState()
		if len(others) == 0 && stored.GetPersistent() && stored.GetNode() == c.member.name &&
			(now == firebreakv1.SandboxState_SANDBOX_STATE_RUNNING || now == firebreakv1.SandboxState_SANDBOX_STATE_FAILED) {
			claim = &meshv1.Claim{Node: c.member.name, Tenant: who.GetTenant(), Sandbox: vm, Vm: vm, Template: record.GetTemplate()}
			c.store.Claims.Write(tx, state.ClaimKey(claim), claim)
		}
		return err
	})
	return claim, err
}

// keep takes the census every second, and whenever a VM has ended, until ctx ends.
func (c *census) keep(ctx context.Context) {
	ticker := time.NewTicker(censusInterval)
	defer ticker.Stop()
	for round, failing := 0, false; ; round++ {
		select {
		case <-ctx.Done():
			return
		case <-c.member.pending:
		case <-ticker.C:
		}
		err := c.count(ctx)
		if err == nil && round%snapshotCensus == 0 {
			err = c.countSnapshots(ctx)
		}
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("cannot check the host's VMs against etcd; they will freeze", "error", err)
		}
		failing = err != nil
	}
}

func (c *census) register(ctx context.Context) error {
	store := c.sandboxes.Host.Snapshots
	return c.member.register(ctx, store.CheckRoom(0) != nil, store.CheckImageRoom(0) != nil)
}

func (c *census) claims(ctx context.Context) (map[string]*meshv1.Claim, error) {
	list, err := c.store.Claims.All(ctx, state.Key{c.member.name})
	byVM := map[string]*meshv1.Claim{}
	for _, claim := range list {
		byVM[claim.GetVm()] = claim
	}
	return byVM, err
}

// count takes the census once. It lists the VMs both before and after it reads the claims. A VM is made after its
// claim, and has started before its claim says so: neither can then seem to be missing only because it is new.
func (c *census) count(ctx context.Context) error {
	began := time.Now()
	if err := c.register(ctx); err != nil {
		return err
	}
	before, err := c.sandboxes.VMs()
	if err != nil {
		return err
	}
	claims, err := c.claims(ctx)
	if err != nil {
		return err
	}
	after, err := c.sandboxes.VMs()
	if err != nil {
		return err
	}
	c.mendAll(ctx, before, claims)
	var errs []error
	c.sandboxes.Unpark(func(vm, tenant, snapshot string) bool {
		_, err := c.store.Snapshots.Get(ctx, state.Key{tenant, snapshot})
		errs = append(errs, state.IgnoreNotFound(err))
		return claims[vm] != nil && state.IsNotFound(err)
	})
	for vm, claim := range claims {
		if !after[vm] && claim.GetStart() == nil && !c.member.reporting(vm) {
			missing := &meshv1.ExitRecord{Node: c.member.name, Tenant: claim.GetTenant(), Sandbox: claim.GetSandbox(), Vm: vm, Reason: "its host no longer has it"}
			// A report that is still waiting has the reason.
			if err := c.store.Exits.Create(ctx, state.Key{claim.GetTenant(), vm}, missing); status.Code(err) != codes.AlreadyExists {
				errs = append(errs, err)
			}
		}
	}
	inUse := c.sandboxes.Engagements()
	c.mu.Lock()
	maps.DeleteFunc(c.revisions, func(e sandbox.Engagement, _ int64) bool { return !inUse[e] })
	c.mu.Unlock()
	for e := range inUse {
		if err := c.readTerms(ctx, e, false); err != nil {
			return err
		}
	}
	if err := c.sandboxes.Halts.Sync(ctx); err != nil {
		return err
	}
	c.sandboxes.Confirm(began)
	_ = c.sandboxes.FileForensics(ctx) // They are kept until that succeeds.
	return errors.Join(append(errs, c.member.sendReports(ctx))...)
}

// mendAll deals with the VMs that have no claim or are lost. It waits for them only a moment, so that
// none can hold up the rest, but that is enough for each to have been told to end.
func (c *census) mendAll(ctx context.Context, vms map[string]bool, claims map[string]*meshv1.Claim) {
	var waits []<-chan singleflight.Result
	for vm := range vms {
		if claim := claims[vm]; claim == nil || claim.GetLost() {
			waits = append(waits, c.mending.DoChan(vm, func() (_ any, err error) {
				if claim == nil {
					err = c.sweep(ctx, vm)
				} else {
					err = c.bootAgain(ctx, claim)
				}
				if err != nil && ctx.Err() == nil {
					slog.Warn("cannot clear up a VM", "vm", vm, "error", err)
				}
				return nil, err
			}))
		}
	}
	patience := time.After(mendPatience)
	for _, done := range waits {
		select {
		case <-done:
		case <-patience:
			return
		}
	}
}

// sweep removes a VM that has no claim. Its sandbox may well go on without it.
func (c *census) sweep(ctx context.Context, vm string) error {
	if who := c.sandboxes.Record(vm).GetSandbox(); who != nil {
		stored, err := c.store.Sandboxes.Get(ctx, state.Key{who.GetTenant(), who.GetId()})
		if now := stored.GetState(); err == nil && now != firebreakv1.SandboxState_SANDBOX_STATE_LOST && now != firebreakv1.SandboxState_SANDBOX_STATE_DELETING {
			return c.sandboxes.Retire(ctx, vm)
		}
	}
	return c.sandboxes.Sweep(ctx, vm)
}

// bootAgain is for a persistent sandbox that was declared lost while the host was cut off.
func (c *census) bootAgain(ctx context.Context, claim *meshv1.Claim) error {
	// The count that saw it may have been overtaken by the last call.
	if now, err := c.store.Claims.Get(ctx, state.ClaimKey(claim)); !now.GetLost() {
		return state.IgnoreNotFound(err)
	}
	if err := c.sandboxes.Stop(ctx, claim.GetVm()); err != nil {
		return err
	}
	_, err := c.store.Claims.Update(ctx, state.ClaimKey(claim), func(stored *meshv1.Claim) error {
		stored.Lost = false
		return nil
	})
	if state.IsNotFound(err) {
		return nil
	}
	// Even if etcd's answer was lost. If the claim is unchanged, this is only done once more.
	return errors.Join(err, c.sandboxes.Recover(ctx, claim.GetVm()))
}

// readTerms reads an engagement only if it has changed, or if forced to, since one can be large.
func (c *census) readTerms(ctx context.Context, e sandbox.Engagement, force bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	revision, err := c.store.Engagements.Revision(ctx, e[:])
	if err != nil || (revision == c.revisions[e] && !force) {
		return err
	}
	stored, err := c.store.Engagements.Get(ctx, e[:])
	if err != nil && !state.IsNotFound(err) {
		return err
	}
	c.revisions[e] = revision
	c.sandboxes.SetTerms(e, sandbox.Terms{
		Expires: stored.GetExpireTime().AsTime(), Credentials: engagement.CredentialsFor(stored, false), ReplicaCredentials: engagement.CredentialsFor(stored, true),
	})
	return nil
}
