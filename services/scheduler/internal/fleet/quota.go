package fleet

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
	"github.com/firebreak-dev/firebreak/services/scheduler/internal/placement"
)

// A load is what some VMs count for, against a quota.
type load struct{ sandboxes, cpus, memoryMiB, diskMiB uint64 }

// with adds a VM. One that its host may yet boot again counts in full, since nothing admits that.
func (l load) with(s *firebreakv1.Sandbox) load {
	if ended := s.GetState() == failed || s.GetState() == lost; ended && !s.GetPersistent() {
		return l
	}
	l.sandboxes, l.diskMiB = l.sandboxes+1, l.diskMiB+uint64(s.GetDiskMib())
	if s.GetState() != hibernated {
		l.cpus, l.memoryMiB = l.cpus+uint64(s.GetCpus()), l.memoryMiB+uint64(s.GetMemoryMib())
	}
	return l
}

// without takes one away again.
func (l load) without(s *firebreakv1.Sandbox) load {
	own := load{}.with(s)
	return load{l.sandboxes - own.sandboxes, l.cpus - own.cpus, l.memoryMiB - own.memoryMiB, l.diskMiB - own.diskMiB}
}

// terms are what an engagement and its tenant demand of new VMs.
type terms struct {
	tenant      *firebreakv1.Tenant
	engagement  *firebreakv1.Engagement
	noEmulation string
	// admit must be called if the transaction adds any VM.
	admit func()
}

// fence makes a transaction that calls admit fail if another has done so since. All else only lowers what a
// tenant has, so a count that is made after this is never too low, and is not undone by each change of state.
func (f *Fleet) fence(tx *state.Tx, tenant string) (admit func(), err error) {
	key := state.Key{tenant}
	_, err = f.Store.Admissions.Read(tx, key)
	return func() { f.Store.Admissions.Write(tx, key, &emptypb.Empty{}) }, state.IgnoreNotFound(err)
}

func (f *Fleet) readTerms(tx *state.Tx, e *firebreakv1.Engagement) (t *terms, err error) {
	t = &terms{engagement: e, noEmulation: f.whyNoEmulation(e), admit: func() {}}
	if t.tenant, err = f.Store.ReadLiveTenant(tx, e.GetTenant()); err != nil {
		return nil, err
	}
	q := t.tenant.GetQuota()
	if q.GetSandboxes() == 0 && q.GetCpus() == 0 && q.GetMemoryMib() == 0 && q.GetDiskMib() == 0 && e.GetCaps().GetSandboxes() == 0 {
		return t, nil
	}
	tx.Hold("quota", func() func() { return f.admitting.takeOwn(e.GetTenant()) })
	t.admit, err = f.fence(tx, e.GetTenant())
	return t, err
}

// narrow adds to a want all that is not up to the request.
func (t *terms) narrow(want placement.Want, s *firebreakv1.Sandbox) placement.Want {
	want.NoEmulation, want.Labels, want.Only = t.noEmulation, s.GetNodeLabels(), cmp.Or(t.engagement.GetSealedOn(), want.Only)
	want.TenantLabels, want.NetworkLabels = t.tenant.GetNodeLabels(), networkLabels(t.engagement)
	return want
}

func networkLabels(e *firebreakv1.Engagement) (labels []map[string]string) {
	for _, network := range e.GetNetworks() {
		labels = append(labels, network.GetNodeLabels())
	}
	return labels
}

// forTenant keeps work that has no claim to a tenant's hosts.
func (f *Fleet) forTenant(ctx context.Context, name string, want placement.Want) (placement.Want, error) {
	tenant, err := f.Store.Tenants.Get(ctx, state.Key{name})
	want.TenantLabels = tenant.GetNodeLabels()
	return want, err
}

