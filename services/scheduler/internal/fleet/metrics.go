package fleet

import (
	"cmp"
	"context"
	"log/slog"
	"strings"
	"time"

	meshv1 "github.com/firebreak-dev/firebreak/gen/firebreak/mesh/v1"
	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	"github.com/firebreak-dev/firebreak/internal/metrics"
	"github.com/firebreak-dev/firebreak/internal/wait"
)

const measureInterval = 10 * time.Second

// measure reports on the whole cluster for one term as the leader. No other scheduler does, so nothing is counted twice.
func (f *Fleet) measure(term context.Context) {
	forget := func() {
		for _, g := range []metrics.Gauge{metrics.Hosts, metrics.Sandboxes, metrics.CapacityVMs, metrics.CapacityMemory, metrics.HaltsInForce} {
			g.Forget()
		}
	}
	metrics.Leader.Set(1)
	defer metrics.Leader.Set(0)
	defer forget()
	for {
		if err := cmp.Or(f.measureHosts(term), f.measureSandboxes(term), f.measureHalts(term)); err != nil {
			slog.Debug("cannot measure the cluster", "error", err)
			forget()
		}
		if !wait.Sleep(term, measureInterval) {
			return
		}
	}
}

func (f *Fleet) measureHosts(ctx context.Context) error {
	known, knownErr := f.Store.Hosts.All(ctx, nil)
	nodes, nodesErr := f.Store.Nodes.All(ctx, nil)
	used, usedErr := f.usage(ctx)
	if err := cmp.Or(knownErr, nodesErr, usedErr); err != nil {
		return err
	}
	up := map[string]*meshv1.NodeRecord{}
	for _, node := range nodes {
		up[node.GetName()] = node
	}
	hosts, vms, memory := map[string]float64{}, map[string]float64{}, map[string]float64{}
	for _, u := range used {
		vms["used"], memory["used"] = vms["used"]+float64(u.sandboxes), memory["used"]+float64(u.memoryMiB<<20)
	}
	for _, host := range known {
		switch node := up[host.GetNode().GetName()]; {
		case host.GetRemoved():
		case node == nil && host.GetLost():
			hosts["lost"]++
		case node == nil:
			hosts["down"]++
		case host.GetCordoned():
			hosts["cordoned"]++
		case node.GetDiskFull():
			hosts["disk_full"]++
		default:
			hosts["up"]++
			vms["free"] += max(0, float64(node.GetMaxSandboxes())-float64(used[node.GetName()].sandboxes))
			memory["free"] += max(0, float64(node.GetMaxMemoryMib())*(1<<20)-float64(used[node.GetName()].memoryMiB<<20))
		}
	}
	metrics.Hosts.SetAll(hosts)
	metrics.CapacityVMs.SetAll(vms)
	metrics.CapacityMemory.SetAll(memory)
	return nil
}

func (f *Fleet) measureSandboxes(ctx context.Context) error {
	all, err := f.Store.Sandboxes.Survey(ctx)
	if err != nil {
		return err
	}
	byState, counts := map[firebreakv1.SandboxState]float64{}, map[string]float64{}
	for _, s := range all {
		byState[s.GetState()]++
	}
	for now, count := range byState {
		counts[strings.ToLower(strings.TrimPrefix(now.String(), "SANDBOX_STATE_"))] = count
	}
	metrics.Sandboxes.SetAll(counts)
	return nil
}

func (f *Fleet) measureHalts(ctx context.Context) error {
	halts, err := f.Halts.Confirmed(ctx)
	if err != nil {
		return err
	}
	counts := map[string]float64{}
	for _, r := range halts.InForce() {
		switch {
		case r.GetSandbox() != "":
			counts["sandbox"]++
		case r.GetEngagement() != "":
			counts["engagement"]++
		case r.GetTenant() != "":
			counts["tenant"]++
		default:
			counts["platform"]++
		}
	}
	metrics.HaltsInForce.SetAll(counts)
	return nil
}
