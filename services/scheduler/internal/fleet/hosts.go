package fleet

import (
	"cmp"
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// Describe returns hosts as clients see them.
func (f *Fleet) Describe(ctx context.Context, hosts ...*meshv1.HostRecord) (described []*firebreakv1.Node, err error) {
	up, upErr := f.Store.Nodes.Names(ctx, nil)
	used, usedErr := f.usage(ctx)
	for _, host := range hosts {
		node := host.GetNode()
		name := node.GetName()
		d := &firebreakv1.Node{
			Name: name, State: firebreakv1.NodeState_NODE_STATE_DOWN, Cordoned: host.GetCordoned(), Address: node.GetAddress(),
			Driver: node.GetDriver(), Isolation: node.GetIsolation(), Compatibility: node.GetCompatibility(), Labels: node.GetLabels(),
			Sandboxes: uint32(used[name].sandboxes), MaxSandboxes: node.GetMaxSandboxes(),
			MemoryMib: uint64(used[name].memoryMiB), MaxMemoryMib: node.GetMaxMemoryMib(), DiskFull: node.GetDiskFull(),
		}
		if up[name] {
			d.State = firebreakv1.NodeState_NODE_STATE_UP
		} else if host.GetLost() {
			d.State = firebreakv1.NodeState_NODE_STATE_LOST
		}
		described = append(described, d)
	}
	return described, cmp.Or(upErr, usedErr)
}

// usage returns what is reserved on each host.
func (f *Fleet) usage(ctx context.Context) (map[string]usage, error) {
	inv, used := f.inventory(), map[string]usage{}
	err := f.Store.ConfirmCache(ctx)
	f.Store.Consult(func(state.View) {
		for name, s := range inv.hosts {
			used[name] = s.used
		}
	})
	return used, err
}

// Cordon keeps new sandboxes off a host, or lets them on again.
func (f *Fleet) Cordon(ctx context.Context, name string, cordoned bool) (*meshv1.HostRecord, error) {
	return f.Store.Hosts.Update(ctx, state.Key{name}, func(host *meshv1.HostRecord) error {
		host.Cordoned = cordoned
		return nil
	})
}

// isLost reports whether a host has been down for too long, or has been removed.
func (f *Fleet) isLost(ctx context.Context, name string) (bool, error) {
	host, err := f.Store.Hosts.Get(ctx, state.Key{name})
	return host.GetLost() || state.IsNotFound(err), state.IgnoreNotFound(err)
}

// markLost gives a host up, unless it is back. It is safe to repeat.
func (f *Fleet) markLost(ctx context.Context, name string) error {
	key := state.Key{name}
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		if _, err := f.Store.Nodes.Read(tx, key); !state.IsNotFound(err) {
			return cmp.Or(err, status.Errorf(codes.FailedPrecondition, "the host %q is up; drain it and stop its services first", name))
		}
		host, err := f.Store.Hosts.Read(tx, key)
		if err == nil && !host.GetLost() {
			host.Lost = true
			f.Store.Hosts.Write(tx, key, host)
		}
		return err
	})
	if err != nil {
		return err
	}
	claims, err := f.Store.Claims.All(ctx, key)
	for _, claim := range claims {
		if err == nil && !claim.GetLost() {
			err = f.loseSandbox(ctx, claim)
		}
	}
	return err
}

func (f *Fleet) loseSandbox(ctx context.Context, claim *meshv1.Claim) error {
	var marked *firebreakv1.Sandbox
	err := f.Store.Transact(ctx, func(tx *state.Tx) error {
		marked = nil
		// A host clears this as it registers, before it reads its claims.
		host, hostErr := f.Store.Hosts.Read(tx, state.Key{claim.GetNode()})
		s, sandboxErr := f.Store.Sandboxes.Read(tx, state.Key{claim.GetTenant(), claim.GetSandbox()})
		stored, claimErr := f.Store.Claims.Read(tx, state.ClaimKey(claim))
		switch now := s.GetState(); {
		case cmp.Or(hostErr, sandboxErr, claimErr) != nil || !host.GetLost() || now == creating || now == deleting:
			return state.IgnoreNotFound(cmp.Or(hostErr, sandboxErr, claimErr))
		case !s.GetPersistent():
			f.Store.Claims.EraseAll(tx, claimsOf(s))
		case now == hibernating || now == restoring:
			return nil // Once that has settled or been undone.
		default:
			stored.Lost = true
			f.Store.Claims.Write(tx, state.ClaimKey(stored), stored)
		}
		s.State, s.StateReason, marked = lost, fmt.Sprintf("its host %q was cut off for too long", claim.GetNode()), s
		f.Store.Sandboxes.Write(tx, keyOf(s), s)
		return nil
	})
	if err != nil || marked == nil {
		return err
	}
	event := &firebreakv1.Event{Kind: "sandbox.lost", Sandbox: marked.GetId(), Branch: marked.GetBranch(), Replica: marked.GetReplica(), Reason: marked.GetStateReason()}
	return f.Record(ctx, marked.GetTenant(), marked.GetEngagement(), event)
}

// RemoveHost forgets a host that is down. Its sandboxes are lost.
func (f *Fleet) RemoveHost(ctx context.Context, name string) error {
	if err := f.markLost(ctx, name); err != nil {
		return err
	}
	return f.Store.Transact(ctx, func(tx *state.Tx) error {
		host, err := f.Store.Hosts.Read(tx, state.Key{name})
		if !host.GetLost() {
			return cmp.Or(err, status.Errorf(codes.FailedPrecondition, "the host %q has come back", name))
		}
		host.Removed = true
		f.Store.Hosts.Write(tx, state.Key{name}, host)
		f.Store.Members.Erase(tx, state.Key{string(pki.NodeAgent), name})
		f.Store.Members.Erase(tx, state.Key{string(pki.Proxy), name})
		f.Store.Proxies.Erase(tx, state.Key{name})
		return nil
	})
}
