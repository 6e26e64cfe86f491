package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) branch() *cobra.Command {
	var engagement string
	all := a.call("list -e NAME", "List an engagement's branches", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListBranches(ctx, engagement), "NAME PARENT SANDBOXES CREATED", func(b *firebreakv1.Branch) []string {
			return []string{b.GetName(), cmp.Or(b.GetParent(), "-"), fmt.Sprint(b.GetSandboxes()), when(b.GetCreateTime())}
		})
	})
	remove := a.call("delete -e NAME BRANCH...", "Destroy branches, with their sandboxes and replicas", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(name string) error { return client.DeleteBranch(ctx, engagement, name) })
	})
	cmd := group("branch", "Manage the branches that `sandbox fork --with-replicas` made", all, remove)
	needEngagement(cmd, &engagement, "the engagement")
	return cmd
}
