package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) sandbox() *cobra.Command {
	show := a.call("show ID", "Show a sandbox", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		s, err := client.GetSandbox(ctx, args[0])
		if err != nil {
			return err
		}
		var capture string
		if s.GetCapture() {
			capture = "on"
		}
		return a.result(s, details("id", s.GetId(), "state", word(s.GetState()), "reason", s.GetStateReason(), "halt", haltLine(s.GetHalt()),
			"engagement", s.GetEngagement(), "branch", s.GetBranch(), "template", s.GetTemplate(), "parent", s.GetParent(), "snapshot", s.GetSnapshot(),
			"node", s.GetNode(), "driver", s.GetDriver(), "isolation", word(s.GetIsolation()), "identity", s.GetIdentity(), "capture", capture,
			"created", when(s.GetCreateTime()), "expires", when(s.GetExpireTime()), "metadata", pairsText(s.GetMetadata()))...)
	})
	show.Aliases = []string{"get"}

	remove := a.call("delete ID...", "Destroy sandboxes and their disks", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(id string) error { return client.DeleteSandbox(ctx, id) })
	})
	return group("sandbox", "Manage microVMs, and work in them", a.sandboxCreate(), show, a.sandboxList(), a.exec("ID", byID), a.cp("ID", remotePath, byID),
		a.shell("ID", byID), a.commands(), a.attach(), a.signal(), a.cancel(), a.forward("ID", byID), a.ls(), a.stat(), a.mv(), a.rm(), a.extend(),
		a.fork(), a.tree(), a.takeSnapshot(), a.rollBack(), a.hibernate(), a.wake(), remove)
}

func (a *app) extend() *cobra.Command {
	var ttl *durationpb.Duration
	cmd := a.call("extend ID --ttl DURATION", "Give a sandbox at least this long from now, and print when it expires", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		s, err := client.ExtendSandbox(ctx, args[0], ttl.AsDuration())
		if err != nil {
			return err
		}
		return a.result(s, when(s.GetExpireTime()))
	})
	cmd.Example = "  firebreak sandbox extend $ID --ttl 2h"
	cmd.Flags().Var(durationFlag{&ttl}, "ttl", "how long from now; it is never shortened")
	required(cmd, "ttl")
	return cmd
}

// launchFlags are those that create and fork share.
type launchFlags struct {
	ttl                 *durationpb.Duration
	persistent, capture bool
	metadata, labels    map[string]string
	strategy, requestID string
	identity            string
}

func addLaunchFlags(cmd *cobra.Command, f *launchFlags) {
	f.metadata, f.labels = map[string]string{}, map[string]string{}
	flags := cmd.Flags()
	flags.Var(durationFlag{&f.ttl}, "ttl", "how long until it is destroyed (default 15m)")
	flags.BoolVar(&f.persistent, "persistent", false, "keep it until it is deleted, and its disk across restarts")
	flags.VarP(pairsFlag(f.metadata), "metadata", "m", "a label to find it by; repeatable")
	flags.StringVar(&f.strategy, "placement", "", "pack or spread (default: spread from a template, and otherwise pack)")
	flags.Var(pairsFlag(f.labels), "node-label", "a label that its host must have; repeatable")
	flags.StringVar(&f.identity, "identity", "", "whose credentials it may use, beside those that have no identity")
	flags.BoolVar(&f.capture, "capture", false, "put its packets in the evidence")
	flags.StringVar(&f.requestID, "request-id", "", "makes a retry return what the first try made")
}

func (f *launchFlags) placement() (*firebreakv1.Placement, error) {
	strategy := firebreakv1.Strategy_value["STRATEGY_"+strings.ToUpper(f.strategy)]
	if strategy == 0 && f.strategy != "" {
		return nil, fmt.Errorf("unknown placement %q; use pack or spread", f.strategy)
	}
	if strategy == 0 && len(f.labels) == 0 {
		return nil, nil //nolint:nilnil // Unset is the default.
	}
	return &firebreakv1.Placement{Strategy: firebreakv1.Strategy(strategy), Labels: f.labels}, nil
}

func (a *app) sandboxCreate() *cobra.Command {
	req, launch := &firebreakv1.CreateSandboxRequest{}, &launchFlags{}
	cmd := a.call("create -e NAME", "Start a sandbox and print its id", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) (err error) {
		req.Ttl, req.Persistent, req.Metadata, req.RequestId = launch.ttl, launch.persistent, launch.metadata, launch.requestID
		req.Identity, req.Capture = launch.identity, launch.capture
		if req.Placement, err = launch.placement(); err != nil {
			return err
		}
		s, err := client.CreateSandbox(ctx, req)
		if err != nil {
			return err
		}
		return a.result(s, s.GetId())
	})
	flags := cmd.Flags()
	flags.StringVarP(&req.Engagement, "engagement", "e", "", "the engagement whose scope it has")
	flags.StringVar(&req.Template, "template", "", "what to make it from (default base)")
	flags.StringVar(&req.Snapshot, "snapshot", "", "instead, the id or name of a snapshot")
	flags.BoolVar(&req.Cold, "cold", false, "boot the snapshot's disk, without its memory")
	flags.StringVar(&req.Branch, "branch", "", "the branch whose replicas it sees (default main)")
	addLaunchFlags(cmd, launch)
	required(cmd, "engagement")
	return cmd
}

func (a *app) sandboxList() *cobra.Command {
	req := &firebreakv1.ListSandboxesRequest{Metadata: map[string]string{}}
	cmd := a.call("list", "List sandboxes", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListSandboxes(ctx, req), "ID ENGAGEMENT STATE NODE ISOLATION EXPIRES METADATA", func(s *firebreakv1.Sandbox) []string {
			return []string{s.GetId(), s.GetEngagement(), word(s.GetState()), s.GetNode(), word(s.GetIsolation()), when(s.GetExpireTime()), pairsText(s.GetMetadata())}
		})
	})
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "only this engagement's")
	cmd.Flags().VarP(pairsFlag(req.Metadata), "metadata", "m", "only those with this label; repeatable")
	return cmd
}

// A finder returns the id of the VM that an argument names.
type finder func(ctx context.Context, client *firebreak.Client, arg string) (string, error)

func byID(_ context.Context, _ *firebreak.Client, id string) (string, error) { return id, nil }
