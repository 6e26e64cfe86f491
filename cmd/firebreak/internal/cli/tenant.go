package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) tenants() *cobra.Command {
	create := a.call("create NAME", "Add a tenant", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		t, err := client.CreateTenant(ctx, args[0])
		if err != nil {
			return err
		}
		return a.result(t, args[0])
	})
	all := a.call("list", "List tenants", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListTenants(ctx), "NAME CREATED STATE", func(t *firebreakv1.Tenant) []string {
			return []string{t.GetName(), when(t.GetCreateTime()), map[bool]string{true: "purging", false: "open"}[t.GetPurging()]}
		})
	})
	show := a.callIn("show [NAME]", "Show a tenant's quota and terms", func(ctx context.Context, client *firebreak.Client) error {
		return a.showTenant(client.GetTenant(ctx))
	})
	usage := a.callIn("usage [NAME]", "Show what a tenant and each of its engagements has, and has used", func(ctx context.Context, client *firebreak.Client) error {
		return a.showUsage(client.Usage(ctx))
	})
	return group("tenant", "Manage customers", create, all, show, a.updateTenant(), usage, a.purgeTenant())
}

// callIn is a command that works in the tenant that it names, or else in the caller's.
func (a *app) callIn(use, short string, run func(context.Context, *firebreak.Client) error) *cobra.Command {
	cmd := a.call(use, short, 0, 1, func(ctx context.Context, client *firebreak.Client, _ []string) error { return run(ctx, client) })
	cmd.PreRun = func(_ *cobra.Command, args []string) { a.tenant = cmp.Or(strings.Join(args, ""), a.tenant) }
	return cmd
}

func (a *app) showTenant(t *firebreakv1.Tenant, err error) error {
	if err != nil {
		return err
	}
	limit := func(n uint64, unit string) string {
		if n == 0 {
			return "no limit"
		}
		return fmt.Sprint(n, unit)
	}
	q := t.GetQuota()
	return a.result(t, details("name", t.GetName(), "created", when(t.GetCreateTime()),
		"sandboxes", limit(uint64(q.GetSandboxes()), ""), "cpus", limit(uint64(q.GetCpus()), ""), "memory", limit(q.GetMemoryMib(), "MiB"),
		"disk", limit(q.GetDiskMib(), "MiB"), "snapshots", limit(uint64(q.GetSnapshots()), ""), "evidence", limit(q.GetEvidenceMib(), "MiB"),
		"calls", limit(uint64(q.GetCallsPerSecond()), " a second"), "requests", limit(uint64(q.GetRequestsPerSecond()), " a second"),
		"node labels", pairsText(t.GetNodeLabels()), "scope approval", map[bool]string{true: "required"}[t.GetScopeApproval()])...)
}

func (a *app) showUsage(all iter.Seq2[*firebreakv1.Usage, error]) error {
	if a.json {
		for u, err := range all {
			if err == nil {
				err = a.result(append(object{{"id", cmp.Or(u.GetEngagement(), "*")}}, describe(u)...))
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return list(a, all, "ENGAGEMENT SANDBOXES CPUS MEMORY DISK SNAPSHOTS EVIDENCE EVENTS LISTENER VM-HOURS CPU-HOURS GIB-HOURS", func(u *firebreakv1.Usage) []string {
		hours := func(seconds float64) string { return fmt.Sprintf("%.3f", seconds/3600) }
		return []string{
			cmp.Or(u.GetEngagement(), "*"), fmt.Sprint(u.GetSandboxes()), fmt.Sprint(u.GetCpus()), fmt.Sprint(u.GetMemoryMib(), "MiB"), fmt.Sprint(u.GetDiskMib(), "MiB"),
			fmt.Sprint(u.GetSnapshots()), mebibytes(u.GetEvidenceBytes()), fmt.Sprint(u.GetEvents()), mebibytes(u.GetListenerBytes()),
			hours(u.GetVmSeconds()), hours(u.GetCpuSeconds()), hours(u.GetMemoryMibSeconds() / 1024),
		}
	})
}

// A quotaFlag is a size in MiB, or 0.
type quotaFlag struct{ to *uint64 }

func (quotaFlag) Type() string   { return "size" }
func (quotaFlag) String() string { return "" }

func (f quotaFlag) Set(text string) (err error) {
	var mib uint32
	if text != "0" {
		err = sizeFlag{&mib}.Set(text)
	}
	*f.to = uint64(mib)
	return err
}

func (a *app) updateTenant() *cobra.Command {
	q := &firebreakv1.Quota{}
	tenant := &firebreakv1.Tenant{Quota: q, NodeLabels: map[string]string{}}
	var cmd *cobra.Command
	cmd = a.call("update NAME", "Change a tenant's quota and terms; a quota of 0 is no limit", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		var fields []string
		for flag, field := range map[string]string{
			"sandboxes": "quota.sandboxes", "cpus": "quota.cpus", "memory": "quota.memory_mib", "disk": "quota.disk_mib", "snapshots": "quota.snapshots",
			"evidence": "quota.evidence_mib", "calls-per-second": "quota.calls_per_second", "requests-per-second": "quota.requests_per_second",
			"scope-approval": "scope_approval", "node-label": "node_labels", "no-node-labels": "node_labels",
		} {
			if cmd.Flags().Changed(flag) {
				fields = append(fields, field)
			}
		}
		if len(fields) == 0 {
			return errors.New("nothing to change; see `firebreak tenant update --help`")
		}
		slices.Sort(fields)
		tenant.Name = args[0]
		return a.showTenant(client.UpdateTenant(ctx, tenant, fields...))
	})
	flags := cmd.Flags()
	flags.Uint32Var(&q.Sandboxes, "sandboxes", 0, "how many at once, with replicas")
	flags.Uint32Var(&q.Cpus, "cpus", 0, "in all of them")
	flags.Var(quotaFlag{&q.MemoryMib}, "memory", "in all of them")
	flags.Var(quotaFlag{&q.DiskMib}, "disk", "the full size of their disks")
	flags.Uint32Var(&q.Snapshots, "snapshots", 0, "how many it may keep")
	flags.Var(quotaFlag{&q.EvidenceMib}, "evidence", "how much it may store")
	flags.Uint32Var(&q.CallsPerSecond, "calls-per-second", 0, "to the API")
	flags.Uint32Var(&q.RequestsPerSecond, "requests-per-second", 0, "and new connections, through each host's proxy")
	flags.BoolVar(&tenant.ScopeApproval, "scope-approval", false, "have the platform approve each scope before it runs")
	flags.Var(pairsFlag(tenant.GetNodeLabels()), "node-label", "run only on hosts with this label, such as dedicated=NAME; replaces all earlier ones")
	flags.Bool("no-node-labels", false, "run on any host that is not dedicated")
	cmd.MarkFlagsMutuallyExclusive("node-label", "no-node-labels")
	return cmd
}

func (a *app) purgeTenant() *cobra.Command {
	var yes bool
	cmd := a.call("purge NAME --yes", "Remove all of a tenant, with its evidence, for good", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		if !yes {
			return fmt.Errorf("this destroys every sandbox, snapshot, secret and log of %q, and cannot be undone; add --yes", args[0])
		}
		if err := client.PurgeTenant(ctx, args[0]); err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"state", "purged"}})
	})
	cmd.Flags().BoolVar(&yes, "yes", false, "confirm it")
	return cmd
}
