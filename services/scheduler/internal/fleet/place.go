package fleet

import (
	"cmp"
	"slices"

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
// reason if that is fewer. free is a claim that they take the place of, or nil.
func (f *Fleet) place(tx *state.Tx, s *firebreakv1.Sandbox, want placement.Want, n int, free *meshv1.Claim) ([]*meshv1.NodeRecord, error) {
	d := demand{vms: slices.Repeat([]*firebreakv1.Sandbox{s}, n), replaced: map[string]bool{s.GetId(): true}}
	if free != nil {
		d.isFree = func(c *meshv1.Claim) bool { return c.GetVm() == free.GetVm() }
	}
	return f.choose(tx, d, func(hosts []placement.Host, t *terms, fits int, over error) ([]string, error) {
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
	d := demand{replaced: replaced}
	if len(replaced) > 0 {
		d.isFree = func(c *meshv1.Claim) bool { return replaced[c.GetSandbox()] }
	}
	for _, b := range berths {
		setSize(b.sandbox, b.template)
		d.vms = append(d.vms, b.sandbox)
	}
	nodes, err := f.choose(tx, d, func(hosts []placement.Host, t *terms, _ int, over error) ([]string, error) {
		if over != nil {
			return nil, over
		}
		var wants []placement.Want
		for _, b := range berths {
			wants = append(wants, t.narrow(b.want, b.sandbox))
		}
		names, unplaced, err := placement.PlaceEach(hosts, wants)
		return names, concerning(berths[unplaced].sandbox.GetReplica(), err)
	})
	for i, node := range nodes {
		f.claim(tx, berths[i].sandbox, node, berths[i].sandbox.GetId(), berths[i].template, berths[i].start)
	}
	return err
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
