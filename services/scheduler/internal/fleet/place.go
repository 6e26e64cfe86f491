package fleet

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/engagement"
	"github.com/firebreak-dev/firebreak/internal/halt"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// readOpen returns an engagement that is neither closed nor halted. The transaction depends on the first, so
// closing misses nothing. What a halt overtakes, the host refuses.
func (f *Fleet) readOpen(tx *state.Tx, tenant, name string) (*firebreakv1.Engagement, error) {
	e, err := f.Store.Engagements.Read(tx, state.Key{tenant, name})
	if err == nil && engagement.Closed(e) {
		return nil, status.Errorf(codes.FailedPrecondition, "the engagement %q is closed", name)
	}
	if err == nil {
		err = f.Halts.Check(tx.Context(), halt.Scope{Tenant: tenant, Engagement: name})
	}
	return e, err
}

// place chooses hosts for n VMs of a sandbox's engagement, and returns as many as fit, with the
// reason if that is fewer. The transaction depends on their having no new claim, so requests that
// race never overfill one. free is a claim that they take the place of, or nil.
func (f *Fleet) place(tx *state.Tx, s *firebreakv1.Sandbox, want placement.Want, n int, free *meshv1.Claim) ([]*meshv1.NodeRecord, error) {
	isFree := func(c *meshv1.Claim) bool { return c.GetVm() == free.GetVm() }
	return f.choose(tx, s, want.Only != "", isFree, func(hosts []placement.Host, t *terms) ([]string, error) {
		fits, over := t.fit(slices.Repeat([]*firebreakv1.Sandbox{s}, n), map[string]bool{s.GetId(): true})
		if fits == 0 {
			return nil, over
		}
		names, short := placement.Place(hosts, t.narrow(want, s), fits)
		return names, cmp.Or(short, over)
	})
}

// A berth is a new VM that has no host yet.
type berth struct {
	sandbox  *firebreakv1.Sandbox
	template *firebreakv1.Template
	start    *meshv1.Start
	want     placement.Want
}

// claimAll claims a place for each of some VMs of one engagement, or else for none. They may take the
// places of the sandboxes in replaced.
func (f *Fleet) claimAll(tx *state.Tx, berths []*berth, replaced map[string]bool) error {
	if len(berths) == 0 {
		return nil
	}
	isFree := func(c *meshv1.Claim) bool { return replaced[c.GetSandbox()] }
	nodes, err := f.choose(tx, berths[0].sandbox, false, isFree, func(hosts []placement.Host, t *terms) ([]string, error) {
		var wants []placement.Want
		var vms []*firebreakv1.Sandbox
		for _, b := range berths {
			setSize(b.sandbox, b.template)
			wants, vms = append(wants, t.narrow(b.want, b.sandbox)), append(vms, b.sandbox)
		}
		if _, over := t.fit(vms, replaced); over != nil {
			return nil, over
		}
		names, unplaced, err := placement.PlaceEach(hosts, wants)
		return names, concerning(berths[unplaced].sandbox.GetReplica(), err)
	})
	for i, node := range nodes {
		f.claim(tx, berths[i].sandbox, node, berths[i].sandbox.GetId(), berths[i].template, berths[i].start)
	}
	return err
}

// A picker returns the names of some of the hosts.
type picker func([]placement.Host, *terms) ([]string, error)

// choose returns the hosts that pick names, for VMs of a sandbox's engagement.
func (f *Fleet) choose(tx *state.Tx, s *firebreakv1.Sandbox, evenCordoned bool, isFree func(*meshv1.Claim) bool, pick picker) ([]*meshv1.NodeRecord, error) {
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
	t, err := f.readTerms(tx, e)
	if err != nil {
		return nil, err
	}

	nodes, _, nodesErr := f.Store.Nodes.Survey(tx)
	known, _, hostsErr := f.Store.Hosts.Survey(tx)
	claims, noneAdded, claimsErr := f.Store.Claims.Survey(tx)
	if err := cmp.Or(nodesErr, hostsErr, claimsErr); err != nil {
		return nil, err
	}
	names, short := pick(hostsOf(nodes, known, slices.DeleteFunc(claims, isFree)), t)

	var chosen []*meshv1.NodeRecord
	for i, name := range names {
		chosen = append(chosen, nodes[slices.IndexFunc(nodes, func(node *meshv1.NodeRecord) bool { return node.GetName() == name })])
		if slices.Index(names, name) < i {
			continue
		}
		noneAdded(state.Key{name})
		// Read again so that the transaction depends on it: a drain must miss nothing.
		host, err := f.Store.Hosts.Read(tx, state.Key{name})
		if err != nil {
			return nil, err
		}
		if host.GetCordoned() && !evenCordoned && e.GetSealedOn() == "" {
			return f.choose(tx, s, evenCordoned, isFree, pick)
		}
	}
	if len(chosen) > 0 {
		t.admit()
	}
	return chosen, short
}

