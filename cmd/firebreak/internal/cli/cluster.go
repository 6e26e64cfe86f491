package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/pki"
)

func (a *app) cluster() *cobra.Command {
	initialise := command("init DIR", "Make a new cluster's CA and first token in a directory", 1, 1, func(_ context.Context, args []string) error {
		if err := enrol.Init(args[0]); err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"state", "created"}})
	})
	var from, dir string
	var hosts []string
	issue := command("issue etcd|monitor|listener|scheduler NAME --from DIR --dir DIR", "Give a service of the control plane its first certificate", 2, 2, func(_ context.Context, args []string) error {
		id := pki.Identity{Role: pki.Role(args[0]), Instance: args[1]}
		if err := enrol.Issue(from, dir, id, hosts); err != nil {
			return err
		}
		return a.result(object{{"id", id.String()}, {"dir", dir}})
	})
	issue.Flags().StringVar(&from, "from", "", "the directory that cluster init made")
	issue.Flags().StringVar(&dir, "dir", "", "the service's own directory")
	issue.Flags().StringSliceVar(&hosts, "host", nil, "a name or address by which clients, or etcd's other members, reach it; repeatable")
	required(issue, "from")
	required(issue, "dir")
	return group("cluster", "Set up a cluster's control plane, offline", initialise, issue)
}
