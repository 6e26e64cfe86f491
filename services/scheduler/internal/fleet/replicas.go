package fleet

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/fault"
	"github.com/firebreak-dev/firebreak/internal/ids"
	"github.com/firebreak-dev/firebreak/internal/rpc"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/internal/template"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

const (
	replicaPending  = firebreakv1.ReplicaState_REPLICA_STATE_PENDING
	replicaStarting = firebreakv1.ReplicaState_REPLICA_STATE_STARTING
	replicaReady    = firebreakv1.ReplicaState_REPLICA_STATE_READY
	replicaDone     = firebreakv1.ReplicaState_REPLICA_STATE_DONE
	replicaFailed   = firebreakv1.ReplicaState_REPLICA_STATE_FAILED

	// maxTries is how often a replica's VM, or the snapshot "initial", may fail before it is left at that.
	maxTries = 3
)

// sums has, by each replica's name, the hash of what makes it what it is.
type sums map[string][]byte

func sumsOf(e *firebreakv1.Engagement) sums {
	all := sums{}
	for _, spec := range e.GetReplicas() {
		all[spec.GetName()] = sumOf(spec)
	}
	return all
}

func sumOf(spec *firebreakv1.ReplicaSpec) []byte {
	spec = proto.CloneOf(spec)
	spec.Ports, spec.Peers, spec.Aliases, spec.Address = nil, nil, nil, "" // Only the proxy needs these.
	encoded, _ := proto.MarshalOptions{Deterministic: true}.Marshal(spec)
	sum := sha256.Sum256(encoded)
	return sum[:]
}

// match reports whether a member is the replica of that name as it is declared now.
func (s sums) match(name string, m *meshv1.Member) bool {
	return m != nil && bytes.Equal(s[name], m.GetSpecSha256())
}

func (s sums) matchAll(members map[string]*meshv1.Member) bool {
	return maps.EqualFunc(s, members, func(sum []byte, m *meshv1.Member) bool { return bytes.Equal(sum, m.GetSpecSha256()) })
}

func isUp(m *meshv1.Member) bool { return m.GetState() == replicaReady || m.GetState() == replicaDone }

func needsVM(m *meshv1.Member) bool { return m.GetSandbox() == "" && m.GetState() != replicaFailed }

// needsTending reports whether tend has anything to do. branch may be nil.
func needsTending(declared sums, branch *meshv1.BranchRecord) bool {
	return branch.GetRestore() == nil && !stillborn(branch) &&
		(!declared.matchAll(branch.GetMembers()) || slices.ContainsFunc(slices.Collect(maps.Values(branch.GetMembers())), needsVM))
}

// tend gives a branch the replicas that its engagement declares. It returns the VMs that are to be started.
func (f *Fleet) tend(ctx context.Context, key state.Key) (made []string, err error) {
	var dropped []string
	err = f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		dropped, err = f.declare(tx, key)
		return err
	})
	if err != nil {
		return nil, err
	}
	fault.Point("replicas.declared")
	// First, to make room. Any that is left is no member, and so is the reconciler's to remove.
	_ = f.removeAll(ctx, key[0], dropped, "its replica was changed or removed")

	defer f.tending.takeOwn(key[0])()
	defer f.placing.take(key[0])()
	err = f.Store.Transact(ctx, func(tx *state.Tx) (err error) {
		made, err = f.reserveMembers(tx, key)
		return err
	})
	if err != nil {
		if !rpc.InDoubt(err) {
			_ = f.Store.Transact(ctx, func(tx *state.Tx) error { return f.noteUnplaced(tx, key, err) }) // Or else after the next try.
		}
		return nil, err
	}
	if len(made) > 0 {
		fault.Point("replicas.reserved")
	}
	return made, nil
}

// declare makes a branch's members those that are declared, and returns the VMs that it has dropped.
func (f *Fleet) declare(tx *state.Tx, key state.Key) (dropped []string, err error) {
	e, err := f.readOpen(tx, key[0], key[1])
	if err != nil {
		return nil, err
	}
	branch, err := f.Store.Branches.Read(tx, key)
	if state.IsNotFound(err) && key[2] == MainBranch {
		branch, err = newBranch(key, ""), nil
	}
	declared := sumsOf(e)
	if err != nil || !needsTending(declared, branch) || declared.matchAll(branch.GetMembers()) {
		return nil, err
	}
	members := map[string]*meshv1.Member{}
	for name, m := range branch.GetMembers() {
		if declared.match(name, m) {
			members[name] = m
		} else if m.GetSandbox() != "" {
			dropped = append(dropped, m.GetSandbox())
			f.Store.Routes.Erase(tx, routeKey(key, name))
		}
	}
	for name, sum := range declared {
		if members[name] == nil {
			members[name] = &meshv1.Member{SpecSha256: sum, State: replicaPending}
			forgetInitial(branch)
		}
	}
	branch.Members = members
	f.Store.Branches.Write(tx, key, branch)
	return dropped, nil
}

