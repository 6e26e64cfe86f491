// Package standing keeps each engagement's policy current for the VMs on this host, and says when
// it can no longer be relied on. It watches only the engagements that are in use here. Its types
// are safe for concurrent use.
package standing

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/policy"
	"github.com/firebreak-dev/firebreak/internal/resolve"
	"github.com/firebreak-dev/firebreak/internal/spool"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/wait"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/desk"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/mediate"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/meter"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/upstream"
	"github.com/firebreak-dev/firebreak/services/proxy/internal/vault"
)

// A Registry shares one Engagement among the VMs that belong to it.
type Registry struct {
	Store *state.Store
	Spool *spool.Spool
	Site  *Site
	Halts *halt.Mirror
	// These four are for the engagements' vaults and sessions.
	Keys     meshv1.KeyServiceClient
	Roots    *x509.CertPool
	Resolver *resolve.Resolver
	Exit     *upstream.Proxy
	// Seals are where sealed engagements have their sockets.
	Seals upstream.Seals
	// Networks are the private ranges that engagements may list, besides their tenants' own.
	Networks []netip.Prefix
	// Timeout is how long a policy holds without etcd confirming it.
	Timeout time.Duration

	mu   sync.Mutex
	live map[[2]string]*Engagement
}

// An Engagement is the policy and the evidence log that a VM's traffic needs.
type Engagement struct {
	*spool.Log
	// Shared is what its VMs are given: this Engagement, with its desk, vault and meter.
	Shared mediate.Engagement

	changed  wait.Signal
	registry *Registry
	key      [2]string
	users    int // Guarded by the registry's lock.
	stop     context.CancelFunc

	refreshing sync.Mutex
	revision   int64
	stored     *firebreakv1.Engagement
	// networks are those of stored, as they are for any host. rules is the version of the platform's in policy.
	networks  []policy.Network
	rules     uint32
	policy    atomic.Pointer[policy.Engagement]
	confirmed atomic.Pointer[time.Time]
}

var errUnconfirmed = errors.New("the engagement is stalled: etcd has not confirmed its policy")

// Acquire returns an engagement whose policy has just been confirmed. Release it afterwards.
func (r *Registry) Acquire(ctx context.Context, tenant, name string) (*Engagement, error) {
	e, err := r.use([2]string{tenant, name})
	if err != nil {
		return nil, err
	}
	if err := e.Refresh(ctx); err != nil {
		e.Release()
		return nil, err
	}
	return e, nil
}

// Refresh brings an engagement up to date, if it is in use here.
func (r *Registry) Refresh(ctx context.Context, tenant, name string) error {
	r.mu.Lock()
	e := r.live[[2]string{tenant, name}]
	r.mu.Unlock()
	if e == nil {
		return nil
	}
	return e.Refresh(ctx)
}

// InUse lists the engagements that have been acquired.
func (r *Registry) InUse() (scopes []halt.Scope) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for key := range r.live {
		scopes = append(scopes, halt.Scope{Tenant: key[0], Engagement: key[1]})
	}
	return scopes
}

func (r *Registry) use(key [2]string) (*Engagement, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	e := r.live[key]
	if e == nil {
		log, err := r.Spool.Hold(key[0], key[1])
		if err != nil {
			return nil, err
		}
		ctx, stop := context.WithCancel(context.Background())
		e = &Engagement{Log: log, registry: r, key: key, stop: stop}
		e.policy.Store(&policy.Engagement{})
		e.Shared = mediate.Engagement{
			Standing: e, Roots: r.Roots, Exit: r.Exit, Halts: r.Halts, Desk: desk.New(r.Store, key[:], r.Halts, e.Append, e.Stalled), Meter: meter.New(r.Store, key[:]), Share: r.shareOf(key[0]),
			Vault: vault.New(vault.Config{Key: key[:], Store: r.Store, Keys: r.Keys, Roots: r.Roots, Resolver: r.Resolver, Exit: r.Exit, Policy: e.Policy, Append: e.Append, Halts: r.Halts}),
		}
		if r.live == nil {
			r.live = map[[2]string]*Engagement{}
		}
		r.live[key] = e
		go e.watch(ctx)
	}
	e.users++
	return e, nil
}

// shareOf returns the one that a tenant's engagements have in common. It needs the lock.
func (r *Registry) shareOf(tenant string) *meter.Share {
	for key, e := range r.live {
		if key[0] == tenant {
			return e.Shared.Share
		}
	}
	return meter.NewShare()
}

// Release undoes one Acquire.
func (e *Engagement) Release() {
	e.registry.mu.Lock()
	e.users--
	last := e.users == 0
	if last {
		delete(e.registry.live, e.key)
	}
	if e.registry.mu.Unlock(); last {
		e.stop()
		e.Shared.Desk.Close()
		e.Shared.Meter.Close()
		e.Log.Release()
	}
}

