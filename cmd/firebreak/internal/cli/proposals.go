package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) proposals() []*cobra.Command {
	pending := a.call("pending", "List the versions that wait for the platform: every tenant's, for a platform token with no --tenant", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		all := cmp.Or(a.tenant, os.Getenv("FIREBREAK_TENANT")) == ""
		return list(a, client.ListProposals(ctx, all), "ID TENANT ENGAGEMENT SENT WIDENINGS", func(p *firebreakv1.Proposal) []string {
			return []string{p.GetId(), p.GetTenant(), p.GetEngagement(), when(p.GetCreateTime()), fmt.Sprint(len(p.GetWidenings()))}
		})
	})
	review := a.call("review ID", "Show what such a version widens, and all of its terms", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		p, err := client.GetProposal(ctx, args[0])
		if err != nil {
			return err
		}
		e := p.GetTerms()
		lines := details("id", p.GetId(), "tenant", p.GetTenant(), "engagement", p.GetEngagement(), "sent", when(p.GetCreateTime())+" by "+p.GetActor(),
			"expires", when(e.GetExpireTime()), "authorized by", e.GetAuthorizedBy(), "environment", e.GetEnvironment())
		return a.result(p, slices.Concat(lines, detailsOf("widens", p.GetWidenings()), engagementLines(e))...)
	})
	var reason string
	approve := a.call("approve ID", "Put exactly that version in force", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		e, err := client.ApproveProposal(ctx, args[0], reason)
		if err != nil {
			return err
		}
		return a.result(e, fmt.Sprintf("version %d of %s is in force", e.GetPolicyVersion(), e.GetName()))
	})
	approve.Flags().StringVar(&reason, "reason", "", "a note for the evidence")
	reject := a.call("reject ID --reason TEXT", "Drop it, and leave the engagement as it is", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		e, err := client.RejectProposal(ctx, args[0], reason)
		if err != nil {
			return err
		}
		return a.result(e)
	})
	reject.Flags().StringVar(&reason, "reason", "", "why, which the tenant is shown")
	required(reject, "reason")
	return []*cobra.Command{pending, review, approve, reject}
}
