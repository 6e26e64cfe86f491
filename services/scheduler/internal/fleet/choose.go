package fleet

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// A demand is for some VMs of one engagement.
type demand struct {
	vms []*firebreakv1.Sandbox
	// replaced are the sandboxes that they take the place of in quotas, and isFree, if set, the claims on hosts.
	replaced map[string]bool
	isFree   func(*meshv1.Claim) bool
}

// A picker returns a host's name for each of the first VMs. So many fit in the quotas, and over is why the rest do not.
type picker func(hosts []placement.Host, t *terms, fits int, over error) ([]string, error)

// choose returns the hosts that pick names. The transaction depends on their having no new claim, so requests that race
// never overfill one. This scheduler's own do not race: they commit side by side, but only one at a time for each host.
// So a transaction must choose only once.
func (f *Fleet) choose(tx *state.Tx, d demand, pick picker) (chosen []*meshv1.NodeRecord, short error) {
	t, err := f.readOpenTerms(tx, d.vms[0])
	inv := f.inventory()
	if err == nil {
		err = f.Store.AwaitCache(tx.Context())
	}
	if err != nil {
		return nil, err
	}
	defer f.choosing.take(t.tenant.GetName())()
	for {
		var inTheWay *pendingClaims
		f.Store.Consult(func(view state.View) {
			var names []string
			if names, inTheWay, short = f.pickIn(view, inv, d, t, pick); inTheWay == nil {
				chosen = f.takeHosts(view, inv, tx, d, names)
			}
		})
		if inTheWay == nil {
			break
		}
		<-inTheWay.done // Its transaction has only etcd to wait for.
	}
	if len(chosen) > 0 {
		t.admit()
	}
	return chosen, short
}

// readOpenTerms returns those of a sandbox's engagement, if that may have new VMs.
func (f *Fleet) readOpenTerms(tx *state.Tx, s *firebreakv1.Sandbox) (*terms, error) {
	e, err := f.readOpen(tx, s.GetTenant(), s.GetEngagement())
	if err = cmp.Or(err, f.Halts.View().Refusal(halt.OfSandbox(s))); err != nil {
		return nil, err
	}
	if engagement.Pending(e) {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement %q waits for the platform to approve its scope; see `firebreak scope pending`", e.GetName())
	}
	if engagement.State(e, time.Now()) != firebreakv1.EngagementState_ENGAGEMENT_STATE_RUNNING {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement %q expired at %s; extend it with `firebreak engagement update`",
			e.GetName(), e.GetExpireTime().AsTime().Format(time.RFC3339))
	}
	return f.readTerms(tx, e)
}

// pickIn also returns any claims of another transaction's that must be settled first: on a host that it names, or
// on any if there is too little room.
func (f *Fleet) pickIn(view state.View, inv *inventory, d demand, t *terms, pick picker) (names []string, inTheWay *pendingClaims, short error) {
	freed := map[string]usage{}
	if d.isFree != nil {
		for c := range f.Store.Claims.Each(view) {
			if u := freed[c.GetNode()]; d.isFree(c) {
				u.add(c, 1)
				freed[c.GetNode()] = u
			}
		}
	}
	others := map[string]*pendingClaims{}
	f.candidates = inv.up(f.candidates[:0], func(name string, s *stock) usage {
		u := usage{s.used.sandboxes - freed[name].sandboxes, s.used.memoryMiB - freed[name].memoryMiB}
		if s.pending = s.pending.open(); s.pending != nil {
			others[name], inTheWay = s.pending, s.pending
			return usage{u.sandboxes + s.pending.sandboxes, u.memoryMiB + s.pending.memoryMiB}
		}
		return u
	})

	tenant := t.tenant.GetName()
	var replaced []*firebreakv1.Sandbox
	for id := range d.replaced {
		if s := f.Store.Sandboxes.In(view, state.Key{tenant, id}); s != nil {
			replaced = append(replaced, s)
		}
	}
	fits, over := t.fit(inv.loads[[2]string{tenant, ""}], inv.loads[[2]string{tenant, t.engagement.GetName()}], d.vms, replaced)
	names, short = pick(f.candidates, t, fits, over)
	if i := slices.IndexFunc(names, func(name string) bool { return others[name] != nil }); i >= 0 {
		return nil, others[names[i]], nil
	} else if over != nil || status.Code(short) != codes.ResourceExhausted {
		inTheWay = nil
	}
	return names, inTheWay, short
}

// takeHosts keeps other transactions off them until this one is over.
func (f *Fleet) takeHosts(view state.View, inv *inventory, tx *state.Tx, d demand, names []string) (nodes []*meshv1.NodeRecord) {
	for i, name := range names {
		s := inv.hosts[name]
		tx.Hold("host/"+name, func() func() {
			f.Store.Claims.NoneAdded(tx, view, state.Key{name})
			f.Store.Hosts.Unchanged(tx, view, state.Key{name}) // A drain must miss nothing.
			done := make(chan struct{})
			s.pending = &pendingClaims{done: done}
			return func() { close(done) }
		})
		s.pending.sandboxes, s.pending.memoryMiB = s.pending.sandboxes+1, s.pending.memoryMiB+int64(d.vms[i].GetMemoryMib())
		nodes = append(nodes, s.node)
	}
	return nodes
}

// chooseHost is for work that has no claim.
func (f *Fleet) chooseHost(ctx context.Context, want placement.Want) (string, error) {
	inv := f.inventory()
	if err := f.Store.ConfirmCache(ctx); err != nil {
		return "", err
	}
	var hosts []placement.Host
	f.Store.Consult(func(state.View) {
		hosts = inv.up(nil, func(_ string, s *stock) usage {
			if want.MemoryMiB == 0 {
				return usage{} // It needs no room for a VM.
			}
			return s.used
		})
	})
	names, err := placement.Place(hosts, want, 1)
	if err != nil {
		return "", err
	}
	return names[0], nil
}
