package cli

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

var remotePath = regexp.MustCompile(`(?s)^(sb-[a-z0-9-]+):(.*)$`)

// cp copies in and out of the VMs that its usage calls noun. pattern splits an argument into a VM and a path.
func (a *app) cp(noun string, pattern *regexp.Regexp, find finder) *cobra.Command {
	var user string
	cmd := a.call("cp SOURCE DEST", "Copy a file or directory in or out; one side is "+noun+":PATH", 2, 2, func(ctx context.Context, client *firebreak.Client, args []string) (err error) {
		source, dest := pattern.FindStringSubmatch(args[0]), pattern.FindStringSubmatch(args[1])
		isOut := source != nil
		if isOut == (dest != nil) {
			return fmt.Errorf("exactly one of SOURCE and DEST must be in a sandbox, as %s:PATH", noun)
		}
		match := slices.Concat(source, dest)
		remote := firebreak.Path{Path: cmp.Or(match[2], "."), User: user}
		if remote.Sandbox, err = find(ctx, client, match[1]); err != nil {
			return err
		}
		var size int64
		switch {
		case isOut && args[1] == "-":
			stdout, flush := guarded(os.Stdout)
			defer flush()
			_, err := client.ReadFile(ctx, remote, stdout)
			return err
		case isOut:
			size, err = client.CopyOut(ctx, remote, args[1])
		case args[0] == "-":
			var written *firebreakv1.WriteFileResponse
			written, err = client.WriteFile(ctx, remote, os.Stdin)
			size = int64(written.GetSize())
		default:
			size, err = client.CopyIn(ctx, args[0], remote)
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
