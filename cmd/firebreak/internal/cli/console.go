package cli

import (
	"context"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) console() *cobra.Command {
	req := &firebreakv1.CreateConsoleLinkRequest{}
	cmd := a.call("console", "Print a link that signs a browser in to the web console, once and within two minutes", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		link, err := client.Console.CreateConsoleLink(ctx, req)
		if err != nil {
			return err
		}
		return a.result(object{{"id", "console"}, {"url", link.GetUrl()}, {"expire_time", when(link.GetExpireTime())}}, link.GetUrl())
	})
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "the one to show first")
	return cmd
}
