package cli

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/firebreak-dev/firebreak/internal/enrol"
	"github.com/firebreak-dev/firebreak/internal/pki"
	"github.com/firebreak-dev/firebreak/internal/state"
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
	return group("cluster", "Set up a cluster, back it up, and rotate its keys",
		initialise, issue, a.etcdRoles(), a.backUp(), a.restore(), a.rotate(), a.keyStatus())
}

func (a *app) etcdRoles() *cobra.Command {
	var from string
	cmd := command("etcd-roles ADDRESS... --from DIR", "Give an etcd that you run a role for each service, and turn its authentication on", 1, many, func(ctx context.Context, args []string) error {
		err := enrol.Administer(from, func(creds *pki.Credentials) error {
			store, err := state.Open(ctx, args, creds)
			if err != nil {
				return err
			}
			defer store.Close()
			return store.Authorize(ctx)
		})
		if err != nil {
			return err
		}
		return a.result(object{{"id", "etcd"}, {"state", "authenticating"}})
	})
	cmd.Flags().StringVar(&from, "from", "", "the directory that cluster init made")
	required(cmd, "from")
	return cmd
}