// reserveMembers places all of the members that have no VM, or else none, and notes why.
func (f *Fleet) reserveMembers(tx *state.Tx, key state.Key) (made []string, err error) {
	e, engagementErr := f.readOpen(tx, key[0], key[1])
	branch, branchErr := f.Store.Branches.Read(tx, key)
	if err := cmp.Or(engagementErr, branchErr); err != nil || branch.GetRestore() != nil {
		return nil, err
	}
	before, declared := proto.CloneOf(branch), sumsOf(e)
	var berths []*berth
	for _, spec := range e.GetReplicas() {
		m := branch.GetMembers()[spec.GetName()]
		if !declared.match(spec.GetName(), m) || !needsVM(m) {
			continue
		}
		b, err := f.berthFromTemplate(tx, key, spec)
		if state.IgnoreNotFound(err) != nil {
			return nil, err
		} else if err != nil {
			m.Reason = fmt.Sprintf("there is no template %q", spec.GetTemplate())
			continue
		}
		berths = append(berths, b)
	}
	short := f.claimAll(tx, berths, nil)
	for _, b := range berths {
		m := branch.GetMembers()[b.sandbox.GetReplica()]
		if short != nil {
			m.Reason = "no capacity yet: " + status.Convert(short).Message()
			continue
		}
		m.Sandbox, m.State, m.Reason = b.sandbox.GetId(), replicaStarting, ""
		made = append(made, m.GetSandbox())
		f.writeRoute(tx, b.sandbox)
	}
	if !proto.Equal(before, branch) {
		f.Store.Branches.Write(tx, key, branch)
	}
	return made, nil
}

// noteUnplaced tells the members that have no VM why reserveMembers failed.
func (f *Fleet) noteUnplaced(tx *state.Tx, key state.Key, failure error) error {
	branch, err := f.Store.Branches.Read(tx, key)
	reason := "the set cannot be placed: " + strings.ToValidUTF8(status.Convert(failure).Message(), "?")
	changed := false
	for _, m := range branch.GetMembers() {
		if needsVM(m) && m.GetReason() != reason {
			m.Reason, changed = reason, true
		}
	}
	if changed {
		f.Store.Branches.Write(tx, key, branch)
	}
	return err
}

func newReplica(branch state.Key, spec *firebreakv1.ReplicaSpec, t *firebreakv1.Template) *firebreakv1.Sandbox {
	return &firebreakv1.Sandbox{
		Id: ids.New("sb"), Tenant: branch[0], Engagement: branch[1], Branch: branch[2], Replica: spec.GetName(), Template: t.GetName(),
		State: creating, Persistent: true, NodeLabels: spec.GetNodeLabels(), CreateTime: timestamppb.Now(),
	}
}

func (f *Fleet) berthFromTemplate(tx *state.Tx, branch state.Key, spec *firebreakv1.ReplicaSpec) (_ *berth, err error) {
	t := template.Base()
	if name := spec.GetTemplate(); name != template.BaseName {
		if t, err = f.Store.Templates.Read(tx, state.Key{branch[0], name}); err != nil {
			return nil, err
		}
	}
	return &berth{newReplica(branch, spec, t), t, &meshv1.Start{}, placement.Want{MemoryMiB: uint64(t.GetMemoryMib()), Spread: true}}, nil
}

func routeKey(branch state.Key, replica string) state.Key {
	return append(slices.Clone(branch), replica)
}

func (f *Fleet) writeRoute(tx *state.Tx, s *firebreakv1.Sandbox) {
	f.Store.Routes.Write(tx, routeKey(branchOf(s), s.GetReplica()), &meshv1.Route{Sandbox: s.GetId(), Node: s.GetNode()})
}

// followMove has a replica's route name its new host.
func (f *Fleet) followMove(tx *state.Tx, s *firebreakv1.Sandbox) error {
	route, err := f.Store.Routes.Read(tx, routeKey(branchOf(s), s.GetReplica()))
	if route.GetSandbox() == s.GetId() && route.GetNode() != s.GetNode() {
		f.writeRoute(tx, s)
	}
	return state.IgnoreNotFound(err)
}

// noteFailedStart tells a replica's branch why its new VM is being removed.
func (f *Fleet) noteFailedStart(tx *state.Tx, s *firebreakv1.Sandbox, why string) error {
	key, name := branchOf(s), s.GetReplica()
	branch, err := f.Store.Branches.Read(tx, key)
	switch m := branch.GetMembers()[name]; {
	case m.GetSandbox() == s.GetId():
		m.Sandbox, m.State, m.Reason = "", replicaPending, "its VM did not start: "+why
		if m.FailedStarts++; m.GetFailedStarts() >= maxTries {
			m.State = replicaFailed
		}
		f.Store.Routes.Erase(tx, routeKey(key, name))
	case branch.GetRestore().GetIncoming()[name].GetSandbox() == s.GetId():
		branch.Restore.Failure = cmp.Or(branch.GetRestore().GetFailure(), name+" did not start: "+why)
	default:
		return state.IgnoreNotFound(err)
	}
	f.Store.Branches.Write(tx, key, branch)
	return nil
}

// planReplica tells a host how to run a replica's VM.
func (f *Fleet) planReplica(ctx context.Context, e *firebreakv1.Engagement, s *firebreakv1.Sandbox) (*meshv1.ReplicaPlan, error) {
	branch, err := f.Store.Branches.Get(ctx, branchOf(s))
	if err != nil {
		return nil, err
	}
	name, m := s.GetReplica(), memberOf(branch, s)
	if !sumsOf(e).match(name, m) {
		return nil, status.Errorf(codes.Aborted, "the replica %s has been changed or replaced meanwhile", name)
	}
	plan := &meshv1.ReplicaPlan{Gated: m.GetGated(), Cause: branch.GetRestore().GetCause(), KeepsIdentity: branch.GetRestore().GetOwnSet()}
	plan.Spec = e.GetReplicas()[slices.IndexFunc(e.GetReplicas(), func(spec *firebreakv1.ReplicaSpec) bool { return spec.GetName() == name })]
	if old := branch.GetMembers()[name]; old != m && old.GetSandbox() != "" {
		predecessor, _ := f.Store.Sandboxes.Get(ctx, state.Key{s.GetTenant(), old.GetSandbox()})
		plan.Predecessor = predecessor.GetVm()
	}
	return plan, nil
}