// Policy returns the current policy, which the caller must not change.
func (e *Engagement) Policy() *policy.Engagement { return e.policy.Load() }

// Changed returns a channel that is closed when the policy next changes.
func (e *Engagement) Changed() <-chan struct{} { return e.changed.Next() }

// Stalled returns why no traffic may pass for now, or nil.
func (e *Engagement) Stalled() error {
	if at := e.confirmed.Load(); at == nil || time.Since(*at) > e.registry.Timeout {
		return errUnconfirmed
	}
	if err := e.registry.Halts.Behind(); err != nil {
		return err
	}
	return e.Log.Stalled()
}

func (e *Engagement) watch(ctx context.Context) {
	changes := e.registry.Store.Engagements.Changes(ctx, e.key[:])
	answers := e.registry.Store.Dockets.Changes(ctx, e.key[:])
	ticker := time.NewTicker(e.registry.Timeout / 5)
	defer ticker.Stop()
	for failing := false; ; {
		select {
		case <-ctx.Done():
			return
		case <-changes:
		case <-answers:
		case <-ticker.C:
		}
		err := e.Refresh(ctx)
		if err != nil && !failing && ctx.Err() == nil {
			slog.Warn("cannot confirm a policy; its traffic will stall", "tenant", e.key[0], "engagement", e.key[1], "error", err)
		}
		failing = err != nil
	}
}

// Refresh confirms the policy and the halts with etcd, and adopts a new one.
func (e *Engagement) Refresh(ctx context.Context) error {
	e.refreshing.Lock()
	defer e.refreshing.Unlock()
	ctx, cancel := context.WithTimeout(ctx, e.registry.Timeout)
	defer cancel()

	asked := time.Now()
	revision, err := e.registry.Store.Engagements.Revision(ctx, e.key[:])
	if err != nil {
		return err
	}
	if err := e.registry.Halts.Sync(ctx); err != nil {
		return err
	}
	site, rules, err := e.registry.Site.current(ctx)
	if err != nil {
		return fmt.Errorf("reading the cluster's addresses and the platform's rules: %w", err)
	}
	tenant, err := e.registry.Store.Tenants.Get(ctx, e.key[:1])
	if state.IgnoreNotFound(err) != nil {
		return fmt.Errorf("reading the tenant's quota: %w", err)
	}
	e.Shared.Share.Set(tenant.GetQuota().GetRequestsPerSecond())
	next := *e.Policy()
	if revision != e.revision || revision == 0 {
		// What we have is known to be out of date, so it must not outlive a failure to load.
		if next, err = e.load(ctx); err != nil {
			e.confirmed.Store(nil)
			return err
		}
	}
	site.Given, err = e.registry.Site.served(ctx, e.networks)
	// Before the policy, so that nothing is judged by it with the grants or the secrets of an older one.
	if err := errors.Join(err, e.Shared.Desk.Refresh(ctx, e.stored), e.Shared.Vault.Refresh(ctx, e.stored)); err != nil {
		if revision != e.revision || rules != e.rules {
			e.confirmed.Store(nil)
		}
		return err
	}
	isNew := revision != e.revision || rules != e.rules
	// What is forbidden does not wait for a scheduler to make a version that says so.
	if isNew && rules != e.stored.GetForbidden().GetVersion() {
		e.Append(&firebreakv1.Event{Kind: "rules", PolicyVersion: next.Version, Reason: fmt.Sprintf("version %d of the platform's forbidden rules holds from here on", rules)})
	}
	if isNew || !slices.Equal(site.Own, next.Site.Own) || site.Callbacks != next.Site.Callbacks || !slices.EqualFunc(site.Given, next.Site.Given, servedAlike) {
		if site.Networks = e.registry.Networks; e.stored.GetSealedOn() != "" {
			site.Seal = e.registry.Seals.Of(e.key[0], e.key[1])
		}
		next.Site = site
		e.policy.Store(&next)
		e.changed.Notify()
	}
	e.revision, e.rules = revision, rules
	e.confirmed.Store(&asked)
	return nil
}

// load records a policy before anything is judged by it.
func (e *Engagement) load(ctx context.Context) (policy.Engagement, error) {
	stored, err := e.registry.Store.Engagements.Get(ctx, e.key[:])
	if err != nil {
		return policy.Engagement{}, err
	}
	compiled, err := engagement.Policy(stored)
	if err != nil {
		return policy.Engagement{}, err
	}
	event, err := engagement.Event("policy", stored)
	if err != nil {
		return policy.Engagement{}, err
	}
	e.stored, e.networks = stored, compiled.Site.Given
	return *compiled, e.Commit(ctx, event)
}
