package cli

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	firebreakv1 "github.com/firebreak-dev/firebreak/gen/firebreak/v1"
	firebreak "github.com/firebreak-dev/firebreak/sdk/go"
)

func (a *app) fork() *cobra.Command {
	req, launch := &firebreakv1.ForkSandboxRequest{}, &launchFlags{}
	cmd := a.call("fork ID|SNAPSHOT -n N", "Start copies of a running sandbox or a snapshot, and print each id when it is ready", 1, 1, func(ctx context.Context, client *firebreak.Client, args []string) (err error) {
		req.Source = &firebreakv1.ForkSandboxRequest_Snapshot{Snapshot: args[0]}
		if strings.HasPrefix(args[0], "sb-") {
			req.Source = &firebreakv1.ForkSandboxRequest_Sandbox{Sandbox: args[0]}
		}
		req.Ttl, req.Persistent, req.Metadata, req.RequestId = launch.ttl, launch.persistent, launch.metadata, launch.requestID
		req.Identity, req.Capture = launch.identity, launch.capture
		if req.Placement, err = launch.placement(); err != nil {
			return err
		}
		var outcome error
		for child, err := range client.Fork(ctx, req) {
			if _, one := errors.AsType[*firebreak.ChildError](err); one {
				a.printError(err)
				outcome = exitStatus(exitFailure)
				continue
			}
			if err == nil {
				err = a.result(child, child.GetId())
			}
			if err != nil {
				return err
			}
		}
		return outcome
	})
	cmd.Flags().Uint32VarP(&req.Count, "count", "n", 1, "how many, up to 256")
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "where to find a snapshot by its name")
	cmd.Flags().BoolVar(&req.KeepIdentity, "keep-identity", false, "give them the identity of the sandbox that they are copies of")
	cmd.Flags().BoolVar(&req.WithReplicas, "with-replicas", false, "give each a new branch, with its own copy of the replicas")
	addLaunchFlags(cmd, launch)
	return cmd
}

func (a *app) tree() *cobra.Command {
	req := &firebreakv1.ListSandboxesRequest{}
	cmd := a.call("tree [ID]", "Draw which sandboxes were forked from which", 0, 1, func(ctx context.Context, client *firebreak.Client, args []string) error {
		t := lineage{sandboxes: map[string]*firebreakv1.Sandbox{}, parents: map[string]string{}}
		for s, err := range client.ListSandboxes(ctx, req) {
			if err != nil {
				return err
			}
			t.add(s)
		}
		roots := t.children("")
		if len(args) == 1 {
			if _, known := t.parents[args[0]]; !known {
				return status.Errorf(codes.NotFound, "no sandbox %q", args[0])
			}
			roots = args
		}
		for _, root := range roots {
			if err := a.draw(t, root, "", "", 0); err != nil {
				return err
			}
		}
		return nil
	})
	cmd.Flags().StringVarP(&req.Engagement, "engagement", "e", "", "only this engagement's")
	return cmd
}

// A lineage is sandboxes and their ancestors, which may have been deleted.
type lineage struct {
	sandboxes map[string]*firebreakv1.Sandbox
	parents   map[string]string // "" for a root.
}

func (t lineage) add(s *firebreakv1.Sandbox) {
	t.sandboxes[s.GetId()] = s
	parent := ""
	for _, id := range append(slices.Clone(s.GetLineage()), s.GetId()) {
		// A long lineage is cut short, so another may know more of its first.
		t.parents[id], parent = cmp.Or(parent, t.parents[id]), id
	}
}

// children are in the order in which they were made, the deleted ones first.
func (t lineage) children(parent string) (ids []string) {
	for id, of := range t.parents {
		if of == parent {
			ids = append(ids, id)
		}
	}
	slices.SortFunc(ids, func(a, b string) int {
		return cmp.Or(t.sandboxes[a].GetCreateTime().AsTime().Compare(t.sandboxes[b].GetCreateTime().AsTime()), cmp.Compare(a, b))
	})
	return ids
}

func ownBranch(s *firebreakv1.Sandbox) string {
	if s.GetBranch() == "main" {
		return ""
	}
	return s.GetBranch()
}

// draw puts branch before the sandbox's own line, and indent before those of its descendants.
func (a *app) draw(t lineage, id, branch, indent string, depth int) error {
	value, about := object{{"id", id}, {"state", "deleted"}, {"parent", t.parents[id]}}, []string{"deleted"}
	if s := t.sandboxes[id]; s != nil {
		value, about = describe(s), []string{word(s.GetState()), labelled("on", s.GetNode()), labelled("from", s.GetSnapshot()), labelled("in", ownBranch(s)), pairsText(s.GetMetadata())}
	}
	if err := a.result(append(value, member{"depth", depth}), branch+id+"  "+joinParts(about)); err != nil {
		return err
	}
	children := t.children(id)
	for i, child := range children {
		own, below := "├── ", "│   "
		if i == len(children)-1 {
			own, below = "└── ", "    "
		}
		if err := a.draw(t, child, indent+own, indent+below, depth+1); err != nil {
			return err
		}
	}
	return nil
}
