package cli

import (
	"context"
	"fmt"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/internal/plain"
	"github.com/firebreak-dev/firebreak/internal/selftest"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) selftest() *cobra.Command {
	var nodes []string
	cmd := a.call("selftest", "Prove the network promises on each host, against decoys in a sealed network", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		results, err := selftest.Run(ctx, client, nodes)
		if err != nil {
			return err
		}
		table, failed := tabwriter.NewWriter(a.stdout, 0, 0, 2, ' ', 0), 0
		if !a.json {
			fmt.Fprintln(table, "HOST\tPROMISE\tCHECK\tOUTCOME\tDETAIL")
		}
		for _, r := range results {
			if r.Outcome != selftest.Held {
				failed++
			}
			if !a.json {
				fmt.Fprintf(table, "%s\t%d\t%s\t%s\t%s\n", plain.Line(r.Node), r.Promise, r.Check, r.Outcome, plain.Line(r.Detail))
			} else if err := a.result(r); err != nil {
				return err
			}
		}
		if err := table.Flush(); err != nil || failed == 0 {
			return err
		}
		return fmt.Errorf("%d of %d checks did not hold", failed, len(results))
	})
	cmd.Flags().StringSliceVar(&nodes, "node", nil, "try only this host; repeatable")
	return cmd
}
