package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) grants() *cobra.Command {
	var engagement string
	all := a.call("list -e NAME", "List the grants whose time is not over", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListGrants(ctx, engagement), "ID USED EXPIRES BY MATCH", func(g *firebreakv1.Grant) []string {
			used := "unlimited"
			if g.GetCount() > 0 {
				used = fmt.Sprintf("%d/%d", g.GetUsed(), g.GetCount())
			}
			match := brief(g.GetMatch())
			if g.GetFromTarget() {
				match = "from the target: " + match
			}
			return []string{g.GetId(), used, when(g.GetExpireTime()), cmp.Or(g.GetGrantedBy(), "file"), match}
		})
	})
	revoke := a.call("revoke ID -e NAME", "End a grant that came with an approval", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		if err := client.RevokeGrant(ctx, engagement, args[0]); err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"state", "revoked"}})
	})
	cmd := group("grants", "Manage approvals that release many requests", all, revoke)
	needEngagement(cmd, &engagement, "whose grants")
	return cmd
}
