package cli

import (
	"cmp"
	"context"
	"strings"

	"github.com/spf13/cobra"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) takeSnapshot() *cobra.Command {
	req := &firebreakv1.CreateSnapshotRequest{}
	cmd := a.call("snapshot ID", "Save a sandbox's memory, processes and disk, and print the snapshot's id", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Sandbox = args[0]
		reply, err := client.Snapshots.CreateSnapshot(ctx, req)
		if err != nil {
			return err
		}
		return a.result(reply.GetSnapshot(), reply.GetSnapshot().GetId())
	})
	cmd.Flags().StringVar(&req.Name, "name", "", "a name for it, unique in its engagement")
	cmd.Flags().BoolVar(&req.Durable, "durable", false, "put it in object storage too, so that it outlives its host")
	cmd.Flags().StringVar(&req.RequestId, "request-id", "", "makes a retry return the same snapshot")
	return cmd
}

type sandboxReply interface{ GetSandbox() *firebreakv1.Sandbox }

// changed prints nothing, or with --json the sandbox as it is now.
func (a *app) changed(reply sandboxReply, err error) error {
	if err != nil {
		return err
	}
	return a.result(reply.GetSandbox())
}

func (a *app) rollBack() *cobra.Command {
	req := &firebreakv1.RollBackSandboxRequest{}
	cmd := a.call("rollback ID SNAPSHOT", "Put a sandbox back as it was in a snapshot", 2, 2, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Id, req.Snapshot = args[0], args[1]
		return a.changed(client.Sandboxes.RollBackSandbox(ctx, req))
	})
	cmd.Flags().BoolVar(&req.Cold, "cold", false, "boot the snapshot's disk, without its memory")
	return cmd
}

func (a *app) hibernate() *cobra.Command {
	return a.call("hibernate ID", "Save a persistent sandbox whole, and stop its VM", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.changed(client.Sandboxes.HibernateSandbox(ctx, &firebreakv1.HibernateSandboxRequest{Id: args[0]}))
	})
}

func (a *app) wake() *cobra.Command {
	req := &firebreakv1.WakeSandboxRequest{}
	cmd := a.call("wake ID", "Continue a hibernated sandbox", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Id = args[0]
		return a.changed(client.Sandboxes.WakeSandbox(ctx, req))
	})
	cmd.Flags().BoolVar(&req.Cold, "cold", false, "boot its disk, and give up its memory")
	return cmd
}

func durability(s *firebreakv1.Snapshot) string {
	if s.GetDurable() {
		return "yes"
	}
	return "no"
}

func (a *app) snapshots() *cobra.Command {
	filter := &firebreakv1.ListSnapshotsRequest{}
	all := a.call("list", "List snapshots", 0, 0, func(ctx context.Context, client *firebreak.Client, _ []string) error {
		return list(a, client.ListSnapshots(ctx, filter), "ID NAME ENGAGEMENT SANDBOX STATE SIZE DURABLE CREATED", func(s *firebreakv1.Snapshot) []string {
			return []string{
				s.GetId(), cmp.Or(s.GetName(), s.GetHalt(), "-"), s.GetEngagement(), s.GetSandbox(), word(s.GetState()), mebibytes(s.GetSize()), durability(s), when(s.GetCreateTime()),
			}
		})
	})
	all.Flags().StringVar(&filter.Sandbox, "sandbox", "", "only those taken of this sandbox")
	show := a.call("show ID|NAME", "Show a snapshot", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		s, err := client.GetSnapshot(ctx, filter.GetEngagement(), args[0])
		if err != nil {
			return err
		}
		return a.result(s, details("id", s.GetId(), "name", s.GetName(), "state", word(s.GetState()), "engagement", s.GetEngagement(),
			"sandbox", s.GetSandbox(), "template", s.GetTemplate(), "size", mebibytes(s.GetSize()), "nodes", strings.Join(s.GetNodes(), " "),
			"durable", durability(s), "compatibility", s.GetCompatibility(), "forensic for", s.GetHalt(), "created", when(s.GetCreateTime()))...)
	})
	durable := a.call("make-durable ID|NAME", "Put a snapshot in object storage, so that it outlives its hosts", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		reply, err := client.Snapshots.MakeSnapshotDurable(ctx, &firebreakv1.MakeSnapshotDurableRequest{Id: args[0], Engagement: filter.GetEngagement()})
		if err != nil {
			return err
		}
		return a.result(reply.GetSnapshot())
	})

	remove := a.call("delete ID|NAME...", "Delete snapshots; the sandboxes made from them go on", 1, many, func(ctx context.Context, client *firebreak.Client, args []string) error {
		return a.deleteEach(args, func(id string) error {
			_, err := client.Snapshots.DeleteSnapshot(ctx, &firebreakv1.DeleteSnapshotRequest{Id: id, Engagement: filter.GetEngagement()})
			return err
		})
	})
	cmd := group("snapshot", "Manage the snapshots that `sandbox snapshot` or a halt took", all, show, durable, remove, a.exportSnapshot())
	cmd.PersistentFlags().StringVarP(&filter.Engagement, "engagement", "e", "", "only this engagement's; needed to find one by its name")
	return cmd
}

func (a *app) exportSnapshot() *cobra.Command {
	req := &firebreakv1.ExportSnapshotRequest{}
	var dir string
	cmd := a.call("export ID -o DIR", "Write a forensic snapshot's memory and disk into a new directory", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		req.Id = args[0]
		paths, err := client.ExportSnapshot(ctx, req, dir)
		if err != nil {
			return err
		}
		return a.result(object{{"id", args[0]}, {"files", paths}}, paths...)
	})
	cmd.Flags().StringVarP(&dir, "output", "o", "", "the directory to make")
	cmd.Flags().BoolVar(&req.Image, "image", false, "write too the read-only image that is under its disk")
	required(cmd, "output")
	return cmd
}
