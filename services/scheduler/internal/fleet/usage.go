package fleet

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/state"
)

const (
	// usageInterval is how often what has been counted is stored.
	usageInterval = 10 * time.Second
	// longestGap is how much of a time without a leader is counted, for the VMs that are there after it.
	longestGap = 5 * time.Minute
)

// A meter adds up what engagements' VMs have reserved, from the leader's sweeps. It counts a VM up to the last sweep
// that sees it, so it errs low.
type meter struct {
	last, stored time.Time
	accounts     map[[2]string]*account // By tenant and engagement.
}

// An account is what has been counted since from, and not stored yet.
type account struct {
	from time.Time
	used *meshv1.UsageRecord
}

func (m *meter) count(ctx context.Context, store *state.Store, vms []*firebreakv1.Sandbox, now time.Time) {
	ctx, cancel := context.WithTimeout(ctx, sweepInterval) // An etcd that refuses writes must not hold up repairs.
	defer cancel()
	if m.last.IsZero() {
		if m.resume(ctx, store, now) != nil {
			return
		}
		m.last, m.stored = now, now
	}
	for _, s := range vms {
		if s.GetState() != running && s.GetState() != hibernating && s.GetState() != restoring {
			continue
		}
		key := [2]string{s.GetTenant(), s.GetEngagement()}
		if m.accounts[key] == nil {
			m.accounts[key] = &account{m.last, &meshv1.UsageRecord{Until: timestamppb.New(m.last)}}
		}
		used := m.accounts[key].used
		seconds := max(0, min(now.Sub(used.GetUntil().AsTime()), now.Sub(s.GetCreateTime().AsTime())).Seconds())
		used.VmSeconds += seconds
		used.CpuSeconds += seconds * float64(s.GetCpus())
		used.MemoryMibSeconds += seconds * float64(s.GetMemoryMib())
	}
	for _, a := range m.accounts {
		a.used.Until = timestamppb.New(now)
	}
	if m.last = now; now.Sub(m.stored) < usageInterval {
		return
	}
	for key, a := range m.accounts {
		if a.used.GetVmSeconds() > 0 && a.store(ctx, store, key[:]) != nil {
			return
		}
		delete(m.accounts, key)
	}
	m.stored = now
}

// resume goes on from where the last leader stopped.
func (m *meter) resume(ctx context.Context, store *state.Store, now time.Time) error {
	m.accounts = map[[2]string]*account{}
	for entry, err := range store.Usage.List(ctx, nil, "") {
		if err != nil {
			return err
		}
		if until := entry.Record.GetUntil(); now.Sub(until.AsTime()) < longestGap {
			tenant, engagement, _ := strings.Cut(entry.Name, "/")
			m.accounts[[2]string{tenant, engagement}] = &account{until.AsTime(), &meshv1.UsageRecord{Until: until}}
		}
	}
	return nil
}

// store drops the account if part of its time has been counted already, by another leader or by a try that was in doubt.
func (a *account) store(ctx context.Context, store *state.Store, key state.Key) error {
	return store.Transact(ctx, func(tx *state.Tx) error {
		if _, err := store.Tenants.Read(tx, key[:1]); err != nil {
			return state.IgnoreNotFound(err)
		}
		old, err := store.Usage.Read(tx, key)
		if err = state.IgnoreNotFound(err); err != nil || old.GetUntil().AsTime().After(a.from) {
			return err
		}
		store.Usage.Write(tx, key, &meshv1.UsageRecord{
			VmSeconds: old.GetVmSeconds() + a.used.GetVmSeconds(), CpuSeconds: old.GetCpuSeconds() + a.used.GetCpuSeconds(),
			MemoryMibSeconds: old.GetMemoryMibSeconds() + a.used.GetMemoryMibSeconds(), Until: a.used.GetUntil(),
		})
		return nil
	})
}

// Usage returns that of a whole tenant, and of each of its engagements in order of name.
func (f *Fleet) Usage(ctx context.Context, tenant string) (total *firebreakv1.Usage, each []*firebreakv1.Usage, err error) {
	key := state.Key{tenant}
	names, namesErr := f.Store.Engagements.Names(ctx, key)
	vms, vmsErr := f.Store.Sandboxes.All(ctx, key)
	snapshots, snapshotsErr := f.countSnapshots(ctx, tenant)
	evidence, evidenceErr := meshv1.NewStoreServiceClient(f.Monitor).MeasureStore(ctx, &meshv1.MeasureStoreRequest{Tenant: tenant})
	var listener *meshv1.MeasureStoreResponse
	has, listenerErr := f.HasListener(ctx)
	if has {
		listener, listenerErr = meshv1.NewStoreServiceClient(f.Listener).MeasureStore(ctx, &meshv1.MeasureStoreRequest{Tenant: tenant})
	}
	if err := cmp.Or(namesErr, vmsErr, snapshotsErr, evidenceErr, listenerErr); err != nil {
		return nil, nil, err
	}
	loads, used := map[string]load{}, map[string]*meshv1.UsageRecord{}
	for _, s := range vms {
		loads[s.GetEngagement()] = loads[s.GetEngagement()].with(s)
	}
	for entry, err := range f.Store.Usage.List(ctx, key, "") {
		if err != nil {
			return nil, nil, err
		}
		used[entry.Name] = entry.Record
	}
	total = &firebreakv1.Usage{}
	for _, name := range slices.Sorted(maps.Keys(names)) {
		own := &firebreakv1.Usage{Engagement: name}
		each = append(each, own)
		for _, u := range []*firebreakv1.Usage{own, total} {
			u.Sandboxes += uint32(loads[name].sandboxes)
			u.Cpus += uint32(loads[name].cpus)
			u.MemoryMib += loads[name].memoryMiB
			u.DiskMib += loads[name].diskMiB
			u.Snapshots += uint32(snapshots[name])
			u.EvidenceBytes += evidence.GetEngagements()[name].GetBytes()
			u.ListenerBytes += listener.GetEngagements()[name].GetBytes()
			u.Events += evidence.GetEngagements()[name].GetRecords()
			u.VmSeconds += used[name].GetVmSeconds()
			u.CpuSeconds += used[name].GetCpuSeconds()
			u.MemoryMibSeconds += used[name].GetMemoryMibSeconds()
		}
	}
	return total, each, nil
}