// whyNoEmulation returns "" if an engagement's VMs may be emulated.
func (f *Fleet) whyNoEmulation(e *firebreakv1.Engagement) string {
	switch {
	case !f.Config.AllowEmulation:
		return "the platform does not allow emulation; see `firebreak doctor`"
	case !e.GetAllowEmulation() && !f.Config.AssumeEmulationAllowed:
		return "the engagement does not set allow_emulation, which is no security boundary"
	}
	return ""
}

// usage is what claims have reserved on one host.
type usage struct {
	sandboxes int
	memoryMiB uint64
}

func usageOf(claims []*meshv1.Claim) map[string]usage {
	used := map[string]usage{}
	for _, c := range claims {
		u := used[c.GetNode()]
		used[c.GetNode()] = usage{u.sandboxes + 1, u.memoryMiB + uint64(c.GetTemplate().GetMemoryMib())}
	}
	return used
}

func hostsOf(up []*meshv1.NodeRecord, known []*meshv1.HostRecord, claims []*meshv1.Claim) (hosts []placement.Host) {
	used, cordoned := usageOf(claims), map[string]bool{}
	for _, host := range known {
		cordoned[host.GetNode().GetName()] = host.GetCordoned()
	}
	for _, node := range up {
		name := node.GetName()
		hosts = append(hosts, placement.Host{
			Name: name, Emulated: node.GetIsolation() != firebreakv1.Isolation_ISOLATION_KVM, Cordoned: cordoned[name], DiskFull: node.GetDiskFull(),
			DiskLow: node.GetDiskLow(), Compatibility: node.GetCompatibility(), Labels: node.GetLabels(),
			Sandboxes: used[name].sandboxes, MaxSandboxes: int(node.GetMaxSandboxes()),
			MemoryMiB: used[name].memoryMiB, MaxMemoryMiB: node.GetMaxMemoryMib(), LargestMiB: node.GetLargestMemoryMib(),
		})
	}
	return hosts
}

// wantFor is what a VM needs to start from a snapshot.
func wantFor(record *meshv1.SnapshotRecord, cold bool) placement.Want {
	want := placement.Want{MemoryMiB: uint64(record.GetTemplate().GetMemoryMib()), Near: record.GetSnapshot().GetNodes()}
	if !cold {
		want.Compatibility = record.GetSnapshot().GetCompatibility()
	}
	return want
}

func setSize(s *firebreakv1.Sandbox, t *firebreakv1.Template) {
	s.Cpus, s.MemoryMib, s.DiskMib = t.GetCpus(), t.GetMemoryMib(), t.GetDiskMib()
}

// claim records that a sandbox is to have a new VM on a host.
func (f *Fleet) claim(tx *state.Tx, s *firebreakv1.Sandbox, node *meshv1.NodeRecord, vm string, t *firebreakv1.Template, start *meshv1.Start) {
	start.Time = timestamppb.Now()
	s.Node, s.Driver, s.Isolation = node.GetName(), node.GetDriver(), node.GetIsolation()
	c := &meshv1.Claim{Node: node.GetName(), Tenant: s.GetTenant(), Sandbox: s.GetId(), Vm: vm, Template: t, Start: start}
	f.Store.Claims.Write(tx, state.ClaimKey(c), c)
	f.Store.Sandboxes.Write(tx, keyOf(s), s)
}