// fit returns how many of some VMs may start in place of the replaced ones, and why if that is not all. was is the
// tenant's load, and ownWas the engagement's. A tenant that is over a lowered quota may still do what leaves it
// no further over.
func (t *terms) fit(was, ownWas load, wanted, replaced []*firebreakv1.Sandbox) (int, error) {
	will, ownWill := was, ownWas
	for _, s := range replaced {
		will, ownWill = will.without(s), ownWill.without(s)
	}
	q := t.tenant.GetQuota()
	for i, s := range wanted {
		started := &firebreakv1.Sandbox{Cpus: s.GetCpus(), MemoryMib: s.GetMemoryMib(), DiskMib: s.GetDiskMib()}
		will, ownWill = will.with(started), ownWill.with(started)
		err := cmp.Or(
			within(engagementsCap, "sandboxes", uint64(t.engagement.GetCaps().GetSandboxes()), ownWas.sandboxes, ownWill.sandboxes),
			within(tenantsQuota, "sandboxes", uint64(q.GetSandboxes()), was.sandboxes, will.sandboxes),
			within(tenantsQuota, "CPUs", uint64(q.GetCpus()), was.cpus, will.cpus),
			within(tenantsQuota, "MiB of memory", q.GetMemoryMib(), was.memoryMiB, will.memoryMiB),
			within(tenantsQuota, "MiB of disk", q.GetDiskMib(), was.diskMiB, will.diskMiB),
		)
		if err != nil {
			return i, err
		}
	}
	return len(wanted), nil
}

const engagementsCap, tenantsQuota = "the engagement's cap", "the tenant's quota"

func within(whose, unit string, limit, was, will uint64) error {
	if limit == 0 || will <= max(limit, was) {
		return nil
	}
	return status.Errorf(codes.ResourceExhausted, "%s is %d %s, and this would make %d; delete some, or have it raised", whose, limit, unit, will)
}

// roomForSnapshots refuses n more in an engagement, if its cap or its tenant's quota has no room for them.
func (f *Fleet) roomForSnapshots(tx *state.Tx, tenant, engagement string, n int) error {
	t, tenantErr := f.Store.ReadLiveTenant(tx, tenant)
	e, err := f.Store.Engagements.Read(tx, state.Key{tenant, engagement})
	quota, own := uint64(t.GetQuota().GetSnapshots()), uint64(e.GetCaps().GetSnapshots())
	if err = cmp.Or(tenantErr, err); err != nil || quota+own == 0 {
		return err
	}
	admit, err := f.fence(tx, tenant)
	if err != nil {
		return err
	}
	kept, err := f.countSnapshots(tx.Context(), tenant)
	var all uint64
	for _, count := range kept {
		all += count
	}
	err = cmp.Or(err,
		within(engagementsCap, "snapshots", own, kept[engagement], kept[engagement]+uint64(n)), within(tenantsQuota, "snapshots", quota, all, all+uint64(n)))
	if err == nil {
		admit()
	}
	return err
}

// countSnapshots returns, by engagement, those that clients have asked for: one for each VM.
func (f *Fleet) countSnapshots(ctx context.Context, tenant string) (map[string]uint64, error) {
	kept := map[string]uint64{}
	snapshots, snapshotsErr := f.Store.Snapshots.All(ctx, state.Key{tenant})
	for _, record := range snapshots {
		if record.GetPurpose() == meshv1.Purpose_PURPOSE_KEEP {
			kept[record.GetSnapshot().GetEngagement()]++
		}
	}
	sets, setsErr := f.Store.Sets.All(ctx, state.Key{tenant})
	for _, set := range sets {
		if about := set.GetSnapshot(); !set.GetFork() && about.GetName() != initialName {
			kept[about.GetEngagement()] += uint64(len(set.GetParts()))
		}
	}
	return kept, cmp.Or(snapshotsErr, setsErr)
}

// CheckEvidence refuses a tenant that has reached its quota. The monitor takes all that a scheduler sends, so that no halt
// or close can wait behind it, and so this is for whatever a client has a scheduler record.
func (f *Fleet) CheckEvidence(ctx context.Context, name string) error {
	tenant, err := f.Store.Tenants.Get(ctx, state.Key{name})
	quota := tenant.GetQuota().GetEvidenceMib()
	if err != nil || quota == 0 {
		return err
	}
	stored, err := meshv1.NewStoreServiceClient(f.Monitor).MeasureStore(ctx, &meshv1.MeasureStoreRequest{Tenant: name})
	var used uint64
	for _, log := range stored.GetEngagements() {
		used += log.GetBytes()
	}
	if used>>20 >= quota {
		return status.Errorf(codes.ResourceExhausted, "the tenant has reached its evidence quota of %d MiB; raise evidence_mib, or redact some bodies", quota)
	}
	return err
}
