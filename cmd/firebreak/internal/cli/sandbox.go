package cli

import (
	"cmp"
	"context"
	"errors"
	"os"
	"regexp"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) sandbox() *cobra.Command {
	show := a.call("show ID", "Show a sandbox", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		s, err := client.GetSandbox(ctx, args[0])
		if err != nil {
			return err
		}
		return a.result(s, details("id", s.GetId(), "state", word(s.GetState()), "reason", s.GetStateReason(),
			"engagement", s.GetEngagement(), "template", s.GetTemplate(), "driver", s.GetDriver(), "isolation", word(s.GetIsolation()),
			"created", when(s.GetCreateTime()), "expires", when(s.GetExpireTime()), "metadata", pairsText(s.GetMetadata()))...)
	})
	show.Aliases = []string{"get"}

	remove := a.call("delete ID...", "Destroy sandboxes and their disks", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		var errs []error
		for _, id := range args {
			err := client.DeleteSandbox(ctx, id)
			if err == nil {
				err = a.result(object{{"id", id}, {"state", "deleted"}})
			}
			errs = append(errs, err)
		}
		return errors.Join(errs...)
	})
	return group("sandbox", "Manage microVMs, and work in them", a.sandboxCreate(), show, a.sandboxList(), a.exec(), a.cp(), remove)
}

func (a *app) sandboxCreate() *cobra.Command {
	req := &firebreakv1.CreateSandboxRequest{Metadata: map[string]string{}}
	cmd := a.call("create -e NAME", "Start a sandbox and print its id", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		s, err := client.CreateSandbox(ctx, req)
		if err != nil {
			return err
		}
		return a.result(s, s.GetId())
	})
	flags := cmd.Flags()
	flags.StringVarP(&req.Engagement, "engagement", "e", "", "the engagement whose scope it has")
	flags.StringVar(&req.Template, "template", "base", "what to make it from")
	flags.Var(durationFlag{&req.Ttl}, "ttl", "how long until it is destroyed (default 15m)")
	flags.BoolVar(&req.Persistent, "persistent", false, "keep it until it is deleted, and its disk across restarts")
	flags.VarP(pairsFlag(req.Metadata), "metadata", "m", "a label to find it by; repeatable")
	flags.StringVar(&req.RequestId, "request-id", "", "makes a retry return the same sandbox")
	required(cmd, "engagement")
	return cmd
}

func (a *app) sandboxList() *cobra.Command {
	req := &firebreakv1.ListSandboxesRequest{Metadata: map[string]string{}}
	cmd := a.call("list", "List sandboxes", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListSandboxes(ctx, req), "ID ENGAGEMENT STATE ISOLATION EXPIRES METADATA", func(s *firebreakv1.Sandbox) []string {
			return []string{s.GetId(), s.GetEngagement(), word(s.GetState()), word(s.GetIsolation()), when(s.GetExpireTime()), pairsText(s.GetMetadata())}
		})
	})
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "only this engagement's")
	cmd.Flags().VarP(pairsFlag(req.Metadata), "metadata", "m", "only those with this label; repeatable")
	return cmd
}

var remotePath = regexp.MustCompile(`(?s)^(sb-[a-z0-9-]+):(.*)$`)

func (a *app) cp() *cobra.Command {
	var user string
	remote := func(arg string) (firebreak.Path, bool) {
		match := remotePath.FindStringSubmatch(arg)
		if match == nil {
			return firebreak.Path{}, false
		}
		return firebreak.Path{Sandbox: match[1], Path: cmp.Or(match[2], "."), User: user}, true
	}
	cmd := a.call("cp SOURCE DEST", "Copy a file or directory in or out; one side is ID:PATH", 2, 2, func(ctx context.Context, client *firebreak.Client, args []string) (err error) {
		from, isOut := remote(args[0])
		to, isIn := remote(args[1])
		var size int64
		switch {
		case isIn == isOut:
			return errors.New("exactly one of SOURCE and DEST must be in a sandbox, as ID:PATH")
		case isOut && args[1] == "-":
			stdout, flush := guarded(os.Stdout)
			defer flush()
			_, err := client.ReadFile(ctx, from, stdout)
			return err
		case isOut:
			size, err = client.CopyOut(ctx, from, args[1])
		case args[0] == "-":
			var written *firebreakv1.WriteFileResponse
			written, err = client.WriteFile(ctx, to, os.Stdin)
			size = int64(written.GetSize())
		default:
			size, err = client.CopyIn(ctx, args[0], to)
		}
		if err != nil {
			return err
		}
		return a.result(object{{"id", args[1]}, {"source", args[0]}, {"size", size}})
	})
	cmd.Example = "  firebreak sandbox cp wordlists $ID:/opt\n  firebreak sandbox cp $ID:/scan.xml .\n  firebreak sandbox cp $ID:/scan.xml - | less"
	cmd.Flags().StringVarP(&user, "user", "u", "", "who reads or writes in the sandbox (default root)")
	return cmd
}
