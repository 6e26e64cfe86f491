package fleet

import (
	"bytes"
	"context"
	"slices"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
)

// readBranch returns nil for main while it has no record.
func (f *Fleet) readBranch(ctx context.Context, e *firebreakv1.Engagement, name string) (*meshv1.BranchRecord, error) {
	branch, err := f.Store.Branches.Get(ctx, state.Key{e.GetTenant(), e.GetName(), name})
	if name == MainBranch {
		err = state.IgnoreNotFound(err)
	}
	return branch, err
}

// ReplicaVM finds a replica by its name or an alias, and returns its VM, or nil if it has none just now.
func (f *Fleet) ReplicaVM(ctx context.Context, e *firebreakv1.Engagement, branchName, name string) (*firebreakv1.Sandbox, error) {
	branch, err := f.readBranch(ctx, e, branchName)
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(e.GetReplicas(), func(spec *firebreakv1.ReplicaSpec) bool {
		return spec.GetName() == name || slices.Contains(spec.GetAliases(), name)
	})
	if i < 0 {
		return nil, f.Store.Routes.NotFound(name)
	}
	spec := e.GetReplicas()[i]
	m := branch.GetMembers()[spec.GetName()]
	if m.GetSandbox() == "" || !bytes.Equal(sumOf(spec), m.GetSpecSha256()) {
		return nil, nil //nolint:nilnil // See above.
	}
	vm, err := f.Store.Sandboxes.Get(ctx, state.Key{e.GetTenant(), m.GetSandbox()})
	return vm, state.IgnoreNotFound(err)
}

// Replicas describes those of one of an engagement's branches.
func (f *Fleet) Replicas(ctx context.Context, e *firebreakv1.Engagement, name string) (*firebreakv1.ListReplicasResponse, error) {
	list := &firebreakv1.ListReplicasResponse{}
	branch, err := f.readBranch(ctx, e, name)
	if err != nil || engagement.Closed(e) {
		return list, err
	}
	declared := sumsOf(e)
	for _, spec := range e.GetReplicas() {
		r := &firebreakv1.Replica{
			Name: spec.GetName(), Aliases: spec.GetAliases(), Engagement: e.GetName(), Branch: name, State: replicaPending, Address: spec.GetAddress(), Template: spec.GetTemplate(),
		}
		list.Replicas = append(list.Replicas, r)
		m := branch.GetMembers()[r.GetName()]
		if !declared.match(r.GetName(), m) {
			continue
		}
		r.State, r.StateReason, r.LogTail, r.Sandbox = m.GetState(), m.GetReason(), m.GetLogTail(), m.GetSandbox()
		if m.GetSandbox() == "" {
			continue
		}
		s, err := f.Store.Sandboxes.Get(ctx, state.Key{e.GetTenant(), m.GetSandbox()})
		if state.IgnoreNotFound(err) != nil {
			return nil, err
		}
		r.Node, r.Isolation = s.GetNode(), s.GetIsolation()
		halted := f.Halts.View().Refusal(halt.OfSandbox(s))
		switch now := s.GetState(); {
		case halted != nil && f.checkNotPaused(s) == nil:
			r.State, r.StateReason = replicaFailed, halted.Error()
		case halted != nil && now == running:
			r.State, r.StateReason = firebreakv1.ReplicaState_REPLICA_STATE_FROZEN, halted.Error()
		case now == lost:
			r.State, r.StateReason = firebreakv1.ReplicaState_REPLICA_STATE_LOST, s.GetStateReason()
		case now == failed:
			r.State, r.StateReason = replicaFailed, s.GetStateReason()
		case now == creating:
			r.State, r.StateReason = replicaStarting, "its VM is starting"
		case engagement.State(e, time.Now()) == firebreakv1.EngagementState_ENGAGEMENT_STATE_EXPIRED:
			r.State, r.StateReason = firebreakv1.ReplicaState_REPLICA_STATE_FROZEN, "its engagement has expired"
		case now == hibernating || now == hibernated || now == restoring:
			r.State, r.StateReason = replicaStarting, "it is being moved to another host; if that has failed, reset it"
		case now != running || m.GetGated() || branch.GetRestore() != nil:
			r.State, r.StateReason = replicaStarting, "its set is being reset"
		}
	}
	if declared.matchAll(branch.GetMembers()) {
		showInitial(list, branch)
	}
	return list, nil
}
