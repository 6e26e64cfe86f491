package cli

import (
	"context"
	"io"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) audit() *cobra.Command {
	req := &firebreakv1.StreamAuditRequest{}
	all := a.call("list", "Show administrative actions", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return a.printEvents(ctx, client.Audit(ctx, req), req.GetFollow())
	})
	all.Flags().BoolVarP(&req.Follow, "follow", "f", false, "wait for new ones")
	all.Flags().Uint64Var(&req.AfterId, "after", 0, "start after the event with this id")

	var path string
	export := a.call("export -o FILE", "Write the log as a bundle, for `evidence verify`", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		err := writeOutput(path, func(w io.Writer) error { return client.ExportAudit(ctx, req.GetPlatform(), w) })
		if err != nil || path == "" || path == "-" {
			return err
		}
		return a.result(object{{"id", path}}, "wrote "+path)
	})
	export.Flags().StringVarP(&path, "output", "o", "", `the file to write, or "-" for standard output`)
	required(export, "output")

	cmd := group("audit", "Read the log of administrative actions", all, export)
	cmd.PersistentFlags().BoolVar(&req.Platform, "platform", false, "the platform's log, and not the tenant's")
	return cmd
}
