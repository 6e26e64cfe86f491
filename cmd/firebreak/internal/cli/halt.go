package cli

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

// A haltable is a kind of target.
type haltable struct {
	// argument is "" for one that takes none.
	noun, argument string
	target         func(a *app, name string) *firebreakv1.HaltTarget
}

var (
	haltableSandbox    = haltable{"a sandbox", "ID", func(_ *app, id string) *firebreakv1.HaltTarget { return firebreak.SandboxTarget(id) }}
	haltableEngagement = haltable{"an engagement", "NAME", func(_ *app, name string) *firebreakv1.HaltTarget { return firebreak.EngagementTarget(name) }}
	haltableEverything = haltable{"every tenant", "", func(*app, string) *firebreakv1.HaltTarget { return firebreak.EverythingTarget() }}
	// The server refuses any other tenant than the token's own, unless that is the platform's.
	haltableTenant = haltable{"a tenant", "NAME", func(a *app, name string) *firebreakv1.HaltTarget {
		a.tenant = name
		return firebreak.TenantTarget()
	}}
)

// withHalting adds pause, resume and kill to a group.
func (a *app) withHalting(parent *cobra.Command, kind haltable) *cobra.Command {
	var reason string
	var snapshot bool
	var target *firebreakv1.HaltTarget
	add := func(verb, short string, do func(context.Context, *firebreak.Client) (*firebreakv1.HaltOutcome, error)) *cobra.Command {
		n := min(len(kind.argument), 1)
		cmd := a.call(strings.TrimSpace(verb+" "+kind.argument), fmt.Sprintf(short, kind.noun), n, n, func(ctx context.Context, client *firebreak.Client, _ []string) error {
			outcome, err := do(ctx, client)
			if err != nil {
				return err
			}
			if !a.json {
				for _, notice := range outcome.GetNotices() {
					a.note(notice)
				}
			}
			return a.result(append(object{{"id", outcome.GetHalt().GetId()}}, describe(outcome)...), outcome.GetSnapshots()...)
		})
		cmd.PreRunE = func(cmd *cobra.Command, args []string) error {
			if n == 1 && args[0] == "" { // An unset variable in a script must not mean the token's own tenant.
				return fmt.Errorf("usage: %s", cmd.UseLine())
			}
			target = kind.target(a, strings.Join(args, ""))
			return nil
		}
		cmd.Flags().StringVar(&reason, "reason", "", "why, for the evidence")
		parent.AddCommand(cmd)
		return cmd
	}
	pause := add("pause", "Cut the traffic of %s and freeze its VMs, until it is resumed", func(ctx context.Context, client *firebreak.Client) (*firebreakv1.HaltOutcome, error) {
		return client.Pause(ctx, target, reason, snapshot)
	})
	kill := add("kill", "Cut the traffic of %s and destroy its VMs, for good", func(ctx context.Context, client *firebreak.Client) (*firebreakv1.HaltOutcome, error) {
		return client.Kill(ctx, target, reason, snapshot)
	})
	required(add("resume", "Lift the pause of %s", func(ctx context.Context, client *firebreak.Client) (*firebreakv1.HaltOutcome, error) {
		return client.Resume(ctx, target, reason)
	}), "reason")
	for _, cmd := range []*cobra.Command{pause, kill} {
		cmd.Flags().BoolVar(&snapshot, "snapshot", false, "take a forensic snapshot of each VM, and print their ids")
	}
	return parent
}

func (a *app) halts() *cobra.Command {
	all := a.call("list", "List the pauses and kills in force", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		halts, err := client.ListHalts(ctx)
		if err != nil {
			return err
		}
		return list(a, every(halts), "ID KIND TARGET SINCE BY REASON", func(h *firebreakv1.Halt) []string {
			return []string{h.GetId(), haltKind(h), haltTarget(h), when(h.GetTime()), haltActor(h), cmp.Or(h.GetReason(), "-")}
		})
	})
	return group("halt", "See what is paused or killed; `sandbox`, `engagement` and `tenant` have pause, resume and kill",
		all, a.withHalting(group("everything", "Pause, resume or kill every tenant; it takes the platform role"), haltableEverything))
}

func haltKind(h *firebreakv1.Halt) string {
	if h.GetKill() {
		return "kill"
	}
	return "pause"
}

func haltTarget(h *firebreakv1.Halt) string {
	switch target := h.GetTarget(); {
	case target.GetSandbox() != "":
		return "sandbox " + target.GetSandbox()
	case target.GetEngagement() != "":
		return "engagement " + target.GetEngagement()
	case target.GetTenant():
		return "tenant " + h.GetTenant()
	}
	return "everything"
}

func haltActor(h *firebreakv1.Halt) string {
	if h.GetAlert() != 0 {
		return fmt.Sprint("alert ", h.GetAlert())
	}
	return cmp.Or(h.GetActor(), "-")
}

// haltLine is "" for no halt.
func haltLine(h *firebreakv1.Halt) string {
	if h == nil {
		return ""
	}
	line := fmt.Sprintf("%s of %s at %s", haltKind(h), haltTarget(h), when(h.GetTime()))
	if by := haltActor(h); by != "-" {
		line += " by " + by
	}
	return strings.TrimSuffix(line+": "+h.GetReason(), ": ")
}
